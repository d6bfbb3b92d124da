"""Stacking the surfaces of several shapes into one batch."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxvox.errors import UsageError
from jaxvox.fields.exterior import ExteriorMesh, get_padded_count
from jaxvox.fields.surface import Surface, check_surface
from jaxvox.fields.triangle_tree import TriangleGeometry
from jaxvox.fields.voxel_surface import triangulate_boundary
from jaxvox.meshes.clipping import CAP


def stack_surfaces(surfaces: Iterable[Surface]) -> Surface:
    """Stack surfaces along a new leading axis, for `jax.vmap`. It runs on the host.

    Triangles are padded to the largest count, which is one of a few fixed sizes.

    Args:
        surfaces: Of meshes or of voxels, with equal numbers of points and equal grid resolutions.

    Returns:
        A `Surface` of NumPy arrays, with (B, N, 3) points.

    >>> key, corners = jax.random.key(0), np.eye(4)[:, :3]
    >>> faces = [[0, 1, 2], [0, 2, 3], [0, 3, 1], [1, 3, 2]]
    >>> surfaces = [jaxvox.sample_mesh(key, corners * [1, 1, z], faces, 100) for z in (1, 2)]
    >>> jax.vmap(jaxvox.signed_distance)(jaxvox.stack_surfaces(surfaces), np.zeros((2, 5, 3))).shape
    (2, 5)
    """
    return stack_and_pad_surfaces(surfaces)


def stack_and_pad_surfaces(surfaces: Iterable[Surface], min_face_count: int = 0) -> Surface:
    """`stack_surfaces`. With a `min_face_count`, the result is padded to at least that size."""
    surfaces = jax.device_get(list(surfaces))
    for surface in surfaces:
        check_surface(surface)
    if len(sizes := {(len(surface.points), surface.grid.depth) for surface in surfaces}) != 1:
        raise UsageError(
            "surfaces must be one or more, with the same (number of points, resolution), got "
            f"{sorted(sizes)}"
        )
    if any(surface.pose for surface in surfaces):
        surfaces = [surface if surface.pose else surface.transform() for surface in surfaces]
    if min_face_count or any(
        isinstance(surface.geometry, TriangleGeometry) for surface in surfaces
    ):
        geometries = [_to_triangle_geometry(surface) for surface in surfaces]
        size = max(get_padded_count(min_face_count), *(len(g.corners) for g in geometries))
        surfaces = [
            dataclasses.replace(surface, geometry=_pad_triangles(geometry, size))
            for surface, geometry in zip(surfaces, geometries, strict=True)
        ]
    stacked: Surface = jax.tree.map(lambda *leaves: np.stack(leaves), *surfaces)
    return stacked


def _to_triangle_geometry(surface: Surface) -> TriangleGeometry:
    if isinstance(surface.geometry, TriangleGeometry):
        return surface.geometry
    grid = surface.grid
    corners = triangulate_boundary(grid, grid) / grid.depth - 0.5
    flags = np.full(corners.shape[2], CAP, np.uint8)
    return ExteriorMesh.from_triangles(corners, flags, grid, grid).to_geometry()


def _pad_triangles(geometry: TriangleGeometry, size: int) -> TriangleGeometry:
    if size == len(geometry.corners):
        return geometry
    rows = np.arange(size)
    tables: dict[str, Any] = {
        name: getattr(geometry, name).take(rows, 0, mode="clip")
        for name in ("corners", "normals", "radii", "neighbors", "is_cap")
    }
    return dataclasses.replace(geometry, **tables)
