"""Fitting the frame, the cube that the grid covers, and rounding vertices to a lattice in it."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxvox.errors import UsageError
from jaxvox.grids.transforms import Matrix, create_affine_matrix, parse_axes
from jaxvox.meshes.mesh import Mesh
from jaxvox.meshes.overlap import MAX_COORDINATE
from jaxvox.options import Frame

POSITION_BITS = 24  # Float32 holds every such position in the unit cube exactly.


def validate_frame(frame: Frame) -> str | tuple[float, ...]:
    """Return the frame's name or its four numbers, which may be a comma-separated string."""
    if isinstance(frame, str) and frame in ("diagonal", "binvox"):
        return frame
    with contextlib.suppress(ValueError, TypeError):
        cube = tuple(map(float, frame.split(",") if isinstance(frame, str) else frame))
        if len(cube) == 4 and np.isfinite(cube).all() and cube[3] > 0:
            return cube
    raise UsageError(
        f"frame is {frame!r}, but must be 'diagonal', 'binvox', or a cube's lowest corner and "
        "edge length, such as -0.5,-0.5,-0.5,1"
    )


class QuantizedMesh(NamedTuple):
    """A mesh in its grid's axes, with vertices rounded to a fixed-point lattice.

    Attributes:
        vertices: (3, V) lattice coordinates, from the grid's lowest corner.
        faces: (F, 3) indices into `vertices`.
        resolution: The edge length of the grid, in voxels.
        subvoxel_resolution: Lattice units per voxel.
        positions: (3, V) voxel coordinates, rounded only to `2**-POSITION_BITS` of the grid's edge.
        to_source: The 4×4 matrix from voxel coordinates to the source's.
    """

    vertices: NDArray[np.int32]
    faces: NDArray[Any]
    resolution: int
    subvoxel_resolution: int
    positions: NDArray[np.float64]
    to_source: Matrix

    def gather_corners(self, faces: slice | NDArray[Any] = np.s_[:]) -> NDArray[np.float64]:
        """Return the (3, 3, F) `positions` of `faces`, indexed [corner, axis, face]."""
        return np.stack([self.positions.take(corner, 1) for corner in self.faces[faces].T])

    def replace_triangles(self, corners: NDArray[np.float64]) -> "QuantizedMesh":
        """Return the mesh of the (3, 3, F) `corners`, in the same frame."""
        positions = np.concatenate(corners, 1)
        vertices = np.rint(positions * self.subvoxel_resolution).astype(np.int32)
        faces = np.arange(positions.shape[1]).reshape(3, -1).T
        return self._replace(vertices=vertices, faces=faces, positions=positions)


def quantize_mesh(
    mesh: Mesh, resolution: int, frame: Frame, axes: str | None = None
) -> QuantizedMesh:
    """Fit `frame` around `mesh` in source coordinates, reorient both by `axes`, and quantize."""
    frame, (vertices, faces) = validate_frame(frame), mesh
    subvoxel_resolution = 1 << (MAX_COORDINATE // resolution).bit_length() - 1
    # Unused vertices must not affect the bounds, so a used vertex replaces them.
    is_used, points = np.zeros(len(vertices), bool), np.array(vertices.T, order="C")
    is_used[faces] = True
    points[:, np.flatnonzero(~is_used)] = points[:, faces[0, :1]]
    low, high = points.min(1), points.max(1)
    origin, width = _fit_frame(low, high, frame)

    source_from_axes = np.eye(4)
    if axes:
        order, flips = map(list, zip(*parse_axes(axes, 3), strict=True))
        signs = np.where(flips, -1, 1)
        points = points[order] * signs[:, None]
        origin = origin[order] * signs - np.multiply(flips, width)
        source_from_axes[:3, :3] = np.eye(3)[:, order] * signs
        if np.linalg.det(source_from_axes) < 0:  # A reflection reverses the winding.
            faces = faces[:, ::-1]

    points -= origin[:, None]
    positions = np.rint(points * (2**POSITION_BITS / width)).clip(0, 2**POSITION_BITS)
    positions *= resolution / 2**POSITION_BITS
    points *= subvoxel_resolution * resolution / width
    np.rint(points, out=points)
    if points.min() < 0 or points.max() > subvoxel_resolution * resolution:
        raise UsageError(
            f"the mesh spans {low.tolist()} to {high.tolist()}, which is not within the frame "
            f"{frame}. Use a larger frame, or 'diagonal'."
        )
    to_source = source_from_axes @ create_affine_matrix(width / resolution, origin)
    return QuantizedMesh(
        points.astype(np.int32), faces, resolution, subvoxel_resolution, positions, to_source
    )


def _fit_frame(low: Matrix, high: Matrix, frame: Frame) -> tuple[Matrix, float]:
    """Return the lowest corner and edge length of `frame`, for the bounds `low` and `high`."""
    if not (np.abs([low, high]) < 1e300).all():
        raise UsageError(f"the mesh has NaN or infinite vertices: it spans {low} to {high}")
    extent = high - low
    longest = float(extent.max())
    if not longest:
        raise UsageError(f"the mesh has no extent: all its vertices are at {low.tolist()}")
    if frame == "binvox":
        return low, longest
    if frame == "diagonal":
        diagonal = longest * float(np.sqrt(np.square(extent / longest).sum()))
        return low + (extent - diagonal) / 2, diagonal
    return np.array(frame[:3], np.float64), float(frame[3])
