import itertools

import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import jaxvox
from tests import reference
from tests.conftest import record_compilations

RECIPE = jaxvox.Recipe({64: 1000})


def voxelize_lattice(triangles, resolution, voxel_size):
    vertices = np.reshape(triangles, (-1, 3))
    faces = np.arange(len(vertices)).reshape(-1, 3)
    return jaxvox.voxelize(vertices, faces, resolution, frame=(0, 0, 0, resolution * voxel_size))


@st.composite
def generate_triangles(draw, resolution, voxel_size):
    """Generate lattice triangles: generic, slivers, degenerate, and on voxel boundaries."""
    on_boundary = st.integers(0, resolution).map(lambda n: n * voxel_size)
    corner = st.tuples(*[st.integers(0, resolution * voxel_size) | on_boundary] * 3).map(np.array)
    a, b, c = draw(corner), draw(corner), draw(corner)
    kind = draw(st.sampled_from(["any", "sliver", "line", "point", "flat", "tiny"]))
    offset = draw(st.tuples(*[st.integers(-3, 3)] * 3))
    triangle = np.array(
        {
            "sliver": [a, b, (a + b) // 2 + offset],
            "line": [a, b, b],
            "point": [a, a, a],
            "tiny": [a, a + offset, a + 1],
        }.get(kind, [a, b, c])
    )
    if kind == "flat":
        triangle[:, draw(st.integers(0, 2))] = draw(on_boundary)
    return triangle.clip(0, resolution * voxel_size)


@pytest.mark.parametrize(("resolution", "voxel_size"), [(8, 2048), (13, 1024)])
@settings(max_examples=60)
@given(data=st.data())
def test_surface_voxels_match_reference(resolution, voxel_size, data):
    corner = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0]])  # So that the mesh has an extent.
    mesh = [
        corner,
        *data.draw(st.lists(generate_triangles(resolution, voxel_size), min_size=1, max_size=2)),
    ]
    assert np.array_equal(
        voxelize_lattice(mesh, resolution, voxel_size),
        reference.rasterize_triangles(mesh, resolution, voxel_size),
    )


@pytest.mark.slow
def test_long_slivers_match_reference_at_resolution_256():
    rng = np.random.default_rng(0)
    ends = rng.integers(0, 2**14 - 40, (3, 2, 3))
    mesh = [np.array([a, b, a + rng.integers(0, 40, 3)]) for a, b in ends]
    assert np.array_equal(
        voxelize_lattice(mesh, 256, 64), reference.rasterize_triangles(mesh, 256, 64)
    )


def test_face_on_voxel_boundary_overlaps_both_voxels():
    surface = voxelize_lattice([[1, 1, 2], [7, 1, 2], [1, 7, 2]], 8, 1)
    assert surface.any((0, 1)).nonzero()[0].tolist() == [1, 2]


def test_face_count_affects_neither_result_nor_compilation():
    jaxvox.voxelize([[0, 0, 0], [1, 0, 0], [0, 1, 1]], [[0, 1, 2]], 128)
    mesh, frame = trimesh.creation.icosphere(6), (-1, -1, -1, 2)
    with record_compilations() as compilations:
        expected = jaxvox.voxelize(mesh.vertices, mesh.faces, 128, frame=frame)
        parts = [
            jaxvox.voxelize(mesh.vertices, mesh.faces[i::7], 128, frame=frame) for i in range(7)
        ]
    assert np.array_equal(expected, np.any(parts, 0))
    assert not compilations


@given(st.integers(0, 2**32))
def test_closed_meshes_have_watertight_surface_voxels(seed):
    rng = np.random.default_rng(seed)
    mesh = trimesh.creation.icosphere(1)
    vertices = mesh.vertices * rng.uniform(0.4, 1, (len(mesh.vertices), 1))
    vertices = vertices @ np.linalg.qr(rng.normal(size=(3, 3)))[0]
    surface = jaxvox.voxelize(vertices, mesh.faces, 64, frame=(-1, -1, -1, 2))
    assert not surface[32, 32, 32]
    assert jaxvox.solidify(surface)[32, 32, 32]


@pytest.mark.parametrize(
    ("mesh", "volume"),
    [
        (trimesh.creation.icosphere(5), 4 / 3 * np.pi),
        (trimesh.creation.torus(1, 0.3, 128, 64), 2 * np.pi**2 * 0.3**2),
        (trimesh.creation.box((1, 2, 3)), 6),
    ],
)
def test_voxel_counts_bound_analytic_volume(mesh, volume):
    surface = jaxvox.voxelize(mesh.vertices, mesh.faces, 128)
    solid = np.asarray(jaxvox.solidify(surface, "sealed"))
    voxel = (np.linalg.norm(mesh.extents) / 128) ** 3
    assert (solid & ~surface).sum() * voxel < volume < solid.sum() * voxel


