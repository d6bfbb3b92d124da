"""The numeric arrays of a MATLAB file: version 5 to 7 with a built-in parser, and 7.3 as HDF5.

`scipy.io.loadmat` is not used: a corrupt type tag crashes the whole process in it, and some files
of the HSP set are corrupt.
"""

import contextlib
import math
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxvox.errors import ReadError
from jaxvox.formats.arrays import BrokenLink, LazyArray, has_external_data
from jaxvox.formats.hdf5 import open_hdf5

MAX_BYTES = 2**30 + 2**20

_CHUNK_BYTES = 2**14  # A chunk inflates to at most 16 MB.
_MATRIX, _COMPRESSED = 14, 15
_NUMERIC_CLASSES = range(6, 16)
_COMPLEX_FLAG = 0x800
_INTEGER_DTYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 12: "i8", 13: "u8"}
_DTYPES = {**_INTEGER_DTYPES, 7: "f4", 9: "f8"}
_CORRUPT = "the MATLAB file is truncated or corrupt"
_TOO_LARGE = "the data exceeds 1 GiB, the limit for MATLAB v5 files. Save it with -v7.3."


@contextlib.contextmanager
def open_mat73(path: Path) -> Iterator[dict[str, LazyArray]]:
    with open_hdf5(path) as arrays:
        yield {
            name: array if isinstance(array, BrokenLink) else _TransposedArray(array)
            for name, array in arrays.items()
        }


def is_version_5(path: Path) -> bool:
    """Whether `path` is a .mat file that is not HDF5, and so cannot be read in parts."""
    if path.suffix.lower() != ".mat":
        return False
    with path.open("rb") as file:
        if file.read(516)[512:] == b"\x89HDF":
            return False
    if path.stat().st_size > MAX_BYTES:
        raise ReadError(_TOO_LARGE)
    return True


class _TransposedArray:
    """An HDF5 dataset with its axes reversed, as MATLAB presents it."""

    def __init__(self, array: LazyArray) -> None:
        self._array, self.shape, self.dtype = array, array.shape[::-1], array.dtype
        self.is_external = has_external_data(array)

    def __getitem__(self, index: Any) -> Any:
        return self._array[index[::-1]].T


def read_variables(data: bytes) -> dict[str, NDArray[Any]]:
    """Return the real numeric arrays by name, in their stored dtype."""
    byte_order = {b"IM": "<", b"MI": ">"}.get(data[126:128])
    if byte_order is None:
        raise ReadError("not a MATLAB file of version 5 to 7.3")
    variables, capacity = {}, MAX_BYTES
    try:
        for data_type, body in _iterate_elements(memoryview(data)[128:], byte_order):
            if data_type == _COMPRESSED:
                inflated = _inflate_element(body, byte_order, capacity)
                capacity -= len(inflated)
                data_type, body = next(_iterate_elements(inflated, byte_order))
            if data_type != _MATRIX:
                raise ReadError(_CORRUPT)
            variables.update(_parse_variable(body, byte_order))
    except (zlib.error, struct.error, StopIteration, KeyError) as error:
        raise ReadError(_CORRUPT) from error
    return variables


def _inflate_element(body: memoryview, byte_order: str, capacity: int) -> memoryview:
    """Decompress an element, after checking the size in its tag against `capacity`."""
    tag = zlib.decompressobj().decompress(body[:4096], 8)
    data_type, size = struct.unpack(byte_order + "II", tag)
    if data_type != _MATRIX:
        raise ReadError(_CORRUPT)
    if size > capacity:
        raise ReadError(_TOO_LARGE)
    stream, inflated = zlib.decompressobj(), np.empty(size + 16, np.uint8).data
    filled = 0
    # Decompress in chunks, since a single call would hold the output in memory twice.
    for start in range(0, len(body), _CHUNK_BYTES):
        chunk = stream.decompress(body[start : start + _CHUNK_BYTES])
        if filled + len(chunk) > len(inflated):
            raise ReadError(_CORRUPT)
        inflated[filled : (filled := filled + len(chunk))] = chunk
    if not stream.eof:
        raise ReadError(_CORRUPT)
    return inflated[:filled]


def _iterate_elements(content: memoryview, byte_order: str) -> Iterator[tuple[int, memoryview]]:
    """Yield (data type, body) pairs. A body of up to 4 bytes may be packed into its 8-byte tag."""
    while content:
        data_type, size = struct.unpack_from(byte_order + "II", content)
        if data_type >> 16:
            data_type, size, start, end = data_type & 0xFFFF, data_type >> 16, 4, 8
        else:
            start, end = 8, 8 + size + (0 if data_type == _COMPRESSED else -size % 8)
        if start + size > min(end, len(content)):
            raise ReadError(_CORRUPT)
        yield data_type, content[start : start + size]
        content = content[end:]


def _parse_variable(body: memoryview, byte_order: str) -> dict[str, NDArray[Any]]:
    parts = _iterate_elements(body, byte_order)
    (flags,) = struct.unpack_from(byte_order + "I", next(parts)[1])
    if flags & 0xFF not in _NUMERIC_CLASSES or flags & _COMPLEX_FLAG:
        return {}
    dims, name, (data_type, data) = next(parts)[1], next(parts)[1], next(parts)
    shape = struct.unpack(f"{byte_order}{len(dims) // 4}I", dims)
    dtype = np.dtype(byte_order + _DTYPES[data_type])
    if math.prod(shape) * dtype.itemsize != len(data):
        raise ReadError(_CORRUPT)
    return {bytes(name).decode("latin-1"): np.frombuffer(data, dtype).reshape(shape, order="F")}
