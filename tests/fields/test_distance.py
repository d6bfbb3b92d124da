import dataclasses
import functools

import jax
import numpy as np
import pytest
import trimesh
from scipy import stats
from scipy.spatial.transform import Rotation

import jaxvox
from examples import shapes
from jaxvox.fields import traversal
from tests.conftest import record_compilations

KEY = jaxvox.shape_key(0, "field")
CUBE = (-0.5, -0.5, -0.5, 1)
ROTATION = Rotation.from_rotvec([0.3, 0.5, -0.2])
HALF_EXTENTS = np.array([0.1, 0.2, 0.3])


def compute_box_sdf(points):
    excess = np.abs(points) - HALF_EXTENTS
    return np.linalg.norm(excess.clip(min=0), axis=1) + excess.max(1).clip(max=0)


def compute_torus_sdf(points):
    return np.hypot(np.hypot(*points.T[:2]) - 0.3, points[:, 2]) - 0.1


@pytest.mark.parametrize(
    ("mesh", "analytic_sdf", "max_error"),
    [
        # A curved shape's bound is the gap between its triangles and the formula's surface.
        (trimesh.creation.icosphere(5, 0.28), lambda p: np.linalg.norm(p, axis=1) - 0.28, 8.1e-5),
        (trimesh.creation.torus(0.3, 0.1, 256, 96), compute_torus_sdf, 8.5e-5),
        (trimesh.creation.box(2 * HALF_EXTENTS), compute_box_sdf, 5e-7),
    ],
    ids=["sphere", "torus", "box"],
)
@pytest.mark.parametrize("rotation", [Rotation.identity(), ROTATION], ids=["upright", "rotated"])
@pytest.mark.slow
def test_distances_match_analytic_sdf(mesh, analytic_sdf, max_error, rotation):
    vertices = rotation.apply(np.array(mesh.vertices))
    surface = jaxvox.sample_mesh(KEY, vertices, mesh.faces, frame=CUBE)
    field = jax.device_get(jaxvox.sample_field(KEY, surface))
    expected = analytic_sdf(rotation.apply(field.points, inverse=True))
    assert abs(field.distances - expected).max() < max_error

    points = np.random.default_rng(0).uniform(-4, 4, (20_000, 3)).astype(np.float32)
    expected = analytic_sdf(rotation.apply(points, inverse=True))
    assert abs(jaxvox.signed_distance(surface, points) - expected).max() < max_error + 2e-6


@pytest.mark.slow
def test_mesh_gradient_matches_analytic_gradient():
    box = trimesh.creation.box(2 * HALF_EXTENTS)
    surface = jaxvox.sample_mesh(KEY, ROTATION.apply(np.array(box.vertices)), box.faces, frame=CUBE)
    points = np.random.default_rng(0).uniform(-0.4, 0.4, (5000, 3))
    # Near the plane of a face, float32 cannot tell which of two features is nearer.
    points = points[abs(abs(points) - HALF_EXTENTS).min(1) > 1e-3]
    differences = (
        compute_box_sdf(points + s) - compute_box_sdf(points - s) for s in 1e-8 * np.eye(3)
    )
    expected = np.r_[ROTATION.apply(np.stack([*differences], 1) / 2e-8), surface.normals[:5000]]
    queries = np.r_[ROTATION.apply(points), surface.points[:5000]].astype(np.float32)
    actual = jax.grad(lambda p: jaxvox.signed_distance(surface, p).sum())(queries)
    # Rounding a point to float32 turns its direction by more, the nearer it is to an edge.
    tolerance = 1e-6 + 1e-7 / np.r_[abs(compute_box_sdf(points)), np.ones(5000)]
    assert (abs(actual - expected).max(1) < tolerance).all()


@pytest.fixture(scope="module")
def surface():
    return jaxvox.sample_surface(KEY, shapes.create_shape(0, 32), 16_384)


