"""Statistical tests. Each is seeded, and two-sided: draws that are too regular fail as well."""

import functools

import jax
import numpy as np
import pytest
from scipy import stats

import jaxvox
from jaxvox import Recipe, Strategy
from jaxvox.sampling import prepare, random
from tests import reference

SIGNIFICANCE = 1e-4


def create_keys(count):
    """Create consecutive raw keys (count, 2), the most correlated that a user could pass."""
    return np.stack([np.zeros(count), np.arange(count)], 1).astype(np.uint32)


def sample_level(count, grid, recipe):
    prepare = functools.partial(jaxvox.prepare, voxels=grid, recipe=recipe)
    (level,) = jax.jit(jax.vmap(prepare))(create_keys(count)).values()
    return jax.device_get(level)


def ravel_indices(indices, resolution):
    return np.ravel_multi_index(
        np.moveaxis(indices.astype(int), -1, 0), (resolution,) * indices.shape[-1]
    )


def draw_fill_ranks(count, resolution, budget, occupied=()):
    """Return the fill (count, rows) as ranks among the unselected voxels, and their count."""
    grid = np.zeros((resolution,) * 3, bool)
    for voxel in occupied:
        grid[voxel] = True
    level = sample_level(count, grid, Recipe({resolution: budget}, radius=1))
    structured_count = int(level.num_structured[0])
    flat_indices = ravel_indices(level.indices, resolution)
    structured, fill = flat_indices[0, :structured_count], flat_indices[:, structured_count:]
    return fill - np.searchsorted(structured, fill), resolution**3 - structured_count


def compute_chi2_p_value(statistic, degrees_of_freedom):
    return 2 * min(
        stats.chi2.cdf(statistic, degrees_of_freedom), stats.chi2.sf(statistic, degrees_of_freedom)
    )


def compute_uniformity_p_value(outcomes, size):
    """Test that independent `outcomes` are uniform over [0, size)."""
    counts = np.bincount(outcomes.ravel(), minlength=size)
    return compute_chi2_p_value(stats.chisquare(counts).statistic, size - 1)


def compute_inclusion_p_value(rows, size):
    """Test that each row is a uniform subset of [0, size), by each member's frequency."""
    counts, fraction = np.bincount(rows.ravel(), minlength=size), rows.shape[1] / size
    variance = len(rows) * fraction * (1 - fraction) * size / (size - 1)
    return compute_chi2_p_value(np.square(counts - counts.mean()).sum() / variance, size - 1)


def compute_pair_p_value(rows, size, step):
    """Test that members `step` apart occur in the same row at the expected frequency."""
    is_member = np.zeros((len(rows), size), bool)
    np.put_along_axis(is_member, rows, True, 1)
    pair_counts = (is_member[:, step:] & is_member[:, :-step]).sum(1)
    drawn = rows.shape[1]
    expected = (size - step) * drawn * (drawn - 1) / (size * (size - 1))
    return stats.ttest_1samp(pair_counts, expected).pvalue


def compute_small_grid_p_values(resolution, budget, occupied):
    rows, size = draw_fill_ranks(200_000, resolution, budget, occupied)
    p_values = {"any row": compute_inclusion_p_value(rows, size)}
    for row in (0, 1, rows.shape[1] - 1):
        p_values[f"row {row}"] = compute_uniformity_p_value(rows[:, row], size)
    for a, b in ((0, 1), (1, 3), (0, rows.shape[1] - 1)):
        second = rows[:, b] - (rows[:, b] > rows[:, a])
        p_values[f"rows {a} and {b}"] = compute_uniformity_p_value(
            rows[:, a] * (size - 1) + second, size * (size - 1)
        )
    return p_values


