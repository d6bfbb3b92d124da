"""Extracting the exterior surface of a mesh's solid from its triangles and its voxels."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np

from jaxvox.fields.exterior import ExteriorMesh
from jaxvox.fields.voxel_surface import triangulate_boundary
from jaxvox.grids import packed, scans
from jaxvox.grids.crop import apply_cropped
from jaxvox.grids.voxels import PackedVoxels
from jaxvox.meshes.clipping import clip_to_exterior
from jaxvox.meshes.exposure import ExposureTest
from jaxvox.meshes.orientation import Topology
from jaxvox.meshes.rasterize import NO_OVERLAPS, rasterize_mesh
from jaxvox.meshes.triangles import compute_normals, map_blocks
from jaxvox.meshes.voxelize import MeshVoxels
from jaxvox.runtime.ops import fusion_barrier
from jaxvox.runtime.platform import platform_jit

_CREASE_DEPTH = 2  # In voxels.
_AXIS_STEPS = [(1, 0, 0), (-1, 0, 0), (0, 1, 0), (0, -1, 0), (0, 0, 1), (0, 0, -1)]


def extract_exterior(topology: Topology, voxels: MeshVoxels) -> ExteriorMesh:
    """Return the pieces of a mesh's triangles that bound its solid, and the caps of its holes."""
    mesh, grid = topology.get_distinct_mesh(), voxels.solid
    interior = voxels.watertight_solid.words & ~voxels.watertight_surface.words
    open_solid = open_interior = voxels.open_solid
    caps = np.zeros((3, 3, 0))
    has_cavity = not np.array_equal(grid.words, voxels.watertight_solid.words)
    if is_guessed := topology.single_sided_count or has_cavity:
        grids = _remove_sealed_creases(voxels._replace(overlaps=NO_OVERLAPS))  # Of a fixed shape.
        grid, open_solid, open_interior = jax.device_get(grids)
        caps, interior = triangulate_boundary(grid, open_interior), interior | open_interior.words
    is_closed = np.arange(len(mesh.faces)) < len(topology.watertight.faces)
    test = ExposureTest(mesh, is_closed, open_solid, open_interior)
    is_connected = len(topology.components.is_closed) == 1
    surface, flags = clip_to_exterior(test, caps, voxels.overlaps, is_connected=is_connected)
    pieces, mesh_area = surface[..., : len(flags) - caps.shape[2]], test.areas.sum()
    del test  # Its tables are several times as large as the mesh.
    if is_guessed and map_blocks(compute_normals, pieces)[1].sum() < mesh_area - 1:
        # A voxel that only buried triangles pass through is interior too.
        touched = rasterize_mesh(mesh.replace_triangles(pieces)).surface
        interior |= apply_cropped(packed.erode_grid, grid).words & ~touched.words
    surface = map_blocks(lambda block: (block / grid.depth - 0.5).astype(np.float32), surface)
    return ExteriorMesh.from_triangles(surface, flags, grid, PackedVoxels(interior, grid.depth))


@platform_jit()
def _remove_sealed_creases(voxels: MeshVoxels) -> tuple[PackedVoxels, ...]:
    """Drop the voxels that sealing put in creases: their staircase would cover the triangles.

    Returns:
        The solid, its part that is due to open components, and the voxels of that part that no open
        triangle touches.
    """
    solid, watertight = jnp.asarray(voxels.solid.words), voxels.watertight_solid.words
    depth, sealed = voxels.solid.depth, voxels.open_solid.words
    for _ in range(_CREASE_DEPTH):
        neighbors = (scans.shift_by_step(solid, step) for step in _AXIS_STEPS)
        is_enclosed = functools.reduce(operator.and_, neighbors)
        solid = fusion_barrier(solid & (is_enclosed | watertight | voxels.open_filled.words))
    interior = PackedVoxels(solid & ~voxels.open_surface.words & (sealed | ~watertight), depth)
    open_solid = solid & (sealed | packed.dilate_grid(interior).words)
    return PackedVoxels(solid, depth), PackedVoxels(open_solid, depth), interior
