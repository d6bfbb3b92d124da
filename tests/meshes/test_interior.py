import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

import jaxvox
from jaxvox.meshes.crossings import CROSSED, Crossings
from jaxvox.meshes.mesh import MAX_TRIANGLES, Mesh
from jaxvox.meshes.orientation import Topology
from jaxvox.meshes.quantize import quantize_mesh
from jaxvox.meshes.rasterize import rasterize_mesh
from tests.conftest import DATA

FRAME = (-1.5, -1.5, -1.5, 3)
RECIPE = jaxvox.Recipe({64: 1000})
BALL = trimesh.creation.icosphere(4)
TORUS = trimesh.creation.torus(0.9, 0.35, 64, 32)
# Votes are per voxel at resolution 64, and per cell of 2×2×2 voxels at 160.
parametrize_resolution = pytest.mark.parametrize("resolution", [64, 160])


def concatenate_meshes(*meshes):
    return trimesh.util.concatenate(meshes)


def replace_faces(mesh, faces):
    return trimesh.Trimesh(mesh.vertices, faces, process=False)


def remove_faces(mesh, is_removed):
    return replace_faces(mesh, mesh.faces[~is_removed])


def flip_mesh(mesh, selection=slice(None)):
    faces = mesh.faces.copy()
    faces[selection] = faces[selection, ::-1]
    return replace_faces(mesh, faces)


def rotate_mesh(mesh, seed):
    return trimesh.Trimesh(
        Rotation.random(rng=seed).apply(np.array(mesh.vertices)), mesh.faces, process=False
    )


def voxelize_solid(mesh, resolution):
    return jaxvox.voxelize(mesh.vertices, mesh.faces, resolution, frame=FRAME, solid=True)


def voxelize_sealed(mesh, resolution):
    return np.asarray(
        jaxvox.solidify(
            jaxvox.voxelize(mesh.vertices, mesh.faces, resolution, frame=FRAME), "sealed"
        )
    )


def voxelize_flooded(mesh, resolution):
    surface = jaxvox.voxelize(mesh.vertices, mesh.faces, resolution, frame=FRAME)
    return ndimage.binary_fill_holes(surface)


def assert_fills(mesh, closed, resolution, min_fraction=0.97):
    """The solid contains the surface, covers most of `closed`, and stays within 2 voxels of it."""
    actual, expected = voxelize_solid(mesh, resolution), voxelize_sealed(closed, resolution)
    assert not (voxelize_sealed(mesh, resolution) & ~actual).any()
    assert not (actual & ~ndimage.binary_dilation(expected, iterations=2)).any()
    assert (actual & expected).sum() >= min_fraction * expected.sum()


def create_bowl(radius=1.0, rim=0.5):
    return remove_faces(BALL, BALL.triangles_center[:, 2] > rim).apply_scale(radius)


def create_cup(wall):
    outline = [[0, -1], [0.8, -1], [0.8, 1], [0.8 - wall, 1], [0.8 - wall, wall - 1], [0, wall - 1]]
    return trimesh.creation.revolve(outline, sections=48)


@given(st.integers(0, 2**32), st.sampled_from([1, 2, 128]))
def test_closed_mesh_has_even_crossing_parity(seed, voxel_size):
    """Vertices on voxel centres and boundaries produce every kind of tie."""
    vertices = np.random.default_rng(seed).integers(0, 8 * voxel_size + 1, (12, 3)) * 8 / voxel_size
    vertices[::2] = (vertices[::2] + 0.5).clip(0, 64)
    mesh = quantize_mesh(Mesh(vertices, trimesh.creation.icosahedron().faces), 64, (0, 0, 0, 64))
    rasterize_mesh(mesh, crossings := Crossings(64))
    odd = crossings.sets[0]
    assert odd.any()
    assert not np.bitwise_xor.reduce(odd).any()


def test_maximum_face_index_and_distance_differ_from_sentinel():
    """Both are packed into one word, whose maximum value is `NO_FACE`."""
    last, flags = np.array([MAX_TRIANGLES - 1]), np.array([CROSSED], np.uint8)
    (crossings := Crossings(1024)).add_faces(np.array([1023 * 1024**2]), flags, last)
    assert [faces.tolist() for faces in crossings.find_visible_faces()] == [[last[0]]] * 2


