"""The triangle mesh type, its size limits and its validation."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxvox.errors import UsageError

MAX_TRIANGLES = 5_000_000
MAX_VERTICES = 3 * MAX_TRIANGLES


class Mesh(NamedTuple):
    vertices: NDArray[np.float64]  # (V, 3)
    faces: NDArray[Any]  # (F, 3) indices into `vertices`


EMPTY_MESH = Mesh(np.zeros((0, 3)), np.zeros((0, 3), np.int64))


def check_triangle_count(count: int) -> None:
    if count > MAX_TRIANGLES:
        raise UsageError(f"the mesh has {count:,} triangles; the limit is {MAX_TRIANGLES:,}")


def check_vertex_count(count: int) -> None:
    if count > MAX_VERTICES:
        raise UsageError(f"the mesh has {count:,} vertices; the limit is {MAX_VERTICES:,}")


def check_indices(indices: NDArray[Any], vertex_count: int) -> None:
    if indices.size and not 0 <= indices.min() <= indices.max() < vertex_count:
        raise UsageError(
            f"face indices must be in [0, {vertex_count}), "
            f"got min={indices.min()}, max={indices.max()}"
        )


def validate_mesh(vertices: ArrayLike, faces: ArrayLike) -> Mesh:
    points, triangles = np.asarray(vertices, np.float64), np.asarray(faces)
    if not triangles.size:
        raise UsageError("the mesh has no faces: it is empty, or a point cloud")
    if points.shape[1:] != (3,) or triangles.shape[1:] != (3,) or triangles.dtype.kind not in "iu":
        raise UsageError(
            f"vertices must be (V, 3) and faces must be (F, 3) integers, got {points.shape} "
            f"and {triangles.shape} of {triangles.dtype}. Triangulate any polygons."
        )
    check_triangle_count(len(triangles))
    check_indices(triangles, len(points))
    return Mesh(points, triangles)
