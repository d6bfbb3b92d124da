"""Splitting triangles along the lines where others cross or touch them. Lengths are in voxels.

Afterwards no piece is partly inside another watertight component, however shallow the crossing,
unless the work exceeds one of the limits below.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxvox.meshes.rasterize import Overlaps
from jaxvox.meshes.scanlines import expand_ranges
from jaxvox.meshes.triangles import (
    Floats,
    compute_normals,
    compute_squared_lengths,
    concatenate_results,
    find_differing_corners,
    rotate_corners,
    split_off_corners,
)
from jaxvox.meshes.vectors import cross, dot
from jaxvox.runtime.threads import map_in_parallel

# These bound time and memory. What they leave unsplit is cut less exactly, by sampling.
_MAX_FACES_PER_VOXEL, _MAX_PAIRS = 64, 2**22
_MAX_SEGMENT_TESTS, _MAX_ROUNDS = 2**21, 48
# A long triangle with more segments is halved first, or each would slice it from end to end.
_MAX_SEGMENTS_PER_SPLIT, _MIN_HALVED_LENGTH = 8, 4
_PAIRS_PER_BLOCK = 2**14  # So that a block's arrays fit in the cache.
_HEIGHT_ERROR = 1e-10  # Of a shared corner above its face's plane.


def split_at_intersections(
    overlaps: Overlaps, corners: Floats, normals: Floats, tolerance: float
) -> tuple[Floats, NDArray[Any]]:
    """Return the (3, 3, N) pieces of the faces that others intersect, and each piece's face.

    Args:
        corners, normals: Those of the faces in `overlaps`. A face whose normal is zero is ignored.
        tolerance: Faces touch within this distance, and no piece is cut narrower.
    """

    def find_block_segments(pairs: NDArray[Any]) -> tuple[Floats, NDArray[Any]]:
        # Most pairs are neighbours. Another face can enter only one that its plane divides.
        heights = _compute_plane_distances(corners, normals, pairs[1], pairs[0])
        is_divided = (heights.min(0) < -_HEIGHT_ERROR) & (heights.max(0) > _HEIGHT_ERROR)
        faces, others = pairs.compress(is_divided, 1)
        ends, faces = _find_segments(corners, normals, faces, others, tolerance)
        is_inside = _enters_triangles(ends, corners.take(faces, 2), tolerance)
        return ends.compress(is_inside, 2), faces[is_inside]

    pairs = _find_close_pairs(overlaps, normals.any(0))
    blocks = np.array_split(pairs, pairs.shape[1] // _PAIRS_PER_BLOCK + 1, 1)
    # Each segment has (2, 3) ends and an owner: the triangle in whose plane it lies.
    ends, owners = concatenate_results(map_in_parallel(find_block_segments, blocks))
    faces, owners = np.unique(owners, return_inverse=True)
    pieces, finished, test_count = corners.take(faces, 2), [], 0
    for _ in range(_MAX_ROUNDS):
        test_count += 3 * len(owners)
        if not len(owners) or test_count > _MAX_SEGMENT_TESTS:
            break
        line = _select_split_lines(pieces, ends, owners)
        pieces = _split_triangles(pieces, normals.take(faces, 1), line, tolerance)
        owners = (owners + len(faces) * np.arange(3)[:, None]).ravel()
        faces, ends = np.tile(faces, 3), np.tile(ends, 3)
        is_inside = _enters_triangles(ends, pieces.take(owners, 2), tolerance)
        is_pending = np.bincount(owners[is_inside], minlength=len(faces)) > 0
        finished.append((pieces.compress(~is_pending, 2), faces[~is_pending]))
        ends, owners = ends.compress(is_inside, 2), (is_pending.cumsum() - 1)[owners[is_inside]]
        pieces, faces = pieces.compress(is_pending, 2), faces[is_pending]
    return concatenate_results([*finished, (pieces, faces)])


def _find_close_pairs(overlaps: Overlaps, is_valid: NDArray[np.bool_]) -> NDArray[Any]:
    """Return the (2, N) sorted pairs of valid faces that overlap one voxel, in both orders."""
    voxels, faces = overlaps
    keys = _sort_distinct((voxels.astype(np.int64) << 32 | faces).compress(is_valid.take(faces)))
    faces, starts = keys & 0xFFFFFFFF, np.flatnonzero(np.diff(keys >> 32, prepend=-1))
    sizes = np.diff(starts, append=len(keys))
    # Drop the most crowded voxels until the pairs are few enough.
    pair_totals = np.bincount(sizes, sizes * (sizes - 1)).cumsum()
    max_size = min(int(pair_totals.searchsorted(_MAX_PAIRS)) - 1, _MAX_FACES_PER_VOXEL)
    firsts = np.arange(1, len(keys) + 1)
    stops = np.maximum(((starts + sizes) * (sizes <= max_size)).repeat(sizes), firsts)
    pairs = [faces.take(a) << 32 | faces.take(b) for a, b in expand_ranges(firsts, stops)]
    keys = _sort_distinct(np.concatenate([keys[:0], *pairs]))
    keys = np.sort(np.concatenate([keys, keys << 32 | keys >> 32]))
    return np.array([keys >> 32, keys & 0xFFFFFFFF], np.int32)


def _sort_distinct(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """`np.unique` of non-negative keys. That function would hash them before sorting."""
    keys = np.sort(keys)
    return keys.compress(np.diff(keys, prepend=-1) != 0)


def _compute_plane_distances(
    corners: Floats, normals: Floats, faces: NDArray[Any], others: NDArray[Any]
) -> Floats:
    """Return the (3, N) heights of the corners of `others` above the planes of `faces`."""
    normal, points = normals.take(faces, 1), corners.take(others, 2).swapaxes(0, 1)
    return np.asarray(dot(points, normal) - dot(corners[0].take(faces, 1), normal))


def _find_segments(
    corners: Floats, normals: Floats, faces: NDArray[Any], others: NDArray[Any], tolerance: float
) -> tuple[Floats, NDArray[Any]]:
    """Return where each of `others` meets the plane of its one of `faces`, if in a segment."""
    heights = _compute_plane_distances(corners, normals, faces, others)
    heights[abs(heights) < tolerance] = 0
    following = np.roll(heights, -1, 0)
    meets_plane = (heights == 0) | (heights * following < 0)  # By edge, with its start.
    rows = np.flatnonzero(meets_plane.sum(0) == 2)
    heights, following = heights.take(rows, 1), following.take(rows, 1)
    points = corners.take(others.take(rows), 2)
    fractions = heights / np.where(heights == following, 1, heights - following)
    points += fractions[:, None] * (np.roll(points, -1, 0) - points)
    ends = rotate_corners(points, meets_plane.take(rows, 1).argmin(0))[1:]
    return ends, faces.take(rows)


def _enters_triangles(ends: Floats, corners: Floats, margin: float) -> NDArray[np.bool_]:
    """Whether each segment has a part that is more than `margin` inside its triangle."""
    normals, areas = compute_normals(corners)
    low, high = np.zeros(len(areas)), np.sign(areas)
    for start, edge in zip(corners, np.roll(corners, -1, 0) - corners, strict=True):
        inward = np.array(cross(normals, edge)) / np.sqrt(dot(edge, edge) + 1e-300)
        first, last = dot((ends - start).swapaxes(0, 1), inward) - margin
        crossing = first / np.where(first == last, 1, first - last)
        low = np.where(first < 0, np.maximum(low, np.where(last < 0, 1, crossing)), low)
        high = np.where(last < 0, np.minimum(high, crossing), high)
    return np.asarray((high > low) & (ends[0] != ends[1]).any(0))


def _select_split_lines(corners: Floats, ends: Floats, owners: NDArray[Any]) -> Floats:
    """Return (2, 3, F) points on a line for each triangle: a segment, or a median."""
    counts, lengths = np.bincount(owners), compute_squared_lengths(corners)
    lines = ends.take(counts.cumsum() - 1 - counts // 2, 2)
    is_halved = (counts > _MAX_SEGMENTS_PER_SPLIT) & (lengths.max(0) > _MIN_HALVED_LENGTH**2)
    start, end, apex = rotate_corners(corners, lengths.argmax(0))
    return np.where(is_halved, [apex, (start + end) / 2], lines)


def _split_triangles(corners: Floats, normals: Floats, line: Floats, tolerance: float) -> Floats:
    """Return (3, 3, 3 * F) pieces. One has no area if its line passes through a corner."""
    across = np.array(cross(normals, line[1] - line[0]))
    sides = dot((corners - line[0]).swapaxes(0, 1), across)
    is_on_line = abs(sides) < tolerance * np.sqrt(dot(across, across))
    sides[is_on_line & (abs(sides) == abs(sides).min(0))] = 0
    differing_corners = find_differing_corners(sides > 0)
    sides = rotate_corners(sides[:, None], differing_corners)[:, 0]
    fractions = sides[0] / np.where(sides[0] == sides[1:], 1, sides[0] - sides[1:])
    return split_off_corners(rotate_corners(corners, differing_corners), fractions.clip(0, 1))
