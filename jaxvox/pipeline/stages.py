"""The stages between a decoded shape and its stored arrays, as pure functions.

`build_geometry` is the host's work for one shape. `sample_shapes` is the device's, for a batch.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import numpy as np

from jaxvox.fields.exterior import ExteriorMesh
from jaxvox.fields.extraction import extract_exterior
from jaxvox.fields.field import sample_field
from jaxvox.fields.mesh_surface import sample_exterior
from jaxvox.fields.surface import SURFACE_POINTS, Surface
from jaxvox.fields.voxel_surface import sample_surface
from jaxvox.formats.reading import Kind
from jaxvox.grids import bits
from jaxvox.grids.resize import resize_grid
from jaxvox.grids.transforms import Matrix, TransformedGrid
from jaxvox.grids.voxels import PackedVoxels
from jaxvox.meshes.diagnostics import Diagnostics, diagnose_solid
from jaxvox.meshes.mesh import Mesh
from jaxvox.meshes.orientation import Topology
from jaxvox.meshes.quantize import quantize_mesh
from jaxvox.meshes.voxelize import MeshVoxels, solidify_mesh, voxelize_surface
from jaxvox.pipeline.revisions import get_max_solidify_resolution
from jaxvox.pipeline.solidify import SolidifiedGrid, solidify_and_pool_grids
from jaxvox.sampling.batch import sample_batch
from jaxvox.sampling.keys import derive_key_data
from jaxvox.sampling.samples import Samples
from jaxvox.store.records import ShapeArrays
from jaxvox.store.settings import Settings

_BYTES_PER_POINT = 48


class HostShape(NamedTuple):
    """A shape before the device stages. A voxel file still has a grid, and a mesh its solid."""

    name: str
    kind: Kind
    source_resolution: int  # The longest edge of its grid before resizing, in voxels.
    transform: Matrix  # From the unit cube to the source's coordinates.
    voxels: TransformedGrid | SolidifiedGrid
    diagnostics: Diagnostics = Diagnostics()
    exterior: ExteriorMesh | None = None
    surface: Surface | None = None

    def estimate_bytes(self, settings: Settings) -> int:
        """The memory that it needs in a batch."""
        resolution = max(self.source_resolution, settings.grid_resolution)
        field_bytes = _BYTES_PER_POINT * (settings.field_size + SURFACE_POINTS) * settings.field
        return int(resolution**settings.recipe.ndim) + field_bytes


class ProcessedBatch(NamedTuple):
    arrays: list[ShapeArrays]
    is_hollow: list[bool]
    levels: dict[int, Samples]  # NumPy arrays with a leading shape axis. Empty if grids-only.


def build_geometry(
    name: str, content: TransformedGrid | Mesh, kind: Kind, settings: Settings
) -> HostShape:
    """Transform a shape. For a mesh, also find its solid and, for a field, its exterior surface.

    Raises:
        UsageError: If a mesh cannot be voxelized with `settings`.
    """
    if not isinstance(content, Mesh):
        grid = _resize_grid_for_recipe(_transform_grid(content, settings), kind, settings)
        return HostShape(name, kind, max(content.stored.shape), grid.get_source_transform(), grid)
    frame, resolution = settings.normalize or settings.frame, settings.raster_resolution
    mesh = quantize_mesh(content, resolution, frame, settings.axes)
    topology = Topology.from_mesh(mesh, is_all_open=settings.solidify is not None)
    if settings.solidify is None:
        voxels = solidify_mesh(topology, settings.gap, lists_overlaps=settings.field)
    else:
        voxels = voxelize_surface(topology, lists_overlaps=settings.field)
    grid = TransformedGrid.from_grid(voxels.solid, mesh.to_source)
    grid = _resize_grid_for_recipe(grid, kind, settings)
    (solid,) = jax.device_get(solidify_and_pool_grids([grid], [kind], settings))
    if settings.solidify is not None:
        voxels = _replace_solid(voxels, solid.solid, settings)
    gap = settings.gap if settings.solidify in (None, "sealed") else 0
    diagnostics, exterior, surface = diagnose_solid(topology, voxels, gap), None, None
    if settings.field:
        exterior = extract_exterior(topology, voxels)
        if not settings.grids_only:
            surface = sample_exterior(derive_key_data(settings.seed, name), exterior)
    transform = grid.get_source_transform()
    return HostShape(name, kind, resolution, transform, solid, diagnostics, exterior, surface)


def sample_shapes(
    shapes: Sequence[HostShape], settings: Settings, batch_size: int
) -> ProcessedBatch:
    """Solidify voxel files, then sample all shapes. Programs are compiled for `batch_size`."""
    keys = np.stack([derive_key_data(settings.seed, shape.name) for shape in shapes])
    grids = [(s.voxels, s.kind) for s in shapes if isinstance(s.voxels, TransformedGrid)]
    filled = iter(
        solidify_and_pool_grids([g for g, _ in grids], [kind for _, kind in grids], settings)
    )
    solids = [s.voxels if isinstance(s.voxels, SolidifiedGrid) else next(filled) for s in shapes]
    levels = {}
    if not settings.grids_only:
        words = bits.stack_and_pad_arrays([solid.pooled.words for solid in solids], len(solids))
        batch = PackedVoxels(words, settings.grid_resolution)
        levels = jax.device_get(sample_batch(keys, batch, settings.recipe, batch_size=batch_size))

    arrays = []
    for shape, key, result in zip(shapes, keys, solids, strict=True):
        solid, surface, field = shape.exterior.grid if shape.exterior else None, shape.surface, None
        if settings.field and result.solid and not solid:
            solid = resize_grid(result.solid, settings.raster_resolution)
        if solid and not settings.grids_only:
            surface = surface or sample_surface(key, solid)
            field = sample_field(key, surface, **settings.field_counts)
            surface, field = jax.device_get((surface, field))
        pooled, encoder = result.pooled, result.encoder
        arrays.append(
            ShapeArrays(pooled, encoder, shape.transform, solid, shape.exterior, surface, field)
        )
    return ProcessedBatch(arrays, [bool(solid.is_hollow) for solid in solids], levels)


def _transform_grid(grid: TransformedGrid, settings: Settings) -> TransformedGrid:
    """Apply `settings.axes` and `settings.normalize` to a voxel file's grid."""
    if settings.axes:
        grid = grid.reorient_axes(settings.axes)
    if settings.normalize:
        grid = grid.normalize_diagonal(settings.recipe.index_side or max(grid.stored.shape))
    return grid


def _resize_grid_for_recipe(
    grid: TransformedGrid, kind: Kind, settings: Settings
) -> TransformedGrid:
    """`grid` at the resolution at which the recipe solidifies it."""
    if settings.recipe.index_side:
        grid = grid.resize_cube(settings.recipe.index_side)
    limit = get_max_solidify_resolution(kind, settings)
    return grid.resize_cube(limit) if max(grid.stored.shape) > limit else grid


def _replace_solid(
    voxels: MeshVoxels, solid: PackedVoxels | None, settings: Settings
) -> MeshVoxels:
    """`voxels` with the `solid` of an explicit `settings.solidify`."""
    if not solid or solid.shape != voxels.solid.shape:  # The recipe solidified a resized grid.
        grid = TransformedGrid.from_grid(voxels.solid)
        solid = cast(PackedVoxels, solidify_and_pool_grids([grid], ["mesh"], settings)[0].solid)
    return voxels._replace(solid=solid, open_solid=solid)
