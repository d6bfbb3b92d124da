"""The exterior surface of a solid as an indexed mesh: what a store keeps, and queries derive from.

This is NumPy, whose rounding is the same on every machine. Vectors are (3, N) arrays.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxvox.fields.traversal import BRANCHING
from jaxvox.fields.triangle_tree import TriangleGeometry
from jaxvox.grids import packed
from jaxvox.grids.voxels import PackedVoxels
from jaxvox.meshes.clipping import CAP, SHARP_SHIFT, SHEET
from jaxvox.meshes.triangles import Floats, compute_normals, has_stable_normal, map_blocks
from jaxvox.meshes.vectors import cross, dot

SHEET_RADIUS = 0.5  # In voxels.
_PADDED_COUNTS = (2**9, 2**12, 2**14, 2**16, 2**18, 2**20, *range(2**21, 2**24 + 1, 2**21))
_SHARP_NORMAL_WEIGHT = 0.02  # So a point within a degree of straight behind the edge is inside.
_POINT_RADIUS = 0.003  # A little more than the spacing of a stored surface's points.

type FaceMeasures = tuple[NDArray[np.float32], Floats, NDArray[np.float32]]


class ExteriorMesh(NamedTuple):
    """Triangles in the unit cube, in tree order, with outward winding.

    Attributes:
        vertices: (V, 3) float32.
        faces: (F, 3) int32.
        flags: (F,) uint8, from `clip_to_exterior`.
        grid: The voxels that the solid overlaps.
        interior: The voxels that lie entirely inside it.
    """

    vertices: NDArray[np.float32]
    faces: NDArray[np.int32]
    flags: NDArray[np.uint8]
    grid: PackedVoxels
    interior: PackedVoxels

    @staticmethod
    def from_triangles(
        corners: NDArray[Any], flags: NDArray[np.uint8], grid: PackedVoxels, interior: PackedVoxels
    ) -> "ExteriorMesh":
        """Index and sort (3, 3, F) `corners`, without the triangles that are too narrow."""
        corners = corners.astype(np.float32) + np.float32(0)  # Adding zero turns -0 into 0.
        order = np.flatnonzero(map_blocks(lambda c: has_stable_normal(c.astype(float)), corners))
        if not len(order):
            vertices, faces = np.zeros((0, 3), np.float32), np.zeros((0, 3), np.int32)
            return ExteriorMesh(vertices, faces, flags[:0], grid, interior)
        order = order.take(_sort_by_median_splits(corners.sum(0).take(order, 1)))
        corners = np.ascontiguousarray(corners.take(order, 2).transpose(2, 0, 1))
        return ExteriorMesh(
            *_merge_vertices(corners.reshape(-1, 3)), flags.take(order), grid, interior
        )

    @staticmethod
    def from_points(
        points: NDArray[Any], normals: NDArray[Any], grid: PackedVoxels
    ) -> "ExteriorMesh":
        """An approximation for stores of format 2: a small triangle at each of (N, 3) `points`."""
        helper = np.eye(3)[:, abs(normals).argmin(1)]
        u = np.array(cross(normals.T, helper))
        u *= _POINT_RADIUS / np.maximum(np.sqrt(dot(u, u)), 1e-30)
        v = np.array(cross(normals.T, u)) * 3**0.5 / 2
        corners = points.T + np.array([u, v - u / 2, -v - u / 2])
        interior = packed.erode_grid(grid)
        return ExteriorMesh.from_triangles(corners, np.zeros(len(points), np.uint8), grid, interior)

    def gather_corners(self, faces: NDArray[Any]) -> Floats:
        """Return the (3, 3, F) corners of `faces`, indexed [corner, axis, face]."""
        return np.array(self.vertices[self.faces[faces]].transpose(1, 2, 0), float, order="C")

    def compute_face_measures(self) -> FaceMeasures:
        """Return the (3, F) unit normals, the (F,) areas, and the (3, F) angles at the corners."""

        def compute_block_measures(faces: NDArray[np.intp]) -> tuple[Any, Any, Any]:
            normals, areas = compute_normals(corners := self.gather_corners(faces))
            edges = np.roll(corners, -1, 0) - corners
            angles = np.arctan2(2 * areas, [-dot(edges[i], edges[i - 1]) for i in range(3)])
            return normals.astype(np.float32), areas, angles.astype(np.float32)

        return map_blocks(compute_block_measures, np.arange(len(self.faces)))

    def get_radii(self) -> NDArray[np.float32]:
        return np.where(self.flags & SHEET, np.float32(SHEET_RADIUS / self.grid.depth), 0)

    def to_geometry(self, measures: FaceMeasures | None = None) -> TriangleGeometry:
        """Pass the result of `compute_face_measures` as `measures` to avoid computing it again."""
        count = len(self.faces)
        corners, normals, radii, neighbors, is_cap = tables = [
            np.zeros((get_padded_count(count), *shape), dtype)
            for shape, dtype in (
                ((3, 3), "f4"),
                ((7, 3), "f4"),
                ((), "f4"),
                ((3,), "i4"),
                ((), "?"),
            )
        ]
        if count:
            corners[:count], radii[:count] = self.vertices.take(self.faces, 0), self.get_radii()
            edge_ids = _identify_edges(self.faces)
            neighbors[:count], is_cap[:count] = _find_neighbors(edge_ids).T, self.flags & CAP
            measures = measures or self.compute_face_measures()
            _write_pseudonormals(self, measures, edge_ids, normals[:count].transpose(1, 2, 0))
            for table in tables:
                table[count:] = table[count - 1]
        count_array = np.asarray(count, np.int32)
        return TriangleGeometry(
            corners, normals, radii, neighbors, is_cap, count_array, self.interior
        )


def get_padded_count(face_count: int) -> int:
    return next(size for size in _PADDED_COUNTS if size >= face_count)


def _identify_edges(faces: NDArray[np.int32]) -> NDArray[np.intp]:
    """(3 * F,) ids, by corner and then by face, which are equal for edges with the same ends."""
    starts, ends = faces.T, np.roll(faces.T, -1, 0)
    keys = np.minimum(starts, ends, dtype=np.int64) << 32 | np.maximum(starts, ends)
    return _find_first_occurrences(keys.ravel())


def _find_neighbors(edge_ids: NDArray[np.intp]) -> NDArray[Any]:
    """(3, F): the other face at each edge that exactly two faces share, else -1."""
    faces = np.tile(np.arange(len(edge_ids) // 3), 3)
    others = np.bincount(edge_ids, faces).take(edge_ids) - faces
    return np.where(np.bincount(edge_ids).take(edge_ids) == 2, others, -1).reshape(3, -1)


def _merge_vertices(points: NDArray[np.float32]) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
    """The distinct (N, 3) `points` in order of first use, which compresses well, and the faces."""
    firsts = _find_first_occurrences(map_blocks(_hash_points, points.T))
    is_first = firsts == np.arange(len(points))
    faces = (np.cumsum(is_first, dtype=np.int32) - 1).take(firsts).reshape(-1, 3)
    return points.compress(is_first, 0), faces


def _hash_points(points: NDArray[np.float32]) -> NDArray[np.uint64]:
    x, y, z = points.view(np.uint32).astype(np.uint64)
    hashes = (x << 32 | y) * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray((hashes ^ hashes >> 29) + z * np.uint64(0xBF58476D1CE4E5B9))


def _find_first_occurrences(keys: NDArray[Any]) -> NDArray[np.intp]:
    """For each key, the lowest index at which it occurs."""
    order = np.argsort(keys)
    ordered = keys.take(order)
    starts = np.flatnonzero(np.r_[True, ordered[1:] != ordered[:-1]])
    firsts = np.empty_like(order)
    firsts[order] = np.minimum.reduceat(order, starts).repeat(np.diff(starts, append=len(keys)))
    return firsts


def _sort_by_median_splits(centres: NDArray[np.float32]) -> NDArray[np.int64]:
    """Return an order in which each aligned run of 2^k is half of its parent's widest axis."""
    count = centres.shape[1]
    cells = ((centres + 4) * 2**26).astype(np.int32)
    order, size = np.arange(count), 1 << (count - 1).bit_length()
    while size > BRANCHING:
        order = np.append(order[:count], np.full(-count % size, order[count - 1]))
        runs = cells.take(order, 1).reshape(3, -1, size)
        axes = np.ptp(runs, axis=2).argmax(0)
        # Keys are unique, so the halves do not depend on NumPy's sorting algorithm.
        keys = runs[axes, np.arange(len(axes))].astype(np.int64) << 32 | order.reshape(-1, size)
        keys.ravel()[count:] = np.iinfo(np.int64).max
        keys.sort()
        order, size = keys.ravel() & 0xFFFFFFFF, size // 2
    return order[:count]


