"""The cavities that several watertight components close together, as six boards close a crate.

No component winds around such a cavity, so only a flood fill finds it. But voxels also close a
narrow neck or slot. There, exposed faces lead to the outside, so their voxels are not walls.
"""

import numpy as np
from numpy.typing import NDArray

from jaxvox.grids import packed
from jaxvox.grids.crop import apply_cropped
from jaxvox.grids.voxels import (
    PackedVoxels,
    count_voxels,
    create_empty_grid,
    lookup_voxels,
    set_voxels,
)
from jaxvox.meshes.exposure import ExposureTest
from jaxvox.meshes.flood import fill_enclosed_voxels
from jaxvox.meshes.quantize import QuantizedMesh
from jaxvox.meshes.triangles import sample_dense_points
from jaxvox.runtime.ops import Array

_MIN_CAVITY_VOXELS = 64  # Fewer are usually pockets of a crease, and not worth the test.


def find_cavities(
    mesh: QuantizedMesh, surface: PackedVoxels, centres: PackedVoxels, enclosed: NDArray[np.uint32]
) -> Array:
    """Return the words of the cavities of the watertight `mesh`.

    Args:
        surface: The voxels that its faces overlap.
        centres: The voxels whose centre it winds around.
        enclosed: The words that a flood fill adds to the union of both.
    """
    if count_voxels(enclosed[enclosed != 0]) < _MIN_CAVITY_VOXELS:
        return np.zeros_like(enclosed)
    solid = PackedVoxels(surface.words | centres.words, surface.depth)
    walls = PackedVoxels(apply_cropped(packed.erode_grid, solid).words & centres.words, solid.depth)
    cavities = enclosed & fill_enclosed_voxels(walls).words
    if cavities.any():
        exposed = packed.dilate_grid(_find_exposed_voxels(mesh, walls))
        walls = PackedVoxels(walls.words & ~(exposed.words & surface.words), walls.depth)
        cavities &= fill_enclosed_voxels(walls).words
    return cavities


def _find_exposed_voxels(mesh: QuantizedMesh, region: PackedVoxels) -> PackedVoxels:
    """Return the voxels of `region` that hold one of a dense set of exposed points."""
    empty, is_closed = create_empty_grid(mesh.resolution), np.ones(len(mesh.faces), bool)
    test = ExposureTest(mesh, is_closed, empty, empty)
    exposed = create_empty_grid(mesh.resolution)
    for points, faces in sample_dense_points(test.corners, test.areas * test.has_normal):
        rows = np.flatnonzero(lookup_voxels(region, voxels := points.astype(np.int64)))
        windings = test.count_windings(points.take(rows, 1), faces.take(rows))
        # A negative winding number is that of a lobe that is inside out, and exposed at its back.
        set_voxels(exposed, voxels.take(rows[windings <= 0], 1))
    return exposed
