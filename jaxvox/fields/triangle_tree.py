"""A bounding volume hierarchy of oriented boxes over triangles, and signed distances from it.

The hierarchy is implicit: the triangles are stored in an order in which every aligned run of 8^k
is spatially compact, and each such run is a node.
"""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxvox.fields.traversal import (
    BRANCHING,
    Children,
    Vector,
    find_nearest_primitives,
    to_max_costs,
)
from jaxvox.fields.voxel_tree import compute_direction, is_in_occupied_voxel
from jaxvox.grids.voxels import PackedVoxels
from jaxvox.meshes.vectors import cross, dot, subtract
from jaxvox.runtime.ops import (
    Array,
    cast_varying_like,
    cond_or_select,
    fusion_barrier,
    gather,
    select_by_max_key,
    select_max,
    select_min,
)
from jaxvox.runtime.platform import is_cpu_target

# A cost is a distance, plus up to this much for a point beside a triangle rather than over it. So
# of two triangles that meet at an edge, the one that faces the point more directly is chosen.
_OBLIQUE_PENALTY = 5e-7
_BOX_PADDING = 1e-6
# The grids come from vertices that were rounded to a lattice, which moved them by less than this.
_GRID_ERROR = 2e-4
_MIN_COSINE = 0.7
_SHEET_COST = np.float32(4)  # An offset that excludes sheets from a search within the cube.
_TRIANGLES_PER_BLOCK = {True: 2**12, False: 2**15}  # Keyed by `is_cpu_target()`.
_FAR_AWAY = np.float32(1e9)
_BOX_CORNERS = np.array(list(itertools.product((-1, 1), repeat=3)), np.float32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class TriangleGeometry:
    """The exterior triangles of a solid in tree order, padded with copies of the last one.

    Attributes:
        corners: (F, 3, 3) float32, indexed [triangle, corner, axis].
        normals: (F, 7, 3) float32: the outward pseudonormals of the face, of the edges that start
            at each corner, and of the corners. Zero for an edge or corner inside the solid.
        radii: (F,) float32: half the thickness of a sheet, or 0 for the boundary of a volume.
        neighbors: (F, 3) int32: the one other face that has each edge, or -1.
        is_cap: (F,) bool: whether it is part of a voxel's face.
        count: () int32: the number of triangles before the padding.
        interior: The voxels that lie entirely inside the solid.
    """

    corners: Array
    normals: Array
    radii: Array
    neighbors: Array
    is_cap: Array
    count: Array
    interior: PackedVoxels


class TriangleTree(NamedTuple):
    """A `traversal.Tree`. A triangle's cost is its distance plus its offset.

    Attributes:
        children: For every node. A row is a box's centre, 3 axes and half extents, a point on the
            surface, and the least offset within.
        triangles: (leaves, 8, 18) rows of `_tabulate_triangles`, and the offset.
        cost_offset: The largest offset.
    """

    children: Children
    triangles: jax.Array
    cost_offset: Any
    depth: int

    @staticmethod
    def from_geometry(geometry: TriangleGeometry, offsets: jax.Array) -> "TriangleTree":
        corners = jnp.asarray(geometry.corners)
        # Triangles per node, from the root's children down to the leaves.
        sizes = [BRANCHING**k for k in range(7, 0, -1) if BRANCHING**k < len(corners)]
        triangles, boxes = _fit_lower_levels(corners, offsets, geometry.count, sizes)
        child_size = max(boxes)
        for size in [size for size in sizes if size > child_size]:
            last_child = jnp.maximum(geometry.count - 1, 0) // child_size
            boxes[size] = _fit_upper_level(boxes[child_size], last_child, size // child_size)
        levels, first_child = [], 1
        for size in sizes:
            indices = lax.iota(np.int32, len(corners) // size)
            ids = ~indices if size == BRANCHING else first_child + indices
            first_child += len(indices)
            ids = jnp.where(indices * size < geometry.count, ids, 0)
            padding = 0, -len(ids) % BRANCHING
            # A row of padding must hold no surface point, and is never visited.
            rows = jnp.pad(boxes[size], [padding, (0, 0)], constant_values=_FAR_AWAY)
            levels.append((rows, jnp.pad(ids, padding)))
        rows, ids = map(jnp.concatenate, zip(*levels, strict=True))
        children = Children(rows.reshape(-1, BRANCHING, rows.shape[1]), ids.reshape(-1, BRANCHING))
        triangles = triangles.reshape(-1, BRANCHING, triangles.shape[1])
        return TriangleTree(*fusion_barrier((children, triangles)), offsets.max(), len(sizes))

    def get_children(self, nodes: jax.Array) -> Children:
        return Children(*(gather(table, nodes) for table in self.children))

    def get_primitives(self, leaves: jax.Array) -> jax.Array:
        return gather(self.triangles, leaves)

    @staticmethod
    def compute_upper_bound(query: Vector, row: Vector) -> jax.Array:
        offset = subtract(query, row[15:18])
        return jnp.asarray(dot(offset, offset))

    @staticmethod
    def compute_box_distance(query: Vector, row: Vector) -> tuple[jax.Array, Any]:
        offset = subtract(query, row[:3])
        gaps = [select_max(abs(dot(offset, row[3 + 3 * i :])) - row[12 + i], 0) for i in range(3)]
        return dot(gaps, gaps), row[18]

    @staticmethod
    def compute_primitive_cost(query: Vector, row: Vector) -> jax.Array:
        offset = subtract(query, row[:3])
        x, y, height = (dot(offset, row[start:]) for start in (3, 6, 9))
        length, apex_x, apex_y, left_scale, right_scale, cost_offset = row[12:]

        def compute_edge_distance(x: jax.Array, edge_x: jax.Array, scale: jax.Array) -> jax.Array:
            along = select_min(select_max((x * edge_x + y * apex_y) * scale, 0), 1)
            return jnp.square(x - along * edge_x) + jnp.square(y - along * apex_y)

        left = compute_edge_distance(x, apex_x, left_scale)
        right = compute_edge_distance(x - length, apex_x - length, right_scale)
        base = jnp.square(x - select_min(select_max(x, 0), length)) + y * y
        in_plane = select_min(base, select_min(left, right))
        is_over = (
            (y > 0) & (x * apex_y > y * apex_x) & ((apex_x - length) * y > apex_y * (x - length))
        )
        in_plane = jnp.where(is_over, 0, in_plane)
        total = height * height + in_plane + 1e-30
        return jnp.asarray(jnp.sqrt(total) + cost_offset + _OBLIQUE_PENALTY * in_plane / total)


class _Nearest(NamedTuple):
    """For each point, the triangle that one search found."""

    distance: jax.Array  # To the triangle itself, whatever its radius.
    radius: jax.Array
    height: jax.Array  # Above the triangle's plane.
    is_behind: jax.Array  # Whether the closest feature says that the point is inside.
    gradient: Vector  # Of `distance`.


def query_triangles(
    geometry: TriangleGeometry, grid: PackedVoxels, points: Vector, is_valid: jax.Array
) -> tuple[jax.Array, Vector]:
    """Return the signed distances of `points` to the solid in `grid`, and their gradients.

    The first search finds the nearest surface, with sheets thickened. Where a sheet joins a volume,
    it can be nearest to a point inside that volume. So if the result is a sheet, a second search
    looks for a volume that is at most the sheet's radius further away. That decides the sign.
    """
    radii = jnp.asarray(geometry.radii)
    is_occupied, is_interior = (is_in_occupied_voxel(g, points) for g in (grid, geometry.interior))

    def search_tree(state: Any) -> Any:
        is_first, max_costs, first_faces, faces = state
        offsets = jnp.where(is_first, radii.max() - radii, jnp.where(radii > 0, _SHEET_COST, 0))
        tree = TriangleTree.from_geometry(geometry, offsets)
        found, costs = find_nearest_primitives(tree, points, max_costs)
        faces, radius = jnp.where(costs < max_costs, found, faces), gather(radii, found)
        needs_second = is_first & is_valid & is_occupied & (radius > radii.min())
        max_costs = jnp.where(needs_second, costs + radius, -1)
        return is_first & False, max_costs, jnp.where(is_first, found, first_faces), faces

    # A loop, so that the search is compiled once.
    zeros = jnp.zeros_like(is_valid, np.int32)
    initial_state = jnp.ones_like(is_valid, shape=()), to_max_costs(is_valid), zeros, zeros
    *_, first_faces, faces = lax.while_loop(lambda s: (s[1] > 0).any(), search_tree, initial_state)
    first = query_faces(geometry, first_faces, points)
    has_second = (faces != first_faces).any()
    second = cond_or_select(has_second, lambda: query_faces(geometry, faces, points), lambda: first)

    # A face that is not the nearest one decides only for the points that are squarely behind it.
    is_nearest = second.distance <= first.distance + _BOX_PADDING
    is_squarely_behind = second.height < -_MIN_COSINE * second.distance
    is_inside = jnp.where(is_nearest | is_squarely_behind, second.is_behind, first.is_behind)
    # Only in a voxel that the surface passes through do the normals have to decide.
    depth = jnp.minimum(first.distance, second.distance)
    is_inside = jnp.where(depth > _GRID_ERROR, is_inside & is_occupied | is_interior, is_inside)
    is_inside &= -depth <= first.distance - first.radius
    return jnp.where(is_inside, -depth, first.distance - first.radius), [
        jnp.where(is_inside, -jnp.where(is_nearest, b, a), a)
        for a, b in zip(first.gradient, second.gradient, strict=True)
    ]


def query_faces(geometry: TriangleGeometry, faces: jax.Array, points: Vector) -> _Nearest:
    radius, normal = gather(jnp.asarray(geometry.radii), faces), gather_normals(geometry, faces)
    corner_vectors = [_gather_vectors(geometry.corners, 3 * faces + corner) for corner in range(3)]
    offset, feature = fusion_barrier(_find_closest_point(points, corner_vectors, normal))
    pseudonormal = gather_normals(geometry, faces, feature)
    distance, height = jnp.sqrt(dot(offset, offset)), dot(offset, normal)
    # A point that faces the triangle squarely is not behind it, even if the nearest edge is buried.
    is_buried = (dot(pseudonormal, pseudonormal) == 0) & (height <= 0.999 * distance)
    is_behind = is_buried | (radius == 0) & (dot(offset, pseudonormal) < 0)
    normal = [jnp.where(is_behind, -axis, axis) for axis in normal]
    return _Nearest(
        distance, radius, height, is_behind, compute_direction(offset, distance, normal)
    )


def gather_normals(geometry: TriangleGeometry, faces: jax.Array, features: Any = 0) -> Vector:
    """Return the pseudonormals of `features` of `faces`. Feature 0 is the face itself."""
    return _gather_vectors(geometry.normals, 7 * faces + features)


def _gather_vectors(table: Array, rows: jax.Array) -> Vector:
    """Gather each axis of a (..., 3) `table` alone. Loops over strided rows would not vectorize."""
    return [gather(jnp.ravel(table), 3 * rows + axis) for axis in range(3)]


def _find_closest_point(
    point: Vector, corners: list[Vector], normal: Vector
) -> tuple[Vector, jax.Array]:
    """Return the offset from a triangle's closest point, and its feature's index in `normals`."""
    offsets, features, is_over = [], [], jnp.asarray(dot(normal, normal) > 0)
    for index in range(3):
        edge, offset = subtract(corners[index - 2], corners[index]), subtract(point, corners[index])
        along = (dot(offset, edge) / jnp.maximum(dot(edge, edge), 1e-30)).clip(0, 1)
        offsets.append(subtract(offset, [along * axis for axis in edge]))
        end = jnp.where(along == 1, 4 + (index + 1) % 3, np.int32(1 + index))
        features.append(jnp.where(along == 0, 4 + index, end))
        is_over &= dot(offsets[-1], cross(normal, edge)) > 0
    best, feature = offsets[0], features[0]
    for offset, other_feature in zip(offsets[1:], features[1:], strict=True):
        is_closer = dot(offset, offset) < dot(best, best)
        best = [jnp.where(is_closer, *pair) for pair in zip(offset, best, strict=True)]
        feature = jnp.where(is_closer, other_feature, feature)
    height = dot(best, normal)
    best = [jnp.where(is_over, height * n, o) for n, o in zip(normal, best, strict=True)]
    return best, jnp.where(is_over, 0, feature)


def _fit_lower_levels(
    corners: jax.Array, offsets: jax.Array, count: Any, sizes: list[int]
) -> tuple[jax.Array, dict[int, jax.Array]]:
    """Return the rows of the triangles and, by size, of the nodes that fit in a block.

    Only the blocks of the first `count` triangles are computed, so padding costs little.
    """
    block_size = min(_TRIANGLES_PER_BLOCK[is_cpu_target()], len(corners))
    sizes = [1, *(size for size in sizes if size <= block_size)]

    def fit_block(index: jax.Array, tables: list[jax.Array]) -> list[jax.Array]:
        block, block_offsets = (
            lax.dynamic_slice_in_dim(array, index * block_size, block_size)
            for array in (corners, offsets)
        )
        points, results = fusion_barrier(list(block.reshape(-1, 3).T)), []
        for size, table in zip(sizes, tables, strict=True):
            runs = [axis.reshape(-1, 3 * size) for axis in points]
            columns = _tabulate_triangles(block) if size == 1 else _fit_boxes(runs)
            rows = jnp.stack([*columns, block_offsets.reshape(-1, size).min(1)], 1)
            results.append(lax.dynamic_update_slice_in_dim(table, rows, index * len(rows), 0))
        return results

    tables = [jnp.full((len(corners) // size, 18 + (size > 1)), _FAR_AWAY) for size in sizes]
    block_count = jnp.maximum(-(-count // block_size), 1)
    tables = lax.fori_loop(np.int32(0), block_count, fit_block, cast_varying_like(tables, corners))
    return tables[0], dict(zip(sizes[1:], tables[1:], strict=True))


def _fit_upper_level(children: jax.Array, last_child: jax.Array, run_length: int) -> jax.Array:
    """Return a row for each run of `children`, from their boxes instead of their triangles."""
    rows = gather(children, jnp.minimum(lax.iota(np.int32, len(children)), last_child))
    half_axes = rows[:, 3:12].reshape(-1, 1, 3, 3) * rows[:, None, 12:15, None]
    points = rows[:, None, :3] + (_BOX_CORNERS[None, :, :, None] * half_axes).sum(2)
    boxes = _fit_boxes([axis.reshape(-1, 8 * run_length) for axis in jnp.unstack(points, axis=2)])
    runs = rows.reshape(-1, run_length, rows.shape[1])
    return jnp.stack([*boxes[:15], *runs[:, 0, 15:18].T, runs[..., 18].min(1)], 1)


def _tabulate_triangles(corners: jax.Array) -> Vector:
    """Each triangle in a frame of its own, with its longest edge along x, so slivers are stable.

    The columns are the frame's origin and 3 axes, the longest edge's length, the apex's x and y,
    and the inverse squared lengths of the two edges that meet there.
    """
    points = [list(corner.T) for corner in corners.swapaxes(0, 1)]
    edges = [subtract(points[index - 2], points[index]) for index in range(3)]
    options = [(points[i], edges[i], [-axis for axis in edges[i - 1]]) for i in range(3)]
    origin, base, to_apex = select_by_max_key([dot(edge, edge) for edge in edges], options)
    u = fusion_barrier(normalize_vector(base, [1, 0, 0]))
    v = normalize_vector(
        cross(normalize_vector(cross(u, to_apex), [0, 0, 0]), u), _compute_perpendicular_vector(u)
    )
    length, x, y = dot(base, u), dot(to_apex, u), dot(to_apex, v := fusion_barrier(v))
    scales = [1 / jnp.maximum(dx * dx + y * y, 1e-30) for dx in (x, x - length)]
    return fusion_barrier([*origin, *u, *v, *cross(u, v), length, x, y, *scales])


def _fit_boxes(points: Vector) -> list[jax.Array]:
    """Return a box on the principal axes of each row of `points`, and the row's central point."""
    mean = fusion_barrier([axis.mean(1) for axis in points])
    offsets = [axis - centre[:, None] for axis, centre in zip(points, mean, strict=True)]
    moments = {(i, j): (offsets[i] * offsets[j]).sum(1) for i in range(3) for j in range(i + 1)}
    trace = moments[0, 0] + moments[1, 1] + moments[2, 2] + 1e-30
    covariance = fusion_barrier(
        [[moments[max(i, j), min(i, j)] / trace for j in range(3)] for i in range(3)]
    )

    def apply_covariance(vector: Any) -> Vector:
        return [dot(row, vector) for row in covariance]

    # Power iteration finds the first axis, and a rotation about it the other two.
    u = fusion_barrier(
        normalize_vector(apply_covariance(apply_covariance([0.53, 0.71, 0.47])), [1, 0, 0])
    )
    a = _compute_perpendicular_vector(u)
    a, b = fusion_barrier((a, cross(u, a)))
    along_a, along_b = apply_covariance(a), apply_covariance(b)
    angle = jnp.arctan2(2 * dot(a, along_b), dot(a, along_a) - dot(b, along_b)) / 2
    v = [jnp.cos(angle) * p + jnp.sin(angle) * q for p, q in zip(a, b, strict=True)]
    axes = fusion_barrier([u, v, cross(u, v)])

    local = [dot(offsets, [x[:, None] for x in axis]) for axis in axes]
    low, high = fusion_barrier([[x.min(1) for x in local], [x.max(1) for x in local]])
    middle = [(p + q) / 2 for p, q in zip(low, high, strict=True)]
    centre = [mean[i] + dot(middle, [axis[i] for axis in axes]) for i in range(3)]
    half_extents = [(q - p) / 2 + _BOX_PADDING for p, q in zip(low, high, strict=True)]
    central = fusion_barrier(dot(offsets, offsets).argmin(1))[:, None]
    point = [jnp.take_along_axis(axis, central, 1)[:, 0] for axis in points]
    return fusion_barrier([*centre, *axes[0], *axes[1], *axes[2], *half_extents, *point])


def normalize_vector(vector: Vector, fallback: Any) -> Vector:
    squared_length = dot(vector, vector)
    # Fused, this would be an approximate `rsqrt`, whose result depends on the vector width.
    scale = 1 / fusion_barrier(jnp.sqrt(jnp.maximum(squared_length, 1e-30)))
    return [
        jnp.where(squared_length > 1e-30, scale * x, y)
        for x, y in zip(vector, fallback, strict=True)
    ]


def _compute_perpendicular_vector(unit: Vector) -> Vector:
    """A unit vector perpendicular to `unit`, by the branchless method of Duff et al. (2017)."""
    x, y, z = unit
    sign = jnp.copysign(np.float32(1), z)
    scale = -1 / (sign + z)
    return [1 + sign * x * x * scale, sign * x * y * scale, -sign * x]
