"""The flood fill of meshes' voxels, which runs in NumPy on their bounding box."""

import numpy as np
import pytest
from scipy import ndimage

import jaxvox
from jaxvox.meshes.flood import fill_enclosed_voxels


def seal_with_scipy(grid, gap):
    cube, padded = np.ones((gap + 1,) * 3, bool), np.pad(grid, 2 * gap + 1)
    blocked = ndimage.binary_fill_holes(ndimage.binary_dilation(padded, cube))
    return ndimage.binary_erosion(blocked, cube)[(slice(2 * gap + 1, -2 * gap - 1),) * 3]


@pytest.mark.parametrize(("gap", "density"), [(0, 0.7), (1, 0.2), (2, 0.06), (4, 0.015)])
@pytest.mark.parametrize("depth", [32, 45, 96])
def test_fill_equals_scipy_for_any_bounding_box(gap, density, depth):
    rng = np.random.default_rng([gap, depth])
    filled_count = 0
    for trial in range(8):
        grid = np.zeros((22, 25, depth), bool)
        # The first box touches every side of the grid.
        lows, highs = rng.integers(1 + trial * np.array(grid.shape) // 16, size=(2, 3))
        box = tuple(map(slice, lows, grid.shape - highs))
        grid[box] = rng.random(grid[box].shape) < density
        expected = seal_with_scipy(grid, gap)
        actual = fill_enclosed_voxels(jaxvox.pack(grid), gap)
        assert np.array_equal(actual.words, jaxvox.pack(expected).words)
        filled_count += (expected & ~grid).sum()
    assert filled_count > 1000


def test_empty_grid_stays_empty():
    assert not fill_enclosed_voxels(jaxvox.pack(np.zeros((4, 4, 4), bool)), 2).words.any()
