import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxvox.meshes.line_index import LineIndex


def find_crossings_by_brute_force(corners, axis, points):
    """Return (N, F) depths, NaN for a miss, and the (F,) signs of the normals along `axis`."""
    u, v, w = (corners[:, axis - i] for i in (2, 1, 0))
    du, dv = u - points[axis - 2, :, None, None], v - points[axis - 1, :, None, None]
    weights = np.roll(du, -1, 1) * np.roll(dv, 1, 1) - np.roll(dv, -1, 1) * np.roll(du, 1, 1)
    areas = weights.sum(1)
    is_hit = (weights * areas[:, None] > 0).all(1)
    return np.where(is_hit, (weights * w).sum(1) / areas, np.nan), np.sign(areas[0])


@given(st.integers(0, 2**32), st.integers(0, 2), st.sampled_from([1, 64, 1000]))
def test_index_finds_every_crossing_within_reach(seed, axis, edge_length):
    """Most faces are small and clustered, so that the bins are far from uniform."""
    rng = np.random.default_rng(seed)
    sizes = rng.choice([1, 0.02, 0.002], 90)
    corners = edge_length * (sizes * rng.random((3, 3, 90)) + (1 - sizes) * rng.random((3, 1)))
    weights = rng.dirichlet([1, 1, 1], 90).T[:, None]
    points = np.c_[(weights * corners).sum(0), edge_length * rng.uniform(-0.1, 1.1, (3, 50))]
    reaches = rng.choice([np.inf, 0.01 * edge_length], 90)
    expected, expected_signs = find_crossings_by_brute_force(corners, axis, points)

    actual, index = (
        np.full_like(expected, np.nan),
        LineIndex(corners, axis, edge_length, 96, reaches),
    )
    for lines, faces, depths, signs in index.find_crossings(points):
        actual[lines, faces] = depths
        assert np.array_equal(signs, expected_signs[faces])
    is_checked = (abs(expected - points[axis, :, None]) <= reaches) | ~np.isnan(actual)
    assert is_checked.sum() >= 90
    assert np.allclose(actual[is_checked], expected[is_checked], rtol=0, atol=1e-6 * edge_length)
