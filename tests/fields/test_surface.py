import jax
import numpy as np
import pytest
import trimesh
from scipy import stats
from scipy.spatial.transform import Rotation

import jaxvox
from examples import shapes
from tests.conftest import assert_same
from tests.meshes.test_interior import (
    BALL,
    FRAME,
    concatenate_meshes,
    create_bowl,
    flip_mesh,
    rotate_mesh,
)

KEY = jaxvox.shape_key(0, "surface")
RESOLUTION = 64
VOXEL_SIZE = FRAME[3] / RESOLUTION


def sample_test_mesh(mesh, count=30_000):
    """Return the points in mesh coordinates, the normals and the `Surface`."""
    surface = jaxvox.sample_mesh(
        KEY, mesh.vertices, mesh.faces, count, resolution=RESOLUTION, frame=FRAME
    )
    assert np.allclose(np.linalg.norm(surface.normals, axis=1), 1, atol=1e-5)
    return surface.points * FRAME[3], surface.normals, surface


def assert_uniform(values, low, high):
    assert stats.kstest(values, stats.uniform(low, high - low).cdf).pvalue > 1e-3


def test_voxel_surface_points_are_uniform_over_boundary_faces():
    grid = np.random.default_rng(0).random((5, 33, 4)) < 0.4
    surface = jax.device_get(jaxvox.sample_surface(KEY, grid, 100_000))
    cube = np.pad(np.asarray(surface.grid), 1)
    assert np.array_equal(cube[1:-1, 1:-1, 1:-1], jaxvox.resample(grid, 33))
    coordinates = (surface.points + 0.5) * 33 + 1
    behind, in_front = ((coordinates + step * surface.normals).astype(int) for step in (-0.5, 0.5))
    assert (cube[tuple(behind.T)] & ~cube[tuple(in_front.T)]).mean() > 0.9999  # Allows rounding.
    counts = np.unique(np.c_[behind, surface.normals], axis=0, return_counts=True)[1]
    assert (counts > 5).sum() == sum(np.diff(cube, axis=axis).sum() for axis in range(3))
    assert stats.chisquare(counts[counts > 5]).pvalue > 1e-3
    assert_uniform((coordinates % 1)[surface.normals == 0], 0, 1)


def test_mesh_surface_points_are_uniform_and_shuffled():
    points, normals, _ = sample_test_mesh(BALL)
    assert np.allclose(np.linalg.norm(points, axis=1), 1, atol=2e-3)
    assert ((points * normals).sum(1) > 0.99).all()
    for rows in (points, points[:2000]):
        for axis in range(3):
            assert_uniform(rows[:, axis], -1, 1)  # Each coordinate of a sphere is uniform.


def test_point_counts_are_proportional_to_area():
    box = trimesh.creation.box((0.5, 1, 2))
    for _ in range(4):
        box = box.subdivide(np.flatnonzero(box.face_normals[:, 0] > 0.5))
    normals = sample_test_mesh(box, 70_000)[1]
    counts = [(normals[:, axis] * sign > 0.9).sum() for axis in range(3) for sign in (1, -1)]
    assert stats.chisquare(counts, np.repeat([20_000, 10_000, 5000], 2)).pvalue > 1e-3


def select_upper_half(mesh):
    return trimesh.Trimesh(mesh.vertices, mesh.faces[mesh.triangles_center[:, 2] > 0])


@pytest.mark.parametrize(
    "mesh",
    [
        flip_mesh(BALL),
        concatenate_meshes(BALL, flip_mesh(select_upper_half(BALL))),
        concatenate_meshes(BALL, select_upper_half(BALL), select_upper_half(BALL)),
        concatenate_meshes(BALL, BALL.copy().apply_scale(0.5)),
        concatenate_meshes(BALL, select_upper_half(BALL).apply_scale(1 - 0.6 * VOXEL_SIZE)),
        flip_mesh(BALL, np.arange(0, len(BALL.faces), 2)),
    ],
    ids=["inverted", "double-sided", "duplicate", "nested", "layered", "mixed"],
)
def test_hidden_and_duplicate_faces_add_no_points(mesh):
    points, normals, _ = sample_test_mesh(mesh)
    assert (np.linalg.norm(points, axis=1) > 0.997).mean() > 0.997
    assert ((points * normals).sum(1) > 0.9).all()
    assert abs((points[:, 2] > 0).mean() - 0.5) < 0.015


def test_overlapping_coplanar_faces_are_sampled_once():
    boxes = (trimesh.creation.box(bounds=[[x, -1, -1], [x + 1.5, 1, 1]]) for x in (-1, -0.5))
    points, normals, _ = sample_test_mesh(concatenate_meshes(*boxes))
    assert (np.abs(points).max(1) > 0.999).all()
    assert abs((abs(points[normals[:, 2] > 0.9, 0]) < 0.5).mean() - 0.5) < 0.025


