"""Signed distances at the voxel centres of a grid."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import ArrayLike

from jaxvox.fields.distance import compute_distances
from jaxvox.fields.surface import Surface, check_surface
from jaxvox.grids.voxels import MAX_RESOLUTION
from jaxvox.runtime.platform import is_tracing
from jaxvox.validation import validate_int

_POINTS_PER_QUERY = 2**21


def compute_sdf_grid(surface: Surface, resolution: int, *, offset: ArrayLike = 0.0) -> jax.Array:
    """The signed distances at the voxel centres of the cube from -0.5 to 0.5, minus `offset`.

    Args:
        surface: One shape's `Surface`.
        resolution: The edge length of the grid, in voxels. Static.
        offset: Thickens the shape by this distance. A part that is thinner than a voxel can fall
            between the centres; with `offset=1 / resolution`, none does.

    Returns:
        (resolution,) * 3 float32, indexed [x, y, z].

    >>> cube = jaxvox.sample_surface(jax.random.key(0), np.ones((8, 8, 8), bool))
    >>> [round(float(d), 3) for d in jaxvox.compute_sdf_grid(cube, 4)[1, 1]]
    [-0.125, -0.375, -0.375, -0.125]
    """
    check_surface(surface)
    size = validate_int("resolution", resolution, 1, MAX_RESOLUTION)
    ticks = ((np.arange(size) + 0.5) / size - 0.5).astype(np.float32)
    block_count = -(-size // max(_POINTS_PER_QUERY // size**2, 1))
    blocks = np.resize(ticks, (block_count, -(-size // block_count)))

    def query_block(xs: jax.Array) -> jax.Array:
        return compute_distances(surface, _list_points(xs, ticks))

    if is_tracing():
        distances = lax.map(query_block, blocks)
    else:  # Each direct call uses every core of a CPU.
        distances = jnp.stack([*map(query_block, jnp.asarray(blocks))])
    return jnp.subtract(distances.reshape(-1, size, size)[:size], jnp.asarray(offset, np.float32))


@jax.jit
def _list_points(xs: jax.Array, ticks: jax.Array) -> jax.Array:
    return jnp.stack(jnp.meshgrid(xs, ticks, ticks, indexing="ij"), -1)
