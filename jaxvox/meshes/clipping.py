"""Cutting a mesh's triangles down to the pieces that bound its solid. Lengths are in voxels."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxvox.meshes.edges import count_adjacent_edges, encode_edges, find_unpaired_edges
from jaxvox.meshes.exposure import BACK, BURIED, DUPLICATE, FRONT, ExposureTest
from jaxvox.meshes.intersections import split_at_intersections
from jaxvox.meshes.rasterize import Overlaps
from jaxvox.meshes.triangles import (
    Floats,
    apportion_by_area,
    compute_normals,
    compute_squared_lengths,
    concatenate_results,
    distribute_points,
    find_differing_corners,
    has_stable_normal,
    map_blocks,
    rotate_corners,
    split_off_corners,
)
from jaxvox.meshes.vectors import cross, dot

# A piece's flags. Bit `i` says that the surface ends in the solid at the edge from corner `i`.
# Bit `i + SHARP_SHIFT` says that the edge is sharp and convex, but no piece has the same one.
SHEET, SHARP_SHIFT, CAP = 8, 4, 128

_MIN_EDGE_LENGTH, _CUT_BISECTIONS = 3, 5  # So a cut is within a tenth of a voxel.
_SAMPLES_PER_AREA, _MAX_SAMPLES = 0.5, 2**20
# Watertight components are taken whole if this many points by area, and as many faces, are exposed.
_QUICK_TEST_SAMPLES = 2**13
_MAX_PIECES_PER_ROUND = 2**18
_CORNER_INSET = 0.02  # Samples stay off corners, where faces meet and lines would graze them.
_EDGE_INSET = 0.1  # The same for the pieces between intersections.
_MAX_SMALL_EDGE_LENGTH = 3
_CENTRAL_WEIGHTS = 0.31, 0.33, 0.36  # Barycentric, and off the medians of a regular mesh.
_BUCKET_COUNT, _HASH_STRIDES = 2**22, (1_299_709, 7_919, 1)
_UNKNOWN = np.uint8(5)  # In place of an exposure.
_EXPOSURE_RANKS = np.array([0, 2, 2, 3, 1])  # By exposure: buried is least, and a sheet most.


class _EdgeStep(NamedTuple):
    fraction: float  # Of the edge's length.
    outward: float  # In the triangle's plane.
    depth: float  # Behind that plane.


class _Pieces(NamedTuple):
    corners: Floats  # (3, 3, N)
    faces: NDArray[Any]  # (N,) the triangle that each is part of.
    exposures: NDArray[np.uint8]  # (3, N) at each corner, or (N,).

    def select_rows(self, mask: NDArray[np.bool_]) -> "_Pieces":
        return _Pieces._make(array.compress(mask, -1) for array in self)


def clip_to_exterior(
    test: ExposureTest, caps: Floats, overlaps: Overlaps, *, is_connected: bool
) -> tuple[Floats, NDArray[np.uint8]]:
    """Return the exposed pieces of `test.corners`, wound outward, then `caps`; and their flags.

    Args:
        is_connected: Whether the mesh has one component, so that no small one needs to be found.
    """
    faces = np.flatnonzero(test.has_normal)
    if len(faces) and (test.has_open_solid or _has_unexposed_sample(test, faces, is_connected)):
        density = min(_SAMPLES_PER_AREA, _MAX_SAMPLES / test.areas.sum())
        pieces = _split_and_classify(test, overlaps, density)
        uniform = pieces.select_rows(pieces.exposures != _UNKNOWN)
        corners, faces, _ = pieces.select_rows(pieces.exposures == _UNKNOWN)
        pieces = _subdivide_by_exposure(test, corners, faces, density)
        is_mixed = (pieces.exposures != pieces.exposures[0]).any(0)
        whole = pieces._replace(exposures=pieces.exposures[0]).select_rows(~is_mixed)
        cut = _cut_at_transition(test, pieces.select_rows(is_mixed))
        pieces = concatenate_results([uniform, whole, cut])
    elif len(faces) and compute_squared_lengths(test.corners[..., ~test.has_normal]).all(0).any():
        # Dropping a sliver leaves its neighbours' edges unpaired.
        pieces = _Pieces(test.corners.take(faces, 2), faces, np.full(len(faces), FRONT, np.uint8))
    else:
        return test.corners, np.zeros(len(test.areas), np.uint8)
    kept = pieces.select_rows(~np.isin(pieces.exposures, [BURIED, DUPLICATE]))
    outward = np.where(kept.exposures == BACK, kept.corners[::-1], kept.corners)
    surface = np.concatenate([outward, caps], 2)
    return surface, _compute_flags(
        test, surface, kept, pieces.select_rows(pieces.exposures == BURIED)
    )


def _compute_flags(
    test: ExposureTest, surface: Floats, kept: _Pieces, buried: _Pieces
) -> NDArray[np.uint8]:
    """Return the flags of `surface`, which consists of the `kept` pieces and then the caps."""

    def probe_edges(mask: NDArray[np.bool_], step: _EdgeStep) -> NDArray[np.bool_]:
        edges, owners = np.nonzero(mask)
        points = _compute_edge_probes(rotate_corners(surface.take(owners, 2), edges), step)
        return np.asarray(test.classify_points(points, kept.faces.take(owners)) != BURIED)

    is_cap = np.arange(surface.shape[2]) >= len(kept.faces)
    is_sheet = np.pad(kept.exposures == FRONT | BACK, (0, int(is_cap.sum())))
    # An edge at which the surface ends is in the solid, unless it is a sheet's rim or a crack.
    edges = encode_edges(surface)
    exposed_counts, buried_counts = count_adjacent_edges(edges, edges, encode_edges(buried.corners))
    is_boundary, meets_buried = exposed_counts < 2, buried_counts > 0
    is_buried, is_unpaired = is_boundary & (is_cap | meets_buried), find_unpaired_edges(edges)
    # Along an intersection, the pieces of two faces share a line but not their ends.
    is_unknown = (is_boundary | meets_buried & is_unpaired & ~is_cap) & ~is_buried
    is_buried[is_unknown] = ~probe_edges(is_unknown, _EdgeStep(0.5, 0.05, 0))
    is_sharp = is_unpaired & ~(is_buried | is_cap | is_sheet)
    for fraction in (0.5, 0.3, 0.7, 0.1, 0.9):
        is_sharp[is_sharp] = probe_edges(is_sharp, _EdgeStep(fraction, 0.3, 0.3))
    return np.packbits([*is_buried, is_sheet, *is_sharp, is_cap], axis=0, bitorder="little").ravel()


def _has_unexposed_sample(test: ExposureTest, faces: NDArray[Any], is_connected: bool) -> bool:
    def has_unexposed_points(counts: NDArray[Any]) -> Any:
        sampled = faces[counts > 0]
        points, owners = distribute_points(test.corners.take(sampled, 2), counts[counts > 0])
        count_windings = functools.partial(test.count_windings, points, sampled.take(owners))
        # Only the back shows a face that coincides with one of another component.
        return count_windings(1).any() or (not is_connected and (abs(count_windings(-1)) > 1).any())

    counts = apportion_by_area(test.areas.take(faces), _QUICK_TEST_SAMPLES)
    counts[:: -(-len(faces) // _QUICK_TEST_SAMPLES)] += 1
    passes = [counts] if is_connected else [counts, 1 - np.sign(counts)]
    return any(map(has_unexposed_points, passes))


def _split_and_classify(test: ExposureTest, overlaps: Overlaps, density: float) -> _Pieces:
    """Split the faces at intersections. A piece that needs more samples is `_UNKNOWN`."""
    normals = test.normals * test.has_normal
    corners, faces = split_at_intersections(overlaps, test.corners, normals, test.tolerance)
    unsplit = np.flatnonzero(test.has_normal & (np.bincount(faces, minlength=len(test.areas)) == 0))
    has_area = has_stable_normal(corners / test.mesh.resolution)
    corners, faces = corners.compress(has_area, 2), faces[has_area]
    # Beside an intersection, the other face is within the contact tolerance. An open face is tested
    # up to its corners all the same, since its exposure also changes elsewhere.
    tested = np.where(test.is_closed.take(faces), _shrink_triangles(corners), corners)
    exposures, is_mixed = _sample_exposures(test, tested, faces, density)
    pieces = _Pieces(corners, faces, np.where(is_mixed, _UNKNOWN, exposures[0]))
    return concatenate_results([_classify_small_faces(test, unsplit), pieces])


def _classify_small_faces(test: ExposureTest, faces: NDArray[Any]) -> _Pieces:
    """Classify a small face by one point, if all faces with a corner in the same voxels agree."""
    corners, exposures = test.corners.take(faces, 2), np.full(len(faces), _UNKNOWN)
    is_small = map_blocks(compute_squared_lengths, corners).max(0) < _MAX_SMALL_EDGE_LENGTH**2
    points = dot(corners.compress(is_small, 2), _CENTRAL_WEIGHTS)
    exposures[is_small] = test.classify_points(points, faces[is_small])
    # Each bucket of voxels has a bit per exposure. A hash collision only causes more samples.
    buckets = dot(corners.astype(np.int32).swapaxes(0, 1), _HASH_STRIDES) & _BUCKET_COUNT - 1
    masks = np.zeros(_BUCKET_COUNT, np.uint8)
    for exposure in np.flatnonzero(np.bincount(exposures)).tolist():
        masks[buckets.compress(exposures == exposure, 1)] |= 1 << exposure
    exposures[(masks.take(buckets) != 1 << exposures).any(0)] = _UNKNOWN
    return _Pieces(corners, faces, exposures)


def _sample_exposures(
    test: ExposureTest, corners: Floats, faces: NDArray[Any], density: float
) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    """Return the (3, N) exposures at the corners, and whether each triangle has several."""
    areas = map_blocks(compute_normals, corners)[1]
    lengths = np.sqrt(compute_squared_lengths(corners).max(0))
    # A long, thin triangle needs samples along its length, whatever its area.
    sample_counts = (density * np.maximum(areas, 2 * (lengths - _MIN_EDGE_LENGTH))).astype(int)
    points, owners = distribute_points(corners, sample_counts)
    owners = np.concatenate([*[np.arange(len(faces))] * 3, owners])
    points = np.concatenate([*_inset_corners(corners), points], 1)
    exposures = test.classify_points(points, faces.take(owners))
    is_mixed = np.bincount(owners, exposures != exposures.take(owners)) > 0
    return exposures[: 3 * len(faces)].reshape(3, -1), is_mixed


def _subdivide_by_exposure(
    test: ExposureTest, corners: Floats, faces: NDArray[Any], density: float
) -> _Pieces:
    """Bisect each triangle whose sample points differ in exposure, down to `_MIN_EDGE_LENGTH`."""
    finished: list[_Pieces] = []
    while len(faces) or not finished:
        exposures, is_mixed = _sample_exposures(test, corners, faces, density)
        is_split = is_mixed & (compute_squared_lengths(corners).max(0) > _MIN_EDGE_LENGTH**2)
        is_split &= 4 * is_split.sum() <= _MAX_PIECES_PER_ROUND
        finished.append(_Pieces(corners, faces, exposures).select_rows(~is_split))
        corners, faces = corners.compress(is_split, 2), faces[is_split]
        for _ in range(2):
            corners, parents = _bisect_long_triangles(corners)
            faces = faces.take(parents)
    return concatenate_results(finished)


def _bisect_long_triangles(corners: Floats) -> tuple[Floats, NDArray[Any]]:
    """Halve the longest edge of each triangle, if it is long. Also return each piece's parent."""
    lengths = compute_squared_lengths(corners)
    is_long = lengths.max(0) > _MIN_EDGE_LENGTH**2
    short, long = np.flatnonzero(~is_long), np.flatnonzero(is_long)
    a, b, c = rotate_corners(corners.take(long, 2), lengths.argmax(0).take(long))
    halves = np.array([a, (a + b) / 2, c]), np.array([(a + b) / 2, b, c])
    return np.concatenate([corners.take(short, 2), *halves], 2), np.r_[short, long, long]


