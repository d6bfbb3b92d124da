"""Benchmark inputs: generated shapes, or those in the `--shapes` directory."""

import dataclasses
from pathlib import Path

import numpy as np

import jaxvox
from examples import shapes
from jaxvox.formats.registry import is_mesh
from jaxvox.pipeline.sources import find_sources


@dataclasses.dataclass
class Inputs:
    directory: Path | None
    seed: int

    def _list_sources(self):
        if not self.directory:
            return []
        return find_sources(
            [self.directory], 3, jaxvox.ReadOptions(), (), self.directory / "out"
        ).sources

    def list_mesh_paths(self):
        return [source.path for source in self._list_sources() if is_mesh(source.path)]

    def create_grids(self, count, resolution):
        """(count, R, R, R) bools. If the user has too few shapes, rotated copies are added."""
        sources = [source for source in self._list_sources() if not is_mesh(source.path)][:count]
        if not sources:
            return shapes.create_batch(count, resolution, self.seed)
        grids = [jaxvox.read_voxels(source.path, item=source.item) for source in sources]
        grids = [np.asarray(jaxvox.resample(grid, resolution)) for grid in grids]
        return np.ascontiguousarray(
            [np.rot90(grids[i % len(grids)], i // len(grids)) for i in range(count)]
        )

    def write_binvox_files(self, directory, count, resolution, distinct_count=500):
        """Write `count` files to `directory`. Those after `distinct_count` are hard links."""
        user_grids = self.create_grids(min(count, 24), resolution) if self.directory else None
        for index in range(count):
            path = directory / f"{index:06d}.binvox"
            if index >= distinct_count:
                path.hardlink_to(directory / f"{index % distinct_count:06d}.binvox")
            else:
                grid = (
                    shapes.create_shape(index, resolution, self.seed)
                    if user_grids is None
                    else user_grids[index % len(user_grids)]
                )
                shapes.write_binvox(path, grid)
        return directory
