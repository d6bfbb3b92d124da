"""Triangulation of polygons and triangle strips, shared by all file formats."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxvox.errors import UsageError
from jaxvox.meshes.mesh import Mesh, check_indices, check_triangle_count

MAX_CONCAVE_CORNERS = 100_000  # Ear clipping can take quadratic time.
_TRIANGLES_PER_CHUNK = 2**18


def concatenate_ranges(starts: NDArray[Any], sizes: NDArray[Any], step: int = 1) -> NDArray[Any]:
    """Concatenate `start + step * arange(size)` over all pairs of `starts` and `sizes`."""
    values: NDArray[np.int64] = (starts - step * (sizes.cumsum() - sizes)).repeat(sizes)
    values += np.arange(0, step * len(values), step)
    return values


def triangulate_polygons(
    vertices: NDArray[Any], corners: NDArray[Any], sizes: NDArray[Any]
) -> Mesh:
    """Return triangles that cover the polygons exactly, with the same winding.

    Args:
        corners: The concatenated vertex indices of all polygons.
        sizes: The corner count of each polygon. Polygons with fewer than three are dropped.
    """
    vertices, counts = np.asarray(vertices, np.float64), np.maximum(sizes - 2, 0)
    check_triangle_count(int(counts.sum()))
    check_indices(corners, len(vertices))
    corners = corners.astype(np.int64, copy=False)
    if (sizes == 3).all():
        return Mesh(vertices, corners.reshape(-1, 3))

    starts, sizes, counts = (a[counts > 0] for a in (np.cumsum(sizes) - sizes, sizes, counts))
    second = concatenate_ranges(starts + 1, counts)
    fans = corners[np.stack([np.repeat(starts, counts), second, second + 1], 1)]
    if not len(fans):
        return Mesh(vertices, fans)
    keep_mask, clipped = np.ones(len(sizes), bool), []
    for polygon in np.flatnonzero(_find_invalid_fans(vertices, fans, counts)):
        outline = corners[starts[polygon] :][: sizes[polygon]]
        if len(ears := _clip_ears(vertices[outline])):
            keep_mask[polygon] = False
            clipped.append(outline[ears])
    return Mesh(vertices, np.concatenate([fans[np.repeat(keep_mask, counts)], *clipped]))


def _find_invalid_fans(vertices: NDArray[Any], fans: NDArray[Any], counts: NDArray[Any]) -> Any:
    """Mask the polygons whose fan has a reversed triangle. Any other fan is an exact cover."""
    normals, offsets = np.empty((len(fans), 3)), np.cumsum(counts) - counts
    with np.errstate(all="ignore"):  # Non-finite vertices are rejected later.
        for start in range(0, len(fans), _TRIANGLES_PER_CHUNK):
            chunk = slice(start, start + _TRIANGLES_PER_CHUNK)
            a, b, c = (vertices.take(corner, 0) for corner in fans[chunk].T)
            normals[chunk] = np.cross(b - a, c - a)
        polygon_normals = np.add.reduceat(normals, offsets)
        alignment = np.einsum("ij,ij->i", normals, np.repeat(polygon_normals, counts, 0))
        # With collinear corners, rounding gives the alignment either sign.
        return np.minimum.reduceat(alignment, offsets) < -1e-9 * np.square(polygon_normals).sum(1)


def _clip_ears(outline: NDArray[np.float64]) -> NDArray[np.uint32]:
    """Triangulate one (N, 3) polygon, projected along the dominant axis of its normal."""
    import mapbox_earcut

    if len(outline) > MAX_CONCAVE_CORNERS:
        raise UsageError(
            f"a concave face has {len(outline):,} corners; the limit is {MAX_CONCAVE_CORNERS:,}"
        )
    points = outline - outline[0]
    products = points[:-1].T @ points[1:]
    normal = (products - products.T)[(1, 2, 0), (2, 0, 1)]
    axis = int(np.abs(normal).argmax())
    projected = points.take((axis - 2, axis - 1), 1)
    ears = mapbox_earcut.triangulate_float64(projected, np.array([len(projected)], np.uint32))
    # Earcut returns counterclockwise triangles, whatever the polygon's winding.
    return np.reshape(ears, (-1, 3))[:, :: 1 if normal[axis] > 0 else -1]


def triangulate_strips(vertices: NDArray[Any], strips: NDArray[Any]) -> NDArray[np.int64]:
    """Return the (F, 3) faces of concatenated triangle strips, which -1 separates."""
    check_indices(strips[strips != -1], len(vertices))
    strips, positions = strips.astype(np.int64), np.arange(len(strips))
    triangles = np.stack([strips[:-2], strips[1:-1], strips[2:]], 1)
    last_restart = np.maximum.accumulate(np.where(strips < 0, positions, -1))
    flip_mask = (positions - last_restart)[:-2] % 2 == 0
    triangles[flip_mask] = triangles[flip_mask][:, (0, 2, 1)]
    triangles = triangles[(triangles >= 0).all(1)]
    # Writers also join strips by degenerate triangles, which would rasterize to lines of voxels.
    points = vertices[triangles]
    return triangles.compress((points != np.roll(points, 1, 1)).any(2).all(1), 0)
