"""Moving each point from its cell to a voxel of a finer grid, as IM-NET's 2019 data does."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxvox.grids import bits
from jaxvox.grids.bits import U32
from jaxvox.grids.voxels import PackedVoxels
from jaxvox.runtime.ops import fusion_barrier, gather
from jaxvox.sampling import random

# From this cell size up, one pass over the grid is faster than gathering the cells' rows.
_MIN_FACTOR_FOR_GRID_PASS = 16


def draw_cell_points(
    seed: jax.Array, cells: jax.Array, values: jax.Array, fine: PackedVoxels, factor: int
) -> jax.Array:
    """In each cell, draw uniformly a voxel of `fine` that has the cell's value. Returns (N, ndim).

    It draws the voxel's rank within the cell, then locates its slab, row and bit.

    Args:
        cells: (N, ndim) uint32 coordinates in the coarse grid.
        values: (N,) bool.
        factor: The cell size: a power of two up to 32, so that a cell's row lies in one word.
    """
    words = jnp.asarray(fine.words)
    corner = [cells[:, axis] * factor for axis in range(fine.ndim)]
    word_strides = [int(np.prod(words.shape[axis + 1 :])) for axis in range(fine.ndim - 1)]
    word_index = corner[-1] >> 5
    for start, stride in zip(corner, word_strides, strict=False):
        word_index += start * stride
    shift, flip_mask = corner[-1] & 31, jnp.where(values, U32(0), ~U32(0))
    word_index, shift, flip_mask = fusion_barrier((word_index, shift, flip_mask))

    def gather_matches(rows: jax.Array) -> jax.Array:
        row_words = gather(words.ravel(), rows.ravel()).reshape(rows.shape)
        matches: jax.Array = (row_words ^ flip_mask[None]) >> shift[None]
        return jnp.bitwise_and(matches, U32(2**factor - 1))

    rank = random.generate_words(seed, lax.iota(U32, len(cells)))
    offsets = np.arange(factor, dtype=U32)
    for axis, stride in enumerate(word_strides):
        word_offsets = offsets * stride
        if axis == 0 and fine.ndim == 3 and factor >= _MIN_FACTOR_FOR_GRID_PASS:
            counts = _count_bits_by_slab(fine, factor, corner[0][None] + offsets[:, None], cells)
            counts = fusion_barrier(jnp.where(values[None], counts, factor**2 - counts))
        else:
            for inner_stride in word_strides[axis + 1 :]:
                word_offsets = (word_offsets[:, None] + offsets * inner_stride).ravel()
            matches = lax.population_count(gather_matches(word_index[None] + word_offsets[:, None]))
            counts = fusion_barrier(matches.reshape(factor, -1, len(cells)).sum(1, dtype=U32))
        if axis == 0:
            rank %= counts.sum(0, dtype=U32)
        step, rank = fusion_barrier(_locate_rank(counts, rank))
        corner[axis] += step
        word_index += step * stride
    corner[-1] += bits.find_nth_set_bit(gather_matches(word_index[None])[0], rank)
    return jnp.stack(fusion_barrier(corner), 1)


def _count_bits_by_slab(
    fine: PackedVoxels, factor: int, slabs: jax.Array, cells: jax.Array
) -> jax.Array:
    """Count the occupied voxels of `cells` (N, 3) in each of their x slices `slabs` (factor, N)."""
    words, mask = jnp.asarray(fine.words), U32(2**factor - 1)
    # Each cell in a word is counted in its own `factor`-bit lane.
    lanes = sum(lax.population_count(words >> bit & mask) << bit for bit in range(0, 32, factor))
    rows = fusion_barrier(jnp.asarray(lanes)).reshape(-1, factor, words.shape[-1])
    sums = fusion_barrier(sum(rows[:, row] for row in range(factor)))
    z, row_indices = cells[:, 2] * factor, slabs * (fine.depth // factor) + cells[None, :, 1]
    word_indices = row_indices * words.shape[-1] + (z >> 5)[None]
    counts = gather(jnp.ravel(sums), fusion_barrier(word_indices)) >> (z & 31)[None]
    return jnp.bitwise_and(counts, mask)


def _locate_rank(counts: jax.Array, rank: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Given group sizes `counts` (G, N), find the group of `rank` (N,) and its rank within it."""
    group = stop = start = jnp.zeros_like(rank)
    for index in range(len(counts)):
        stop += counts[index]
        group, start = group + (stop <= rank).astype(U32), jnp.where(stop <= rank, stop, start)
    return group, rank - start
