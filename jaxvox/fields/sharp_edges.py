"""Sampling points on the sharp edges of a surface.

Each triangle has three half-edges. One is sharp if the face across it bends away by enough. Where
the surface was cut, or has a crack or a T-junction, that face is found by a search.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxvox.errors import UsageError
from jaxvox.fields.surface import MAX_SURFACE_POINTS, Surface, check_surface
from jaxvox.fields.traversal import Vector, find_nearest_primitives, to_max_costs
from jaxvox.fields.triangle_tree import (
    TriangleGeometry,
    TriangleTree,
    gather_normals,
    normalize_vector,
    query_faces,
    query_triangles,
)
from jaxvox.grids.bits import U32
from jaxvox.grids.voxels import PackedVoxels
from jaxvox.meshes.vectors import cross, dot, subtract
from jaxvox.runtime.ops import Array, cast_varying_like, fusion_barrier, gather, loop_vmap_on_cpu
from jaxvox.runtime.platform import platform_jit
from jaxvox.sampling import random
from jaxvox.sampling.keys import Purpose, derive_stream_seed, get_key_data
from jaxvox.validation import validate_int

MIN_ANGLE = 15.0

# In voxels: how far beyond an edge the next face is sought, and how far a cut may be from it.
_PROBE_DISTANCE, _MAX_CUT_ERROR = 0.3, 0.25
_TEST_OFFSET = 0.0125  # In voxels. So far along its normal, an exposed point is outside.
_EDGES_PER_SEARCH, _EDGES_PER_BLOCK = 2**13, 2**18


def sample_edges(
    key: Array, surface: Surface, num_points: int, *, min_angle: float = MIN_ANGLE
) -> Surface:
    """Sample points on a surface's sharp edges, uniformly by length.

    Those are the convex and concave edges of a mesh's exterior, and the rims of its sheets. The
    steps of voxel faces do not count. A shape without a sharp edge gives some of its `points`.

    Args:
        key: A JAX key, such as `shape_key(seed, name)`.
        surface: One shape's `Surface`.
        min_angle: The normals of an edge's two faces must differ by more than this, in degrees.

    Returns:
        `surface` with (num_points, 3) `points`, and `normals` that bisect their edges' faces.

    >>> corners, faces = np.eye(4)[:, :3], [[0, 1, 2], [0, 2, 3], [0, 3, 1], [1, 3, 2]]
    >>> surface = jaxvox.sample_mesh(jax.random.key(0), corners, faces, 100, resolution=64)
    >>> jaxvox.sample_edges(jax.random.key(1), surface, 500).normals.shape
    (500, 3)
    """
    check_surface(surface)
    size = validate_int("num_points", num_points, 1, MAX_SURFACE_POINTS)
    if not 0 < min_angle < 180:
        raise UsageError(f"min_angle is {min_angle}, but must be between 0 and 180 degrees")
    # By chord length, which unlike the cosine resolves small angles in float32.
    min_chord = np.array(2 * math.sin(math.radians(min_angle) / 2), np.float32)
    points, normals = _sample_edges(get_key_data(key), surface, min_chord, size)
    return dataclasses.replace(surface, points=points, normals=normals)


@platform_jit("size")
def _sample_edges(key: Array, surface: Surface, min_chord: Array, size: int) -> list[jax.Array]:
    @loop_vmap_on_cpu
    def sample_points(key: Array, surface: Surface, min_chord: jax.Array) -> list[jax.Array]:
        seed = derive_stream_seed(key, 0, Purpose.EDGES)
        rows = random.generate_words(seed, ~lax.iota(U32, size)) % len(surface.points)
        fallback = [gather(jnp.asarray(table), rows) for table in (surface.points, surface.normals)]
        if not isinstance(geometry := surface.geometry, TriangleGeometry):
            return fallback
        points, normals, has_edges = _draw_edge_points(
            seed, geometry, surface.grid, min_chord, size
        )
        if surface.pose:
            points = surface.pose.transform_points(points)
            normals = surface.pose.rotate_vectors(normals)
        return [
            jnp.where(has_edges, *pair) for pair in zip((points, normals), fallback, strict=True)
        ]

    arguments: Any = lax.stop_gradient((key, surface, min_chord))
    return sample_points(*cast_varying_like(arguments, arguments))


class _HalfEdges(NamedTuple):
    """Some half-edges, which are numbered `3 * face + corner`."""

    start: Vector
    direction: Vector  # To the end.
    normal: Vector  # Of the face.
    outward: Vector  # A unit vector in the face's plane.
    radius: jax.Array

    @staticmethod
    def from_ids(geometry: TriangleGeometry, ids: jax.Array) -> "_HalfEdges":
        faces, corners = ids // 3, jnp.reshape(geometry.corners, (-1, 3))
        start, end = (list(gather(corners, i).T) for i in (ids, 3 * faces + (ids + 1) % 3))
        direction, normal = subtract(end, start), gather_normals(geometry, faces)
        outward = normalize_vector(cross(direction, normal), [0, 0, 0])
        radius = gather(jnp.asarray(geometry.radii), faces)
        return fusion_barrier(_HalfEdges(start, direction, normal, outward, radius))

    def interpolate_points(self, fraction: Any) -> Vector:
        return _add_scaled_vector(self.start, fraction, self.direction)


class _AdjacentFaces(NamedTuple):
    """For every half-edge, the face across it."""

    faces: jax.Array  # Or -1 if there is none.
    sides: jax.Array  # If it was searched for: 1 if it was found in front of the face, else -1.


def _draw_edge_points(
    seed: jax.Array, geometry: TriangleGeometry, grid: PackedVoxels, min_chord: jax.Array, size: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return (size, 3) points and normals, and whether there is any sharp edge."""
    voxel_size = 1 / grid.depth
    across = _find_adjacent_faces(geometry, voxel_size)

    def compute_edge_weights(ids: jax.Array) -> jax.Array:
        edges, faces = _HalfEdges.from_ids(geometry, ids), gather(across.faces, ids)
        bend = subtract(_find_adjacent_direction(geometry, edges, across, ids), edges.outward)
        is_cap = gather(jnp.asarray(geometry.is_cap), jnp.stack([ids // 3, faces.clip(0)])).any(0)
        is_sharp = (dot(bend, bend) > min_chord**2) & (faces >= 0) & ~is_cap
        is_rim = (faces < 0) & (edges.radius > 0)  # It has one half-edge, and others have two.
        weights = jnp.where(is_rim, np.float32(2), is_sharp.astype(np.float32))
        length = jnp.sqrt(dot(edges.direction, edges.direction))
        return jnp.where(ids // 3 < geometry.count, weights * length, 0)

    block_size = math.gcd(len(across.faces), _EDGES_PER_BLOCK * 3)
    blocks = lax.iota(np.int32, len(across.faces)).reshape(-1, block_size)
    weights = lax.map(compute_edge_weights, blocks).ravel()
    # Sums of integers are exact, so an edge of weight zero is never drawn.
    ends = jnp.cumsum((weights * (2**30 / jnp.maximum(weights.sum(), 1e-20))).astype(U32))

    # Where parts meet, one can cover another's edge. So twice as many points are drawn, and tested.
    counters = 2 * lax.iota(U32, 2 * size)
    ranks = random.to_unit_interval(random.generate_words(seed, counters))
    targets = jnp.minimum((ranks * ends[-1].astype(np.float32)).astype(U32), ends[-1] - 1)
    ids = jnp.searchsorted(ends, targets, "right").astype(np.int32).clip(0, len(ends) - 1)
    fractions = random.to_unit_interval(random.generate_words(seed, counters + 1))
    points, normals = _compute_edge_points(geometry, across, ids, fractions, voxel_size)
    has_contacts = (jnp.max(geometry.radii) > 0) | (across.sides != 0).any()
    is_tested, offset = jnp.broadcast_to(has_contacts, ids.shape), _TEST_OFFSET * voxel_size
    probes = _add_scaled_vector(points, offset, normals)
    distances, _ = query_triangles(geometry, grid, probes, is_tested)
    is_accepted = ~is_tested | (distances > 0.2 * offset) & (distances < 1.2 * offset)
    (accepted,) = jnp.nonzero(is_accepted, size=size)
    accepted_count = is_accepted.sum(dtype=np.int32)
    rows = gather(accepted, lax.iota(np.int32, size) % jnp.maximum(accepted_count, 1))
    point_rows, normal_rows = (gather(jnp.stack(v, 1), rows) for v in (points, normals))
    return point_rows, normal_rows, (ends[-1] > 0) & (accepted_count > 0)


def _find_adjacent_faces(geometry: TriangleGeometry, voxel_size: float) -> _AdjacentFaces:
    neighbors = jnp.ravel(geometry.neighbors)
    faces = lax.iota(np.int32, len(neighbors)) // 3
    is_pending = (neighbors < 0) & (faces < geometry.count) & ~jnp.repeat(geometry.is_cap, 3)
    pending_totals = jnp.cumsum(is_pending, dtype=np.int32)
    pending_count = pending_totals[-1]
    chunk_size, distance = min(_EDGES_PER_SEARCH, len(neighbors)), _PROBE_DISTANCE * voxel_size

    def search_chunk(index: jax.Array, across: _AdjacentFaces) -> _AdjacentFaces:
        ranks = index * chunk_size + lax.iota(np.int32, chunk_size)
        ids = jnp.searchsorted(pending_totals, ranks, "right")
        is_active, edge_ids = ranks < pending_count, ids.astype(np.int32).clip(0, len(faces) - 1)
        edges = _HalfEdges.from_ids(geometry, edge_ids)
        # One probe finds a face that bends up by 135° at most, and the other one that bends down.
        probes = [_compute_probe_points(edges, side, distance) for side in (1, -1)]
        points = [jnp.concatenate(pair) for pair in zip(*probes, strict=True)]
        tree = TriangleTree.from_geometry(geometry, jnp.zeros_like(geometry.radii))
        max_costs = to_max_costs(jnp.tile(is_active, 2))
        found = find_nearest_primitives(tree, points, max_costs)[0].reshape(2, -1)
        front, back = query_faces(geometry, found.ravel(), points).distance.reshape(2, -1)
        # The edge itself is at the distance of the probes.
        is_front, is_found = front <= back, jnp.minimum(front, back) < 0.98 * distance
        face = jnp.where(is_found, jnp.where(is_front, found[0], found[1]), -1)
        values = face, jnp.where(is_front, np.float32(1), np.float32(-1))
        return _AdjacentFaces(
            *(a.at[ids].set(v, mode="drop") for a, v in zip(across, values, strict=True))
        )

    initial = _AdjacentFaces(neighbors, jnp.zeros_like(neighbors, np.float32))
    across: _AdjacentFaces = lax.fori_loop(
        np.int32(0), -(-pending_count // chunk_size), search_chunk, initial
    )
    return across


def _compute_probe_points(edges: _HalfEdges, side: Any, distance: float) -> Vector:
    diagonal = _add_scaled_vector(edges.outward, side, edges.normal)
    return _add_scaled_vector(edges.interpolate_points(0.5), distance * 0.5**0.5, diagonal)


def _find_adjacent_direction(
    geometry: TriangleGeometry, edges: _HalfEdges, across: _AdjacentFaces, ids: jax.Array
) -> Vector:
    """The unit vector that leaves each edge along the face across it, whatever its winding."""
    faces, sides = gather(across.faces, ids).clip(0), gather(across.sides, ids)
    direction = cross(edges.direction, gather_normals(geometry, faces))
    direction = normalize_vector(direction, edges.outward)
    centre = list(gather(jnp.asarray(geometry.corners), faces).mean(1).T)
    to_probe = _add_scaled_vector(edges.outward, sides, edges.normal)
    alignment = jnp.where(
        sides == 0, dot(direction, subtract(centre, edges.start)), dot(direction, to_probe)
    )
    return fusion_barrier([jnp.where(alignment < 0, -axis, axis) for axis in direction])


def _compute_edge_points(
    geometry: TriangleGeometry,
    across: _AdjacentFaces,
    ids: jax.Array,
    fractions: jax.Array,
    voxel_size: float,
) -> tuple[Vector, Vector]:
    """Return points at `fractions` of the half-edges `ids`, and their normals."""
    edges, faces = _HalfEdges.from_ids(geometry, ids), gather(across.faces, ids)
    direction = _find_adjacent_direction(geometry, edges, across, ids)
    points = edges.interpolate_points(fractions)
    other_normal = gather_normals(geometry, faces.clip(0))
    # A cut lies a little inside the other part, so its points move to that part's plane.
    corner = list(gather(jnp.asarray(geometry.corners)[:, 0], faces.clip(0)).T)
    slope, height = dot(other_normal, edges.outward), dot(other_normal, subtract(corner, points))
    is_cut = (gather(across.sides, ids) != 0) & (faces >= 0)
    is_cut &= abs(height) < _MAX_CUT_ERROR * voxel_size * abs(slope)
    points = _add_scaled_vector(points, jnp.where(is_cut, height / slope, 0), edges.outward)
    # This points to the convex side, which for a sheet is the one that stays sharp when thickened.
    bisector = normalize_vector(subtract(edges.outward, direction), edges.normal)
    is_concave = (dot(bisector, edges.normal) < -1e-4) & (edges.radius == 0)
    normals = [
        jnp.where(faces < 0, outward, jnp.where(is_concave, -axis, axis))
        for outward, axis in zip(edges.outward, bisector, strict=True)
    ]
    return fusion_barrier((_add_scaled_vector(points, edges.radius, normals), normals))


def _add_scaled_vector(base: Vector, factor: Any, vector: Vector) -> Vector:
    return [a + factor * b for a, b in zip(base, vector, strict=True)]
