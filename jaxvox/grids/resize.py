"""Resizing, padding and transposing grids.

NumPy input stays in NumPy, so that files of arbitrary shapes cause no compilation.
"""

import functools
import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from jaxvox.grids import bits, packed
from jaxvox.grids.voxels import PackedVoxels, Voxels, pack
from jaxvox.runtime.ops import Array

# (starts, stops) on one axis: output slab `j` merges the input slabs `starts[j] <= i < stops[j]`.
type Spans = tuple[NDArray[np.int64], NDArray[np.int64]]


def resize_grid(voxels: Voxels, resolution: int) -> PackedVoxels:
    """Centre the grid in a cube, and set each output voxel that overlaps an occupied voxel."""
    while can_halve_grid(voxels.shape, resolution):
        voxels = packed.halve_grid(voxels)
    while is_cube(voxels) and resolution % (2 * voxels.shape[0]) == 0:
        voxels = packed.upsample_grid(pack(voxels))  # Avoids the two transposes of `merge_slabs`.
    if voxels.shape == (resolution,) * voxels.ndim:
        return pack(voxels)
    edges = np.arange(resolution + 1, dtype=np.int64) * max(voxels.shape)
    starts, stops = edges[:-1] // resolution, -(-edges[1:] // resolution)
    margins = [(max(voxels.shape) - length) // 2 for length in voxels.shape]
    return merge_slabs(pack(voxels), [(starts - margin, stops - margin) for margin in margins])


def can_halve_grid(shape: tuple[int, ...], resolution: int) -> bool:
    """Return whether `shape` is a cube that is still a multiple of `resolution` once halved."""
    return len(set(shape)) == 1 and shape[0] % (2 * resolution) == 0


def is_cube(voxels: Voxels) -> bool:
    return len(set(voxels.shape)) == 1


def round_up_resolution(resolution: int) -> int:
    """Round up to a power of two, at least 64. Solidifying is compiled only for those sizes."""
    return max(64, 1 << (resolution - 1).bit_length())


def pad_to_standard_cube(grid: PackedVoxels) -> PackedVoxels:
    """Zero-pad a grid to `round_up_resolution`. No solidify method fills the padding."""
    resolution, words = round_up_resolution(max(grid.shape[-3:])), grid.words
    for axis, size in ((-3, resolution), (-2, resolution), (-1, resolution // 32)):
        words = bits.pad_end(words, axis, size)
    return PackedVoxels(words, resolution)


def crop_grid_like(words: Array, template: PackedVoxels) -> PackedVoxels:
    """Crop `words` to the shape of `template`. This undoes `pad_to_standard_cube(template)`."""
    return PackedVoxels(words[tuple(map(slice, template.words.shape))], template.depth)


def merge_slabs(grid: PackedVoxels, spans: Sequence[Spans]) -> PackedVoxels:
    """OR-reduce the slabs in `spans`, which has an item per axis. Slabs out of bounds are empty."""
    words = grid.words
    for axis, axis_spans in enumerate(spans[:-1]):
        words = _merge_along_axis(words, axis, axis_spans)
    row_count = words.shape[-2]
    words = _merge_along_axis(bits.transpose_bits(words, grid.depth), grid.ndim - 2, spans[-1])
    return PackedVoxels(bits.transpose_bits(words, row_count), len(spans[-1][0]))


def _merge_along_axis(words: Array, axis: int, spans: Spans) -> Array:
    length = words.shape[axis]
    starts, stops = (np.clip(bound, 0, length) for bound in spans)
    words = bits.pad_end(words, axis, length + 1)  # Exhausted spans read this empty slab.
    steps = range(max(1, int((stops - starts).max())))
    indices = (np.where(starts + step < stops, starts + step, length) for step in steps)
    return functools.reduce(operator.or_, (words.take(i, axis, mode="clip") for i in indices))


def permute_axes(grid: PackedVoxels, order: Sequence[int]) -> PackedVoxels:
    """`np.transpose` for packed grids."""
    last = grid.ndim - 1
    if order[-1] == last:
        return PackedVoxels(grid.words.transpose(*order), grid.depth)
    # Move the new packed axis next to the old one, and swap the two by a bit transpose.
    others = [axis for axis in range(last) if axis != order[-1]]
    words = bits.transpose_bits(grid.words.transpose(*others, order[-1], last), grid.depth)
    current_order = [*others, last, order[-1]]
    return PackedVoxels(words.transpose(*map(current_order.index, order)), grid.shape[order[-1]])
