"""Where axis-parallel lines cross triangles, in NumPy and float64.

In coordinates (u, v, w), with the lines along w, a triangle is cut at the line's u, and is crossed
if v is in the resulting half-open span. Two triangles compute a shared edge from the same numbers,
so a line never slips between them, and a closed surface's crossings always cancel.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxvox.grids import bits
from jaxvox.grids.voxels import PackedVoxels
from jaxvox.meshes.polygons import concatenate_ranges
from jaxvox.meshes.quantize import QuantizedMesh
from jaxvox.meshes.triangles import Floats, split_by_total, split_into_blocks


class ProjectedTriangles(NamedTuple):
    table: Floats  # (9, F): the corners' u, v and w, in order of u.
    parities: NDArray[np.int8]  # -1 if that order reverses the winding, else 1.

    @staticmethod
    def from_corners(corners: Floats, axis: int) -> "ProjectedTriangles":
        a, b, c = corners[:, axis - 2]
        first = np.where(b < a, np.where(c < b, 2, 1), np.where(c < a, 2, 0))
        last = np.where(c >= b, np.where(c >= a, 2, 0), np.where(b >= a, 1, 0))
        middle, count = 3 - first - last, len(a)
        indices = np.stack([first, middle, last]) * count + np.arange(count)
        table = np.concatenate(
            [corners[:, i].ravel().take(indices) for i in (axis - 2, axis - 1, axis)]
        )
        return ProjectedTriangles(table, np.where((middle - first) % 3 == 1, 1, -1).astype(np.int8))

    def cut_edges(
        self, faces: NDArray[Any], u: Floats, rows: tuple[int, ...] = (3, 6)
    ) -> list[Floats]:
        """Where each face's long edge, then its short edge, passes `u`: v (row 3) and w (row 6)."""
        flat, count = self.table.ravel(), self.table.shape[1]
        start = faces + count * (u >= flat.take(faces + count))
        results = []
        for low, high in (faces, faces + 2 * count), (start, start + count):
            u_low = flat.take(low)
            fraction = (u - u_low) / np.maximum(flat.take(high) - u_low, 1e-300)
            for row in rows:
                origin = flat[row * count :].take(low)
                results.append(origin + fraction * (flat[row * count :].take(high) - origin))
        return results


def expand_ranges(starts: NDArray[Any], stops: NDArray[Any]) -> Iterator[tuple[Any, Any]]:
    """In chunks, every (i, value) with `starts[i] <= value < stops[i]`."""
    starts, counts = starts.astype(np.int64), (stops - starts).astype(np.int64)
    for run in split_by_total(counts):
        yield (
            np.arange(run.start, run.stop).repeat(counts[run]),
            concatenate_ranges(starts[run], counts[run]),
        )


def _encode_column_crossings(corners: Floats, resolution: int) -> Iterator[NDArray[np.int64]]:
    """Yield keys that pack y, z, the next voxel's x, and whether the line along x enters there."""
    triangles = ProjectedTriangles.from_corners(corners - 0.5, 0)
    for faces, ys in expand_ranges(*np.ceil(triangles.table[[0, 2]])):
        z_long, x_long, z_short, x_short = triangles.cut_edges(faces, ys)
        is_entering = (z_short > z_long) == (triangles.parities.take(faces) > 0)
        slopes = (x_short - x_long) / np.where(z_short == z_long, 1, z_short - z_long)
        spans = np.ceil([np.minimum(z_long, z_short), np.maximum(z_long, z_short)])
        for rows, zs in expand_ranges(*spans):
            xs = np.ceil(x_long.take(rows) + slopes.take(rows) * (zs - z_long.take(rows)))
            xs = xs.clip(0, resolution).astype(np.int64)
            yield ys.take(rows) << 32 | zs << 16 | xs << 1 | is_entering.take(rows)


def fill_by_winding(mesh: QuantizedMesh) -> PackedVoxels:
    """Return the voxels whose centre has a nonzero winding number in the closed `mesh`."""
    resolution, keys = mesh.resolution, [np.zeros(0, np.int64)]
    # Most faces of a dense mesh lie between two rows, or two columns, of the lines.
    cells = np.ceil(mesh.positions[1:] - 0.5).astype(np.int16).take(mesh.faces.T, 1)
    faces = np.flatnonzero((cells.min(1) < cells.max(1)).all(0))
    for block in split_into_blocks(len(faces)):
        keys += _encode_column_crossings(mesh.gather_corners(faces[block]), resolution)
    ordered = np.sort(np.concatenate(keys))
    is_inside = np.cumsum(2 * (ordered & 1) - 1) != 0
    changes = ordered.compress(np.diff(is_inside, prepend=False))
    x, y, z = changes >> 1 & 0x7FFF, changes >> 32, changes >> 16 & 0xFFFF
    words = np.zeros((resolution + 1, resolution, bits.count_words(resolution)), np.uint32)
    indices = (x * resolution + y) * words.shape[2] + (z >> 5)
    np.bitwise_xor.at(words.ravel(), indices, np.uint32(1) << (z & 31).astype(np.uint32))
    for below, slab in itertools.pairwise(words):
        slab ^= below
    return PackedVoxels(words[:-1], resolution)
