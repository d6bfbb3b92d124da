"""Writing the HDF5 layout that the trainers of IM-NET, BSP-NET and BAE-NET read."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from jaxvox.errors import StoreError, UsageError
from jaxvox.exporters.paths import create_foreign_file_error
from jaxvox.filesystem import atomic_write
from jaxvox.grids.voxels import PackedVoxels, unpack
from jaxvox.options import RunOptions
from jaxvox.runtime import threads
from jaxvox.sampling.random import draw_row_order
from jaxvox.sampling.samples import Samples
from jaxvox.store import hdf5_file
from jaxvox.store.settings import Settings

TRAINERS = {
    "implicit-decoder": "implicit-decoder (IM-NET 2018) and BAE-NET",
    "im-net": "IM-NET (2019), IM-NET-pytorch and BSP-NET",
    "pixels": "the 2D trainers of IM-NET and BSP-NET",
}
RECIPE_HINT = (
    "Trainers do not detect a wrong recipe, so specify one: "
    + "; ".join(f"--recipe {name} for {trainers}" for name, trainers in TRAINERS.items())
    + "."
)
_MAX_THREADS = 8
_SHAPES_PER_BATCH = 16

type Datasets = dict[str, NDArray[Any]]  # By dataset name, arrays with a leading shape axis.


def encode_datasets(
    levels: Mapping[int, Samples], encoder: PackedVoxels, keys: NDArray[np.uint32] | None
) -> Datasets:
    """Convert a batch to the trainers' datasets. One key per shape, if given, shuffles its rows."""
    if encoder.ndim == 3:  # A batch of 2D shapes.
        return {"pixels": np.asarray(levels[max(levels)].voxels)[..., None]}
    datasets = {"voxels": np.asarray(unpack(encoder))[..., None]}
    for resolution, samples in levels.items():
        points, values = np.asarray(samples.indices), np.asarray(samples.values)[..., None]
        if keys is not None:
            orders = [draw_row_order(key ^ np.uint32(resolution), points.shape[1]) for key in keys]
            points, values = (
                np.stack([rows.take(order, 0) for rows, order in zip(array, orders, strict=True)])
                for array in (points, values)
            )
        datasets[f"points_{resolution}"], datasets[f"values_{resolution}"] = points, values
    return datasets


@contextlib.contextmanager
def _unwrap_write_errors() -> Iterator[None]:
    """Raise the original `OSError`. HDF5 keeps calling a file that failed, which can mask it."""
    try:
        yield
    except (SystemError, RuntimeError) as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, OSError):
            cause = cause.__cause__ or cause.__context__
        if cause is None or isinstance(error, StoreError):
            raise
        raise cause from None


def write_file(
    path: Path,
    names: Sequence[str],
    load_batch: Callable[[slice], Datasets],
    settings: Settings,
    attributes: Mapping[str, str],
) -> None:
    """Write one gzip chunk per shape and dataset to `path`, and `names` to the .txt beside it."""
    import h5py

    def compress_batch(start: int) -> dict[str, tuple[tuple[int, ...], list[bytes]]]:
        """By dataset: the array shape of one row, and one compressed chunk per row."""
        datasets = load_batch(slice(start, start + _SHAPES_PER_BATCH))
        batch = {name: np.ascontiguousarray(rows).view(np.uint8) for name, rows in datasets.items()}
        return {
            name: (rows.shape[1:], [isal_zlib.compress(row.data, 1) for row in rows])
            for name, rows in batch.items()
        }

    thread_count = min(threads.count_cores(), _MAX_THREADS)
    starts = range(0, len(names), _SHAPES_PER_BATCH)
    with (
        _sync_names_file_on_exit(path),
        _unwrap_write_errors(),
        atomic_write(path) as temporary,
        # With a Python file, a full disk raises OSError instead of crashing HDF5 on close.
        temporary.open("wb+") as raw,
        h5py.File(raw, "w", libver=("v108", "v108")) as file,  # This version checksums headers.
        threads.create_pool("compress", thread_count) as pool,
    ):
        file.attrs["recipe"] = settings.recipe.name
        file.attrs["index_range"] = str(settings.recipe.index_side or "level")
        file.attrs.update(attributes, jaxvox_settings=json.dumps(settings.to_json()))
        file.attrs["jaxvox_names"] = json.dumps(names)
        file.attrs["jaxvox_names_sha256"] = hdf5_file.hash_names(names)
        if (old_names := hdf5_file.read_names_file(path)) not in (None, names):
            file.attrs["jaxvox_replaced_names_sha256"] = hdf5_file.hash_names(old_names)
        batches = threads.map_ahead(pool, compress_batch, starts, 2 * thread_count)
        for start, batch in zip(starts, batches, strict=True):
            for name, (shape, chunks) in batch.items():
                if start == 0:
                    file.create_dataset(
                        name, (len(names), *shape), np.uint8, chunks=(1, *shape), compression="gzip"
                    )
                dataset = file[name].id
                for row, chunk in enumerate(chunks, start):
                    dataset.write_direct_chunk((row, *[0] * len(shape)), chunk)


