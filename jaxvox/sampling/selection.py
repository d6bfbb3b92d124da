"""Selecting the voxels of one level, by position: the bit index in the level's flattened words."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxvox.grids import bits, packed
from jaxvox.grids.bits import U32
from jaxvox.grids.kernels import Kernel, compute_band
from jaxvox.grids.voxels import PackedVoxels
from jaxvox.runtime.ops import Array, cond_or_select, fusion_barrier
from jaxvox.sampling import random
from jaxvox.sampling.keys import Purpose, derive_stream_seed
from jaxvox.sampling.recipe import Recipe
from jaxvox.sampling.samples import Strategy

# Positions (budget,) uint32, strategy () int8, and num_structured () int32.
type Selection = tuple[jax.Array, jax.Array, jax.Array]


def select_voxels(key: Array, grid: PackedVoxels, recipe: Recipe, kernel: Kernel) -> Selection:
    """Select the band if it fits the budget, else by `recipe.overflow`; then fill at random."""
    resolution, budget = grid.depth, recipe.budgets[grid.depth]
    if budget == resolution**grid.ndim:
        return _to_selection(_create_lattice(grid, step=1), Strategy.ALL, budget)

    capacity = budget if recipe.exact_fit else budget - 1
    band = _find_widest_band(grid, recipe, capacity, kernel)
    band_size = bits.count_members(band)
    fill_seed = derive_stream_seed(key, resolution, Purpose.FILL)
    fill_rows = functools.partial(_append_random_rows, fill_seed, grid, budget)

    def select_bitset(words: jax.Array, size: jax.Array, strategy: ArrayLike) -> Selection:
        rows = fill_rows(bits.list_members(words, budget), words, size)
        return _to_selection(rows, strategy, size)

    def select_fallback() -> Selection:
        if math.ceil(resolution / 2) ** grid.ndim > budget:
            return _to_selection(fill_rows(jnp.zeros(0, U32), None, 0), Strategy.RANDOM, 0)
        rows = _create_lattice(grid, step=2)
        if recipe.overflow == "cells":
            rows = _find_first_occupied_voxels(grid, rows)
        if (size := len(rows)) < budget:
            rows = fill_rows(rows, bits.pack_members(rows, band.size), size)
        return _to_selection(rows, Strategy.LATTICE, size)

    fits = band_size <= capacity
    if recipe.overflow != "subset":
        select_band = functools.partial(select_bitset, band, band_size, Strategy.BAND)
        return cond_or_select(fits, select_band, select_fallback)
    subset_size = max(1, int(budget * recipe.subset_share))
    seed = derive_stream_seed(key, resolution, Purpose.BAND_SUBSET)

    def draw_subset() -> jax.Array:
        ranks = random.draw_rank_set(seed, band_size, subset_size, resolution**grid.ndim)
        return bits.select_by_rank(band, ranks)

    strategy = jnp.where(fits, np.int8(Strategy.BAND), np.int8(Strategy.BAND_SUBSET))
    selected = cond_or_select(fits, lambda: band, draw_subset)
    return select_bitset(selected, jnp.where(fits, band_size, subset_size), strategy)


def _append_random_rows(
    seed: jax.Array,
    grid: PackedVoxels,
    budget: int,
    rows: jax.Array,
    excluded: jax.Array | None,
    size: jax.Array | int,
) -> jax.Array:
    """Extend `rows[:size]` to (budget,) with random positions outside the bitset `excluded`."""
    depth, voxel_count, row_stride = grid.depth, math.prod(grid.shape), _get_strides(grid)[-2]
    width = random.get_permutation_width(voxel_count)
    permutation = random.create_permutation(seed, width, random.count_rounds(width))
    end = 32 * grid.words.size

    def get_candidates(counters: jax.Array) -> jax.Array:
        index = permutation(counters)
        return index if depth == row_stride else index + index // depth * (row_stride - depth)

    def is_available(positions: jax.Array) -> jax.Array:
        if excluded is None:
            return positions < end
        return (positions < end) & ~bits.has_members(excluded, jnp.minimum(positions, end - 1))

    if excluded is None and voxel_count == 2**width:
        return get_candidates(lax.iota(U32, budget))
    if len(rows) < budget:
        rows = jnp.zeros_like(seed, shape=budget).at[: len(rows)].set(rows)
    return random.append_accepted_rows(
        rows, jnp.full_like(seed[0], size), get_candidates, is_available
    )


def _to_selection(positions: jax.Array, strategy: ArrayLike, size: ArrayLike) -> Selection:
    return positions, jnp.asarray(strategy, np.int8), jnp.asarray(size, np.int32)


def _find_widest_band(grid: PackedVoxels, recipe: Recipe, limit: int, kernel: Kernel) -> jax.Array:
    """Return the words of the widest allowed band of at most `limit` voxels, else the narrowest."""

    def try_radius(radius: int) -> jax.Array:
        band = jnp.asarray(compute_band(grid, radius, kernel).words)
        if recipe.clear_walls:
            band &= packed.create_box(grid.shape, margin=radius)
        if recipe.min_radius in (None, radius):
            return band
        fits = bits.count_members(band) <= limit
        return cond_or_select(fits, lambda: band, lambda: try_radius(radius - 1))

    return try_radius(recipe.radius)


def _get_strides(grid: PackedVoxels) -> tuple[int, ...]:
    """Return the stride of each axis, in bits."""
    row_stride = 32 * grid.words.shape[-1]
    return (grid.depth * row_stride, row_stride, 1)[-grid.ndim :]


def unravel_positions(positions: jax.Array, grid: PackedVoxels) -> jax.Array:
    """Convert positions (N,) to coordinates (N, ndim)."""
    strides = np.array(_get_strides(grid), U32)
    if grid.depth.bit_count() > 1:
        extents = np.array([*grid.shape[:-1], strides[-2]], U32)
        return jnp.stack([positions // n % m for n, m in zip(strides, extents, strict=True)], 1)
    # XLA interleaves the columns in vector registers only when they are one expression.
    return positions[:, None] >> np.log2(strides).astype(U32)[None] & U32(grid.depth - 1)


def _create_lattice(grid: PackedVoxels, step: int) -> jax.Array:
    """List in C order the positions of the voxels whose coordinates are all multiples of `step`."""
    shape = (math.ceil(grid.depth / step),) * grid.ndim
    positions = jnp.zeros(shape, U32)
    for axis, stride in enumerate(_get_strides(grid)):
        positions += lax.broadcasted_iota(U32, shape, axis) * (step * stride)
    return fusion_barrier(positions.ravel())


def _find_first_occupied_voxels(grid: PackedVoxels, corners: jax.Array) -> jax.Array:
    """Find each 2×2×2 cell's first occupied voxel, x varying fastest, or else its corner."""
    result, is_last = corners, unravel_positions(corners, grid) == grid.depth - 1
    for reversed_offset in itertools.product((1, 0), repeat=grid.ndim):
        offset = np.array(reversed_offset[::-1], U32)
        exists = ~(is_last & (offset > 0)[None]).any(1)
        voxel = jnp.where(exists, corners + U32(offset @ _get_strides(grid)), corners)
        result = jnp.where(exists & bits.has_members(jnp.asarray(grid.words), voxel), voxel, result)
    return result
