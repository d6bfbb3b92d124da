import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxvox
from examples import shapes
from jaxvox import Recipe, Strategy
from jaxvox.sampling import cpu_batch
from tests import reference
from tests.conftest import assert_same, record_compilations
from tests.strategies import create_special_grids, draw_grids

KEY = jax.random.key(0)
SMALL_RECIPE = Recipe({8: 512, 16: 1024, 32: 2000})
BAND, LATTICE, RANDOM, ALL, SUBSET = list(Strategy)[:5]


def create_small_recipe(name, **changes):
    return Recipe.named(name).replace(budgets=SMALL_RECIPE.budgets, **changes)


@pytest.mark.parametrize(
    ("shape", "recipe", "kernel", "strategies"),
    [
        ((32,) * 3, SMALL_RECIPE, "packed", {ALL, BAND, LATTICE, RANDOM}),
        ((32,) * 3, SMALL_RECIPE, "dense", {ALL, BAND, LATTICE, RANDOM}),
        (
            (20, 33, 9),
            Recipe({5: 124, 13: 343, 35: 900}, radius=2),
            "packed",
            {BAND, LATTICE, RANDOM},
        ),
        ((48,) * 3, Recipe({48: 20_000}), "dense", {BAND, LATTICE}),
        ((40, 40), Recipe({20: 150, 40: 300}, ndim=2), "packed", {BAND, LATTICE, RANDOM}),
        ((32,) * 3, create_small_recipe("adaptive"), "auto", {ALL, BAND, SUBSET}),
        ((64,) * 3, create_small_recipe("im-net", index_side=64), "auto", {ALL, BAND, SUBSET}),
        (
            (17,) * 3,
            Recipe.named("implicit-decoder").replace(budgets={17: 900}),
            "auto",
            {BAND, LATTICE},
        ),
    ],
)
def test_prepare_matches_reference(shape, recipe, kernel, strategies):
    actual_strategies = set()

    def check_grid(grid):
        key = jaxvox.shape_key(0, str(grid.sum()))
        levels = jaxvox.prepare(key, grid, recipe=recipe, kernel=kernel)
        assert tuple(levels) == recipe.resolutions
        actual_strategies.update(
            reference.check_level(level, grid, recipe) for level in levels.values()
        )

    for grid in create_special_grids(shape).values():
        check_grid(grid)
    given(draw_grids(shape))(check_grid)()
    assert actual_strategies == strategies


@pytest.mark.parametrize("name", ["paper", "adaptive", "im-net", "implicit-decoder"])
@pytest.mark.slow
def test_presets_match_reference_at_resolution_256(name):
    recipe = Recipe.named(name)
    for grid in (shapes.create_shape(0, 256), shapes.create_shape(3, 256)):
        for level in jaxvox.prepare(KEY, grid, recipe=name).values():
            reference.check_level(level, grid, recipe)


@pytest.mark.parametrize("kernel", ["dense", "packed"])
@pytest.mark.parametrize(
    ("budget", "exact_fit", "strategy"),
    [(343, True, BAND), (342, True, RANDOM), (343, False, RANDOM)],
)
def test_band_at_budget_boundary_selects_expected_strategy(kernel, budget, exact_fit, strategy):
    grid = create_special_grids((16,) * 3)["one voxel"]
    recipe = Recipe({16: budget}, exact_fit=exact_fit)
    level = jaxvox.prepare(KEY, grid, recipe=recipe, kernel=kernel)[16]
    assert reference.check_level(level, grid, recipe) == strategy


@pytest.mark.parametrize(("resolution", "dtype"), [(256, np.uint8), (260, np.uint16)])
@pytest.mark.slow
def test_index_dtype_depends_on_resolution(resolution, dtype):
    grid = create_special_grids((resolution,) * 3)["far corner"]
    level = jaxvox.sample_points(KEY, grid, 5000)
    assert level.indices.dtype == dtype
    assert level.num_structured == 64
    assert level.indices[63].tolist() == [resolution - 1] * 3
    assert np.flatnonzero(level.values).tolist() == [63]


def test_samples_derive_points_weights_and_voxels():
    image = np.eye(3, dtype=bool)
    samples = jaxvox.sample_pixels(image)
    assert samples.strategy == ALL
    assert samples.points.dtype == samples.weights.dtype == np.float32
    assert np.allclose(samples.points, (np.argwhere(np.ones((3, 3))) + 0.5) / 3 - 0.5)
    assert np.array_equal(samples.values, image.ravel())
    batch = jax.vmap(jaxvox.sample_pixels)(np.stack([image, ~image]))
    assert np.array_equal(batch.voxels, [image, ~image])
    assert np.array_equal(batch.weights, np.ones((2, 9)))