@contextlib.contextmanager
def _sync_names_file_on_exit(path: Path) -> Iterator[None]:
    """On any exit, make the .txt list the shapes of the file that is then at `path`.

    Two files cannot be replaced atomically. So the HDF5 file embeds its names, and the digest of
    the .txt that it supersedes, which readers ignore if the process was killed in between.
    """

    def update_names_file() -> None:
        if (names := hdf5_file.read_shape_names(path)) and names != hdf5_file.read_names_file(path):
            with atomic_write(hdf5_file.get_names_path(path)) as temporary:
                temporary.write_bytes(hdf5_file.encode_names(names))

    try:
        yield
        update_names_file()
    except BaseException:  # Ctrl-C may arrive between the renames of the HDF5 file and the .txt.
        update_names_file()
        raise


def _check_no_foreign_datasets(path: Path) -> None:
    import h5py

    with h5py.File(path) as file:
        pattern = r"(points|values)_\d+|voxels" if "voxels" in file else "pixels"
        if foreign := [name for name in file if not re.fullmatch(pattern, name)]:
            raise StoreError(
                f"{path} contains {foreign}, which jaxvox did not write and would not keep. "
                "Choose another output."
            )


def check_output_replaceable(
    output: Path, settings: Settings, names: Sequence[str], options: RunOptions
) -> list[str]:
    """Check that a file of `names` may replace `output` and its .txt. Return the old names."""
    recipe, names_path = settings.recipe, hdf5_file.get_names_path(output)
    if recipe.ndim == 3 and (size := recipe.index_side or max(recipe.budgets)) > 256:
        raise UsageError(f"HDF5 points are uint8: levels must be <= 256, got {size}. Use a store.")
    with hdf5_file.translate_metadata_errors(output):
        provenance = hdf5_file.read_provenance(output) if output.exists() else None
        old_settings, old_digest = provenance or (None, None)
        if provenance:
            _check_no_foreign_datasets(output)
        if names_path.is_dir():
            raise StoreError(f"{names_path} must be a file, not a directory. Use another output.")
        old_names, digest = hdf5_file.read_shape_names(output), hdf5_file.hash_names(names)
        listed_digest = None if old_names is None else hdf5_file.hash_names(old_names)
        if output.exists() and not provenance:
            raise create_foreign_file_error(output)
        # The .txt may be replaced if it belongs to the old file, or if it would not change.
        if listed_digest not in (None, old_digest, digest):
            raise create_foreign_file_error(names_path)
        if provenance and listed_digest != old_digest:
            old_names = list(names) if digest == old_digest else None
        if old_settings and not options.overwrite:
            settings.check_stored_settings(Settings.from_json(old_settings), output)
    if old_settings and old_names is None and not options.prune:
        raise StoreError(
            f"{output} exists without its list of names, so this run might drop some of its "
            f"shapes. Restore {names_path.name}, or pass --prune."
        )
    return old_names or []
