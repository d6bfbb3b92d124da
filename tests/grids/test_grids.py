import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxvox
from jaxvox.grids.transforms import TransformedGrid
from tests import reference
from tests.strategies import create_special_grids, draw_grids

KERNELS = pytest.mark.parametrize("kernel", ["dense", "packed"])


@KERNELS
def test_pooling_and_band_match_paper_figures(kernel):
    text = (Path(__file__).parent.parent / "data/figures.txt").read_text()
    blocks = re.findall(r"\]\n([.#\n]+)", text)
    image, pooled_8, pooled_4, band = (
        np.array([[c == "#" for c in row] for row in b.split()]) for b in blocks
    )
    assert np.array_equal(jaxvox.downsample(image, 8, kernel=kernel), pooled_8)
    assert np.array_equal(jaxvox.downsample(image, 4, kernel=kernel), pooled_4)
    assert np.array_equal(jaxvox.boundary_band(image, 2, kernel=kernel), band)


@pytest.mark.parametrize("shape", [(3, 5, 1), (2, 2, 32), (4, 3, 70), (5, 33)])
@given(data=st.data())
def test_packing_round_trips_identically_on_host_and_device(shape, data):
    grid = data.draw(draw_grids(shape))
    on_host, on_device = jaxvox.pack(np.asfortranarray(grid)), jaxvox.pack(jnp.asarray(grid))
    assert np.array_equal(on_host.words, on_device.words)
    assert on_host.shape == shape
    assert np.array_equal(jaxvox.unpack(on_host), grid)
    assert np.array_equal(jaxvox.unpack(on_device), grid)


@KERNELS
@pytest.mark.parametrize(
    ("shape", "resolution"), [((64,) * 3, 16), ((66,) * 3, 33), ((36,) * 3, 12), ((96, 96), 8)]
)
@given(data=st.data())
def test_downsample_matches_reference(kernel, shape, resolution, data):
    grid = data.draw(draw_grids(shape))
    expected = reference.resample(grid, resolution)
    assert np.array_equal(jaxvox.downsample(jnp.asarray(grid), resolution, kernel=kernel), expected)
    packed = jaxvox.downsample(jaxvox.pack(grid), resolution, kernel=kernel)
    assert np.array_equal(packed.words, jaxvox.pack(expected).words)


@given(draw_grids((32, 32, 32)))
def test_downsampling_twice_by_2_equals_once_by_4(grid):
    assert np.array_equal(
        jaxvox.downsample(jaxvox.downsample(grid, 16), 8), jaxvox.downsample(grid, 8)
    )


@pytest.mark.parametrize(
    ("shape", "resolution"),
    [((33,) * 3, 16), ((5, 40, 18), 48), ((7, 7, 7), 28), ((9, 70), 33), ((1, 1, 1), 2)],
)
@given(data=st.data())
def test_resample_matches_reference(shape, resolution, data):
    grid = data.draw(draw_grids(shape))
    assert np.array_equal(jaxvox.resample(grid, resolution), reference.resample(grid, resolution))


@given(st.lists(st.integers(1, 70), min_size=2, max_size=3), st.integers(1, 70), st.data())
def test_host_resize_matches_reference(shape, resolution, data):
    grid = data.draw(draw_grids(tuple(shape)))
    resized = (
        TransformedGrid.from_grid(jaxvox.pack(grid)).resize_cube(resolution).apply_axis_order()
    )
    assert np.array_equal(resized.words, jaxvox.pack(reference.resample(grid, resolution)).words)


@pytest.mark.parametrize("ndim", [2, 3])
@pytest.mark.parametrize(
    ("resolution", "output_resolution"),
    [(7, 28), (17, 34), (24, 144), (32, 64), (48, 96), (96, 24), (130, 65)],
)
def test_integer_factor_resize_matches_on_host_and_under_jit(ndim, resolution, output_resolution):
    grid = np.random.default_rng(resolution).random((resolution,) * ndim) < (
        0.4 if resolution < output_resolution else 0.02
    )
    expected = jaxvox.pack(reference.resample(grid, output_resolution)).words
    on_host = (
        TransformedGrid.from_grid(jaxvox.pack(grid))
        .resize_cube(output_resolution)
        .apply_axis_order()
        .words
    )
    assert isinstance(on_host, np.ndarray)
    assert np.array_equal(on_host, expected)
    assert np.array_equal(jaxvox.resample(jaxvox.pack(grid), output_resolution).words, expected)


@KERNELS
@pytest.mark.parametrize(
    ("shape", "radius"),
    [((12, 9, 64), 3), ((10, 11, 35), 1), ((2, 3, 4), 3), ((30, 70), 8), ((4, 4), 0)],
)
def test_boundary_band_matches_reference(kernel, shape, radius):
    def check_grid(grid):
        band = jaxvox.boundary_band(jaxvox.pack(grid), radius, kernel=kernel)
        assert np.array_equal(band.words, jaxvox.pack(reference.compute_band(grid, radius)).words)

    for grid in create_special_grids(shape).values():
        check_grid(grid)
    given(draw_grids(shape))(check_grid)()


@pytest.mark.parametrize(
    "function",
    [
        lambda grid: jaxvox.downsample(grid, 4),
        lambda grid: jaxvox.resample(grid, 5),
        lambda grid: jaxvox.boundary_band(grid, 1),
        lambda grid: jaxvox.solidify(grid),
        lambda grid: jaxvox.unpack(jaxvox.pack(grid)),
    ],
)
def test_grid_functions_support_jit_vmap_and_map(function):
    batch = np.stack(list(create_special_grids((8, 8, 8)).values()))
    expected = np.stack([function(grid) for grid in batch])
    assert np.array_equal(jax.jit(jax.vmap(function))(batch), expected)
    assert np.array_equal(jax.lax.map(function, batch), expected)


def test_positive_integers_are_occupied():
    labels = np.array([[-1, 0], [1, 256]], np.int32)
    assert jaxvox.resample(labels, 2).tolist() == [[False, False], [True, True]]
    assert jaxvox.resample(jnp.asarray(labels), 2).tolist() == [[False, False], [True, True]]


@given(
    st.permutations("xyz"), st.lists(st.booleans(), min_size=3, max_size=3), draw_grids((5, 36, 34))
)
def test_reorient_permutes_flips_and_tracks_source_coordinates(order, flips, grid):
    axes = ",".join("-" + name if flip else name for name, flip in zip(order, flips, strict=True))
    transformed = TransformedGrid.from_grid(jaxvox.pack(grid)).reorient_axes(axes)
    expected = np.flip(grid.transpose(["xyz".index(name) for name in order]), np.flatnonzero(flips))
    assert np.array_equal(jaxvox.unpack(transformed.apply_axis_order()), expected)
    centres = np.argwhere(expected) + 0.5
    sources = (centres @ transformed.to_source[:3, :3].T + transformed.to_source[:3, 3]).astype(int)
    assert grid[tuple(sources.T)].all()


def test_normalize_centres_shape_and_scales_by_diagonal():
    grid = np.zeros((60, 60, 60), bool)
    grid[:20, 3:43, 20:] = True  # Edges of 20, 40 and 40: a diagonal of 60.
    expected = np.zeros((30, 30, 30), bool)
    expected[10:20, 5:25, 5:25] = True
    transformed = TransformedGrid.from_grid(jaxvox.pack(grid)).normalize_diagonal(30)
    assert np.array_equal(jaxvox.unpack(transformed.apply_axis_order()), expected)
    assert np.allclose(transformed.get_source_transform() @ [0, 0, 0, 1], [10, 23, 40, 1])
