"""Sampling points on the boundary of a voxel solid."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from jaxvox.fields.surface import MAX_SURFACE_POINTS, SURFACE_POINTS, Surface
from jaxvox.fields.voxel_tree import VoxelGeometry
from jaxvox.grids import bits
from jaxvox.grids.bits import U32
from jaxvox.grids.kernels import pack_host_voxels
from jaxvox.grids.resize import resize_grid
from jaxvox.grids.voxels import MARGIN, PackedVoxels, Voxels, add_margin, validate_grid
from jaxvox.runtime.ops import (
    Array,
    cast_varying_like,
    exclusive_cumsum,
    fusion_barrier,
    gather,
    loop_vmap_on_cpu,
)
from jaxvox.runtime.platform import platform_jit
from jaxvox.sampling import random
from jaxvox.sampling.keys import Purpose, derive_stream_seed, get_key_data
from jaxvox.validation import validate_int


def sample_surface(key: Array, voxels: Voxels, num_points: int = SURFACE_POINTS) -> Surface:
    """Sample points on the faces between a grid's occupied and empty voxels.

    Args:
        key: A JAX key, such as `shape_key(seed, name)`.
        voxels: A solid, indexed [x, y, z]: bool, integer or packed. It is centred in a cube.

    Returns:
        A `Surface` of (num_points, 3) points.

    >>> surface = jaxvox.sample_surface(jax.random.key(0), np.ones((8, 8, 8), bool), 100)
    >>> float(abs(surface.points).max(1).min()), surface.normals.shape
    (0.5, (100, 3))
    """
    grid = pack_host_voxels(validate_grid(voxels, 3))
    size = validate_int("num_points", num_points, 1, MAX_SURFACE_POINTS)
    return _sample_surface(get_key_data(key), grid, size)


@platform_jit("size")
def _sample_surface(key: Array, voxels: Voxels, size: int) -> Surface:
    @loop_vmap_on_cpu
    def sample_points(key: Array, grid: PackedVoxels) -> tuple[jax.Array, jax.Array]:
        seed = derive_stream_seed(key, 0, Purpose.SURFACE)
        random_rank, *offsets = fusion_barrier(
            [random.generate_words(seed, 3 * lax.iota(U32, size) + i) for i in range(3)]
        )
        solid = add_margin(grid)
        faces = find_boundary_faces(solid, solid)
        total = bits.count_members(faces)
        word, bit = _find_set_bits(faces.ravel(), random_rank % jnp.maximum(total, 1))
        axis, *corner = jnp.unravel_index(word.astype(np.int32), faces.shape)
        corner[2] = 32 * corner[2] + bit.astype(np.int32)
        is_solid_above = gather(jnp.ravel(solid), word % solid.size) >> bit & 1 != 0

        u, v = map(random.to_unit_interval, offsets)
        on_face = [jnp.where(axis == i, 0, jnp.where(axis == (i + 1) % 3, u, v)) for i in range(3)]
        coordinates = [(corner[i] - MARGIN[i]).astype(np.float32) + on_face[i] for i in range(3)]
        outward = jnp.where(is_solid_above, np.float32(-1), np.float32(1))
        points = jnp.stack(fusion_barrier([x / grid.depth - 0.5 for x in coordinates]), 1)
        normals = jnp.stack(fusion_barrier([jnp.where(axis == i, outward, 0) for i in range(3)]), 1)
        return jnp.where(total > 0, points, 0), jnp.where(total > 0, normals, 0)

    grid = resize_grid(voxels, max(voxels.shape))
    return Surface(
        *sample_points(*cast_varying_like((key, grid), (key, grid))), grid, VoxelGeometry()
    )


def find_boundary_faces(solid: Array, subset: Array) -> jax.Array:
    """Return (3, *solid.shape) bitsets of the voxels whose low face on each axis is exposed.

    Such a face separates a voxel of `subset` from one outside `solid`. Both grids have a margin.
    """

    def shift_grid(words: jax.Array, axis: int) -> jax.Array:
        rolled = jnp.roll(words, np.prod(solid.shape[axis + 1 :], dtype=int))
        return rolled if axis < 2 else words << 1 | rolled >> 31

    inside, selected = jnp.ravel(solid), jnp.ravel(subset)
    faces = [
        fusion_barrier(selected & ~shift_grid(inside, axis) | shift_grid(selected, axis) & ~inside)
        for axis in range(3)
    ]
    return jnp.stack(faces).reshape(3, *solid.shape)


def _find_set_bits(words: jax.Array, ranks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the word index and bit index of the set bits with these `ranks`, by binary search."""
    starts = exclusive_cumsum(lax.population_count(words))

    def refine_index(word: jax.Array, step: jax.Array) -> tuple[jax.Array, None]:
        candidate = fusion_barrier(jnp.minimum(word + step, words.size - 1))
        return jnp.where(gather(starts, candidate) <= ranks, candidate, word), None

    steps = 1 << lax.iota(U32, words.size.bit_length())[::-1]
    word = lax.scan(refine_index, cast_varying_like(jnp.zeros_like(ranks), words), steps)[0]
    bit = bits.find_nth_set_bit(gather(words, word), ranks - gather(starts, word))
    return word, fusion_barrier(bit)


def triangulate_boundary(solid: PackedVoxels, subset: PackedVoxels) -> NDArray[np.float64]:
    """Return the faces between `subset` and the outside of `solid`, as (3, 3, F) outward triangles.

    They are in voxel coordinates. Faces in a row are merged into one rectangle.
    """
    occupied = np.asarray(add_margin(solid))
    bitsets = np.asarray(_find_padded_boundary_faces(occupied, add_margin(subset)))
    words = np.flatnonzero(bitsets)
    rows, bit = np.nonzero(bits.unpack_bools(bitsets.ravel()[words, None], 32))
    axis, x, y, word = np.unravel_index(words[rows], bitsets.shape)
    low, is_negative = np.stack([x, y, 32 * word + bit]), occupied[x, y, word] >> bit & 1 != 0
    # Rows run along the next axis, which comes last in this order.
    normal, across, along = (low[(axis + shift) % 3, np.arange(len(axis))] for shift in (0, 2, 1))
    keys = (2 * axis + is_negative) << 48 | normal << 32 | across << 16 | along
    order = np.argsort(keys)
    starts = np.flatnonzero(np.diff(keys.take(order), prepend=-2) != 1)
    firsts, lengths = order.take(starts), np.diff(starts, append=len(order))
    low, axis, is_negative = (
        low[:, firsts] - np.array(MARGIN)[:, None],
        axis[firsts],
        is_negative[firsts],
    )
    u, v = np.eye(3)[:, axis - 2] * lengths, np.eye(3)[:, axis - 1]
    u, v = np.where(is_negative, v, u), np.where(is_negative, u, v)
    return np.concatenate([[low, low + u, low + u + v], [low, low + u + v, low + v]], 2)


_find_padded_boundary_faces = platform_jit()(find_boundary_faces)
