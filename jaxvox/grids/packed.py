"""The packed kernel: pooling and window reductions at 32 voxels per word."""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxvox.grids import bits
from jaxvox.grids.bits import U32
from jaxvox.grids.voxels import PackedVoxels, Voxels, pack
from jaxvox.runtime.ops import Array, fusion_barrier, get_namespace

type BinaryOp = Callable[[jax.Array, jax.Array], jax.Array]

# Larger windows take several passes, which keeps the compiled code small.
_MAX_RADIUS_PER_PASS = 3


def halve_grid(voxels: Voxels) -> PackedVoxels:
    """Max-pool by 2 a grid whose axis lengths are even. NumPy input stays in NumPy."""
    if isinstance(voxels, jax.Array) and voxels.shape[-1] % 256 == 0:
        # Pool long rows of bools and do the first packing stage in a single pass over them.
        even, odd = (bits.to_unit_bytes(_pool_blocks(voxels, z, 4)) for z in (0, 2))
        halved = bits.pack_bytes(fusion_barrier(even | odd << 1), 2)
        return PackedVoxels(fusion_barrier(halved), voxels.shape[-1] // 2)
    words = pack(voxels).words
    if words.ndim == 3:
        words = words[0::2] | words[1::2]
    words = fusion_barrier(bits.pool_bit_pairs(words))
    # Pool rows last, as the halves of a double-length row: XLA gathers strided short rows.
    *outer_shape, _, width = words.shape
    pairs = words.reshape(-1, 2 * width)
    words = fusion_barrier(pairs[:, :width] | pairs[:, width:]).reshape(*outer_shape, -1, width)
    return PackedVoxels(words, voxels.shape[-1] // 2)


def halve_bools(voxels: Array) -> Array:
    """`halve_grid` from bools to bools. Packing in between would take longer than the pooling."""
    return fusion_barrier(_pool_blocks(voxels, 0, 2))


def _pool_blocks(voxels: Array, start: int, step: int) -> Array:
    """OR-reduce the blocks of size 2 that begin at `start`, `start + step`, ... of each row."""

    def pool_outer_axes(array: Array) -> Array:
        for axis in range(array.ndim - 1):
            outer = (slice(None),) * axis
            array = array[*outer, 0::2] | array[*outer, 1::2]
        return array

    first, second = (pool_outer_axes(voxels[..., z::step]) for z in (start, start + 1))
    return first | second


def upsample_grid(grid: PackedVoxels) -> PackedVoxels:
    """Repeat each voxel twice along every axis. NumPy input stays in NumPy."""
    words = fusion_barrier(bits.duplicate_bits(grid.words)[..., : bits.count_words(2 * grid.depth)])
    for axis in reversed(range(grid.ndim - 1)):
        words = words.repeat(2, axis)
    return PackedVoxels(words, 2 * grid.depth)


def fill_bounding_box(grid: PackedVoxels) -> jax.Array:
    """Return the words of the filled bounding box of a 3D grid's occupied voxels."""

    def fill_span(mask: Array) -> jax.Array:
        index = jnp.arange(len(mask))
        return (index >= mask.argmax()) & (index[::-1] >= mask[::-1].argmax()) & mask.any()

    slabs = jnp.asarray(grid.words).reshape(len(grid.words), -1)
    rows = lax.reduce_or(slabs, [0]).reshape(grid.words.shape[1:])
    x_mask, y_mask = slabs.max(1) != 0, rows.max(1) != 0
    z_mask = bits.unpack_bools(lax.reduce_or(rows, [0]), grid.depth)
    return _pack_outer_product(*map(fill_span, (x_mask, y_mask, z_mask)))


def create_box(shape: tuple[int, ...], margin: int = 0) -> jax.Array:
    """Return the words of a grid that is full except within `margin` voxels of its boundary."""
    return _pack_outer_product(*(np.minimum(i, i[::-1]) >= margin for i in map(np.arange, shape)))


def _pack_outer_product(*masks: Array) -> jax.Array:
    """Return the words of the outer product of `masks`, one bool vector per axis."""
    words = jnp.asarray(bits.pack_bools(masks[-1]))
    for mask in masks[-2::-1]:
        words = jnp.where(mask.reshape(-1, *[1] * words.ndim), words[None], U32(0))
    return words


def reduce_window(grid: PackedVoxels, op: BinaryOp, before: int, after: int) -> PackedVoxels:
    """Reduce by `op` the window of offsets `-before` to `after` on every axis, at each voxel.

    Voxels outside the grid are empty. OR dilates and AND erodes. NumPy input stays in NumPy.
    """
    words, row = grid.words, bits.pack_bools(np.ones((1,) * (grid.ndim - 1) + (grid.depth,), bool))
    while before or after:
        low, high = min(before, _MAX_RADIUS_PER_PASS), min(after, _MAX_RADIUS_PER_PASS)
        words = _reduce_small_window(words, op, low, high)
        before, after = before - low, after - high
    return PackedVoxels(words & row if grid.depth % 32 else words, grid.depth)


def erode_grid(grid: PackedVoxels) -> PackedVoxels:
    """Keep the voxels whose 26 neighbours are all occupied."""
    return reduce_window(grid, operator.and_, 1, 1)


def dilate_grid(grid: PackedVoxels) -> PackedVoxels:
    """Add the 26 neighbours of each occupied voxel."""
    return reduce_window(grid, operator.or_, 1, 1)


def _reduce_small_window(words: Array, op: BinaryOp, before: int, after: int) -> Array:
    """Run one pass of `reduce_window`. Each slab is flattened, so that the loops vectorize."""
    *_, height, width = words.shape
    size, taps = height * width, range(before + after + 1)
    slabs = words.reshape(-1, size)
    slab_count, x_padding = len(slabs), (before, after) if words.ndim == 3 else (0, 0)
    padding = x_padding, (before * width + 1, after * width + 1)
    slabs = fusion_barrier(get_namespace(slabs).pad(slabs, padding))
    if words.ndim == 3:
        slabs = fusion_barrier(functools.reduce(op, (slabs[tap:][:slab_count] for tap in taps)))
    row_taps = (slabs[:, tap * width :][:, : size + 2] for tap in taps)
    slabs = fusion_barrier(functools.reduce(op, row_taps))

    column = np.arange(size)[None] % width
    current = slabs[:, 1:-1]
    previous = slabs[:, :-2] & np.where(column > 0, ~U32(0), U32(0))
    following = slabs[:, 2:] & np.where(column < width - 1, ~U32(0), U32(0))
    shifted = [current << step | previous >> 32 - step for step in range(1, before + 1)]
    shifted += [current >> step | following << 32 - step for step in range(1, after + 1)]
    reduced: Array = fusion_barrier(functools.reduce(op, shifted, current))
    return reduced.reshape(words.shape)


def compute_band(voxels: Voxels, radius: int) -> PackedVoxels:
    """Find the voxels whose window contains both an occupied and an empty voxel."""
    grid = pack(voxels)
    dilated = reduce_window(grid, operator.or_, radius, radius)
    eroded = reduce_window(grid, operator.and_, radius, radius)
    return PackedVoxels(fusion_barrier(dilated.words ^ eroded.words), grid.depth)