@pytest.mark.parametrize("resolution", [1, 13, 32])
@pytest.mark.slow
def test_voxel_distances_match_brute_force(resolution):
    rng = np.random.default_rng(0)
    grid = rng.random((resolution,) * 3) < 0.8 / resolution
    grid[: resolution // 2 + 1, : resolution // 2 + 1] = True
    points = rng.uniform(-0.6, 0.6, (300, 3))
    centres = (np.indices((resolution + 2,) * 3).reshape(3, -1).T - 0.5) / resolution - 0.5
    gaps = (abs(points[:, None] - centres) - 0.5 / resolution).clip(min=0)
    to_voxels, is_solid = np.linalg.norm(gaps, axis=2), np.pad(grid, 1).ravel()
    to_solid, to_empty = to_voxels[:, is_solid].min(1), to_voxels[:, ~is_solid].min(1)
    expected = np.where(to_solid > 0, to_solid, -to_empty)
    actual = jaxvox.signed_distance(jaxvox.sample_surface(KEY, grid, 10), points)
    assert abs(actual - expected).max() < 5e-7


@pytest.mark.slow
def test_near_points_are_gaussian_and_others_uniform():
    cube = jaxvox.sample_surface(KEY, np.ones((8, 8, 8), bool), 9)
    at_origin = dataclasses.replace(cube, points=np.zeros((9, 3), np.float32))
    points = np.asarray(
        jaxvox.sample_field(
            KEY, at_origin, near={1e-8: 30_000, 1e-5: 20_000}, uniform=10_000
        ).points
    )
    groups = np.digitize(abs(points).max(1), [1e-7, 1e-4])
    assert np.bincount(groups).tolist() == [30_000, 20_000, 10_000]
    assert stats.chisquare(np.bincount(groups[:600]), [300, 200, 100]).pvalue > 1e-3
    for group, distribution in enumerate(
        [stats.norm(0, 1e-8), stats.norm(0, 1e-5), stats.uniform(-0.5, 1)]
    ):
        assert stats.kstest(points[groups == group].ravel(), distribution.cdf).pvalue > 1e-3
        assert np.allclose(
            np.corrcoef(points[groups == group].T.astype(float)), np.eye(3), atol=0.04
        )


@pytest.mark.slow
def test_jitted_batch_sampling_matches_unbatched_without_recompiling():
    sample_field = functools.partial(jaxvox.sample_field, near={0.02: 300}, uniform=100)
    keys = jax.random.split(KEY, 3)
    unbatched = [
        jaxvox.sample_surface(key, shapes.create_shape(i, 32), 4096) for i, key in enumerate(keys)
    ]
    surfaces, step = (
        jax.tree.map(lambda *leaves: np.stack(leaves), *unbatched),
        jax.jit(jax.vmap(sample_field)),
    )
    step(keys[::-1], surfaces)
    with record_compilations() as compilations:
        fields = jax.device_get(step(keys, surfaces))
    assert not compilations
    for index in range(3):
        expected = sample_field(keys[index], unbatched[index])
        assert np.allclose(fields.points[index], expected.points, atol=1e-6)
        assert np.allclose(fields.distances[index], expected.distances, atol=1e-6)
    assert np.allclose(
        jaxvox.signed_distance(unbatched[2], expected.points), expected.distances, atol=1e-6
    )


def test_gradient_equals_normal():
    cube = jaxvox.sample_surface(KEY, np.ones((8, 8, 8), bool), 16_384)
    gradient = jax.grad(lambda point: jaxvox.signed_distance(cube, point))(np.float32([0, 0.7, 0]))
    assert np.allclose(gradient, [0, 1, 0], atol=1e-6)


@pytest.mark.slow
def test_empty_shape_has_maximum_distance():
    empty_surface = jaxvox.sample_surface(KEY, np.zeros((32, 32, 32), bool), 16_384)
    field = jaxvox.sample_field(KEY, empty_surface, near={0.01: 20_000}, uniform=20_000)
    assert not np.any([empty_surface.points, empty_surface.normals])
    assert np.isfinite(field.points).all()
    assert np.allclose(field.distances, 3**0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: jaxvox.sample_field(KEY, s, near={-1: 5}), "deviations to counts"),
        (lambda s: jaxvox.sample_field(KEY, s, near={}, uniform=0), "number of points is 0"),
        (lambda s: jaxvox.sample_field(KEY, s.points), "must be a `Surface`"),
        (lambda s: jaxvox.sample_field(KEY, dataclasses.replace(s, geometry=None)), "no geometry"),
        (lambda s: jaxvox.signed_distance(s, np.zeros((5, 2))), r"\(N, 3\)"),
        (
            lambda s: jaxvox.signed_distance(jax.tree.map(lambda a: a[None], s), [0, 0, 0]),
            "jax.vmap",
        ),
    ],
)
def test_invalid_arguments_raise(surface, call, message):
    with pytest.raises((jaxvox.UsageError, TypeError), match=message):
        call(surface)


@pytest.mark.slow
def test_surface_gradient_equals_normal_and_sampled_field_has_no_gradient(surface):
    gradients = jax.grad(lambda p: jaxvox.signed_distance(surface, p).sum())(surface.points[:200])
    assert np.array_equal(gradients, surface.normals[:200])

    def compute_loss(scale):
        scaled = dataclasses.replace(surface, points=surface.points * scale)
        return jaxvox.sample_field(KEY, scaled, near={0.01: 8}, uniform=8).distances.sum() + scale

    assert jax.grad(compute_loss)(np.float32(1)) == 1


def test_consecutive_hilbert_codes_are_adjacent_cells():
    cells = np.indices((16,) * 3).reshape(3, -1)
    codes = np.asarray(traversal._compute_hilbert_codes(list((cells + 0.5) / 16 * 1.2 - 0.6)))
    assert (abs(np.diff(cells[:, codes.argsort()])).sum(0) == 1).all()
