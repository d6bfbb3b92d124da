import itertools

import numpy as np
import pytest
from hypothesis import given

import jaxvox
from examples import shapes
from tests import reference
from tests.strategies import create_special_grids, draw_grids

REFERENCES = {
    "flood": reference.solidify_flood,
    "two-level": reference.solidify_two_level,
    "carve": reference.solidify_carve,
    "sealed": lambda grid: reference.solidify_sealed(grid, 2),
}


def create_box_with_hole(width, resolution=24):
    grid = np.zeros((resolution,) * 3, bool)
    grid[2:-2, 2:-2, 2:-2] = True
    grid[3:-3, 3:-3, 3:-3] = False
    grid[2, 10 : 10 + width, 10 : 10 + width] = False
    return grid


@pytest.mark.parametrize("method", REFERENCES)
@pytest.mark.parametrize("shape", [(9, 10, 37), (7, 6, 64)])
def test_solidify_matches_reference(method, shape):
    def check_grid(grid):
        solid = jaxvox.solidify(jaxvox.pack(grid), method)
        assert np.array_equal(solid.words, jaxvox.pack(REFERENCES[method](grid)).words)

    for grid in create_special_grids(shape).values():
        check_grid(grid)
    given(draw_grids(shape))(check_grid)()


@pytest.mark.parametrize("method", REFERENCES)
def test_every_method_except_flood_fills_box_with_one_voxel_hole(method):
    open_box = create_box_with_hole(1)
    solid = np.asarray(jaxvox.solidify(open_box, method))
    assert np.array_equal(solid, REFERENCES[method](open_box))
    assert solid[12, 12, 12] == (method != "flood")


def test_flood_matches_scipy_on_generated_shapes():
    for grid in shapes.create_batch(6, 96):
        hollow = grid & np.asarray(jaxvox.boundary_band(grid, 1))
        assert np.array_equal(jaxvox.solidify(hollow), reference.solidify_flood(hollow))


@pytest.mark.parametrize("name", ["chairs/2", "voxels/part-129", "voxels/teapot-256"])
def test_flood_matches_scipy_on_binvox_files(data, name):
    grid = jaxvox.read_voxels(data / f"{name}.binvox")
    hollow = grid & np.asarray(jaxvox.boundary_band(grid, 1))
    assert np.array_equal(jaxvox.solidify(hollow), reference.solidify_flood(hollow))


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0), (2, 0, 1)])
def test_flood_converges_on_long_serpentine_channel(order):
    grid = np.ones((43, 43, 43), bool)
    odd = range(1, 42, 2)
    columns = [(x, y) for i, x in enumerate(odd) for y in odd[:: (-1) ** i]]
    grid[1::2, 1::2, 1:-1] = False
    for index, (a, b) in enumerate(itertools.pairwise(columns)):
        grid[(a[0] + b[0]) // 2, (a[1] + b[1]) // 2, 1 if index % 2 else -2] = False
    assert jaxvox.solidify(grid.transpose(order)).all()
    grid[1, 1, 0] = False
    assert np.array_equal(jaxvox.solidify(grid.transpose(order)), grid.transpose(order))


@pytest.mark.parametrize("gap", [0, 1, 2, 5])
def test_sealed_closes_holes_up_to_gap_without_dilating(gap):
    solid = reference.solidify_flood(create_box_with_hole(0))
    assert np.array_equal(jaxvox.solidify(create_box_with_hole(gap), "sealed", gap=gap), solid)
    open_box = create_box_with_hole(gap + 1)
    assert np.array_equal(jaxvox.solidify(open_box, "sealed", gap=gap), open_box)


@pytest.mark.parametrize("depth", [33, 1000, 1024])
def test_carve_matches_reference_on_multi_word_rows(depth):
    """Most words of a row are empty, and many lie between two nonzero words."""
    rng = np.random.default_rng(depth)
    grid = rng.random((5, 40, depth)) < 2 / depth
    grid[[0, -1]] = grid[:, -1] = True
    grid[2, 30:, [0, -1]] = True
    solid = jaxvox.solidify(grid, "carve")
    assert np.array_equal(solid, reference.solidify_carve(grid))
    assert grid.sum() < solid.sum() < grid.size
