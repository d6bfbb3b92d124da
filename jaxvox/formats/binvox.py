"""binvox: a text header, then (value, count) runs with y fastest, then z, then x."""

import io
import math
import re
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
from numpy.typing import NDArray

from jaxvox.errors import ReadError
from jaxvox.formats.content import Content
from jaxvox.grids import bits
from jaxvox.grids.bits import U32
from jaxvox.grids.transforms import Matrix, TransformedGrid, create_affine_matrix
from jaxvox.grids.voxels import MAX_RESOLUTION, PackedVoxels, check_grid_shape
from jaxvox.options import BinvoxDims, ReadOptions

_MAX_HEADER_BYTES = 2**16
MAX_BYTES = 2 * MAX_RESOLUTION**3 + _MAX_HEADER_BYTES  # Worst case: one run per voxel.
_RUNS_PER_BLOCK = 2**20
_SCAN_BLOCK_SIZE = 16  # The prefix XOR runs within blocks, then across them, to save NumPy calls.
_DATA_LINE = re.compile(rb"^[ \t]*data[ \t]*(#[^\n]*)?\r?\n", re.MULTILINE)


def read_binvox(content: Content, options: ReadOptions) -> TransformedGrid:
    """Decode the runs directly to packed bits, with no intermediate dense grid."""
    file = io.BytesIO(content.data)
    fields, data_start = _parse_header(file.read(_MAX_HEADER_BYTES))
    shape = _parse_shape(fields, options.binvox_dims)
    file.seek(data_start)
    grid = _decode_transitions(_iterate_transitions(file, math.prod(shape)), *shape)
    return TransformedGrid(grid, _parse_transform(fields, max(shape)), (1, 0, 2))


def _iterate_transitions(file: IO[bytes], voxel_count: int) -> Iterator[NDArray[np.int32]]:
    """Yield, for each block of runs, the flat voxel indices at which the occupancy changes."""
    position, value = 0, False
    while block := file.read(2 * _RUNS_PER_BLOCK):
        if len(block) % 2 and not block.endswith(b"\n"):  # Editors may append a newline.
            raise ReadError("the file is truncated in the middle of a run")
        # Prepend a zero-length run that carries the last value of the previous block.
        runs = np.frombuffer(bytes([value, 0]) + block, "<u2", len(block) // 2 + 1)
        occupied, ends = runs & 0xFF != 0, (runs >> 8).astype(np.int32).cumsum(dtype=np.int32)
        ends += position
        position, value = int(ends[-1]), bool(occupied[-1])
        if position > voxel_count:
            raise ReadError(f"the runs encode more than the {voxel_count:,} voxels of 'dim'")
        transitions = ends[:-1].compress(occupied[:-1] != occupied[1:])
        # Zero-length runs may follow the last voxel.
        yield transitions[: transitions.searchsorted(np.int32(voxel_count))]
    if position < voxel_count:
        raise ReadError(f"truncated or corrupt runs: found {position:,} of {voxel_count:,} voxels")


def _decode_transitions(
    transitions: Iterable[NDArray[np.int32]], width: int, depth: int, height: int
) -> PackedVoxels:
    """Build the [y, x, z] grid that starts empty and toggles at each of `transitions`.

    Each transition sets one bit, and a prefix XOR along y fills in the rest. The bits end up
    packed along z, as `PackedVoxels` requires, so no bit transpose is needed.
    """
    row_words = bits.count_words(depth)
    words = np.zeros((height, width, row_words), U32)
    for indices in transitions:
        column = indices // height
        x = column // depth
        y, z = indices - column * height, column - x * depth
        offsets, masks = (y * width + x) * row_words + (z >> 5), U32(1) << (z & 31).astype(U32)
        np.bitwise_xor.at(words.ravel(), offsets, masks)
    for slab in range(1, _SCAN_BLOCK_SIZE):
        words[slab::_SCAN_BLOCK_SIZE] ^= words[slab - 1 : -1 : _SCAN_BLOCK_SIZE]
    for slab in range(_SCAN_BLOCK_SIZE, height, _SCAN_BLOCK_SIZE):
        words[slab : slab + _SCAN_BLOCK_SIZE] ^= words[slab - 1]
    if words[-1].any():  # A run that reaches the last y continues at y = 0 of the next column.
        tops = bits.unpack_bools(words[-1], depth)
        words ^= bits.pack_bools(np.logical_xor.accumulate(tops.ravel()).reshape(tops.shape) ^ tops)
    return PackedVoxels(words, depth)


def _parse_header(data: bytes) -> tuple[dict[str, list[str]], int]:
    """Return the header's values by key, and the byte offset of the runs."""
    end = _DATA_LINE.search(data)
    text = data[: end.start() if end else 64].decode("utf-8-sig", "replace").strip()
    if not text.startswith("#binvox"):
        raise ReadError("not a binvox file: the first line must start with '#binvox'")
    if not end:
        raise ReadError("the header has no 'data' line: the file is truncated or corrupt")
    entries = filter(None, (line.partition("#")[0].split() for line in text.splitlines()))
    return {key: values for key, *values in entries}, end.end()


def _parse_shape(fields: dict[str, list[str]], dims: BinvoxDims | None) -> tuple[int, int, int]:
    """Return the grid's size along x, z and y."""
    text = " ".join(fields.get("dim", []))
    if not re.fullmatch(r"[0-9]{1,18} [0-9]{1,18} [0-9]{1,18}", text):
        raise ReadError(f"the header's 'dim' must be three integers, got {text!r}")
    a, b, c = map(int, text.split())
    check_grid_shape((a, b, c))
    if b != c and dims is None:
        raise ReadError(
            f"'dim {a} {b} {c}' is ambiguous: depending on the writer, the [x, y, z] grid is "
            f"{a}×{b}×{c} (--binvox-dims xyz) or {a}×{c}×{b} (--binvox-dims xzy)"
        )
    return (a, c, b) if dims == "xyz" else (a, b, c)


def _parse_transform(fields: dict[str, list[str]], resolution: int) -> Matrix:
    """Return the transform from voxel coordinates to those of the source model."""
    try:
        x, y, z = map(float, fields.get("translate", ["0"] * 3))
        (scale,) = map(float, fields.get("scale", ["1"]))
    except ValueError:
        found = {key: fields.get(key) for key in ("translate", "scale")}
        raise ReadError(f"'translate' must have 3 numbers and 'scale' 1, got {found}") from None
    return create_affine_matrix(scale / resolution, [x, y, z])


def encode_binvox(
    voxels: NDArray[np.bool_], translate: Iterable[float] = (0, 0, 0), scale: float = 1
) -> bytes:
    """Encode (X, Y, Z) `voxels` in a cube with minimum corner `translate` and edge `scale`."""
    flat = voxels.transpose(0, 2, 1).ravel()
    starts = np.flatnonzero(np.r_[True, flat[1:] != flat[:-1]])
    lengths = np.diff(starts, append=flat.size)
    run_counts = -(-lengths // 255)
    counts = np.full(run_counts.sum(), 255)
    counts[run_counts.cumsum() - 1] = lengths - 255 * (run_counts - 1)
    runs = np.stack([np.repeat(flat[starts], run_counts), counts], 1).astype(np.uint8)
    dim, corner = (" ".join(map(str, numbers)) for numbers in (voxels.shape, translate))
    header = f"#binvox 1\ndim {dim}\ntranslate {corner}\nscale {scale}\ndata\n"
    return header.encode() + runs.tobytes()
