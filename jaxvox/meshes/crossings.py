"""Intersections of a mesh's faces with the axis-aligned lines through the voxel centres."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxvox.grids.bits import U32
from jaxvox.grids.resize import round_up_resolution
from jaxvox.grids.scans import AXIS_FIRST_ORDERS

# The flags of a face in a voxel hold these two bits for x, then for y, then for z.
CROSSED, NORMAL_POSITIVE = 1, 2
NO_FACE = ~U32(0)
_FACE_BITS = 23  # Enough for `MAX_TRIANGLES`. The other 9 bits of a depth key hold the distance.
_MAX_UNHALVED_RESOLUTION = 128


def is_half_resolution(resolution: int) -> bool:
    """Whether a cell is 2×2×2 voxels instead of one, which reduces the work eightfold."""
    return resolution > _MAX_UNHALVED_RESOLUTION


class Crossings:
    """The crossings of a mesh, on a grid of R³ cells.

    Attributes:
        sets: (3, R, 3 * R, R // 32) bitsets of the cells where the line crosses: [0] an odd number
            of faces, [1] a face with a negative normal along the line, [2] one with a positive one.
            Each has the layout of `scans.stack_axes`, so that one scan covers all three axes.
        nearest: (2, 2, 3 * R²) the minimum depth key, `distance << _FACE_BITS | face`, by end of
            the line (low, high), orientation of the face (back, front) and line.
    """

    def __init__(self, resolution: int) -> None:
        self._resolution = resolution
        size = round_up_resolution(resolution) >> is_half_resolution(resolution)
        self.sets = np.zeros((3, size, 3 * size, size // 32), U32)
        self.nearest = np.full((2, 2, 3 * size**2), NO_FACE)

    def add_faces(self, voxels: NDArray[Any], flags: NDArray[Any], faces: NDArray[Any]) -> None:
        """Record the crossings that `flags` give for `faces`, in the flat indices `voxels`."""
        axes, rows = np.nonzero(flags >> np.array([[0], [2], [4]], np.uint8) & CROSSED)
        size, shape = len(self.sets[0]), (self._resolution,) * 3
        cells = np.array(np.unravel_index(voxels[rows], shape)) >> is_half_resolution(shape[0])
        depths, u, v = np.take_along_axis(cells, np.transpose(AXIS_FIRST_ORDERS).take(axes, 1), 0)
        lines = (axes * size + u) * size + v
        is_positive = (flags[rows] >> 2 * axes & NORMAL_POSITIVE) // NORMAL_POSITIVE
        sets, members = self.sets.ravel(), depths * (3 * size**2) + lines
        words, masks = members >> 5, U32(1) << (members & 31).astype(U32)
        np.bitwise_xor.at(sets, words, masks)
        np.bitwise_or.at(sets, (1 + is_positive) * self.sets[0].size + words, masks)
        # From the low end of the line, a face with a positive normal is a back face.
        for sides, distances in (1 - is_positive, depths), (2 + is_positive, size - 1 - depths):
            keys = (distances << _FACE_BITS | faces[rows]).astype(U32)
            np.minimum.at(self.nearest.ravel(), sides * (3 * size**2) + lines, keys)

    def find_visible_faces(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the lines' first hits: front faces, then back faces. Ties in depth are omitted."""
        backs, fronts = self.nearest.swapaxes(0, 1)

        def find_nearer_faces(keys: NDArray[np.uint32], others: NDArray[np.uint32]) -> Any:
            is_separate = ((keys ^ others) >> _FACE_BITS != 0) | (others == NO_FACE)
            return keys[(keys < others) & is_separate] & 2**_FACE_BITS - 1

        return find_nearer_faces(fronts, backs), find_nearer_faces(backs, fronts)