@pytest.mark.parametrize("thickness", [0, 0.4, 1.3, 2.5])
@pytest.mark.parametrize("rotation_seed", [None, 1])
@pytest.mark.slow
def test_only_sheets_are_thickened(thickness, rotation_seed):
    plate = trimesh.creation.box((2, 2, max(thickness * VOXEL_SIZE, 1e-3)))
    if not thickness:
        plate = trimesh.Trimesh(
            plate.vertices * [1, 1, 0], plate.faces[plate.face_normals[:, 2] > 0.5]
        )
    mesh = plate if rotation_seed is None else rotate_mesh(plate, rotation_seed)
    up = mesh.face_normals[plate.face_normals[:, 2].argmax()]
    points, normals, surface = sample_test_mesh(mesh)
    is_central = np.linalg.norm(points, axis=1) < 0.9
    heights = (points * normals).sum(1)[is_central] / VOXEL_SIZE
    assert abs(heights - (thickness or 1) / 2).max() < 1e-3
    assert abs((normals[is_central] @ up > 0).mean() - 0.5) < 0.02
    centre = points[is_central] - np.outer(points[is_central] @ up, up)
    assert (jaxvox.signed_distance(surface, centre / FRAME[3]) < 0).all()


@pytest.mark.slow
def test_filled_hole_has_points_on_its_cap():
    points, normals, surface = sample_test_mesh(create_bowl(rim=0.6))
    is_cap = np.linalg.norm(points, axis=1) < 0.9
    assert np.allclose(points[is_cap, 2], 0.6, atol=2 * VOXEL_SIZE)
    assert (normals[is_cap, 2] >= 0).all()
    disc = np.c_[np.random.default_rng(0).uniform(-0.5, 0.5, (100, 2)), np.full(100, 0.6)]
    assert np.abs(jaxvox.signed_distance(surface, disc / FRAME[3])).max() < 2 / RESOLUTION


def test_degenerate_mesh_falls_back_to_voxel_surface():
    surface = jaxvox.sample_mesh(
        KEY, [[0, 0, 0], [1, 1, 1]], [[0, 1, 1]], 100, resolution=RESOLUTION
    )
    assert_same(surface, jaxvox.sample_surface(KEY, surface.grid, 100))


def test_vmap_matches_unbatched_sampling():
    grids, keys = shapes.create_batch(3, 32), jax.random.split(KEY, 3)
    batch = jax.jit(jax.vmap(lambda key, grid: jaxvox.sample_surface(key, grid, 500)))(keys, grids)
    assert_same(
        jax.tree.map(lambda leaf: leaf[2], batch), jaxvox.sample_surface(keys[2], grids[2], 500)
    )


@pytest.mark.parametrize("is_flipped", [False, True])
def test_thin_component_has_outward_normals_for_either_winding(is_flipped):
    plate = trimesh.creation.box(bounds=[[-1, -1, 1.2], [1, 1, 1.2 + 1.2 * VOXEL_SIZE]])
    points, normals, surface = sample_test_mesh(
        concatenate_meshes(BALL, flip_mesh(plate) if is_flipped else plate)
    )
    centre = plate.centroid
    on_plate = (points[:, 2] > 1.1) & (abs(points[:, :2]).max(1) < 0.9)
    assert np.allclose(((points - centre) * normals).sum(1)[on_plate], 0.6 * VOXEL_SIZE, atol=1e-4)
    distances = jaxvox.signed_distance(surface, centre / FRAME[3]) * RESOLUTION
    assert np.isclose(distances, -0.6, atol=1e-4)


@pytest.mark.parametrize("width", [0.6, 2.5, 5])
def test_slot_in_watertight_mesh_has_positive_distance(width):
    half, rotation = width * VOXEL_SIZE / 2, Rotation.random(rng=2)
    boxes = (
        trimesh.creation.box(bounds=[[x, -1, -0.7], [x + 0.5, 1, 0.7]]) for x in (half, -0.5 - half)
    )
    mesh = rotate_mesh(concatenate_meshes(*boxes), 2)
    slot_points = np.random.default_rng(0).uniform(-1, 1, (500, 3)) * [
        half - VOXEL_SIZE / 4,
        0.9,
        0.6,
    ]
    distances = (
        jaxvox.signed_distance(sample_test_mesh(mesh)[2], rotation.apply(slot_points) / FRAME[3])
        * FRAME[3]
    )
    assert abs(distances - (half - abs(slot_points[:, 0]))).max() < 1e-6


@pytest.mark.slow
def test_cavity_behind_narrow_opening_stays_empty():
    neck = 1.6 * VOXEL_SIZE
    outline = [[0, -1], [1, -1], [1, 1], [neck, 1], [neck, 0.6], [0.7, 0.6], [0.7, -0.6], [0, -0.6]]
    bottle = trimesh.creation.revolve(outline, sections=48)
    assert not jaxvox.solidify(
        jaxvox.voxelize(bottle.vertices, bottle.faces, RESOLUTION, frame=FRAME)
    )[32, 32, 32]
    points, _, surface = sample_test_mesh(bottle)
    assert (np.linalg.norm(points, axis=1) < 0.69).any()
    assert np.isclose(jaxvox.signed_distance(surface, [0, 0, -0.05]), 0.15, atol=1e-6)
