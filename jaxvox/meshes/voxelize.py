"""Surface and solid voxelization of triangle meshes."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxvox.grids.resize import crop_grid_like, pad_to_standard_cube
from jaxvox.grids.voxels import MAX_RESOLUTION, PackedVoxels, create_empty_grid
from jaxvox.meshes.cavities import find_cavities
from jaxvox.meshes.crossings import Crossings
from jaxvox.meshes.flood import fill_enclosed_voxels
from jaxvox.meshes.interior import fill_interior
from jaxvox.meshes.mesh import validate_mesh
from jaxvox.meshes.orientation import Components, Topology, flip_faces
from jaxvox.meshes.quantize import quantize_mesh
from jaxvox.meshes.rasterize import Overlaps, rasterize_mesh
from jaxvox.meshes.scanlines import fill_by_winding
from jaxvox.options import DEFAULT_GAP, Frame
from jaxvox.validation import validate_int


def voxelize(
    vertices: ArrayLike,
    faces: ArrayLike,
    resolution: int = 256,
    *,
    frame: Frame = "diagonal",
    solid: bool = False,
) -> NDArray[np.bool_]:
    """Voxelize the surface or the solid of a triangle mesh. It runs on the host: do not `jit` it.

    Vertices are first rounded to a lattice with 2^k units per voxel, for the largest k that gives
    at most 16,384 units per axis: 1/64 voxel at 256³. The overlap test is then exact, and so equal
    on every backend. Voxels are closed cubes: a face on the boundary between two overlaps both.

    Args:
        vertices: (V, 3) coordinates.
        faces: (F, 3) indices into `vertices`.
        resolution: The edge length of the grid, in voxels.
        frame: The cube that the grid covers. "diagonal": centred on the mesh's bounding box, and
            as wide as that box's diagonal, like the paper's data. "binvox": from the box's lowest
            corner, and as wide as its longest edge. Or `(x, y, z, edge_length)`: a fixed cube with
            that lowest corner, which must contain the mesh.
        solid: Fill the interior too, as `precompute` does. A watertight component fills what it
            encloses. An open one fills the region behind its faces, and its cracks are sealed.

    Returns:
        A (resolution,) * 3 bool array indexed [x, y, z].

    >>> corners = [[0, 0, 0], [1, 0, 0], [0, 1, 0]]
    >>> int(jaxvox.voxelize(corners, [[0, 1, 2]], 4, frame="binvox").sum())
    13
    """
    resolution = validate_int("resolution", resolution, 1, MAX_RESOLUTION)
    mesh = quantize_mesh(validate_mesh(vertices, faces), resolution, frame)
    grid = solidify_mesh(Topology.from_mesh(mesh)).solid if solid else rasterize_mesh(mesh).surface
    return np.ascontiguousarray(grid)


class MeshVoxels(NamedTuple):
    """One mesh's solid and what it was made of, on the host. Absent parts are empty grids.

    Attributes:
        solid: The voxels that the shape overlaps.
        watertight_surface, watertight_solid: Those that its watertight components overlap.
        open_surface: Those that the triangles of its open components overlap.
        open_filled: The same, with the voxels behind those triangles.
        open_solid: The same, sealed.
        overlaps: Those of the faces of `Topology.get_distinct_mesh`, if they were requested.
    """

    solid: PackedVoxels
    watertight_surface: PackedVoxels
    watertight_solid: PackedVoxels
    open_surface: PackedVoxels
    open_filled: PackedVoxels
    open_solid: PackedVoxels
    overlaps: Overlaps


def voxelize_surface(topology: Topology, *, lists_overlaps: bool) -> MeshVoxels:
    """Voxelize a mesh as one open surface, without an interior."""
    surface, overlaps = rasterize_mesh(topology.get_distinct_mesh(), lists_overlaps=lists_overlaps)
    empty = create_empty_grid(surface.depth)
    return MeshVoxels(surface, empty, empty, surface, surface, surface, overlaps)


def solidify_mesh(
    topology: Topology, gap: int = DEFAULT_GAP, *, lists_overlaps: bool = False
) -> MeshVoxels:
    """Voxelize the solid of a mesh. Only its open components are sealed by `gap`."""
    closed_count, open_count = len(topology.watertight.faces), topology.single_sided_count
    surface, closed_overlaps = rasterize_mesh(topology.watertight, lists_overlaps=lists_overlaps)
    centres = fill_by_winding(topology.watertight) if closed_count else surface
    watertight = PackedVoxels(surface.words | centres.words, surface.depth)
    crossings = Crossings(surface.depth) if topology.has_single_sided_face() else None
    raster = rasterize_mesh(topology.open.mesh, crossings, lists_overlaps=lists_overlaps)
    open_filled = open_surface = raster.surface
    if crossings:
        open_filled = _fill_behind_faces(topology.open, open_surface, crossings)
    open_solid = fill_enclosed_voxels(open_filled, gap) if open_count else open_filled
    solid = open_solid if open_count else watertight
    if closed_count and len(topology.components.is_closed) > 1:
        flooded = fill_enclosed_voxels(watertight)
        enclosed = np.asarray(flooded.words ^ watertight.words, np.uint32)
        filled = watertight.words | find_cavities(topology.watertight, surface, centres, enclosed)
        if open_count:
            # Also fill what the two enclose together, as when a lid closes an open box.
            union = PackedVoxels(watertight.words | open_solid.words, surface.depth)
            filled |= open_solid.words | fill_enclosed_voxels(union).words & ~flooded.words
        solid = PackedVoxels(filled, surface.depth)
    overlaps = raster.overlaps.compress(raster.overlaps[1] < open_count, 1)
    overlaps[1] += closed_count
    overlaps = np.concatenate([closed_overlaps, overlaps], 1)
    return MeshVoxels(solid, surface, watertight, open_surface, open_filled, open_solid, overlaps)


def _fill_behind_faces(
    components: Components, surface: PackedVoxels, crossings: Crossings
) -> PackedVoxels:
    """Return the `surface` voxels of the open `components`, with those behind their faces."""
    if (flip_mask := components.find_inverted_faces(*crossings.find_visible_faces())).any():
        crossings = Crossings(surface.depth)
        rasterize_mesh(flip_faces(components.mesh, flip_mask), crossings)
    cube = fill_interior(pad_to_standard_cube(surface).words, crossings.sets)
    return crop_grid_like(np.asarray(cube), surface)