def _write_pseudonormals(
    mesh: ExteriorMesh,
    measures: FaceMeasures,
    edge_ids: NDArray[np.intp],
    result: NDArray[np.float32],
) -> None:
    """Fill the (7, 3, F) `result`, by the angle weighting of Bærentzen and Aanæs (2005)."""
    vertex_ids, ends = mesh.faces.T, np.roll(mesh.faces.T, -1, 0)
    normals, _, angles = measures
    is_sheet = mesh.flags & SHEET != 0
    result[0] = normals
    for axis, normal in enumerate(np.where(is_sheet, 0, normals)):
        sums = np.bincount(edge_ids, np.tile(normal, 3))
        result[1:4, axis] = sums.take(edge_ids).reshape(3, -1)
        sums = np.bincount(vertex_ids.ravel(), (angles * normal).ravel())
        result[4:, axis] = sums.take(vertex_ids)
    if (mesh.flags >> SHARP_SHIFT & 7).any():
        _write_sharp_normals(mesh, result)
    if mesh.flags.any():
        result[1:, :, is_sheet] = 1
        is_buried = np.array([mesh.flags >> index & 1 != 0 for index in range(3)])
        is_buried_vertex = np.zeros(len(mesh.vertices), bool)
        is_buried_vertex[vertex_ids[is_buried]] = is_buried_vertex[ends[is_buried]] = True
        result[1:] *= ~np.concatenate([is_buried, is_buried_vertex.take(vertex_ids)])[:, None]


def _write_sharp_normals(mesh: ExteriorMesh, result: NDArray[np.float32]) -> None:
    """Point the pseudonormals of unpaired sharp edges, and of their ends, away from the face.

    The other face is unknown. But a point beyond a convex edge is outside, whatever its angle.
    """
    edges, faces = np.nonzero([mesh.flags >> SHARP_SHIFT + index & 1 for index in range(3)])
    starts, ends = mesh.faces[faces, edges], mesh.faces[faces, (edges + 1) % 3]
    normals = result[0][:, faces]
    outward = np.array(cross((mesh.vertices[ends] - mesh.vertices[starts]).T, normals))
    outward = outward / np.sqrt(dot(outward, outward)) + _SHARP_NORMAL_WEIGHT * normals
    result[1 + edges, :, faces] = outward.T
    sums = np.zeros_like(mesh.vertices)
    np.add.at(sums, np.r_[starts, ends], np.tile(outward, 2).T)
    corners, faces = np.nonzero(sums.any(1)[mesh.faces.T])
    result[4 + corners, :, faces] = sums[mesh.faces[faces, corners]]
