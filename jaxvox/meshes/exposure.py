"""Which sides of points on a mesh's triangles face the outside of its solid.

A point just off a triangle is outside if no watertight component winds around it, and if, near open
components, a short path leads from it out of their solid without crossing a triangle. Lengths are
in voxels, and vectors are (3, N) arrays.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxvox.grids import packed
from jaxvox.grids.crop import apply_cropped
from jaxvox.grids.voxels import MARGIN, PackedVoxels, add_margin, lookup_voxels
from jaxvox.meshes.line_index import LineIndex
from jaxvox.meshes.quantize import QuantizedMesh
from jaxvox.meshes.triangles import (
    Floats,
    compute_normals,
    has_stable_normal,
    map_blocks,
    split_into_blocks,
)
from jaxvox.meshes.vectors import dot

# A point's exposure: which of its sides face the outside. Both do on a sheet. A `DUPLICATE` is
# exposed, but on a face that coincides with an earlier one.
BURIED, FRONT, BACK, DUPLICATE = 0, 1, 2, 4
# Faces closer than this, relative to the grid's edge, touch. Six decimals round by a quarter of it.
_CONTACT_TOLERANCE = 4e-6
# A path consists of axis-parallel rays. Each visits this many voxels after its first.
_RAY_STEPS, _MAX_TURNS = 4, 4
_MAX_STEP_BEFORE_TURN, _CAP_RAY_OFFSET = 1.5, 0.02
# What a ray meets first: nothing within its length, a face, an interior voxel or an empty voxel. Of
# its two directions, the larger outcome counts.
_NOTHING, _BLOCKED, _INTERIOR, _EXTERIOR = range(4)
_SIGNS = np.array([[-1], [1]])


class _Rays(NamedTuple):
    """For N origins, and for the negative and the positive direction of an axis."""

    outcomes: NDArray[np.uint8]  # (2, N)
    free_lengths: Floats  # (2, N) to the nearest face.
    first_faces: NDArray[Any]  # (N,) the lowest index among the faces that pass through the origin.


class ExposureTest:
    """Classifies points on the F faces of `mesh`.

    Args:
        is_closed: (F,) whether each belongs to a watertight component, which is wound outward.
        open_solid: The voxels that the solid of the open components overlaps.
        open_interior: The voxels that lie entirely inside that solid.
    """

    def __init__(
        self,
        mesh: QuantizedMesh,
        is_closed: NDArray[np.bool_],
        open_solid: PackedVoxels,
        open_interior: PackedVoxels,
    ) -> None:
        self.mesh, self.is_closed = mesh, is_closed
        self.corners = corners = mesh.gather_corners()
        self.has_open_solid = bool(np.any(open_solid.words))
        self._resolution = resolution = open_solid.depth
        self.tolerance = _CONTACT_TOLERANCE * resolution
        if self.has_open_solid:
            # The margin lets `_march_voxels` step through flat bit indices without bounds checks.
            self._padded_words: list[Any] = [add_margin(open_solid), add_margin(open_interior)]
            self._eroded = apply_cropped(packed.erode_grid, open_solid)
            # Points here are buried. In `_eroded`, those in a slanted crease can still be exposed.
            self._deep = apply_cropped(packed.erode_grid, self._eroded)
        min_bins = 256 if self.has_open_solid else 96
        reaches = np.where(is_closed, np.inf, _RAY_STEPS + 1)  # A winding needs the whole line.
        self._get_index = functools.cache(
            lambda axis: LineIndex(corners, axis, resolution, min_bins, reaches)
        )
        self.normals, self.areas = map_blocks(compute_normals, corners)
        self.has_normal = map_blocks(lambda block: has_stable_normal(block / resolution), corners)

    def count_windings(self, points: Floats, faces: NDArray[Any], side: int = 1) -> Floats:
        """Return the winding numbers in front of (`side` 1) or behind (-1) `points` on `faces`.

        This is faster than `classify_points`, but requires every face to be `is_closed`.
        """
        origins = points + side * self.tolerance * self.normals.take(faces, 1)
        windings = np.zeros(len(faces))
        for lines, _, depths, signs in self._get_index(0).find_crossings(origins):
            np.add.at(windings, lines, signs * (depths > origins[0].take(lines)))
        return windings

    def classify_points(self, points: Floats, faces: NDArray[Any]) -> NDArray[np.uint8]:
        """Return the exposure of each of `points`, which lie on `faces`."""
        exposures, rows = np.full(len(faces), BURIED, np.uint8), np.arange(len(faces))
        if self.has_open_solid:
            rows = np.flatnonzero(~lookup_voxels(self._deep, points.astype(np.int64)))
        for block in (rows[block] for block in split_into_blocks(len(rows))):
            exposures[block] = self._classify_chunk(points.take(block, 1), faces.take(block))
        return exposures

    def _classify_chunk(self, points: Floats, faces: NDArray[Any]) -> NDArray[np.uint8]:
        normals, is_closed = self.normals.take(faces, 1), self.is_closed.take(faces)
        axes = abs(normals).argmax(0)
        cosines = normals[axes, np.arange(len(faces))]
        rays = self._cast_rays(points, axes, self.tolerance / abs(cosines))
        if self.has_open_solid:
            self._recast_rays_near_caps(points, axes, rays, ~is_closed)
            self._trace_creases(points, axes, rays)
        back, front = np.where(cosines > 0, rays.outcomes, rays.outcomes[::-1]) == _EXTERIOR
        # A watertight face is never a sheet. Its back is exposed only where it is inside out.
        back &= ~(front & is_closed)
        exposures: NDArray[np.uint8] = front * np.uint8(FRONT) | back * np.uint8(BACK)
        exposures[(front | back) & (rays.first_faces < faces)] = DUPLICATE
        return exposures

    def _recast_rays_near_caps(self, points: Floats, axes: Any, rays: _Rays, is_open: Any) -> None:
        """Try the other two axes for hidden points near the outside, and update `rays.outcomes`.

        At the rim of a hole, one ray can end under the hole's cap while another reaches outside.
        """
        is_near_cap = is_open & (rays.outcomes != _EXTERIOR).all(0)
        is_near_cap[is_near_cap] = ~lookup_voxels(
            self._eroded, points[:, is_near_cap].astype(np.int64)
        )
        sides, rows = np.nonzero((rays.outcomes == _INTERIOR) & is_near_cap)
        steps = np.minimum(rays.free_lengths[sides, rows] / 2, _CAP_RAY_OFFSET)
        origins, axes = _advance_points(points.take(rows, 1), axes[rows], sides, steps), axes[rows]
        turned = self._cast_rays(np.tile(origins, 2), np.r_[axes + 1, axes + 2] % 3).outcomes
        rays.outcomes[sides, rows] = turned.reshape(4, -1).max(0, initial=_INTERIOR)

    def _trace_creases(self, points: Floats, axes: Any, rays: _Rays) -> None:
        """Update `rays.outcomes` in creases, by paths that turn into the other axes.

        A blocked ray continues only if the face's other side is hidden too. Otherwise paths through
        the cracks of a thin shell would expose its inner sides.
        """
        outcomes, lengths, _ = rays
        is_blocked = (outcomes == _BLOCKED) & (outcomes != _EXTERIOR).all(0)
        sides, rows = np.nonzero((outcomes == _NOTHING) | is_blocked)
        path: Any = sides, rows, points.take(rows, 1), axes[rows], sides, lengths[sides, rows]
        for _ in range(_MAX_TURNS):
            sides, rows, origins, axes, directions, lengths = path
            if not len(rows):
                break
            steps = np.minimum(lengths / 2, _MAX_STEP_BEFORE_TURN)
            origins, axes = _advance_points(origins, axes, directions, steps), (axes + 1) % 3
            turned, lengths, _ = self._cast_rays(origins, axes)
            outcomes[sides, rows] = best = turned.max(0)
            ahead = sides, rows, origins, axes, lengths.argmax(0), lengths.max(0)
            path = [array.compress(best < _INTERIOR, -1) for array in ahead]

    def _cast_rays(self, origins: Floats, axes: NDArray[Any], margins: Any = 0.0) -> _Rays:
        """Cast rays both ways along `axes`. They start `margins` from their origins."""
        count, margins = len(axes), margins + np.zeros(len(axes))
        windings, free_lengths = np.zeros((2, count)), np.full((2, count), 1e9)
        first_faces = np.full(count, len(self.areas))
        for axis in np.flatnonzero(np.bincount(axes)).tolist():
            members = np.flatnonzero(axes == axis)
            crossings = self._get_index(axis).find_crossings(origins.take(members, 1))
            for lines, faces, depths, signs in crossings:
                lines = members.take(lines)
                offsets = depths - origins[axis].take(lines)
                lengths, slots = abs(offsets), lines + count * (offsets > 0)
                is_beyond = lengths > margins.take(lines)
                np.add.at(windings.ravel(), slots, signs * (is_beyond & self.is_closed.take(faces)))
                np.minimum.at(free_lengths.ravel(), slots, np.where(is_beyond, lengths, 1e9))
                np.minimum.at(first_faces, lines[~is_beyond], faces[~is_beyond])
        outcomes = np.full((2, count), _EXTERIOR, np.uint8)
        if self.has_open_solid:
            outcomes = self._march_voxels(origins, axes, free_lengths)
        outcomes[windings != 0] = _INTERIOR
        return _Rays(outcomes, free_lengths, first_faces)

    def _march_voxels(self, origins: Floats, axes: Any, lengths: Floats) -> NDArray[np.uint8]:
        """Return the (2, N) outcomes of rays that meet a face after `lengths`."""
        _, row_count, word_count = self._padded_words[0].shape
        strides = np.array([row_count * word_count * 32, word_count * 32, 1])
        voxels = np.minimum(np.maximum(np.floor(origins), -1), self._resolution)
        along = origins[axes, np.arange(len(axes))]
        # A ray starts in the next voxel if its origin is on that voxel's face.
        starts = _SIGNS * (along - np.floor(along) - 0.5) + 0.5 + self.tolerance
        is_ahead, steps = starts >= 1, _SIGNS * strides.take(axes)
        bits = (dot(voxels, strides) + dot(MARGIN, strides)).astype(np.int64) + is_ahead * steps
        bits, steps, reach = bits.ravel(), steps.ravel(), (lengths + starts - is_ahead).ravel()
        outcomes = np.where(lengths.ravel() < _RAY_STEPS, np.uint8(_BLOCKED), np.uint8(_NOTHING))
        pending = np.arange(len(bits))
        for step in range(1, _RAY_STEPS + 2):
            words, masks = bits >> 5, np.uint32(1) << (bits & 31).astype(np.uint32)
            is_solid, is_interior = (grid.take(words) & masks != 0 for grid in self._padded_words)
            outcomes[pending.compress(is_interior)] = _INTERIOR
            outcomes[pending.compress(~is_solid)] = _EXTERIOR
            keep = np.flatnonzero(is_solid & ~is_interior & (reach.take(pending) > step))
            pending = pending.take(keep)
            bits = bits.take(keep) + steps.take(pending)
        return outcomes.reshape(2, -1)


def _advance_points(points: Any, axes: Any, directions: Any, lengths: Floats) -> Floats:
    """Move `points` in place along `axes`: backward for direction 0, and forward for 1."""
    points[axes, np.arange(len(axes))] += (2 * directions - 1) * lengths
    return np.asarray(points)
