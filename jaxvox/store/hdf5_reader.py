"""Reading an HDF5 dataset in IM-NET's layout."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
from isal.igzip_lib import IsalError
from numpy.typing import NDArray

from jaxvox.errors import StoreError
from jaxvox.formats.hdf5 import CACHE_BYTES, create_row_reader, open_dataset
from jaxvox.grids.resize import resize_grid
from jaxvox.grids.voxels import PackedVoxels, pack
from jaxvox.names import normalize_name
from jaxvox.sampling.batch import sample_batch
from jaxvox.sampling.recipe import ENCODER_RESOLUTION, Recipe, resolve_recipe
from jaxvox.sampling.samples import Samples, Strategy
from jaxvox.store import hdf5_file
from jaxvox.store.settings import parse_recipe

_DATASET_PATTERN = r"(points|values)_\d+|voxels|pixels"


class Hdf5Reader:
    """A file of `voxels`, `points_R` and `values_R`, or of `pixels`, read in batches."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stat = path.stat()  # Raises `FileNotFoundError` for a missing file.
        self.snapshot: Any = None
        with hdf5_file.translate_metadata_errors(path):
            self._open_datasets()
            count = self._validate_shape_count()
            self._readers = {name: create_row_reader(data) for name, data in self._datasets.items()}
            names_digest = None
            if provenance := hdf5_file.read_provenance(path):
                self._check_chunk_counts(count)
                settings, names_digest = provenance
                self.recipe = parse_recipe(settings["recipe"])
            if not provenance or self.recipe.ndim == 2:
                self.recipe = self._infer_recipe()
            self.samples_on_read = self.recipe.ndim == 2
            self.names = self._read_names(count, names_digest)

    def _open_datasets(self) -> None:
        import h5py

        file = h5py.File(self._path)
        names = [name for name in file if re.fullmatch(_DATASET_PATTERN, name)]
        self._grid_name = "voxels" if "voxels" in names else "pixels"
        # Beside `voxels`, `pixels` holds rendered views for the single-view trainers.
        names = [name for name in names if name != "pixels" or name == self._grid_name]
        self._datasets = {key: open_dataset(file, key, CACHE_BYTES // len(names)) for key in names}
        self._resolutions = sorted(int(name[7:]) for name in names if name.startswith("points_"))

    def _check_chunk_counts(self, count: int) -> None:
        """jaxvox writes every chunk. HDF5 would read one that a corrupt index omits as zeros."""
        for name, dataset in self._datasets.items():
            has_row_chunks = dataset.chunks == (1, *dataset.shape[1:])
            if has_row_chunks and (actual := dataset.id.get_num_chunks()) != count:
                raise ValueError(f"{name} has {actual:,} chunks, expected {count:,}")

    def _validate_shape_count(self) -> int:
        """Check that the arrays have IM-NET's layout, and return the number of shapes."""
        shapes = {name: dataset.shape for name, dataset in self._datasets.items()}
        grid_shape = shapes.get(self._grid_name, ())
        ndim = 2 if self._grid_name == "pixels" else 3
        count: int = grid_shape[0] if len(grid_shape) > ndim else 0
        is_valid = grid_shape[ndim + 1 :] in ((), (1,)) and (ndim == 2 or bool(self._resolutions))
        for level in self._resolutions:
            points, values = shapes.get(f"points_{level}", ()), shapes.get(f"values_{level}", ())
            is_valid &= points[::2] == (count, 3) and values in (points[:2], (*points[:2], 1))
        if not is_valid or not count:
            raise StoreError(
                f"{self._path} must contain `voxels` with `points_R` and `values_R`, or `pixels`, "
                f"got {shapes}. To sample the shapes in it, run `jaxvox prepare`."
            )
        return count

    def _infer_recipe(self) -> Recipe:
        """IM-NET (2019) indexes every level in [0, 256), implicit-decoder (2018) in [0, R)."""
        if self._grid_name == "pixels":
            finest = max(self._datasets["pixels"].shape[1:3])
            return resolve_recipe("pixels", [finest, *(n for n in (16, 32, 64) if n < finest)])
        budgets = {n: self._datasets[f"points_{n}"].shape[1] for n in self._resolutions}
        rows = range(min(8, len(self._datasets["voxels"])))
        exceeds = [self._read_rows(f"points_{n}", rows).max() >= n for n in budgets if n < 256]
        if any(exceeds) and not all(exceeds):
            raise StoreError(f"{self._path} mixes levels with points in [0, R) and in [0, 256)")
        recipe = Recipe.named("im-net" if any(exceeds) else "implicit-decoder")
        return recipe.replace(budgets=budgets)

    def _read_names(self, count: int, digest: str | None) -> list[str]:
        if (listed := hdf5_file.read_shape_names(self._path)) is None:
            return [f"{normalize_name(self._path.stem)}#{index}" for index in range(count)]
        names = [normalize_name(name) for name in listed]
        if len(names) != count or digest not in (None, hdf5_file.hash_names(names)):
            raise StoreError(
                f"{hdf5_file.get_names_path(self._path)} does not list the {count:,} shapes of "
                f"{self._path}. Restore or remove it."
            )
        return names

    def _read_rows(self, name: str, rows: Sequence[int]) -> NDArray[Any]:
        try:
            return self._readers[name](rows)
        except (*hdf5_file.METADATA_ERRORS, IsalError) as error:  # type: ignore[misc]
            raise StoreError(f"{name} in {self._path} is corrupt, in rows {list(rows)}") from error

    def read_grids(self, rows: Sequence[int]) -> PackedVoxels:
        grids = self._read_rows(self._grid_name, rows)
        return pack(_is_inside(grids.reshape(grids.shape[: self.recipe.ndim + 1])))

    def read_encoder_grids(self, rows: Sequence[int]) -> PackedVoxels:
        return _resize_grids(self.read_grids(rows), ENCODER_RESOLUTION)

    def read_levels(
        self, rows: Sequence[int], resolutions: Sequence[int], encoder: PackedVoxels | None = None
    ) -> dict[int, Samples]:
        """Strategies are `UNKNOWN`. A level that cannot be pooled from `voxels` gets that grid."""
        shape = self._datasets[self._grid_name].shape[1 : self.recipe.ndim + 1]
        grids = encoder if encoder and encoder.shape[1:] == shape else self.read_grids(rows)
        if self.recipe.ndim == 2:
            unused_keys = np.zeros((len(rows), 2), np.uint32)
            levels = sample_batch(unused_keys, grids, resolve_recipe(self.recipe, resolutions))
            return cast(dict[int, Samples], jax.device_get(levels))
        return {
            resolution: Samples(
                self._read_rows(f"points_{resolution}", rows),
                _is_inside(self._read_rows(f"values_{resolution}", rows).reshape(len(rows), -1)),
                grids if grids.depth % resolution else _resize_grids(grids, resolution),
                np.full(len(rows), Strategy.UNKNOWN, np.int8),
                np.zeros(len(rows), np.int32),
                resolution,
                self.recipe.index_side or resolution,
            )
            for resolution in resolutions
        }

    def compute_fingerprint(self, rows: Sequence[int]) -> str:
        return f"{self._stat.st_size} {self._stat.st_mtime_ns}"

    def find_corruption(self, row: int) -> str | None:
        try:
            self.read_levels([row], self.recipe.resolutions)
        except StoreError as error:
            return f"{self.names[row]!r}: {error}"
        return None


def _is_inside(values: NDArray[Any]) -> NDArray[np.bool_]:
    return values > (0.5 if values.dtype.kind == "f" else 0)  # Avoids casting bytes to float.


def _resize_grids(grids: PackedVoxels, resolution: int) -> PackedVoxels:
    resized = [resize_grid(PackedVoxels(words, grids.depth), resolution) for words in grids.words]
    return PackedVoxels(np.stack([grid.words for grid in resized]), resolution)