def test_level_is_independent_of_other_levels():
    grid = shapes.create_shape(1, 32)
    expected = jaxvox.prepare(KEY, grid, recipe=SMALL_RECIPE)[16]
    assert_same(jaxvox.prepare(KEY, grid, recipe=SMALL_RECIPE, resolutions=[16])[16], expected)
    assert_same(jaxvox.sample_points(KEY, jaxvox.downsample(grid, 16), 1024), expected)


@pytest.mark.parametrize("count", [1, 5, 37])
def test_prepare_batch_matches_prepare_per_shape(count):
    batch = shapes.create_batch(count, 32)
    keys = [jaxvox.shape_key(1, str(i)) for i in range(count)]
    results = [
        jaxvox.prepare(key, grid, recipe=SMALL_RECIPE)
        for key, grid in zip(keys, batch, strict=True)
    ]
    expected = jax.tree.map(lambda *leaves: np.stack(leaves), *results)
    for voxels in (batch, batch.astype(np.uint8) * 255, jnp.asarray(batch), jaxvox.pack(batch)):
        assert_same(jaxvox.prepare_batch(keys, voxels, recipe=SMALL_RECIPE), expected)


@pytest.mark.parametrize("offset", [0, 16, 33])
@pytest.mark.slow
def test_large_grids_are_read_without_copy_at_any_alignment(offset, monkeypatch):
    monkeypatch.setattr(cpu_batch, "_WORK_PER_CALL", 1)
    batch, keys, recipe = shapes.create_batch(9, 32), jax.random.split(KEY, 9), Recipe({16: 1024})
    memory = np.ones(batch.size + 128, np.int8)
    offset_batch = memory[-memory.ctypes.data % 64 + offset :][: batch.size].reshape(batch.shape)
    offset_batch[:] = np.where(batch, 3, -1)
    expected = jaxvox.prepare_batch(keys, jaxvox.pack(batch), recipe=recipe)
    xla_inputs, original = [], cpu_batch._get_aligned_bytes

    def record_input(*arguments):
        xla_inputs.append(data := original(*arguments))
        return data

    monkeypatch.setattr(cpu_batch, "_get_aligned_bytes", record_input)
    assert_same(jaxvox.prepare_batch(keys, offset_batch, recipe=recipe), expected)
    assert [data.ctypes.data % 64 for data in xla_inputs] == [0] * 9
    assert sum(np.shares_memory(data, offset_batch) for data in xla_inputs) == (8 if offset else 9)


@pytest.mark.slow
def test_prepare_supports_jit_map_and_nested_vmap():
    batch, keys = shapes.create_batch(4, 32), jax.random.split(KEY, 4)
    prepare = functools.partial(jaxvox.prepare, recipe=SMALL_RECIPE, resolutions=[16])
    prepare_batch = functools.partial(jaxvox.prepare_batch, recipe=SMALL_RECIPE, resolutions=[16])
    expected = prepare_batch(keys, batch)
    assert_same(jax.jit(prepare_batch)(keys, batch), expected)
    first = functools.partial(prepare_batch, keys[:1], batch[:1])
    assert_same(jax.jit(first)(), first())
    assert_same(jax.lax.map(lambda pair: prepare(*pair), (keys, batch)), expected)
    pairs = jax.vmap(jax.vmap(prepare, (0, None)), (None, 0))(keys, batch)
    assert_same(jax.tree.map(lambda leaf: leaf[np.arange(4), np.arange(4)], pairs), expected)


def test_grad_treats_samples_as_constants():
    def compute_loss(weight):
        levels = jaxvox.prepare(KEY, jnp.ones((8, 8, 8)) * weight > 0, recipe=Recipe({8: 100}))
        return (levels[8].weights * weight).sum()

    assert jax.grad(compute_loss)(1.0) == 100


def test_new_data_causes_no_recompilation():
    keys = jax.random.split(KEY, 3)
    calls = [
        lambda batch: jaxvox.prepare(
            keys[batch.sum() % 3], batch[0], recipe=create_small_recipe("paper")
        ),
        lambda batch: jaxvox.prepare_batch(keys, batch, recipe=create_small_recipe("paper")),
    ]
    with record_compilations() as first_compilations:
        jax.jit(lambda x: x + 1)(0)
        [call(shapes.create_batch(3, 32)) for call in calls]
    with record_compilations() as later_compilations:
        [call(shapes.create_batch(3, 32, seed=1)[::-1]) for call in calls]
    assert first_compilations
    assert not later_compilations


@given(st.integers(0, 2**31 - 1), st.sampled_from([1, 100, 1024]))
def test_subsample_keeps_rows_in_order(seed, size):
    samples = jaxvox.prepare(
        KEY, create_special_grids((32,) * 3)["one voxel"], recipe=SMALL_RECIPE
    )[16]
    subset = jaxvox.subsample(jax.random.key(seed), samples, size)
    row_by_index = {tuple(index): row for row, index in enumerate(samples.indices.tolist())}
    rows = np.array([row_by_index[tuple(index)] for index in subset.indices.tolist()])
    assert len(rows) == size
    assert (np.diff(rows) > 0).all()
    assert np.array_equal(subset.values, np.asarray(samples.values)[rows])
    assert subset.num_structured == (rows < 343).sum()


