"""Lazy access to the datasets of an HDF5 file, with a check that their data exists."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from jaxvox.errors import ReadError
from jaxvox.formats.arrays import BrokenLink, LazyArray

LOCKED = "locked: another program has it open for writing"
CACHE_BYTES = 2**28
MAX_CHUNK_BYTES = 2**30
_MAX_VIRTUAL_DEPTH = 8


@contextlib.contextmanager
def open_hdf5(path: Path) -> Iterator[dict[str, LazyArray]]:
    import h5py

    with h5py.File(path) as file:
        names: list[str] = []
        file.visit_links(names.append)
        arrays: dict[str, LazyArray] = {}
        for name in names:
            if (item := file.get(name)) is None:
                arrays[name] = BrokenLink(f"{name!r} is a link to missing or locked data")
            elif isinstance(item, h5py.Dataset) and item.shape:
                arrays[name] = _LazyDataset(file, name, item)
        item = None  # A dataset's chunk cache can be set only while it has no open handle.
        yield arrays


class _LazyDataset:
    """A dataset that is opened, validated and given a chunk cache on first access."""

    def __init__(self, file: Any, name: str, dataset: Any) -> None:
        self._file, self._name = file, name
        self.shape, self.dtype = dataset.shape, dataset.dtype
        self.is_external = bool(dataset.is_virtual or dataset.external or dataset.file != file)

    def __getitem__(self, index: Any) -> Any:
        return self._dataset[index]

    @functools.cached_property
    def _dataset(self) -> Any:
        return open_dataset(self._file, self._name, CACHE_BYTES)


def open_dataset(file: Any, name: str, cache_bytes: int) -> Any:
    """Validate and open a dataset, with a chunk cache sized for sequential reads.

    A chunk may span many shapes. Without a cache, it would be decompressed once per shape.
    """
    import h5py

    dataset = file[name]
    _check_dataset_readable(dataset)
    if not dataset.chunks:
        return dataset
    chunk_bytes = math.prod(dataset.chunks) * dataset.dtype.itemsize
    if chunk_bytes > MAX_CHUNK_BYTES:
        raise ReadError(f"a chunk has {chunk_bytes:,} bytes; the limit is {MAX_CHUNK_BYTES:,}")
    has_chunk_per_shape = dataset.chunks[0] == 1 and chunk_bytes <= 2**24
    access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    access.set_chunk_cache(100_003, chunk_bytes if has_chunk_per_shape else cache_bytes, 0.75)
    del dataset
    return h5py.Dataset(h5py.h5d.open(file.id, name.encode(), access), readonly=True)


def create_row_reader(dataset: Any) -> Callable[[Sequence[int]], NDArray[Any]]:
    """Return a thread-safe function that reads and stacks the given rows of `dataset`.

    If each row is one gzip chunk of uint8, ISA-L decompresses it faster and outside h5py's lock.
    """
    row_count, *shape = dataset.shape

    def decompress_row(row: int) -> NDArray[Any]:
        is_raw, data = dataset.id.read_direct_chunk((row, *[0] * len(shape)))
        return np.frombuffer(data if is_raw else isal_zlib.decompress(data), np.uint8).reshape(
            shape
        )

    is_direct = (
        (dataset.dtype, dataset.chunks, dataset.compression) == (np.uint8, (1, *shape), "gzip")
        and dataset.id.get_create_plist().get_nfilters() == 1
        and dataset.id.get_num_chunks() == row_count
    )
    read_row = decompress_row if is_direct else dataset.__getitem__
    return lambda rows: np.stack([read_row(row) for row in rows])


def _check_dataset_readable(dataset: Any, depth: int = 0) -> None:
    """Reject unavailable filters, and missing virtual sources, which HDF5 would read as zeros."""
    import h5py

    settings = dataset.id.get_create_plist()
    for code, *_, label in map(settings.get_filter, range(settings.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            name = label.decode(errors="replace").partition(";")[0] or code
            raise ReadError(f"the dataset needs the HDF5 plugin {name}. Save it with gzip.")
    if not dataset.is_virtual:
        return
    own_path = Path(dataset.file.filename)
    for file_name, name in {(s.file_name, s.dset_name) for s in dataset.virtual_sources()}:
        prefix = f"the virtual dataset needs {name!r} of {file_name}, which is"
        path = own_path if file_name == "." else _find_source(own_path.parent, Path(file_name))
        if not path or depth > _MAX_VIRTUAL_DEPTH:
            raise ReadError(f"{prefix} missing")
        try:
            with h5py.File(path) as source:
                if not isinstance(part := source.get(name), h5py.Dataset):
                    raise ReadError(f"{prefix} missing")
                _check_dataset_readable(part, depth + 1)
        except OSError as error:
            cause = LOCKED if isinstance(error, BlockingIOError) else "corrupt"
            raise ReadError(f"{prefix} {cause}") from error


def _find_source(parent: Path, name: Path) -> Path | None:
    """Find a virtual source in HDF5's search order. An absolute path falls back to its basename."""
    if name.is_absolute():
        return name if name.is_file() else _find_source(parent, Path(name.name))
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(parent))
    directories = [*map(Path, filter(None, prefixes.split(os.pathsep))), parent, Path()]
    return next(filter(Path.is_file, (directory / name for directory in directories)), None)
