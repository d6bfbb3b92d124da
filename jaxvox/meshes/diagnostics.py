"""How much of a mesh's solid is a guess, estimated on its voxel grid."""

import operator
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jaxvox.grids import bits, packed, scans
from jaxvox.grids.crop import CropBox, find_occupied_slabs
from jaxvox.grids.resize import pad_to_standard_cube, round_up_resolution
from jaxvox.grids.voxels import PackedVoxels, count_voxels, lookup_voxels
from jaxvox.meshes.orientation import Topology
from jaxvox.meshes.triangles import (
    apportion_by_area,
    compute_normals,
    distribute_points,
    map_blocks,
)
from jaxvox.meshes.voxelize import MeshVoxels
from jaxvox.runtime.platform import platform_jit

_SAMPLE_COUNT = 2**13
_MAX_HOLLOW_TEST_RESOLUTION = 128
# A mesh is shrunk if it occupies less than this fraction of the grid's slabs along every axis.
_MIN_OCCUPIED_FRACTION = 1 / 8


class Diagnostics(NamedTuple):
    """The `manifest.Entry` attributes of the same names."""

    cap_fraction: float = 0.0
    buried_fraction: float = 0.0
    enclosing: bool = False
    shrunk: bool = False
    hollow: bool = False


def diagnose_solid(topology: Topology, voxels: MeshVoxels, gap: int) -> Diagnostics:
    mesh, labels, is_closed, *_ = topology.components
    slabs = find_occupied_slabs(voxels.solid)
    box = CropBox.from_slabs(voxels.solid, slabs, 0)
    interior = packed.erode_grid(solid := box.crop_grid(voxels.solid))
    result = Diagnostics(
        hollow=_is_hollow(box, solid, interior, gap),
        shrunk=max(map(len, slabs)) < _MIN_OCCUPIED_FRACTION * mesh.resolution,
    )
    if len(is_closed) == 1 and not topology.single_sided_count:
        return result

    def compute_areas_and_centres(faces: NDArray[np.intp]) -> tuple[NDArray[Any], NDArray[Any]]:
        corners = mesh.gather_corners(faces)
        return compute_normals(corners)[1], corners.mean(0)

    areas, centres = map_blocks(compute_areas_and_centres, np.arange(len(labels)))
    if not areas.any():
        return result
    words = voxels.watertight_surface.words | voxels.open_surface.words
    boundary = solid.words ^ interior.words
    caps = boundary & ~packed.dilate_grid(box.crop_grid(PackedVoxels(words, mesh.resolution))).words
    # A voxel that is only one voxel deep could hold the exterior surface of a crease.
    deep = box.restore_grid(packed.erode_grid(interior))

    def is_in_eroded_solid(points: NDArray[np.float64]) -> NDArray[np.bool_]:
        return np.asarray(lookup_voxels(deep, points.astype(np.int64)))

    counts = apportion_by_area(areas, _SAMPLE_COUNT)
    points, _ = distribute_points(mesh.gather_corners(counts > 0), counts[counts > 0])
    component_areas = np.bincount(labels, areas)
    is_enclosed = np.bincount(labels, areas * is_in_eroded_solid(centres)) > component_areas / 2
    return result._replace(
        cap_fraction=round(count_voxels(caps) / count_voxels(boundary), 3),
        buried_fraction=round(float(is_in_eroded_solid(points).mean()), 3),
        enclosing=bool(is_enclosed.any()),
    )


def _is_hollow(box: CropBox, solid: PackedVoxels, interior: PackedVoxels, gap: int) -> bool:
    """Return whether the empty volume between thin walls is at least 1/4 of the `interior`.

    A wall is thin if it is no thicker than a voxelized surface with the creases that sealing `gap`
    fills. So a cup with a thick wall is not hollow, and a shape without an interior is.
    """
    radius, resolution = max(1, (gap + 1) // 2), round_up_resolution(box.grid.depth)
    eroded = packed.reduce_window(interior, operator.and_, radius - 1, radius - 1)
    walls = solid.words ^ packed.reduce_window(eroded, operator.or_, radius, radius).words
    min_volume = count_voxels(interior.words) // 4
    # A wall's cell ends the rays of at most three lines of cells, and a cell needs four rays.
    line_volume = resolution * max(1, resolution // _MAX_HOLLOW_TEST_RESOLUTION) ** 2
    if 3 * line_volume * count_voxels(walls) < 4 * min_volume:
        return False
    grids = box.restore_grid(PackedVoxels(walls, solid.depth)), box.grid
    return int(_count_voxels_between_walls(*map(pad_to_standard_cube, grids))) >= min_volume


@platform_jit()
def _count_voxels_between_walls(walls: PackedVoxels, solid: PackedVoxels) -> jax.Array:
    """Count the empty voxels from which at least four of the six axis rays hit `walls` first."""
    resolution = solid.depth
    while walls.depth > _MAX_HOLLOW_TEST_RESOLUTION:
        walls, solid = packed.halve_grid(walls), packed.halve_grid(solid)
    votes = scans.count_votes(scans.cast_axis_rays(walls.words, solid.words))
    enclosed = scans.threshold_vote_counts(votes, 4) & ~solid.words
    return bits.count_members(enclosed) * np.uint32((resolution // walls.depth) ** 3)