def _cut_at_transition(test: ExposureTest, pieces: _Pieces) -> _Pieces:
    """Cut off the corner whose exposure differs from the others, which makes 3 pieces of each.

    The cut lies just on the less exposed side, so that the surface has no gaps.
    """
    differing_corners = find_differing_corners(pieces.exposures)
    corners = rotate_corners(pieces.corners, differing_corners)
    exposures = rotate_corners(pieces.exposures[:, None], differing_corners)[:, 0]
    inset, fractions = _inset_corners(corners), np.zeros((2, len(differing_corners)))
    for step in 0.5 ** np.arange(1, _CUT_BISECTIONS + 1):
        points = inset[0] + (fractions + step)[:, None] * (inset[1:] - inset[0])
        found = test.classify_points(np.concatenate(points, 1), np.tile(pieces.faces, 2))
        fractions += step * (found.reshape(2, -1) == exposures[0])
    fractions += step * (_EXPOSURE_RANKS[exposures[0]] > _EXPOSURE_RANKS[exposures[1:]])
    faces = np.tile(pieces.faces, 3)
    return _Pieces(split_off_corners(corners, fractions), faces, exposures.ravel())


def _shrink_triangles(corners: Floats) -> Floats:
    """Move each edge inward by `_EDGE_INSET`, but at most halfway to the incentre."""
    weights = np.sqrt(np.roll(compute_squared_lengths(corners), -1, 0))
    perimeters = weights.sum(0)
    incentres = (weights[:, None] * corners).sum(0) / perimeters
    inradii = 2 * compute_normals(corners)[1] / perimeters
    return np.asarray(corners + np.minimum(_EDGE_INSET / inradii, 0.5) * (incentres - corners))


def _inset_corners(corners: Floats) -> Floats:
    """Move each corner inward, unequally along its two edges, so that none lands on a diagonal."""
    weights = np.minimum(_CORNER_INSET / np.sqrt(compute_squared_lengths(corners).max(0)), 0.06)
    ahead, behind = (np.roll(corners, shift, 0) - corners for shift in (-1, 1))
    return np.asarray(corners + weights * (ahead + 1.27 * behind))


def _compute_edge_probes(corners: Floats, step: _EdgeStep) -> Floats:
    """Return a point just outside the first edge of each triangle."""
    start, end, _ = corners
    normals, _ = compute_normals(corners)
    outward = np.array(cross(end - start, normals))
    outward *= step.outward / np.maximum(np.sqrt(dot(outward, outward)), 1e-30)
    return np.asarray(start + step.fraction * (end - start) + outward - step.depth * normals)
