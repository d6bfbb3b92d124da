"""Exact triangle-cube and triangle-line intersection tests, in 32-bit integers.

A vector is a list of three arrays, one per axis. Coordinates are in [0, `MAX_COORDINATE`].
"""

import jax
import jax.numpy as jnp

from jaxvox.meshes.vectors import subtract

type Vector = list[jax.Array]

# With coordinates up to this, a product of two differences and the sum of two such fit in int32.
MAX_COORDINATE = 2**14


@jax.jit(static_argnames="size")  # Traced once, however many cubes its caller tests.
def overlaps_cube(corners: list[Vector], normal: Vector, low: Vector, size: int) -> jax.Array:
    """Whether a triangle overlaps a closed cube, by the separating axis test with 13 axes.

    `normal` is that of a plane that contains the triangle. The cube spans `low` to `low + size`.
    """
    points = [subtract(corner, low) for corner in corners]
    # The cube's corner that is furthest along the normal must not be below the plane, and the
    # opposite one not above it.
    pairs = list(zip(points[0], normal, strict=True))
    hit = _is_dot_nonnegative(normal, [jnp.where(n > 0, size - p, -p) for p, n in pairs])
    hit &= _is_dot_nonnegative(normal, [jnp.where(n > 0, p, p - size) for p, n in pairs])
    for axis in range(3):
        a, b, c = (point[axis] for point in points)
        minimum, maximum = jnp.minimum(jnp.minimum(a, b), c), jnp.maximum(jnp.maximum(a, b), c)
        hit &= (minimum <= size) & (maximum >= 0)
        for first in range(3):
            # The normal of the edge from corner `first` to the next, projected along `axis`.
            edge = subtract(corners[first - 2], corners[first])
            normal_u, normal_v = -edge[axis - 1], edge[axis - 2]
            on_edge, opposite = (
                normal_u * point[axis - 2] + normal_v * point[axis - 1]
                for point in (points[first], points[first - 1])
            )
            minimum, maximum = jnp.minimum(on_edge, opposite), jnp.maximum(on_edge, opposite)
            cube_minimum = size * (jnp.minimum(normal_u, 0) + jnp.minimum(normal_v, 0))
            cube_maximum = size * (jnp.maximum(normal_u, 0) + jnp.maximum(normal_v, 0))
            hit &= (minimum <= cube_maximum) & (maximum >= cube_minimum)
    return hit


@jax.jit(static_argnames=("size", "axis"))
def crosses_axis_line(
    corners: list[Vector], normal: Vector, low: Vector, size: int, axis: int
) -> jax.Array:
    """Whether the line along `axis` through a cube's centre crosses a triangle within the cube.

    Ties are broken by symbolic perturbation: a line through a shared edge crosses one triangle, in
    one cube. So it crosses a closed surface an even number of times.
    """
    sign = jnp.sign(normal[axis])
    points = [subtract(corner, [i + size // 2 for i in low]) for corner in corners]
    hit = sign != 0
    for first in range(3):
        a, b = points[first], points[first - 2]
        du, dv = sign * (b[axis - 2] - a[axis - 2]), sign * (b[axis - 1] - a[axis - 1])
        wins_ties = (dv > 0) | (dv == 0) & (du > 0)
        hit &= dv * a[axis - 2] - du * a[axis - 1] + wins_ties.astype(du.dtype) > 0

    def is_past_plane(height: jax.Array | int) -> jax.Array:
        offset = [height - p if i == axis else -p for i, p in enumerate(points[0])]
        return _is_dot_nonnegative([sign * n for n in normal], offset)

    hit &= is_past_plane(size // 2)
    # A triangle on the grid's low boundary belongs to the first cube, since none precedes it.
    return hit & ~is_past_plane(jnp.minimum(low[axis] - 1, 0) - size // 2)


def _is_dot_nonnegative(normal: Vector, offset: Vector) -> jax.Array:
    """Test the sign of a dot product of up to 45 bits, by splitting `normal` at bit 15."""
    high = [(n >> 15) * d for n, d in zip(normal, offset, strict=True)]
    low = [(n & 0x7FFF) * d for n, d in zip(normal, offset, strict=True)]
    return high[0] + high[1] + high[2] + (low[0] + low[1] + low[2] >> 15) >= 0
