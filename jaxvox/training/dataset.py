"""Precomputed shapes as a sequence, and as a Grain source."""

import copy
import functools
import hashlib
import json
import multiprocessing
import operator
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self, SupportsIndex, cast

import jax
import numpy as np
from numpy.typing import NDArray

from jaxvox.errors import StoreError, UsageError
from jaxvox.fields.field import Field
from jaxvox.fields.surface import Surface
from jaxvox.grids.voxels import PackedVoxels, unpack
from jaxvox.names import (
    compute_labels,
    describe_unmatched_names,
    list_classes,
    load_name_list,
    match_names,
    normalize_name,
)
from jaxvox.options import StrPath
from jaxvox.runtime.private_api import has_jax_started
from jaxvox.runtime.threads import map_in_parallel
from jaxvox.sampling.keys import MAX_SEED
from jaxvox.sampling.recipe import Recipe, resolve_recipe, validate_resolutions
from jaxvox.sampling.samples import Samples
from jaxvox.store.reader import SnapshotNumbers, StoreReader, format_locations
from jaxvox.store.storage import parse_locations
from jaxvox.training.readers import open_reader
from jaxvox.training.splits import DEFAULT_FRACTIONS, assign_splits
from jaxvox.validation import validate_int

type IndexOrName = SupportsIndex | str

_PICKLED_ATTRIBUTES = ("path", "names", "rows", "recipe", "classes", "_opened_by")