def compute_large_grid_p_values(resolution, budget):
    rows, size = draw_fill_ranks(64, resolution, budget)
    p_values = {"any row": compute_inclusion_p_value(rows, size)}
    for step in (1, resolution, resolution**2, size // 2):
        p_values[f"voxels {step} apart"] = compute_pair_p_value(rows, size, step)
    for lag in (1, 2, 64, 2**10, budget // 2):
        blocks = rows[:, : budget // (2 * lag) * 2 * lag].reshape(len(rows), -1, 2, lag)
        a, b = blocks[:, :, 0], blocks[:, :, 1]
        p_values[f"offset at lag {lag}"] = compute_uniformity_p_value((b - a) % size - 1, size - 1)
        p_values[f"x at lag {lag}"] = compute_uniformity_p_value(
            a // resolution**2 * resolution + b // resolution**2, resolution**2
        )
        p_values[f"z at lag {lag}"] = compute_uniformity_p_value(
            a % resolution * resolution + b % resolution, resolution**2
        )
    # Within one shape, the counts per spatial block must have the expected variance.
    blocks = np.stack([np.bincount(row // resolution, minlength=resolution**2) for row in rows])
    dispersion = np.square(blocks - blocks.mean()).sum() / (blocks.mean() * (1 - budget / size))
    p_values["dispersion"] = compute_chi2_p_value(dispersion, len(rows) * (resolution**2 - 1))
    return p_values


SMALL_GRIDS = [(2, 4, ()), (4, 20, [(0, 0, 0)]), (5, 10, ()), (8, 40, [(3, 3, 3)])]
LARGE_GRIDS = [(16, 2048), (32, 4096), (48, 8192), (128, 131072)]


def find_failures(p_values):
    return {name: p for name, p in p_values.items() if not p > SIGNIFICANCE}


@pytest.mark.parametrize("case", SMALL_GRIDS)
@pytest.mark.slow
def test_random_fill_is_uniform_on_small_grids(case):
    assert not find_failures(compute_small_grid_p_values(*case))


@pytest.mark.parametrize("case", LARGE_GRIDS)
@pytest.mark.slow
def test_random_fill_is_uniform_on_large_grids(case):
    assert not find_failures(compute_large_grid_p_values(*case))


@pytest.mark.parametrize(
    ("compute_p_values", "case"),
    [(compute_small_grid_p_values, SMALL_GRIDS[3]), (compute_large_grid_p_values, LARGE_GRIDS[1])],
)
@pytest.mark.slow
def test_two_round_permutation_fails_uniformity_tests(monkeypatch, compute_p_values, case):
    monkeypatch.setattr(prepare, "sample_levels", prepare.sample_levels.__wrapped__)  # Retrace.
    monkeypatch.setattr(random, "count_rounds", lambda width: 2)
    assert min(compute_p_values(*case).values()) < 1e-12


@pytest.mark.parametrize(
    "get_key_and_level",
    [
        lambda i: (jaxvox.shape_key(i + 1, "a"), 16),
        lambda i: (jaxvox.shape_key(i, "b"), 16),
        lambda i: (jaxvox.shape_key(i, "a", epoch=1), 16),
        lambda i: (jaxvox.shape_key(i, "a"), 15),  # Another level, with the same permutation width.
    ],
    ids=["seeds", "names", "epochs", "levels"],
)
def test_streams_are_independent_across_seeds_names_epochs_and_levels(get_key_and_level):
    count, recipe = 400, Recipe({15: 256, 16: 256})
    other_keys, resolutions = zip(*map(get_key_and_level, range(0, 2 * count, 2)), strict=True)
    empty = np.zeros((count, 16, 16, 16), bool)
    first_keys = [jaxvox.shape_key(i, "a") for i in range(0, 2 * count, 2)]
    a = ravel_indices(
        np.asarray(jaxvox.prepare_batch(first_keys, empty, recipe=recipe)[16].indices), 16
    )
    b = jaxvox.prepare_batch(other_keys, empty, recipe=recipe)[resolutions[0]]
    b = ravel_indices(np.asarray(b.indices), resolutions[0])
    assert compute_uniformity_p_value(a % 15 * 15 + b % 15, 225) > SIGNIFICANCE
    overlap_sizes = [len(np.intersect1d(x, y)) for x, y in zip(a, b, strict=True)]
    assert stats.ttest_1samp(overlap_sizes, 256 * 256 / 16**3).pvalue > SIGNIFICANCE


@pytest.mark.parametrize(
    ("name", "resolution", "budget"), [("im-net", 8, 64), ("adaptive", 32, 4096)]
)
@pytest.mark.slow
def test_band_subset_is_uniform(name, resolution, budget):
    grid = np.indices((resolution,) * 3)[0] % 8 < 4
    recipe = Recipe.named(name).replace(budgets={resolution: budget}, index_side=None)
    level = sample_level(2000, grid, recipe)
    assert (level.strategy == Strategy.BAND_SUBSET).all()
    band = np.flatnonzero(reference.compute_recipe_band(grid, recipe, 1))
    ranks = np.searchsorted(
        band, ravel_indices(level.indices[:, : level.num_structured[0]], resolution)
    )
    assert compute_inclusion_p_value(ranks, len(band)) > SIGNIFICANCE
    assert compute_pair_p_value(ranks, len(band), 1) > SIGNIFICANCE


@pytest.mark.parametrize("factor", [4, 16])
def test_within_cell_draw_is_uniform_over_matching_voxels(factor):
    fine = np.random.default_rng(0).random((2 * factor,) * 3) < 0.3
    fine[:factor, :factor, :factor] = False
    level = sample_level(40_000, fine, Recipe({2: 8}, index_side=2 * factor))
    ranks = []
    for row, cell in enumerate(np.ndindex(2, 2, 2)):
        block = fine[tuple(slice(c * factor, (c + 1) * factor) for c in cell)]
        allowed = np.flatnonzero(block == block.any())
        drawn = ravel_indices(level.indices[:, row] % factor, factor)
        assert np.isin(drawn, allowed).all()
        ranks.append(np.searchsorted(allowed, drawn))
        assert compute_uniformity_p_value(ranks[-1], len(allowed)) > SIGNIFICANCE
    assert abs(np.corrcoef(ranks) - np.eye(8)).max() < 4.5 / 200


def test_subsample_is_uniform():
    samples = jaxvox.sample_pixels(np.ones((20, 20), bool))
    indices = jax.vmap(lambda key: jaxvox.subsample(key, samples, 50).indices)(create_keys(20_000))
    rows = ravel_indices(np.asarray(indices), 20)
    assert compute_inclusion_p_value(rows, 400) > SIGNIFICANCE
    assert compute_pair_p_value(rows, 400, 1) > SIGNIFICANCE
