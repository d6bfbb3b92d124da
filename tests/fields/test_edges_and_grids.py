"""Sharp edges, grids of distances, and transformed surfaces."""

import jax
import numpy as np
import pytest
import trimesh
from scipy import stats
from scipy.spatial.transform import Rotation
from skimage.measure import marching_cubes

import jaxvox
from examples import shapes
from tests import golden
from tests.conftest import assert_same

pytestmark = pytest.mark.slow
KEY, COUNT, CUBE = jax.random.key(0), 20_000, (-0.5, -0.5, -0.5, 1)
ROTATION = Rotation.random(rng=0).as_matrix().astype(np.float32)
HALF_EXTENTS = np.array([0.1, 0.2, 0.3])


def create_box(half_extents=HALF_EXTENTS, centre=(0, 0, 0)):
    return trimesh.creation.box(2 * np.array(half_extents)).apply_translation(centre)


def sample_parts(*parts, rotation=None):
    mesh = trimesh.util.concatenate(parts)
    vertices = mesh.vertices if rotation is None else mesh.vertices @ rotation.T
    return jaxvox.sample_mesh(KEY, vertices, mesh.faces, 1000, resolution=64, frame=CUBE)


def draw_edges(surface, **options):
    edges = jaxvox.sample_edges(KEY, surface, COUNT, **options)
    points, normals = np.asarray(edges.points, float), np.asarray(edges.normals, float)
    assert np.allclose(np.linalg.norm(normals, axis=1), 1, atol=1e-5)
    return points, normals


def compute_box_distance(points, half_extents=HALF_EXTENTS, centre=(0, 0, 0)):
    offsets = abs(points - np.array(centre)) - half_extents
    return np.linalg.norm(offsets.clip(min=0), axis=-1) + offsets.max(-1).clip(max=0)


def test_box_edge_points_are_uniform_by_length_with_bisecting_normals():
    points, normals = (
        a @ ROTATION for a in draw_edges(sample_parts(create_box(), rotation=ROTATION))
    )
    gaps = HALF_EXTENTS - abs(points)
    assert abs(np.sort(gaps, 1)[:, :2]).max() < 1e-6
    axes = gaps.argmax(1)
    assert stats.chisquare(np.bincount(axes), COUNT * HALF_EXTENTS / 0.6).pvalue > 0.001
    assert stats.kstest(points[axes == 2, 2], "uniform", (-0.3, 0.6)).pvalue > 0.001
    assert np.allclose(normals, np.sign(points) * (1 - np.eye(3)[axes]) * 0.5**0.5, atol=1e-5)


@pytest.mark.parametrize(("min_angle", "side_fraction"), [(15, 0.727), (25, 0)])
def test_min_angle_selects_edges_of_prism(min_angle, side_fraction):
    """The 18 side edges bend by 20°. They are 18 * 0.371 long, and the rims 2.5."""
    prism = trimesh.creation.cylinder(0.2, 0.371, sections=18)
    points, _ = draw_edges(sample_parts(prism), min_angle=min_angle)
    assert abs((abs(points[:, 2]) < 0.1854).mean() - side_fraction) < 0.01


def test_intersecting_parts_have_crease_points_and_no_buried_ones():
    post = (0.04, 0.04, 0.15), (0, 0, 0.3)
    surface = sample_parts(create_box(), create_box(*post), rotation=ROTATION)
    points, normals = (a @ ROTATION for a in draw_edges(surface))
    distances = np.array([compute_box_distance(points), compute_box_distance(points, *post)])
    assert np.quantile(abs(distances.min(0)), 0.995) < 1e-5
    assert abs(distances.min(0)).max() < 0.1 / 64
    is_crease = abs(distances).max(0) < 1e-5
    # The crease is 0.32 long, and all edges 4.8 + 0.6 + 0.32 + 0.32.
    assert abs(is_crease.mean() - 0.32 / 6.04) < 0.01
    assert np.median(abs(normals[is_crease, 2] - 0.5**0.5)) < 1e-4


def test_sheet_has_points_only_on_exposed_boundary_edges():
    corners = np.array([[0, -0.1, 0], [0.4, -0.1, 0], [0.4, 0.1, 0], [0, 0.1, 0]])
    surface = sample_parts(create_box(), trimesh.Trimesh(corners, [[0, 1, 2], [0, 2, 3]]))
    points, normals = draw_edges(surface)
    assert abs(np.asarray(jaxvox.signed_distance(surface, points))).max() < 0.02 / 64
    assert compute_box_distance(points).min() > -0.02 / 64
    is_rim = points[:, 0] > 0.11
    assert abs(is_rim.mean() - 0.78 / 5.58) < 0.015
    assert abs(np.c_[points, normals][is_rim][:, [2, 5]]).max() < 1e-6