class Dataset:
    """The shapes of one or more stores, or of an HDF5 file in IM-NET's layout.

    `dataset[i]`, or `dataset[name]`, is what `prepare` returns for that shape, as NumPy arrays.
    Reads of a store are checked against its digests. A dataset is thread-safe and can be pickled,
    so it can be used directly as a Grain source.

    Args:
        path: A store's directory, its s3:// or gs:// URL, or a .h5 or .hdf5 file. Or a list of
            stores with equal settings and distinct names, which are ordered as one store would be.
        resolutions: Read only these levels.

    Attributes:
        names: The shapes' names, in order.
        classes: The top-level directories of all the names, sorted. A subset keeps them all.
        recipe: The recipe, with the levels that are read.

    >>> report = jaxvox.precompute("examples/data", "out/store", resolutions=[16])
    >>> dataset = jaxvox.Dataset("out/store")
    >>> len(dataset), dataset["chair"][16].points.shape, dataset.voxels(0).shape
    (6, (4096, 3), (64, 64, 64))
    """

    def __init__(
        self, path: StrPath | Iterable[StrPath], *, resolutions: Iterable[int] | None = None
    ) -> None:
        locations = parse_locations(path)
        self.path: Any = locations if len(locations) > 1 else locations[0]
        self.reader = open_reader(locations)
        self.names: tuple[str, ...] = tuple(self.reader.names)
        self.rows = np.arange(len(self.names))
        self.classes = list_classes(self.names)
        self._opened_by = os.getpid()
        self.recipe: Recipe = self.reader.recipe
        if resolutions is not None:
            levels = [self.validate_level(level) for level in validate_resolutions(resolutions)]
            self.recipe = resolve_recipe(self.recipe, levels)

    @property
    def _label(self) -> str:
        return format_locations(parse_locations(self.path))

    def validate_level(self, resolution: int) -> int:
        if resolution not in self.recipe.budgets:
            levels = self.recipe.resolutions
            raise UsageError(f"resolution must be one of the levels {levels}, got {resolution!r}")
        return resolution

    def get_store_reader(self, feature: str) -> StoreReader:
        if not isinstance(self.reader, StoreReader):
            raise UsageError(
                f"{feature} require a store, but {self.path} is an HDF5 file. "
                "First create a store with `jaxvox prepare`."
            )
        return self.reader

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, which: IndexOrName) -> dict[int, Samples]:
        rows = [self._find_row(which)]
        return _take_first_item(self.reader.read_levels(rows, self.recipe.resolutions))

    def __iter__(self) -> Iterator[dict[int, Samples]]:
        return (self[index] for index in range(len(self)))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and normalize_name(name) in self._indices

    def grid(self, which: IndexOrName) -> PackedVoxels:
        """The (S, S, S) grid that was sampled, no finer than the levels need."""
        return _take_first_item(self.reader.read_grids([self._find_row(which)]))

    def voxels(self, which: IndexOrName) -> NDArray[np.bool_]:
        """The (64, 64, 64) grid that IM-NET's encoder takes, whichever levels there are."""
        grids = self.reader.read_encoder_grids([self._find_row(which)])
        return np.asarray(unpack(_take_first_item(grids)))

    def transform(self, which: IndexOrName) -> NDArray[np.float64]:
        """The 4×4 matrix from `Samples.points` to the source's own coordinates (3×3 in 2D).

        Those are a mesh's or a binvox file's model coordinates, and otherwise the source's voxels.
        """
        reader = self.get_store_reader("transforms")
        return np.array(reader.read_transforms([self._find_row(which)])[0])

    def surface(self, which: IndexOrName) -> Surface:
        """The stored result of `sample_mesh` or `sample_surface`. Requires `field=True`."""
        return self.get_store_reader("surfaces").read_surface(self._find_row(which))

    def field(self, which: IndexOrName) -> Field:
        """The result of `sample_field` for the shape's surface."""
        reader = self.get_store_reader("fields")
        rows = [self._find_row(which)]
        return _take_first_item(reader.read_field_rows(rows, [0], reader.settings.field_size))

    def index(self, name: str) -> int:
        """The index of the shape with this name."""
        if name not in self:
            raise KeyError(f"{self._label} has no shape {name!r}; example names: {self.names[:3]}")
        return self._indices[normalize_name(name)]

    def subset(
        self, names: StrPath | Iterable[IndexOrName], *, ignore_missing: bool = False
    ) -> Self:
        """Some of the shapes, in the order given.

        Args:
            names: Indices, names, or a file that lists names. A string that is not an exact name
                selects all shapes whose path contains its components, such as a class directory.
            ignore_missing: Skip names that match nothing, which published lists contain. It is
                still an error if none matches.
        """
        if isinstance(names, str) and (names in self or not Path(names).is_file()):
            names = [names]
        items: list[Any] = (
            load_name_list(names) if isinstance(names, str | os.PathLike) else list(names)
        )
        is_array = isinstance(names, np.ndarray) and names.dtype.kind in "iu"
        if is_array or (items and not isinstance(items[0], str)):
            if items and isinstance(items[0], bool | np.bool_):
                raise TypeError("names must be indices, got a mask. Pass `np.flatnonzero(mask)`.")
            return self._select_rows([self._find_row(item) for item in items])
        matched, unmatched = match_names(items, self.names)
        if not matched or (unmatched and not ignore_missing):
            hint = " Pass `ignore_missing=True` to skip them." if matched else ""
            raise UsageError(describe_unmatched_names(unmatched, self.names) + hint)
        return self._select_rows([self._find_row(name) for name in matched])

    def split(self, *, seed: int = 0, **fractions: float) -> dict[str, Self]:
        """Datasets by name, as in `split(train=0.8, val=0.1, test=0.1)`, which is the default.

        A name such as "chair/test/0001" keeps the split that it declares. For any other shape, a
        hash of its name and `seed` decides, so it keeps its split when shapes are added or removed,
        and the sizes only approximate the fractions. Exports use the same rule, with the defaults.
        """
        seed, fractions = validate_int("seed", seed, 0, MAX_SEED), fractions or DEFAULT_FRACTIONS
        splits = np.array(assign_splits(self.names, self.reader.names, fractions, seed), str)
        return {split: self._select_rows(self.rows[splits == split]) for split in fractions}

    def _select_rows(self, rows: Iterable[int]) -> Self:
        subset = copy.copy(self)
        for cached in ("labels", "_indices"):
            vars(subset).pop(cached, None)
        subset.rows = np.array(rows, int)
        subset.names = tuple(self.reader.names[row] for row in subset.rows)
        return subset

    @functools.cached_property
    def labels(self) -> NDArray[np.int32]:
        """(N,) int32: the index in `classes` of each shape's top-level directory, or -1 if none."""
        return np.array(compute_labels(self.names, self.classes), np.int32)

    @functools.cached_property
    def _indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    def _find_row(self, which: IndexOrName) -> int:
        index = self.index(which) if isinstance(which, str) else operator.index(which)
        if not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is out of range for a dataset of {len(self)} shapes")
        self.restrict_worker_to_cpu()
        return int(self.rows[index])

    def restrict_worker_to_cpu(self) -> None:
        # A data loader's worker process that samples on read must not allocate GPU memory.
        is_worker = self._opened_by != os.getpid() and multiprocessing.parent_process()
        if torch_data := sys.modules.get("torch.utils.data"):
            is_worker = is_worker or torch_data.get_worker_info()
        if is_worker and self.reader.samples_on_read and not has_jax_started():
            jax.config.update("jax_platforms", "cpu")

    def __repr__(self) -> str:
        # Grain compares this before it restores an iterator state, so it must not contain the path.
        levels = dict(self.recipe.budgets)
        return f"Dataset({summarize_names(self.names)}, recipe {self.recipe.name} {levels})"

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    def __getstate__(self) -> tuple[dict[str, Any], SnapshotNumbers, str]:
        attributes = {name: getattr(self, name) for name in _PICKLED_ATTRIBUTES}
        return attributes, self.reader.snapshot, self.reader.compute_fingerprint(self.rows.tolist())

    def __setstate__(self, state: tuple[dict[str, Any], SnapshotNumbers, str]) -> None:
        attributes, snapshot, fingerprint = state
        vars(self).update(
            attributes, reader=open_reader(parse_locations(attributes["path"]), snapshot)
        )
        if self.reader.snapshot != snapshot:
            # The pickled commit has been removed, but a later one may contain the same shapes.
            rows = {name: row for row, name in enumerate(self.reader.names)}
            self.rows = np.array([rows[name] for name in self.names if name in rows], int)
        row_count = len(self.reader.names)
        has_all_rows = len(self.rows) == len(self.names) and self.rows.max(initial=0) < row_count
        if not has_all_rows or self.reader.compute_fingerprint(self.rows.tolist()) != fingerprint:
            raise StoreError(
                f"{self._label} has changed since this dataset was pickled. A store keeps its old "
                "shapes only while a `Dataset` has them open."
            )


def summarize_names(names: tuple[str, ...]) -> str:
    """The count and a digest of `names`. Saved iterator states contain this text."""
    digest = hashlib.sha256(json.dumps(names).encode()).hexdigest()[:12]
    return f"{len(names)} shapes, names {digest}"


def _take_first_item[Tree](batch: Tree) -> Tree:
    return cast(Tree, jax.tree.map(lambda leaf: np.asarray(leaf[0]), batch))


def verify(path: StrPath | Iterable[StrPath]) -> list[str]:
    """Read all of a `Dataset`'s `path`, and return a message for each corrupt shape.

    Raises:
        StoreError: If it cannot be opened: its manifest is corrupt, or it is unfinished.

    >>> report = jaxvox.precompute("examples/data", "out/store", resolutions=[16])
    >>> jaxvox.verify("out/store")
    []
    """
    reader = open_reader(parse_locations(path))
    return list(filter(None, map_in_parallel(reader.find_corruption, range(len(reader.names)))))