def test_recipes_are_immutable_and_hashable():
    budgets = {32: 100, 16: 50}
    recipe = Recipe(budgets)
    budgets[32] = 1
    assert {recipe, Recipe({np.int64(16): 50, 32: 100})} == {recipe}
    assert recipe.budgets == {16: 50, 32: 100}
    assert (recipe.name, recipe.replace(radius=1).name) == ("paper", "custom")
    with pytest.raises(TypeError):
        recipe.budgets[16] = 1


def test_shape_key_normalizes_unicode_and_uses_high_seed_bits():
    assert jaxvox.shape_key(0, "caf\u00e9") == jaxvox.shape_key(0, "cafe\u0301")
    assert jaxvox.shape_key(2**40, "a") != jaxvox.shape_key(0, "a")


CUBE = np.ones((8, 8, 8), bool)


@pytest.mark.parametrize(
    ("call", "error", "parts"),
    [
        (
            lambda: jaxvox.prepare(KEY, CUBE * 1.0),
            TypeError,
            ["float64", "voxels > 0.5", "sdf < 0"],
        ),
        (lambda: jaxvox.prepare(KEY, CUBE[0]), ValueError, ["(8, 8)", "sample_pixels"]),
        (lambda: jaxvox.prepare(KEY, CUBE[..., None]), ValueError, ["(8, 8, 8, 1)", "squeeze"]),
        (
            lambda: jaxvox.prepare(KEY, np.stack([CUBE] * 2)),
            ValueError,
            ["(2, 8, 8, 8)", "prepare_batch"],
        ),
        (lambda: jaxvox.prepare(KEY, CUBE[:0]), ValueError, ["(0, 8, 8)", "1 to 1024"]),
        (lambda: jaxvox.prepare(0, CUBE), TypeError, ["int", "shape_key"]),
        (
            lambda: jaxvox.prepare(KEY, CUBE, resolutions=[256]),
            ValueError,
            ["256", "budgets={256:"],
        ),
        (lambda: jaxvox.prepare(KEY, CUBE, resolutions=64), ValueError, ["64", "(32, 64)"]),
        (lambda: jaxvox.prepare(KEY, CUBE, recipe="imnet"), ValueError, ["'imnet'", "im-net"]),
        (lambda: jaxvox.prepare(KEY, CUBE, kernel="fast"), ValueError, ["'fast'", "packed"]),
        (lambda: jaxvox.sample_points(KEY, CUBE, 513), ValueError, ["513", "512 or fewer"]),
        (lambda: jaxvox.sample_points(KEY, CUBE, 1e2), TypeError, ["integer", "100.0"]),
        (lambda: jax.jit(jaxvox.sample_points)(KEY, CUBE, 5), TypeError, ["static"]),
        (lambda: jaxvox.prepare_batch(KEY, CUBE[None]), ValueError, ["()", "split(key, 1)"]),
        (lambda: jaxvox.prepare_batch(KEY, CUBE), ValueError, ["(8, 8, 8)", "`prepare`"]),
        (lambda: jaxvox.downsample(CUBE, 3), ValueError, ["(8, 8, 8)", "resample(voxels, 3)"]),
        (lambda: jaxvox.boundary_band(CUBE, -1), ValueError, ["-1", "0 to 32"]),
        (lambda: jaxvox.solidify(CUBE, "fill"), ValueError, ["'fill'", "flood"]),
        (lambda: Recipe({48: 10}, index_side=256), ValueError, ["48", "64"]),
        (lambda: jaxvox.shape_key(-1, "a"), ValueError, ["seed is -1"]),
        (
            lambda: jaxvox.subsample(KEY, jaxvox.sample_pixels(CUBE[0]), 65),
            ValueError,
            ["65", "64"],
        ),
    ],
)
def test_error_messages_include_value_and_fix(call, error, parts):
    with pytest.raises(error, match=".*".join(map(re.escape, parts))):
        call()


@pytest.mark.parametrize("true_byte", [2, 255])
@pytest.mark.slow
def test_noncanonical_true_bytes_are_occupied(true_byte):
    batch, keys, recipe = shapes.create_batch(8, 256), jax.random.split(KEY, 8), Recipe({16: 1024})
    noncanonical = (batch * np.uint8(true_byte)).view(bool)
    expected = jaxvox.prepare_batch(keys, jaxvox.pack(batch), recipe=recipe)
    assert_same(jaxvox.prepare_batch(keys, noncanonical, recipe=recipe), expected)
    assert_same(
        jax.jit(jax.vmap(functools.partial(jaxvox.prepare, recipe=recipe)))(keys, noncanonical),
        expected,
    )
    assert_same(jax.jit(jaxvox.pack)(noncanonical[0]), jaxvox.pack(batch[0]))