def create_box_with_hole(width):
    """A box from 10.5 to 50.5, whose top has a square hole that leaves `width` voxels clear."""
    box = trimesh.creation.box(bounds=[[10.5] * 3, [50.5] * 3])
    parts = [box.submesh([box.face_normals[:, 1] < 0.5], append=True)]
    low, high = 20 - 0.5, 20 + width + 0.5
    for x0, x1, z0, z1 in [
        (10.5, low, 10.5, 50.5),
        (high, 50.5, 10.5, 50.5),
        (low, high, 10.5, low),
        (low, high, high, 50.5),
    ]:
        corners = [[x0, 50.5, z0], [x1, 50.5, z0], [x1, 50.5, z1], [x0, 50.5, z1]]
        parts.append(trimesh.Trimesh(corners, [[0, 1, 2], [0, 2, 3]]))
    return trimesh.util.concatenate(parts)


def test_sealing_closes_small_holes_and_preserves_openings_and_thin_parts(tmp_path):
    legs = [
        trimesh.creation.box(bounds=[[x, 1, 20.4], [x + 0.01, 11, 20.41]]) for x in (15.4, 45.4)
    ]
    trimesh.util.concatenate([create_box_with_hole(2), *legs]).export(tmp_path / "leaky.stl")
    create_box_with_hole(8).export(tmp_path / "open.stl")
    create_box_with_hole(29).export(tmp_path / "cup.stl")
    output_path = tmp_path / "out"
    report = jaxvox.precompute(
        tmp_path,
        output_path,
        recipe=RECIPE,
        frame=(0, 0, 0, 64),
        mesh_resolution=64,
        solidify="sealed",
    )
    dataset = jaxvox.Dataset(output_path)
    assert report.hollow == ["cup", "open"]
    assert [dataset.voxels(name)[30, 30, 30] for name in dataset.names] == [False, True, False]
    assert dataset.voxels("leaky")[10:51, 10:51, 10:51].all()
    assert dataset.voxels("leaky")[:, 5].sum() == 2
    assert ndimage.label(dataset.voxels("leaky"))[1] == 1


@pytest.mark.parametrize("frame", ["diagonal", "binvox", (0, 0, 0, 20)])
def test_transform_maps_voxels_to_source_coordinates(tmp_path, frame):
    bounds = np.array([[1, 2, 3], [5, 10, 11]])
    trimesh.creation.box(bounds=bounds).export(tmp_path / "a.ply")
    jaxvox.precompute(
        tmp_path, tmp_path / "out", recipe=RECIPE, frame=frame, mesh_resolution=64, axes="x,z,-y"
    )
    dataset = jaxvox.Dataset(tmp_path / "out")
    matrix, points = dataset.transform(0), (np.argwhere(dataset.voxels(0)) + 0.5) / 64 - 0.5
    source_points = points @ matrix[:3, :3].T + matrix[:3, 3]
    edge_length = {"diagonal": 12, "binvox": 8}.get(frame, 20)
    assert np.isclose(abs(matrix[0, 0]), edge_length)
    assert np.allclose([source_points.min(0), source_points.max(0)], bounds, atol=edge_length / 127)


def test_chair_mesh_aligns_with_its_binvox_file(data):
    expected = jaxvox.read_voxels(data / "voxels/chair_model.binvox")
    vertices, faces = jaxvox.read_mesh(data / "meshes/chair_model.obj")
    ious = {}
    for order, signs in itertools.product(
        itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)
    ):
        actual = jaxvox.voxelize(vertices[:, order] * signs, faces, 32, frame="binvox")
        ious[order, signs] = (actual & expected).sum() / (actual | expected).sum()
    identity_iou = ious[(0, 1, 2), (1, 1, 1)]
    assert identity_iou > 1.5 * max(iou for (order, _), iou in ious.items() if order != (0, 1, 2))


def test_column_limit_is_checked_before_rasterization(monkeypatch):
    monkeypatch.setattr("jaxvox.meshes.rasterize.find_overlapped_voxels", None)
    faces = np.tile([0, 1, 2], (20_000, 1))
    with pytest.raises(jaxvox.UsageError, match=r"columns of voxels.*limit is 536,870,912"):
        jaxvox.voxelize([[0, 0, 0], [1, 0, 0], [0, 1, 0]], faces, frame="binvox")
