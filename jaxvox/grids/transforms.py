"""Reorienting, resizing and normalizing a grid on the host, while tracking its source frame."""

import dataclasses
import math
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from jaxvox.errors import UsageError
from jaxvox.grids.crop import find_occupied_slabs
from jaxvox.grids.resize import is_cube, merge_slabs, permute_axes, resize_grid
from jaxvox.grids.voxels import PackedVoxels

type Matrix = NDArray[np.float64]


def create_affine_matrix(
    scale: float | Sequence[float], offset: Sequence[float] | Matrix
) -> Matrix:
    """Return the homogeneous matrix of `point * scale + offset`."""
    size = len(offset) + 1
    matrix = np.zeros((size, size))
    matrix.ravel()[: -1 : size + 1] = scale
    matrix[:, -1] = *offset, 1
    return matrix


def parse_axes(axes: str, ndim: int) -> list[tuple[int, bool]]:
    """Parse text such as "z,y,-x" into (source_axis, is_flipped) for each output axis."""
    text, names = re.sub(r"[\s,+]", "", axes.lower()), "xyz"[:ndim]
    parts = re.findall(r"(-?)([xyz])", text)
    if "".join(map("".join, parts)) != text or sorted(name for _, name in parts) != list(names):
        raise UsageError(
            f"axes is {axes!r}, but must name each of {', '.join(names)} once, with a minus sign "
            "to flip it. For a z-up shape, use 'x,z,-y'."
        )
    return [(names.index(name), bool(sign)) for sign, name in parts]


@dataclasses.dataclass(frozen=True)
class TransformedGrid:
    """A packed grid with an affine transform and a deferred axis permutation.

    Attributes:
        stored: The voxels, before `order` is applied.
        to_source: Maps voxel coordinates, where voxel `i` spans [i, i + 1], to source coordinates.
        order: The permutation of `stored`. It is deferred, so that a cube can be pooled first.
    """

    stored: PackedVoxels
    to_source: Matrix
    order: tuple[int, ...]

    @staticmethod
    def from_grid(grid: PackedVoxels, to_source: Matrix | None = None) -> "TransformedGrid":
        to_source = np.eye(grid.ndim + 1) if to_source is None else to_source
        return TransformedGrid(grid, to_source, tuple(range(grid.ndim)))

    def apply_axis_order(self) -> PackedVoxels:
        return permute_axes(self.stored, self.order)

    def reorient_axes(self, axes: str) -> "TransformedGrid":
        """Permute and flip the axes. `axes` is as for `parse_axes`."""
        sources, flips = zip(*parse_axes(axes, self.stored.ndim), strict=True)
        order = tuple(self.order[axis] for axis in sources)
        permuted = TransformedGrid(self.stored, self.to_source[:, [*sources, -1]], order)
        if not any(flips):
            return permuted
        grid, signs = permuted.apply_axis_order(), [-1 if flip else 1 for flip in flips]
        indices = [np.arange(size)[::sign] for size, sign in zip(grid.shape, signs, strict=True)]
        to_source = permuted.to_source @ create_affine_matrix(signs, np.multiply(grid.shape, flips))
        return self.from_grid(merge_slabs(grid, [(i, i + 1) for i in indices]), to_source)

    def resize_cube(self, resolution: int) -> "TransformedGrid":
        size = max(self.stored.shape)
        to_source = self.to_source @ create_affine_matrix(
            size / resolution, self._get_cube_origin()
        )
        if is_cube(self.stored) and resolution <= size:
            return TransformedGrid(resize_grid(self.stored, resolution), to_source, self.order)
        return self.from_grid(resize_grid(self.apply_axis_order(), resolution), to_source)

    def normalize_diagonal(self, resolution: int) -> "TransformedGrid":
        """Resample to a cube centred on the shape and as wide as its bounding-box diagonal."""
        grid = self.apply_axis_order()
        if not grid.words.any():
            return self.resize_cube(resolution)
        low, high = np.transpose([(slabs[0], slabs[-1] + 1) for slabs in find_occupied_slabs(grid)])
        step = math.sqrt(np.square(high - low).sum()) / resolution
        edges = (low + high)[:, None] / 2 + (np.arange(resolution + 1) - resolution / 2) * step
        edges = edges.round(9)  # Float error must not move an edge across a voxel face.
        starts, stops = np.floor(edges).astype(np.int64), np.ceil(edges).astype(np.int64)
        grid = merge_slabs(grid, list(zip(starts[:, :-1], stops[:, 1:], strict=True)))
        return self.from_grid(grid, self.to_source @ create_affine_matrix(step, edges[:, 0]))

    def get_source_transform(self) -> Matrix:
        """Return the matrix that maps `Samples.points`, at any level, to source coordinates."""
        size = max(self.stored.shape)
        centre = np.add(self._get_cube_origin(), size / 2)
        return np.asarray(self.to_source @ create_affine_matrix(size, centre))

    def _get_cube_origin(self) -> list[int]:
        """Return the lowest corner of the cube in which the grid is centred."""
        return [-((max(self.stored.shape) - self.stored.shape[axis]) // 2) for axis in self.order]