@parametrize_resolution
@pytest.mark.parametrize("rim", [0.99, 0.9, 0.6, 0.2, -0.2])
@pytest.mark.parametrize("rotation_seed", [None, 1, 2])
@pytest.mark.slow
def test_hole_of_any_size_and_rotation_is_capped(resolution, rim, rotation_seed):
    mesh = (
        create_bowl(rim=rim)
        if rotation_seed is None
        else rotate_mesh(create_bowl(rim=rim), rotation_seed)
    )
    closed = trimesh.Trimesh(mesh.vertices[np.unique(mesh.faces)]).convex_hull
    assert_fills(mesh, closed, resolution, 0.99 if rim > 0.8 else 0.95 if rim > 0.5 else 0.78)


@parametrize_resolution
@pytest.mark.parametrize("axis", range(3))
@pytest.mark.slow
def test_box_with_missing_face_equals_closed_box(resolution, axis):
    box = trimesh.creation.box((1, 1.3, 2.1))
    assert np.array_equal(
        voxelize_solid(remove_faces(box, box.face_normals[:, axis] < -0.5), resolution),
        voxelize_sealed(box, resolution),
    )


@parametrize_resolution
@pytest.mark.slow
def test_aligned_holes_leave_no_interior_gap(resolution):
    centres = BALL.triangles_center
    assert_fills(remove_faces(BALL, abs(centres).max(1) > 0.96), BALL, resolution)
    assert_fills(remove_faces(BALL, abs(centres[:, 2]) < 0.1), BALL, resolution)


@parametrize_resolution
@pytest.mark.slow
def test_inverted_mesh_gives_same_solid(resolution):
    for mesh in (
        rotate_mesh(create_bowl(), 3),
        remove_faces(TORUS, TORUS.triangles_center[:, 0] > 1.1),
    ):
        assert np.array_equal(
            voxelize_solid(flip_mesh(mesh), resolution), voxelize_solid(mesh, resolution)
        )
        assert voxelize_solid(mesh, resolution).sum() > 2 * voxelize_sealed(mesh, resolution).sum()


@parametrize_resolution
def test_mesh_with_flipped_or_duplicate_faces_is_filled(resolution):
    mesh, rng = create_bowl(rim=0.9), np.random.default_rng(0)
    assert_fills(flip_mesh(mesh, rng.random(len(mesh.faces)) < 0.1), BALL, resolution)
    assert np.array_equal(
        voxelize_solid(concatenate_meshes(mesh, mesh), resolution), voxelize_solid(mesh, resolution)
    )


@parametrize_resolution
def test_open_torus_keeps_central_hole(resolution):
    assert_fills(remove_faces(TORUS, TORUS.triangles_center[:, 0] > 1.15), TORUS, resolution)
    assert_fills(remove_faces(TORUS, TORUS.face_normals[:, 2] > 0.9), TORUS, resolution, 0.93)


