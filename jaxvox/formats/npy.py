"""NumPy's .npy and .npz files, read lazily and without unpickling."""

import contextlib
import functools
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from jaxvox.errors import ReadError
from jaxvox.formats.arrays import UNNAMED, LazyArray

_MAX_HEADER_BYTES = 10_000
_MAX_READ_BYTES = 2**30


def open_npy(path: Path) -> contextlib.AbstractContextManager[dict[str, LazyArray]]:
    return contextlib.nullcontext({UNNAMED: _MappedArray(path)})


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[dict[str, LazyArray]]:
    with zipfile.ZipFile(path) as archive, contextlib.ExitStack() as stack:
        yield {
            name.removesuffix(".npy"): _ZippedArray(functools.partial(archive.open, name), stack)
            for name in archive.namelist()
            if name.endswith(".npy")
        }


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    is_version_1 = npy.read_magic(file) == (1, 0)
    # NumPy reads the entire header before it checks the length.
    start = file.tell()
    size = int.from_bytes(file.read(2 if is_version_1 else 4), "little")
    if size > _MAX_HEADER_BYTES:
        raise ReadError(f"an array's header has {size:,} bytes; the limit is {_MAX_HEADER_BYTES:,}")
    file.seek(start)
    return npy.read_array_header_1_0(file) if is_version_1 else npy.read_array_header_2_0(file)


class _MappedArray:
    """A .npy file, remapped for each read so that its pages do not stay resident.

    With one mapping from `np.load(mmap_mode="r")`, resident memory grows to the size of the file.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            self.shape, self._is_fortran, self.dtype = _read_header(file)
            self._data_offset = file.tell()
        if self.dtype.hasobject:
            raise ReadError("the file holds pickled Python objects, which jaxvox never loads")
        expected_size = self._data_offset + math.prod(self.shape) * self.dtype.itemsize
        if (missing := expected_size - path.stat().st_size) > 0:
            raise ReadError(f"the file is truncated: {missing:,} bytes are missing")

    def __getitem__(self, index: Any) -> Any:
        order: Any = "F" if self._is_fortran else "C"
        with self._path.open("rb") as file:
            mapping = np.memmap(file, self.dtype, "r", self._data_offset, self.shape, order)
        return np.asarray(mapping)[index]


class _ZippedArray:
    """A member of a .npz file. Reads that move forward along its first axis are streamed."""

    def __init__(self, open_member: Callable[[], IO[bytes]], stack: contextlib.ExitStack) -> None:
        self._open_member = open_member
        self._file = stack.enter_context(open_member())
        self.shape, self._is_fortran, self.dtype = _read_header(self._file)
        self._data_offset = self._file.tell()
        self._cached_rows = range(0)
        self._cache: Any = None

    def __getitem__(self, index: Any) -> Any:
        first, *rest = index
        all_rows = range(self.shape[0])
        requested = all_rows[first] if isinstance(first, slice) else range(first, first + 1)
        if requested[0] not in self._cached_rows or requested[-1] not in self._cached_rows:
            rows = all_rows if self._is_fortran else requested
            self._cached_rows, self._cache = rows, self._read_rows(rows)
        array = self._cache[requested.start - self._cached_rows.start :][: len(requested)]
        return array[slice(None) if isinstance(first, slice) else 0, *rest]

    def _read_verified_bytes(self, size: int) -> bytes | None:
        """Return the member's first `size` bytes, or None if its CRC-32 does not match.

        `zipfile` compares the CRC only on a handle that reaches the end without a seek.
        """
        try:
            with self._open_member() as file:
                data = file.read(size)
                while file.read(2**22):
                    pass
        except (zipfile.BadZipFile, zlib.error, EOFError):
            return None
        return data

    @functools.cached_property
    def _is_valid(self) -> bool:
        return self._read_verified_bytes(0) is not None

    def _read_rows(self, rows: range) -> Any:
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        if (size := len(rows) * row_bytes) > _MAX_READ_BYTES:
            raise ReadError(f"one read would unzip {size:,} bytes, over 1 GiB. Save it as .npy.")
        data, offset = None, 0
        if len(rows) == self.shape[0]:
            data, offset = self._read_verified_bytes(self._data_offset + size), self._data_offset
        elif self._is_valid:
            self._file.seek(self._data_offset + rows.start * row_bytes)
            data = self._file.read(size)
        if data is None:
            raise ReadError("the file is corrupt: its CRC-32 checksum does not match")
        flat = np.frombuffer(data, self.dtype, offset=offset)
        return flat.reshape(len(rows), *self.shape[1:], order="F" if self._is_fortran else "C")
