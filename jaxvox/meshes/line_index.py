"""A spatial index of triangles, for axis-parallel lines through arbitrary points."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxvox.errors import UsageError
from jaxvox.meshes.scanlines import ProjectedTriangles, expand_ranges
from jaxvox.meshes.triangles import Floats, map_blocks

MAX_LINE_TESTS = 2**29  # About a minute's work.
_CELL_COUNT = 2**11  # Along an edge of the cube. A bin is a whole number of cells.
# A packed box has 32 bits for its low bounds and 32 for its high bounds. In each, u, v and w have
# 11, 11 and 7 bits, with a guard bit above each field.
_HALF_GUARD_BITS = 1 << 11 | 1 << 23 | 1 << 31
_GUARD_BITS = np.uint64(_HALF_GUARD_BITS << 32 | _HALF_GUARD_BITS)
_ROUNDING_ERROR = 1e-6
_TESTS_PER_ENTRY = 8  # Adding a face to a bin costs as much as this many tests.


class LineIndex:
    """Triangles binned by their projection along `axis`, in the coordinates of `scanlines`.

    Args:
        corners: (3, 3, F), indexed [corner, axis, face], in the cube from 0 to `edge_length`.
        min_bins: The least number of bins per axis. More are slower to fill, and faster to query.
        reaches: (F,) how far from a line's point a crossing of each face must still be found.
    """

    def __init__(
        self, corners: Floats, axis: int, edge_length: float, min_bins: int, reaches: Floats
    ) -> None:
        self._axis, self._test_count, self._scale = axis, 0, _CELL_COUNT / edge_length
        project_block = functools.partial(ProjectedTriangles.from_corners, axis=axis)
        self._triangles = triangles = map_blocks(project_block, corners)
        u, v, w = triangles.table.reshape(3, 3, -1)
        size = int(np.clip(1.5 * np.sqrt(len(reaches)), min_bins, _CELL_COUNT))
        rows_by_cell, self._columns = (_fit_bins(self._find_cells(x[1]), size) for x in (u, v))
        self._row_starts = size * rows_by_cell
        row_bounds = rows_by_cell.searchsorted(np.arange(size + 1)) / self._scale
        # No line crosses a face that is parallel to it, and CAD models have many of those.
        is_oblique = (u[1] - u[0]) * (v[2] - v[0]) != (u[2] - u[0]) * (v[1] - v[0])
        first_rows, last_rows = rows_by_cell.take(self._find_cells(u[::2]))
        near, far = self._find_cells(w.min(0) - reaches), self._find_cells(w.max(0) + reaches)

        # A strip is the part of a face in one row of bins.
        keys, strips = [np.zeros(0, np.int64)], [np.zeros((2, 0), np.int64)]
        strip_count, stop_rows = 0, np.where(is_oblique, last_rows + 1, first_rows)
        for faces, rows in expand_ranges(first_rows, stop_rows):
            low, middle, high = u.take(faces, 1)
            start = np.maximum(row_bounds.take(rows) - _ROUNDING_ERROR, low)
            stop = np.minimum(row_bounds.take(rows + 1) + _ROUNDING_ERROR, high)
            vs = [x for end in (start, stop) for x in triangles.cut_edges(faces, end, (3,))]
            vs.append(np.where((start <= middle) & (middle <= stop), v[1].take(faces), vs[0]))
            bounds = start, np.min(vs, 0) - _ROUNDING_ERROR, stop, np.max(vs, 0) + _ROUNDING_ERROR
            low_u, low_v, high_u, high_v = map(self._find_cells, bounds)
            lows, highs = (low_u, low_v, near.take(faces)), (high_u, high_v, far.take(faces))
            strips.append(np.array([faces, _pack_box(lows, highs).view(np.int64)]))
            first, last = (rows * size + self._columns.take(cells) for cells in (low_v, high_v))
            self._record_intersection_tests(_TESTS_PER_ENTRY * int((last - first + 1).sum()))
            for owners, bins in expand_ranges(first, last + 1):
                keys.append(bins << 32 | owners + strip_count)
            strip_count += len(faces)
        ordered = np.sort(np.concatenate(keys))
        entries = np.concatenate(strips, 1).take(ordered & 0xFFFFFFFF, 1)
        self._faces, self._boxes = entries[0], entries[1].view(np.uint64)
        self._starts = np.r_[0, np.bincount(ordered >> 32, minlength=size**2).cumsum()]

    def find_crossings(self, points: Floats) -> Iterator[tuple[Any, Any, Floats, Any]]:
        """In chunks, yield the crossings of the lines through (3, N) `points`.

        Each has a line, a face, a coordinate along the line, and the sign of the normal along it.
        """
        coordinates, triangles = [points[self._axis - i] for i in (2, 1, 0)], self._triangles
        cells = [self._find_cells(values) for values in coordinates]
        bins = self._row_starts.take(cells[0]) + self._columns.take(cells[1])
        starts, stops = self._starts.take(bins), self._starts.take(bins + 1)
        self._record_intersection_tests(int((stops - starts).sum()))
        boxes = _pack_box(cells, cells) | _GUARD_BITS
        for lines, entries in expand_ranges(starts, stops):
            # Six comparisons in one subtraction: a field that fails borrows its guard bit.
            borrows = ~(boxes.take(lines) - self._boxes.take(entries)) & _GUARD_BITS
            near = np.flatnonzero(borrows == 0)
            lines, faces = lines.take(near), self._faces.take(entries.take(near))
            u, v = coordinates[0].take(lines), coordinates[1].take(lines)
            v_long, v_short = triangles.cut_edges(faces, u, (3,))
            is_hit = (triangles.table[0].take(faces) <= u) & (u < triangles.table[2].take(faces))
            hits = np.flatnonzero(is_hit & ((v_long <= v) != (v_short <= v)))
            lines, faces = lines.take(hits), faces.take(hits)
            u, v, v_long, v_short = (array.take(hits) for array in (u, v, v_long, v_short))
            w_long, w_short = triangles.cut_edges(faces, u, (6,))
            depths = w_long + (w_short - w_long) * ((v - v_long) / (v_short - v_long))
            signs = np.where(v_short < v_long, 1.0, -1.0) * triangles.parities.take(faces)
            yield lines, faces, depths, signs

    def _find_cells(self, coordinates: Floats) -> NDArray[np.int64]:
        cells = np.minimum(np.maximum(coordinates * self._scale, 0), _CELL_COUNT - 1)
        return np.asarray(cells, np.int64)

    def _record_intersection_tests(self, count: int) -> None:
        self._test_count += count
        if self._test_count > MAX_LINE_TESTS:
            raise UsageError(
                f"the mesh has so many overlapping triangles that finding its exterior takes over "
                f"{MAX_LINE_TESTS:,} intersection tests. Simplify it, or lower its resolution."
            )


def _fit_bins(cells: NDArray[np.int64], size: int) -> NDArray[np.int64]:
    """Divide an axis into `size` bins, narrower where `cells` are dense. Return each cell's bin."""
    weights = np.bincount(cells, minlength=_CELL_COUNT) * _CELL_COUNT + len(cells)
    return np.asarray((weights.cumsum() - weights) * size // weights.sum())


def _pack_box(lows: Sequence[Any], highs: Sequence[Any]) -> NDArray[np.uint64]:
    """Pack bounds in cells. With `highs` complemented, containment is `>=` in all six fields."""
    low, high = (u | v << 12 | w >> 4 << 24 for u, v, w in (lows, highs))
    return np.asarray(low | (high ^ 0xFFFFFFFF ^ _HALF_GUARD_BITS) << 32).view(np.uint64)
