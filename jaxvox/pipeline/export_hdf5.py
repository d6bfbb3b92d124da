"""Exporting a store to IM-NET's HDF5 layout, resampled if the recipe differs."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path

import jax
import numpy as np

from jaxvox.errors import UsageError
from jaxvox.exporters import hdf5
from jaxvox.filesystem import acquire_sibling_lock
from jaxvox.grids.transforms import TransformedGrid
from jaxvox.grids.voxels import PackedVoxels
from jaxvox.options import RunOptions
from jaxvox.pipeline.report import Report
from jaxvox.pipeline.revisions import REVISION, get_solidify_method, is_outdated
from jaxvox.pipeline.stages import build_geometry, sample_shapes
from jaxvox.sampling.keys import derive_key_data
from jaxvox.sampling.recipe import ENCODER_RESOLUTION, Recipe, resolve_recipe
from jaxvox.sampling.samples import Samples
from jaxvox.store import hdf5_file
from jaxvox.store.entries import Entry
from jaxvox.store.pruning import check_shape_removal
from jaxvox.store.reader import StoreReader
from jaxvox.store.settings import Settings

_REVISION_ATTRIBUTE = "jaxvox_revision"


def export_hdf5(
    reader: StoreReader,
    output: Path,
    rows: Sequence[int],
    recipe: str | Recipe | None,
    options: RunOptions,
) -> Report:
    if recipe is None and reader.recipe.name not in hdf5.TRAINERS:
        raise UsageError(f"the store has the recipe {reader.recipe.name!r}. {hdf5.RECIPE_HINT}")
    recipe = reader.recipe if recipe in (None, reader.recipe.name) else resolve_recipe(recipe)
    names = [reader.names[row] for row in rows]
    settings = dataclasses.replace(
        reader.settings, recipe=recipe, grids_only=False, field=False, near=None, uniform=None
    )
    with acquire_sibling_lock(output):
        dropped = set(hdf5.check_output_replaceable(output, settings, names, options)) - set(names)
        check_shape_removal(output, dropped, [], options)
        write_hdf5(reader, output, settings, rows)
    return Report(output, recipe, names, made=len(rows), pruned=len(dropped))


def count_outdated_shapes(path: Path, entries: Iterable[Entry], settings: Settings) -> int:
    """Count the `entries` that are outdated at the revision recorded in the HDF5 file `path`."""
    if not path.exists():
        return 0
    revision = int(hdf5_file.read_attributes(path).get(_REVISION_ATTRIBUTE, 0))
    return sum(is_outdated(entry._replace(revision=revision), settings) for entry in entries)


def write_hdf5(reader: StoreReader, output: Path, settings: Settings, rows: Sequence[int]) -> None:
    """Write the shapes in `rows` to `output`, which the caller has locked and checked."""
    recipe, names = settings.recipe, [reader.names[row] for row in rows]
    is_current = not any(is_outdated(reader.manifest.entries[row], reader.settings) for row in rows)
    attributes = {_REVISION_ATTRIBUTE: str(REVISION if is_current else 0)}
    if recipe != reader.recipe:
        _check_grids_resamplable(reader, rows, settings)
        attributes["resampled_from_side"] = str(reader.settings.grid_resolution)

    def load_batch(indices: slice) -> hdf5.Datasets:
        if recipe == reader.recipe:
            encoder = reader.read_encoder_grids(rows[indices])
            levels = reader.read_levels(rows[indices], recipe.resolutions, encoder)
        else:
            levels, encoder = _resample_shapes(reader, rows[indices], settings)
        keys = np.stack([derive_key_data(settings.seed, name) for name in names[indices]])
        # The 2019 trainers take 4,096 consecutive rows. Unshuffled, those would be a single slab.
        return hdf5.encode_datasets(levels, encoder, keys if recipe.name == "im-net" else None)

    hdf5.write_file(output, names, load_batch, settings, attributes)


def _check_grids_resamplable(reader: StoreReader, rows: Sequence[int], settings: Settings) -> None:
    """Raise if the stored grids are too coarse for `settings`, or were solidified differently."""
    stored, entries = reader.settings, [reader.manifest.entries[row] for row in rows]
    resolution = stored.grid_resolution
    required = np.lcm(settings.grid_resolution, ENCODER_RESOLUTION)
    if settings.recipe.ndim != stored.recipe.ndim:
        reason = f"its shapes are {stored.recipe.ndim}D"
    elif resolution % required and any(resolution % entry.side for entry in entries):
        reason = f"its grids have resolution {resolution}, and that recipe needs {required}"
    elif any(
        get_solidify_method(kind, stored) not in ("none", get_solidify_method(kind, settings))
        for kind in {entry.kind for entry in entries}
    ):
        reason = "its shapes were solidified by another method"
    else:
        return
    raise UsageError(
        f"this store cannot be sampled by {settings.recipe.name!r}: {reason}. Start from the "
        f"sources: `jaxvox prepare INPUT -o data.hdf5 --recipe {settings.recipe.name}`."
    )


def _resample_shapes(
    reader: StoreReader, rows: Sequence[int], settings: Settings
) -> tuple[dict[int, Samples], PackedVoxels]:
    reader.derive_keys(rows[:1], [0])  # Raises if the store has another random stream version.
    stored, batches = reader.read_grids(rows), []
    for row, words in zip(rows, stored.words, strict=True):
        entry = reader.manifest.entries[row]
        is_solid = get_solidify_method(entry.kind, reader.settings) != "none"
        method = "none" if is_solid else settings.solidify
        grid = TransformedGrid.from_grid(PackedVoxels(words, stored.depth))
        # The stored grids are already transformed, so all other settings keep their defaults.
        remaining = Settings(settings.recipe, seed=settings.seed, solidify=method)
        batch = sample_shapes(
            [build_geometry(entry.name, grid, entry.kind, remaining)], remaining, 1
        )
        encoder = PackedVoxels(batch.arrays[0].encoder.words[None], ENCODER_RESOLUTION)
        batches.append((batch.levels, encoder))
    levels, encoder = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
    return levels, encoder
