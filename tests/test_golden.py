import functools
import sys

import jax
import numpy as np
import pytest

import jaxvox
from tests import golden
from tests.conftest import assert_same, run_process

MESH_DIGEST_NAMES = ("mesh", "inside", "mesh surface")


def has_paper_digest(levels):
    return golden.compute_levels_digest(levels) == golden.DIGESTS["paper"]


def apply_per_shape(function):
    results = [
        function(key, grid)
        for key, grid in zip(golden.create_keys(), golden.create_shapes(), strict=True)
    ]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *results)


@pytest.mark.parametrize("name", golden.DIGESTS)
def test_digest_matches_golden_value(name):
    assert golden.compute_golden_digest(name) == golden.DIGESTS[name]


def test_field_matches_golden_values():
    assert np.allclose(golden.compute_field_values(), golden.FIELD, atol=1e-5)


def test_golden_shapes_cover_every_paper_strategy():
    levels = jaxvox.prepare_batch(golden.create_keys(), golden.create_shapes())
    assert {int(s) for level in levels.values() for s in level.strategy} == {0, 1, 2, 3}


def test_samples_are_independent_of_batch_size_and_order():
    order = np.array([2, 2, 1, 0, 1])
    levels = jaxvox.prepare_batch(golden.create_keys()[order], golden.create_shapes()[order])
    assert has_paper_digest(jax.tree.map(lambda leaf: np.asarray(leaf)[[3, 2, 0]], levels))


@pytest.mark.slow
def test_eager_jit_and_vmap_calls_match_golden_digest():
    assert has_paper_digest(apply_per_shape(jaxvox.prepare))
    assert has_paper_digest(apply_per_shape(jax.jit(jaxvox.prepare)))
    assert has_paper_digest(jax.vmap(jaxvox.prepare)(golden.create_keys(), golden.create_shapes()))


@pytest.mark.slow
def test_samples_are_identical_with_jit_disabled():
    grid, key = golden.create_shapes()[0, ::8, ::8, ::8], golden.create_keys()[0]
    recipe = jaxvox.Recipe({16: 1000})
    expected = jaxvox.prepare(key, grid, recipe=recipe)
    with jax.disable_jit():
        assert_same(jaxvox.prepare(key, grid, recipe=recipe), expected)


def test_dense_kernel_matches_golden_digest():
    assert has_paper_digest(apply_per_shape(functools.partial(jaxvox.prepare, kernel="dense")))


@pytest.mark.slow
def test_accelerator_implementation_matches_grid_digests(as_accelerator):
    golden.check_digests(golden.DIGESTS.keys() - MESH_DIGEST_NAMES)


@pytest.mark.slow
def test_accelerator_implementation_matches_mesh_digests(as_accelerator):
    with jax.disable_jit():  # On a CPU, compiling takes three times as long as running eagerly.
        for name in MESH_DIGEST_NAMES:
            assert golden.compute_golden_digest(name) == golden.DIGESTS[name]


@pytest.mark.slow
@pytest.mark.parametrize(
    "env",
    [
        {"JAX_ENABLE_X64": "1", "JAX_THREEFRY_PARTITIONABLE": "0"},
        {"JAX_DEFAULT_PRNG_IMPL": "rbg", "JAX_RANDOM_SEED_OFFSET": "5", "JAX_NUM_CPU_DEVICES": "2"},
    ],
)
def test_digests_are_independent_of_jax_flags(env):
    assert "digests match" in run_process(
        [sys.executable, "-W", "error", "-m", "tests.golden"], env=env
    )


def test_raw_and_typed_keys_give_identical_samples():
    def sample_empty_grid(key):
        return jaxvox.sample_points(key, np.zeros((8, 8, 8), bool), 50)

    assert_same(sample_empty_grid(jax.random.PRNGKey(7)), sample_empty_grid(jax.random.key(7)))
    rbg = jax.random.key(7, impl="rbg")
    assert_same(sample_empty_grid(rbg), sample_empty_grid(jax.random.key_data(rbg)))
    assert not np.array_equal(
        sample_empty_grid(rbg).indices, sample_empty_grid(jax.random.key(8, impl="rbg")).indices
    )


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowering_selects_accelerator_implementation(platform):
    def run_all_stages(key, grid):
        recipes = [jaxvox.prepare(key, grid, recipe=recipe) for recipe in golden.RECIPES.values()]
        solids = [jaxvox.solidify(grid, method) for method in ("sealed", "two-level", "carve")]
        field = jaxvox.sample_field(key, jaxvox.sample_surface(key, grid))
        return jax.tree.leaves((recipes, solids, field, jaxvox.prepare(key, grid, kernel="dense")))

    batch = jax.ShapeDtypeStruct((2, 2), np.uint32), jax.ShapeDtypeStruct((2, 256, 256, 256), bool)
    exported = jax.export.export(jax.jit(jax.vmap(run_all_stages)), platforms=[platform])(*batch)
    assert exported.platforms == (platform,)
    assert "callback" not in exported.mlir_module()
    assert "optimization_barrier" not in exported.mlir_module()  # Only the CPU code has barriers.