@parametrize_resolution
@pytest.mark.parametrize("wall", [0.001, 0.2])
def test_closed_mesh_gives_enclosed_volume_for_any_winding(resolution, wall):
    cup = rotate_mesh(create_cup(wall), 4)
    is_inner = np.linalg.norm(create_cup(wall).triangles_center[:, :2], axis=1) < 0.8 - wall
    random_mask = np.random.default_rng(1).random(len(cup.faces)) < 0.5
    for mesh in (cup, flip_mesh(cup), flip_mesh(cup, is_inner), flip_mesh(cup, random_mask)):
        assert np.array_equal(
            actual := voxelize_solid(mesh, resolution), voxelize_flooded(cup, resolution)
        )
        assert not actual[(resolution // 2,) * 3]


@parametrize_resolution
def test_container_cavities_stay_empty(resolution):
    cup, triangle = create_cup(0.2), trimesh.Trimesh(np.eye(3) * 0.1 + 1.2, [[0, 1, 2]])
    double_sided = concatenate_meshes(create_bowl(), flip_mesh(create_bowl()))
    for mesh in (
        double_sided,
        concatenate_meshes(double_sided, triangle),
        concatenate_meshes(cup, triangle),
    ):
        assert np.array_equal(voxelize_solid(mesh, resolution), voxelize_sealed(mesh, resolution))
    assert_fills(remove_faces(cup, cup.triangles_center[:, 2] < -0.99), cup, resolution, 0.85)


@parametrize_resolution
@pytest.mark.slow
def test_nested_and_overlapping_components_are_filled(resolution):
    small = BALL.copy().apply_scale(0.5)
    protrusion = small.copy().apply_translation([0.9, 0, 0])
    for inner in (
        small,
        flip_mesh(small),
        create_bowl(0.5),
        concatenate_meshes(small, flip_mesh(small)),
    ):
        assert_fills(concatenate_meshes(create_bowl(rim=0.9), inner), BALL, resolution)
    assert_fills(
        concatenate_meshes(create_bowl(rim=0.9), protrusion),
        concatenate_meshes(BALL, protrusion),
        resolution,
    )
    shifts = ([0.4, 0, 0], [-0.4, 0, 0])
    assert_fills(
        *(
            concatenate_meshes(*(m.copy().apply_translation(s) for s in shifts))
            for m in (create_bowl(rim=0.9), BALL)
        ),
        resolution,
    )


@parametrize_resolution
def test_planar_surface_has_no_interior(resolution):
    plane = rotate_mesh(
        trimesh.Trimesh([[-1, -1, 0], [1, -1, 0], [1, 1, 0], [-1, 1, 0]], [[0, 1, 2], [0, 2, 3]]), 5
    )
    mesh = concatenate_meshes(plane, BALL.copy().apply_scale(0.1).apply_translation([1.3] * 3))
    assert np.array_equal(voxelize_solid(mesh, resolution), voxelize_sealed(mesh, resolution))


@pytest.mark.parametrize(
    ("name", "volume"), [("open_bottom", 6), ("open_body_closed_part", 6.04), ("concave_frame", 8)]
)
@pytest.mark.slow
def test_precompute_solid_matches_voxelize(tmp_path, name, volume):
    path, recipe = DATA / f"misread/{name}.obj", jaxvox.Recipe({256: 100})
    mesh = jaxvox.read_mesh(path)
    assert not jaxvox.precompute(path, tmp_path / "filled", recipe=recipe, grids_only=True).hollow
    dataset = jaxvox.Dataset(tmp_path / "filled")
    grid = jaxvox.unpack(dataset.grid(0))
    assert np.array_equal(grid, jaxvox.voxelize(*mesh, solid=True))
    assert 1 < grid.mean() * np.linalg.det(dataset.transform(0)) / volume < 1.06

    report = jaxvox.precompute(
        path, tmp_path / "sealed", recipe=recipe, grids_only=True, solidify="sealed"
    )
    sealed = jaxvox.solidify(jaxvox.voxelize(*mesh), "sealed")
    assert np.array_equal(jaxvox.unpack(jaxvox.Dataset(tmp_path / "sealed").grid(0)), sealed)
    assert report.hollow == ([name] if name.startswith("open") else [])


@pytest.mark.parametrize("gap", [2, 12])
@pytest.mark.slow
def test_hollow_shapes_are_detected_by_volume(tmp_path, gap):
    double_sided = concatenate_meshes(create_bowl(), flip_mesh(create_bowl()))
    meshes = {
        "ball": BALL,
        "cup": create_cup(0.4),
        "shell": double_sided,
        "shell and part": concatenate_meshes(
            double_sided, BALL.copy().apply_scale(0.3).apply_translation([1.1] * 3)
        ),
    }
    for name, mesh in meshes.items():
        mesh.export(tmp_path / f"{name}.stl")
    report = jaxvox.precompute(
        tmp_path, tmp_path / "out", recipe=RECIPE, mesh_resolution=128, gap=gap
    )
    assert report.hollow == ["shell", "shell and part"]


@pytest.mark.slow
def test_open_scans_are_filled_and_closed_meshes_unchanged(data):
    for name, min_ratio in {"open-bust": 5, "open-hand": 3, "holed-plane": 1.5}.items():
        mesh = jaxvox.read_mesh(data / f"imperfect/{name}.obj")
        sealed = jaxvox.solidify(jaxvox.voxelize(*mesh), "sealed")
        assert jaxvox.voxelize(*mesh, solid=True).sum() > min_ratio * int(sealed.sum())
    for name in ("two-sided-kettle", "closed-goat", "closed-wingnut"):
        mesh = jaxvox.read_mesh(data / f"imperfect/{name}.obj")
        solid, surface = jaxvox.voxelize(*mesh, solid=True), jaxvox.voxelize(*mesh)
        flooded = jaxvox.solidify(surface)
        most = flooded if name.startswith("closed") else jaxvox.solidify(surface, "sealed")
        assert not (flooded & ~solid | solid & ~most).any()


def test_open_component_is_filled_beside_inverted_closed_component():
    box = trimesh.creation.box(bounds=[[-1.4] * 3, [-0.6] * 3])
    mesh = concatenate_meshes(
        remove_faces(box, box.face_normals[:, 2] < 0),
        flip_mesh(trimesh.creation.box(bounds=[[-0.3] * 3, [1.4] * 3])),
    )
    solid = jaxvox.voxelize(mesh.vertices, mesh.faces, 64, frame=FRAME, solid=True)
    assert solid[4:18, 4:18, 4:18].all()


@parametrize_resolution
@pytest.mark.parametrize("other_radius", [0.3, 0.7])
def test_each_open_component_is_filled_for_either_winding(resolution, other_radius):
    left = rotate_mesh(create_bowl(0.7), 1).apply_translation([-0.75, 0, 0])
    right = rotate_mesh(create_bowl(other_radius), 2).apply_translation([0.75, 0, 0])
    expected = voxelize_solid(concatenate_meshes(left, right), resolution)
    assert expected[[resolution // 4, 3 * resolution // 4], resolution // 2, resolution // 2].all()
    for mesh in (
        concatenate_meshes(left, flip_mesh(right)),
        concatenate_meshes(flip_mesh(left), right),
    ):
        assert np.array_equal(voxelize_solid(mesh, resolution), expected)


@parametrize_resolution
def test_inconsistent_winding_within_component_gives_same_solid(resolution):
    mesh, rng = create_bowl(rim=0.7), np.random.default_rng(0)
    for selection in (mesh.triangles_center[:, 0] > 0, rng.random(len(mesh.faces)) < 0.5):
        assert np.array_equal(
            voxelize_solid(flip_mesh(mesh, selection), resolution), voxelize_solid(mesh, resolution)
        )


@parametrize_resolution
def test_disconnected_inner_wall_keeps_its_orientation(resolution):
    outer, inner = create_bowl(rim=0.3), flip_mesh(create_bowl(0.7, rim=0.45))
    for mesh in (concatenate_meshes(outer, inner), flip_mesh(concatenate_meshes(outer, inner))):
        column = voxelize_solid(mesh, resolution)[resolution // 2, resolution // 2]
        assert column[round(resolution * (1.5 - 0.85) / 3)]
        assert not column[resolution // 2]


@given(st.integers(0, 2**32))
def test_components_are_connected_and_have_consistent_winding(seed):
    rng, ball = np.random.default_rng(seed), trimesh.creation.icosphere(2, 0.4)
    parts = concatenate_meshes(ball, *(ball.copy().apply_translation([x, 0, 0]) for x in (-1, 1)))
    order = rng.permutation(len(parts.faces) - 1)
    mesh = flip_mesh(
        replace_faces(parts, parts.faces[order]), rng.random(len(order)) < rng.random()
    )
    quantized = quantize_mesh(Mesh(mesh.vertices, mesh.faces), 64, FRAME)
    components = Topology.from_mesh(quantized).components
    part = order // len(ball.faces)
    assert len({*zip(part, components.labels, strict=True)}) == len(components.convexity_sign) == 3
    assert np.array_equal(components.is_closed[components.labels], part < 2)
    normals = replace_faces(mesh, components.mesh.faces).face_normals
    assert np.allclose(
        normals * components.convexity_sign[components.labels, None], parts.face_normals[order]
    )
