"""Solidifying and pooling grids, with one device call per batch."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxvox.formats.reading import Kind
from jaxvox.grids import bits
from jaxvox.grids.resize import crop_grid_like, is_cube, pad_to_standard_cube, round_up_resolution
from jaxvox.grids.solidify import has_large_cavity, solidify
from jaxvox.grids.transforms import TransformedGrid
from jaxvox.grids.voxels import PackedVoxels, pack
from jaxvox.options import Method
from jaxvox.pipeline.revisions import get_solidify_method
from jaxvox.runtime.ops import Array, map_batch, to_numpy_on_cpu
from jaxvox.runtime.platform import is_default_device_cpu, platform_jit
from jaxvox.sampling.recipe import ENCODER_RESOLUTION
from jaxvox.store.settings import Settings

_VOXELS_PER_CPU_CALL, _VOXELS_PER_ACCELERATOR_CALL = 2**20, 2**30
MAX_SHAPES_PER_CALL = 64


class SolidifyConfig(NamedTuple):
    """Static arguments of `solidify_batch`. Grids with equal configs share calls and programs.

    Programs are compiled only for power-of-two cubes. Any other grid is padded to one for
    solidifying, and is pooled with NumPy.
    """

    shape: tuple[int, ...]
    is_padded: bool
    axis_order: tuple[int, ...]
    method: Method
    gap: int
    pooled_resolution: int
    tests_hollow: bool  # A mesh has a test of its own.
    keeps_solid: bool

    @staticmethod
    def from_grid(grid: TransformedGrid, kind: Kind, settings: Settings) -> "SolidifyConfig":
        shape, order = grid.stored.shape, grid.order
        if is_padded := not is_cube(grid.stored) or shape[0].bit_count() > 1:
            shape, order = (round_up_resolution(max(shape)),) * len(shape), tuple(sorted(order))
        method, resolution = get_solidify_method(kind, settings), settings.grid_resolution
        gap = settings.gap if method == "sealed" else 0
        is_mesh, is_explicit = kind == "mesh", settings.solidify is not None
        if is_mesh and not is_explicit:
            method = "none"  # Its components were solidified one by one.
        keeps_solid = is_explicit if is_mesh else settings.field
        tests_hollow = not is_mesh and len(shape) == 3
        return SolidifyConfig(
            shape, is_padded, order, method, gap, resolution, tests_hollow, keeps_solid
        )

    @property
    def batch_size(self) -> int:
        limit = _VOXELS_PER_CPU_CALL if is_default_device_cpu() else _VOXELS_PER_ACCELERATOR_CALL
        voxel_count = max(self.shape[0], self.pooled_resolution) ** len(self.shape)
        return min(max(1, limit // voxel_count), MAX_SHAPES_PER_CALL)


class SolidifiedGrid(NamedTuple):
    solid: PackedVoxels | None  # At the input resolution. None unless a later stage needs it.
    pooled: PackedVoxels  # Stays on the accelerator, for sampling.
    encoder: PackedVoxels
    is_hollow: bool


def solidify_and_pool_grids(
    grids: Sequence[TransformedGrid], kinds: Sequence[Kind], settings: Settings
) -> list[SolidifiedGrid]:
    """Solidify each grid by the method for its kind, and pool it to the stored resolutions."""
    indices_by_config = collections.defaultdict(list)
    for index, (grid, kind) in enumerate(zip(grids, kinds, strict=True)):
        indices_by_config[SolidifyConfig.from_grid(grid, kind, settings)].append(index)
    results: dict[int, SolidifiedGrid] = {}
    for config, indices in indices_by_config.items():
        for batch in itertools.batched(indices, config.batch_size):
            solids = _solidify_group([grids[index] for index in batch], config)
            results.update(zip(batch, solids, strict=True))
    return [results[index] for index in range(len(grids))]


def _solidify_group(grids: list[TransformedGrid], config: SolidifyConfig) -> list[SolidifiedGrid]:
    if not config.is_padded:
        return _solidify_on_device([grid.stored for grid in grids], config)
    solids = [grid.apply_axis_order() for grid in grids]
    if config.method != "none":
        padded = _solidify_on_device([*map(pad_to_standard_cube, solids)], config)
        solids = [crop_grid_like(p.solid.words, s) for p, s in zip(padded, solids, strict=True)]
    results = []
    for solid in solids:
        pooled = _pool_grid(TransformedGrid.from_grid(solid), config.pooled_resolution)
        hollow = config.tests_hollow and bool(has_large_cavity(pooled[1]))
        results.append(SolidifiedGrid(solid if config.keeps_solid else None, *pooled, hollow))
    return results


def _solidify_on_device(grids: Sequence[PackedVoxels], config: SolidifyConfig) -> list[Any]:
    """One `SolidifiedGrid` per grid. For a padded config, `pooled` and `encoder` are None."""
    words = bits.stack_and_pad_arrays([grid.words for grid in grids], config.batch_size)
    solids, pooled, encoders, hollow = solidify_batch(words, config)
    solids, encoders, hollow = jax.device_get((solids, encoders, hollow))
    columns = [
        [PackedVoxels(row, batch.depth) for row in batch.words] if batch else [None] * len(grids)
        for batch in (solids, jax.tree.map(to_numpy_on_cpu, pooled), encoders)
    ]
    return [*map(SolidifiedGrid, *columns, hollow[: len(grids)].tolist())]


@platform_jit("config")
def solidify_batch(words: Array, config: SolidifyConfig) -> Any:
    """Map (B, ...) packed `words` to the fields of `SolidifiedGrid`, each with a batch axis."""

    def solidify_grid(words: Array) -> Any:
        stored = PackedVoxels(words, config.shape[-1])
        grid = TransformedGrid(stored, np.eye(len(config.shape) + 1), config.axis_order)
        if config.method != "none":
            filled = solidify(grid.apply_axis_order(), config.method, gap=config.gap)
            grid = TransformedGrid.from_grid(pack(filled))
        hollow: Any = False
        if config.is_padded:
            return grid.apply_axis_order(), None, None, hollow
        pooled, encoder = _pool_grid(grid, config.pooled_resolution)
        if config.tests_hollow:
            hollow = has_large_cavity(encoder if encoder.depth < config.shape[0] else grid.stored)
        return grid.apply_axis_order() if config.keeps_solid else None, pooled, encoder, hollow

    return map_batch(solidify_grid, words)


def _pool_grid(grid: TransformedGrid, resolution: int) -> tuple[PackedVoxels, PackedVoxels]:
    """`grid` at `resolution`, and at the encoder resolution."""
    pooled = grid.resize_cube(resolution).apply_axis_order()
    source = TransformedGrid.from_grid(pooled) if resolution % ENCODER_RESOLUTION == 0 else grid
    return pooled, source.resize_cube(ENCODER_RESOLUTION).apply_axis_order()
