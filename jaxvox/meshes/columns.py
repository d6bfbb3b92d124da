"""Conservative triangle rasterization, one column of voxels at a time.

Projected along the dominant axis of its normal, a triangle covers some columns, and overlaps at
most four voxels of each. Float arithmetic enumerates a superset of those voxels, and an exact
integer test filters it. `voxel_size` is the edge length of a voxel, in lattice units.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxvox.meshes.crossings import CROSSED, NORMAL_POSITIVE, is_half_resolution
from jaxvox.meshes.overlap import Vector, crosses_axis_line, overlaps_cube
from jaxvox.meshes.vectors import cross, subtract
from jaxvox.runtime.ops import exclusive_cumsum, fusion_barrier, gather, select_by_max_key
from jaxvox.runtime.platform import platform_jit

# Consecutive columns of one triangle share a lookup of its plan, which costs more than a test.
PACKET_SIZE = 4
_TOLERANCE = 0.01  # In voxels. It is far above the rounding error of float32.


class ColumnPlan(NamedTuple):
    """The candidate columns of F triangles, as (F,) arrays in per-triangle axes (u, v, w).

    Columns run along w. Row `i` is at `u = first_u + i`, and has `width` columns that start at
    `v = first_v + slope * i`. Packet indices are consecutive over all triangles.
    """

    corners: list[Vector]
    normal: Vector
    strides: Vector  # Of u, v and w in the flattened grid.
    first_u: jax.Array
    first_v: jax.Array
    slope: jax.Array
    width: jax.Array
    first_packet: jax.Array


def _compute_normal(corners: list[Vector]) -> Vector:
    """Return the face normal or, for a degenerate triangle, that of a plane that contains it."""
    a, b = subtract(corners[1], corners[0]), subtract(corners[2], corners[0])
    normal = cross(a, b)
    x, y = (jnp.where((a[0] | a[1] | a[2]) != 0, a[axis], b[axis]) for axis in (0, 1))
    fallback = [jnp.where((x | y) == 0, 1, y), -x, jnp.zeros_like(x)]
    has_area = (normal[0] | normal[1] | normal[2]) != 0
    return [jnp.where(has_area, n, other) for n, other in zip(normal, fallback, strict=True)]


def _compute_bounds(values: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    return functools.reduce(jnp.minimum, values), functools.reduce(jnp.maximum, values)


@platform_jit("voxel_size", "resolution")
def plan_columns(coordinates: Any, voxel_size: int, resolution: int) -> tuple[ColumnPlan, Any]:
    """Return the plan and the (F,) packet counts for (3 axes, 3 corners, F) `coordinates`."""
    coordinates = coordinates.astype(np.int32)
    corners = [[coordinates[axis, corner] for axis in range(3)] for corner in range(3)]
    normal = _compute_normal(corners)
    strides = [jnp.full_like(normal[0], resolution**power) for power in (2, 1, 0)]
    vectors = [*corners, normal, strides]
    permuted = [[[vector[w - 2], vector[w - 1], vector[w]] for vector in vectors] for w in range(3)]
    *corners, normal, strides = fusion_barrier(select_by_max_key([*map(abs, normal)], permuted))

    us, vs = ([point[axis].astype(np.float32) / voxel_size for point in corners] for axis in (0, 1))
    (low_u, high_u), (low_v, high_v) = _compute_bounds(us), _compute_bounds(vs)
    first_u = jnp.floor(low_u - _TOLERANCE)
    row_count = jnp.floor(high_u) - first_u + 1
    first_v = jnp.floor(low_v - _TOLERANCE)
    width = jnp.floor(high_v) - first_v + 1

    # A sliver covers little of its bounding box. Shearing along its longest edge saves columns.
    edges = [(us[i - 1] - us[i], vs[i - 1] - vs[i]) for i in range(3)]
    du, dv = select_by_max_key([abs(du) for du, _ in edges], edges)
    slope = jnp.clip(dv / jnp.where(du == 0, 1, du), -resolution, resolution)
    low, high = _compute_bounds([v - slope * (u - first_u) for u, v in zip(us, vs, strict=True)])
    sheared_width = jnp.floor(high - low + abs(slope) + 2 * _TOLERANCE) + 2
    is_sheared = sheared_width < width
    first_v = jnp.where(is_sheared, low + jnp.minimum(slope, 0) - _TOLERANCE, first_v)
    width = jnp.where(is_sheared, sheared_width, width)

    slope = jnp.where(is_sheared, slope, 0)
    counts = jnp.ceil(row_count * width / PACKET_SIZE).astype(np.int32)
    offsets = exclusive_cumsum(counts)
    return ColumnPlan(corners, normal, strides, first_u, first_v, slope, width, offsets), counts


@platform_jit("voxel_size", "resolution", "has_flags")
def find_overlapped_voxels(
    plans: ColumnPlan, start: Any, faces: Any, voxel_size: int, resolution: int, has_flags: bool
) -> tuple[jax.Array, jax.Array | None]:
    """Return flat voxel indices for N packets, with `resolution ** 3` for no overlap.

    The results are flattened from (4 layers, `PACKET_SIZE`, N).

    Args:
        start: The index of the first packet.
        faces: (N,) each packet's triangle. Padding may repeat the last one: the test is exact.
        has_flags: Whether to also return the flags that `Crossings.add_faces` takes.
    """
    plan = jax.tree.map(lambda table: gather(jnp.asarray(table), faces)[None], plans)
    packets = start + lax.iota(np.int32, len(faces))[None] - plan.first_packet
    index = (PACKET_SIZE * packets + lax.iota(np.int32, PACKET_SIZE)[:, None]).astype(np.float32)
    row = fusion_barrier(jnp.floor((index + 0.5) / plan.width))
    u = plan.first_u + row
    v = jnp.floor(plan.first_v + plan.slope * row) + (index - row * plan.width)

    # Within a column, the plane is at most one voxel above or below its height at the centre.
    origin = [axis.astype(np.float32) / voxel_size for axis in plan.corners[0]]
    normal = [axis.astype(np.float32) for axis in plan.normal]
    dw = (normal[0] * (u + 0.5 - origin[0]) + normal[1] * (v + 0.5 - origin[1])) / normal[2]
    w = jnp.floor(origin[2] - dw - 1.5)
    column = fusion_barrier([axis.astype(np.int32) for axis in (u, v, w)])

    # The four layers' results share a word, so that XLA computes their common terms once.
    hits = jnp.zeros_like(column[0])
    for layer in range(4):
        voxel = [column[0], column[1], column[2] + layer]
        low, high = _compute_bounds(voxel)
        hit = overlaps_cube(plan.corners, plan.normal, [i * voxel_size for i in voxel], voxel_size)
        hits |= (hit & (low >= 0) & (high < resolution)).astype(np.int32) << layer
    u_stride, v_stride, w_stride = plan.strides
    base = fusion_barrier(column[0] * u_stride + column[1] * v_stride + column[2] * w_stride)
    layers = lax.iota(np.int32, 4)[:, None, None]
    is_hit = fusion_barrier(hits)[None] >> layers & 1 != 0
    # Materialize the arrays before flattening, or XLA recomputes the column per layer.
    voxels = jnp.where(is_hit, base[None] + layers * w_stride[None], resolution**3)
    voxels = fusion_barrier(voxels).ravel()
    if not has_flags:
        return voxels, None
    words = fusion_barrier(_compute_crossing_flags(plan, column, voxel_size, resolution))
    flags = jnp.where(is_hit, words[None] >> 8 * layers, 0).astype(np.uint8)
    return voxels, fusion_barrier(flags).ravel()


def _compute_crossing_flags(
    plan: ColumnPlan, column: Vector, voxel_size: int, resolution: int
) -> jax.Array:
    """Return a word per column: one byte per layer, and in each byte two bits per grid axis."""
    flags = jnp.zeros_like(column[0])
    for axis, stride in enumerate(plan.strides):
        bits = jnp.where(plan.normal[axis] > 0, CROSSED | NORMAL_POSITIVE, CROSSED)
        bits <<= jnp.where(stride == 1, 4, jnp.where(stride == resolution, 2, 0))
        for layer in range(4):
            voxel = [column[0], column[1], column[2] + layer]
            low = [i * voxel_size for i in voxel]
            hit = crosses_axis_line(plan.corners, plan.normal, low, voxel_size, axis)
            if is_half_resolution(resolution):
                hit &= (voxel[axis - 1] | voxel[axis - 2]) & 1 == 0
            flags |= jnp.where(hit, bits << 8 * layer, 0)
    return flags