def test_shapes_without_sharp_edges_give_surface_points():
    ball = trimesh.creation.icosphere(3, 0.3)
    capped = trimesh.Trimesh(ball.vertices, ball.faces[ball.triangles_center[:, 2] < 0.2])
    voxels = jaxvox.sample_surface(KEY, shapes.create_shape(2, 64), 1000)
    surfaces = jaxvox.stack_surfaces([sample_parts(ball), sample_parts(capped), voxels])
    edges = jax.jit(jax.vmap(lambda s: jaxvox.sample_edges(KEY, s, 100)))(surfaces)
    pairs = [*zip(edges.points, surfaces.points, strict=True)]
    for points, expected in [*pairs, (jaxvox.sample_edges(KEY, voxels, 100).points, voxels.points)]:
        assert {*map(tuple, points.tolist())} <= {*map(tuple, expected.tolist())}


def test_field_has_requested_points_near_edges():
    options = {"near": {0.0: 300}, "near_edges": {0.0: 150, 0.001: 50}, "uniform": 0}
    field = jax.device_get(jaxvox.sample_field(KEY, sample_parts(create_box()), **options))
    edge_distances = np.sort(abs(HALF_EXTENTS - abs(field.points)), 1)[:, 1]
    assert ((edge_distances < 1e-6).sum(), (abs(field.distances) > 1e-6).sum()) == (150, 50)
    assert edge_distances[abs(field.distances) > 1e-6].max() < 0.005
    assert abs(field.distances - compute_box_distance(field.points)).max() < 1e-6


def test_grid_holds_distances_at_voxel_centres(monkeypatch):
    monkeypatch.setattr("jaxvox.fields.sdf_grid._POINTS_PER_QUERY", 4 * 11**2)
    surface = sample_parts(create_box())
    centres = (np.moveaxis(np.indices((11,) * 3), 0, -1) + 0.5) / 11 - 0.5
    for function in jaxvox.compute_sdf_grid, jax.jit(jaxvox.compute_sdf_grid, static_argnums=1):
        grid = np.asarray(function(surface, 11, offset=0.02))
        assert abs(grid - (compute_box_distance(centres) - 0.02)).max() < 1e-6


@pytest.mark.filterwarnings("ignore:Setting the shape:DeprecationWarning")  # In scikit-image.
def test_marching_cubes_recovers_components_and_genus():
    ring = trimesh.creation.annulus(0.2, 0.22, 0.1, sections=32)
    grid = jaxvox.compute_sdf_grid(
        sample_parts(ring, create_box([0.1] * 3), rotation=ROTATION), 128
    )
    parts = trimesh.Trimesh(*marching_cubes(np.array(grid), 0)[:2]).split()
    assert sorted(part.euler_number for part in parts) == [0, 2]


def test_transformed_surface_has_consistent_points_distances_and_edges():
    @jax.jit
    def query_surface(surface, rotation):
        surface = surface.transform(-rotation, scale=3).transform(translation=(1, 2, 3), scale=0.5)
        field = jaxvox.sample_field(KEY, surface, near={0.02: 500}, uniform=100)
        return surface, field, jaxvox.sample_edges(KEY, surface, 100)

    surface, field, edges = jax.device_get(query_surface(sample_parts(create_box()), ROTATION))

    def compute_expected(points):
        return 1.5 * compute_box_distance((points - [1, 2, 3]) @ -ROTATION / 1.5)

    assert abs(field.distances - compute_expected(field.points)).max() < 2e-6
    assert np.allclose(compute_expected(edges.points + 0.01 * edges.normals), 0.01, atol=2e-6)
    outside = surface.points + 0.01 * surface.normals
    assert np.allclose(compute_expected(outside), 0.01, atol=2e-6)
    gradients = jax.grad(lambda points: jaxvox.signed_distance(surface, points).sum())(outside)
    assert np.allclose(gradients, surface.normals, atol=1e-4)
    assert np.isnan(query_surface(sample_parts(create_box()), 1.1 * ROTATION)[1].distances).all()


@pytest.mark.parametrize(
    "options",
    [
        {"rotation": np.diag([1, 1, 2])},
        {"scale": -1},
        {"scale": [1, 2, 3]},
        {"translation": [np.nan] * 3},
    ],
    ids=str,
)
def test_transform_that_would_distort_distances_is_rejected(options):
    with pytest.raises(jaxvox.UsageError, match=r"rotation.*must"):
        sample_parts(create_box()).transform(**options)


def test_stacking_keeps_transforms():
    surface = jaxvox.sample_mesh(KEY, *golden.create_open_pyramid(), 1000, resolution=64)
    surfaces = [surface, surface.transform(ROTATION)]
    stacked = jaxvox.stack_surfaces(surfaces)
    assert_same(stacked.pose.rotation, np.stack([np.eye(3, dtype="f4"), surfaces[1].pose.rotation]))
