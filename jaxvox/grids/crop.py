"""Cropping NumPy grids to their occupied voxels.

In its default frame, a mesh's bounding box is under a fifth of the grid. Array shapes that depend
on the data would need a program each, so NumPy processes these boxes.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxvox.grids import bits
from jaxvox.grids.voxels import PackedVoxels


def find_occupied_slabs(grid: PackedVoxels) -> list[NDArray[np.intp]]:
    """Return, for each axis, the indices of the slabs that have an occupied voxel."""
    slabs = np.asarray(grid.words).reshape(-1, *grid.words.shape[-2:])
    rows = np.bitwise_or.reduce(slabs, 0)
    masks = (
        slabs.max((1, 2)),
        rows.max(1),
        bits.unpack_bools(np.bitwise_or.reduce(rows), grid.depth),
    )
    return [np.flatnonzero(mask) for mask in masks[-grid.ndim :]]


class CropBox(NamedTuple):
    """A box of words, which may extend beyond its grid."""

    grid: PackedVoxels
    shape: tuple[int, ...]
    in_grid: tuple[slice, ...]  # The words that the box and the grid share, indexed in the grid.
    in_box: tuple[slice, ...]  # The same, indexed in the box.

    @staticmethod
    def from_slabs(grid: PackedVoxels, slabs: list[NDArray[np.intp]], margin: int) -> "CropBox":
        """Return the box around `find_occupied_slabs`, with at least `margin` empty voxels."""
        bounds = np.array([axis[[0, -1]] if len(axis) else [0, 0] for axis in slabs]).T
        first, last = bounds >> [0, 0, 5]
        low, high = bounds + np.array([[-margin], [margin]]) >> [0, 0, 5]
        in_box = map(slice, first - low, last + 1 - low)
        return CropBox(grid, (*high + 1 - low,), (*map(slice, first, last + 1),), (*in_box,))

    def crop_grid(self, grid: PackedVoxels) -> PackedVoxels:
        words = np.zeros(self.shape, np.uint32)
        words[self.in_box] = grid.words[self.in_grid]
        return PackedVoxels(words, 32 * words.shape[2])

    def restore_grid(self, cropped: PackedVoxels) -> PackedVoxels:
        """Invert `crop_grid`. The margin of `cropped` must be empty."""
        words = np.zeros_like(self.grid.words)
        words[self.in_grid] = cropped.words[self.in_box]
        return PackedVoxels(words, self.grid.depth)


def apply_cropped(
    function: Callable[[PackedVoxels], PackedVoxels], grid: PackedVoxels, margin: int = 0
) -> PackedVoxels:
    """Return `function(grid)`, which must occupy nothing outside the bounding box of `grid`."""
    box = CropBox.from_slabs(grid, find_occupied_slabs(grid), margin)
    return box.restore_grid(function(box.crop_grid(grid)))
