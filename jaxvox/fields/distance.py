"""Exact signed distances to a `Surface`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import ArrayLike, NDArray

from jaxvox.errors import UsageError
from jaxvox.fields.surface import Geometry, Surface, check_surface
from jaxvox.fields.traversal import Vector
from jaxvox.fields.triangle_tree import TriangleGeometry, query_triangles
from jaxvox.fields.voxel_tree import query_voxels
from jaxvox.grids.voxels import PackedVoxels
from jaxvox.meshes.vectors import dot
from jaxvox.runtime.ops import Array, cast_varying_like, loop_vmap_on_cpu
from jaxvox.runtime.platform import is_default_device_cpu, is_tracing, platform_jit
from jaxvox.runtime.sharding import call_per_device, find_explicit_mesh
from jaxvox.runtime.threads import count_cores, map_in_parallel

_EMPTY_DISTANCE = np.float32(3**0.5)
_MIN_QUERIES_PER_THREAD = 2**16


def signed_distance(surface: Surface, points: ArrayLike) -> jax.Array:
    """The exact distance from each point to a shape's surface, negative inside.

    Its gradient with respect to a point is the unit vector away from the nearest surface point, or
    on the surface the normal. Of the surface, only its `transform` can be differentiated.

    Args:
        surface: One shape's `Surface`. If it is empty, every distance is √3, the cube's diagonal.
        points: (..., 3), in the coordinates of `surface.points`, within the cube or not. A point
            that is not finite gives NaN.

    Returns:
        (...) float32.

    >>> cube = jaxvox.sample_surface(jax.random.key(0), np.ones((8, 8, 8), bool))
    >>> [round(float(d), 3) for d in jaxvox.signed_distance(cube, [[0, 0, 0], [0, 0, 0.7]])]
    [-0.5, 0.2]
    """
    check_surface(surface)
    points = jnp.asarray(points, np.float32)
    if points.shape[-1:] != (3,):
        raise UsageError(f"points must have shape (N, 3), but its shape is {points.shape}")
    if not points.size:
        return jnp.zeros(points.shape[:-1], np.float32)
    return compute_distances(surface, points)


def compute_distances(surface: Surface, points: Array) -> jax.Array:
    """Run `signed_distance` on validated arguments."""
    if not (pose := surface.pose):
        return _query_on_all_cores(surface.geometry, surface.grid, points)
    points = pose.inverse_transform_points(points)
    return jnp.asarray(_query_on_all_cores(surface.geometry, surface.grid, points) * pose.scale)


def _query_on_all_cores(geometry: Geometry | None, grid: PackedVoxels, points: Array) -> jax.Array:
    """A direct call on a CPU uses every core."""
    if is_tracing() or find_explicit_mesh(points):
        return jnp.asarray(_query_with_gradient(geometry, grid, points))
    count = points.size // 3
    # Each thread builds its own tree, which must not outweigh its queries.
    tree_size = geometry.radii.size if isinstance(geometry, TriangleGeometry) else 0
    thread_count = min(count_cores(), count // max(_MIN_QUERIES_PER_THREAD, tree_size // 2))
    if thread_count < 2 or not _is_on_one_cpu(points):
        return _query_distances(geometry, grid, points)
    # One XLA call scales poorly, so each thread gets a slab of the points.
    rows, distances = np.asarray(points).reshape(-1, 3), np.empty(count, np.float32)
    slabs = (255 * np.fmin(np.fmax(rows[:, 0] + 0.5, 0), 1)).astype(np.uint8)  # NaN becomes 0.
    order = np.resize(np.argsort(slabs, stable=True), (thread_count, -(-count // thread_count)))
    geometry, grid = jax.device_put((geometry, grid))

    def query_rows(indices: NDArray[np.intp]) -> None:
        distances[indices] = _query_distances(geometry, grid, rows.take(indices, 0))

    map_in_parallel(query_rows, order)
    return jnp.asarray(distances.reshape(points.shape[:-1]))


def _is_on_one_cpu(array: Array) -> bool:
    return is_default_device_cpu() and len(jnp.asarray(array).devices()) == 1


@jax.jit
def _query_with_gradient(geometry: Geometry | None, grid: PackedVoxels, points: Array) -> jax.Array:
    constants = lax.stop_gradient((geometry, grid, points))
    spec = jax.P(*tuple(jax.typeof(points).sharding.spec)[: points.ndim - 1])
    if any(tuple(spec)):  # Each device queries its own points.
        results = call_per_device(_query_geometry, constants, (jax.P(), jax.P(), spec), spec)
    else:
        results = _query_geometry(*constants)
    distances, gradient = results
    # This term is zero, but has the right derivative.
    return jnp.asarray(distances + dot(gradient, jnp.unstack(points - constants[2], axis=-1)))


@platform_jit()
def _query_distances(geometry: Geometry | None, grid: PackedVoxels, points: Array) -> jax.Array:
    return _query_geometry(geometry, grid, points)[0]


@platform_jit()
def _query_geometry(
    geometry: Geometry | None, grid: PackedVoxels, points: Array
) -> tuple[jax.Array, Vector]:
    """Return the distances of (..., 3) `points`, and the three components of their gradients."""

    @loop_vmap_on_cpu
    def query_columns(
        geometry: Any, grid: PackedVoxels, columns: Vector
    ) -> tuple[jax.Array, Vector]:
        is_finite = jnp.isfinite(jnp.array(columns)).all(0)
        columns = [jnp.where(is_finite, axis, 0) for axis in columns]
        if isinstance(geometry, TriangleGeometry):
            is_empty = geometry.count == 0
            distances, gradient = query_triangles(geometry, grid, columns, is_finite)
        else:
            is_empty = jnp.max(grid.words) == 0
            distances, gradient = query_voxels(grid, columns, is_finite)
        distances = jnp.where(is_finite, jnp.where(is_empty, _EMPTY_DISTANCE, distances), np.nan)
        return distances, [jnp.where(is_empty, 0, axis) for axis in gradient]

    arguments = geometry, grid, list(jnp.reshape(points, (-1, 3)).T)
    distances, gradient = query_columns(*cast_varying_like(arguments, arguments))
    shape = points.shape[:-1]
    return distances.reshape(shape), [axis.reshape(shape) for axis in gradient]
