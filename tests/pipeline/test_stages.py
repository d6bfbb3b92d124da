"""A mesh passes through each stage once."""

import collections

import numpy as np
import pytest
import trimesh

import jaxvox
from jaxvox import Dataset, Recipe
from jaxvox.meshes import orientation, rasterize
from jaxvox.pipeline.revisions import is_outdated
from jaxvox.store.settings import Settings
from tests import golden
from tests.conftest import assert_same

OPTIONS = {"recipe": Recipe({16: 1024}), "field": True, "grids_only": True, "mesh_resolution": 64}


@pytest.fixture
def call_counts(monkeypatch):
    """Count the calls of the topology's functions, and the passes over the source's triangles."""
    counts = collections.Counter()
    for name in ("hash_faces", "find_adjacent_faces"):

        def count_call(*arguments, name=name, function=getattr(orientation, name)):  # noqa: B008
            counts[name] += 1
            return function(*arguments)

        monkeypatch.setattr(orientation, name, count_call)

    def count_pass(mesh, plan_chunks=rasterize._plan_chunks):
        if len(mesh.faces):
            is_source = mesh.faces.size > mesh.vertices.shape[1]  # Cut pieces share no vertices.
            counts["source_passes" if is_source else "exterior_passes"] += 1
        return plan_chunks(mesh)

    monkeypatch.setattr(rasterize, "_plan_chunks", count_pass)
    return counts


def write_mesh(path, vertices, faces):
    path.parent.mkdir(exist_ok=True)
    trimesh.Trimesh(vertices, faces, process=False).export(path)
    return path


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"axes": "x,z,-y"},
        {"axes": "-x,y,z", "frame": "binvox", "normalize": "diagonal"},
        {"solidify": "sealed", "axes": "y,x,z"},
        {"recipe": Recipe({16: 1024}, index_side=32)},
    ],
    ids=str,
)
def test_mesh_is_rasterized_once_with_one_topology(tmp_path, output_path, call_counts, options):
    path = write_mesh(tmp_path / "tent.off", *golden.create_open_pyramid())
    assert jaxvox.precompute(path, output_path, **OPTIONS | options).made == 1
    assert call_counts == {"source_passes": 1, "hash_faces": 1, "find_adjacent_faces": 1}


def test_clipping_rasterizes_only_the_exterior_again(tmp_path, output_path, call_counts):
    vertices, faces = map(np.array, golden.create_open_pyramid())
    both = np.r_[vertices, vertices + 0.2 * np.ptp(vertices)], np.r_[faces, faces + len(vertices)]
    assert (
        jaxvox.precompute(write_mesh(tmp_path / "a.off", *both), output_path, **OPTIONS).made == 1
    )
    assert (call_counts["source_passes"], call_counts["exterior_passes"]) == (1, 1)


@pytest.mark.parametrize(("winding", "pass_count"), [(1, 1), (-1, 2)])
def test_sample_mesh_rasterizes_twice_only_if_inverted(call_counts, winding, pass_count):
    vertices, faces = golden.create_open_pyramid()
    key = jaxvox.shape_key(0, "tent")
    jaxvox.sample_mesh(key, vertices, np.array(faces)[:, ::winding], 100, resolution=64)
    assert call_counts == {"source_passes": pass_count, "hash_faces": 1, "find_adjacent_faces": 1}


@pytest.mark.parametrize(
    ("axes", "matrix"),
    [("x,z,-y", [[1, 0, 0], [0, 0, 1], [0, -1, 0]]), ("z,y,x", [[0, 0, 1], [0, 1, 0], [1, 0, 0]])],
)
@pytest.mark.slow
def test_axes_option_equals_transforming_source_file(tmp_path, axes, matrix):
    vertices, faces = map(np.array, golden.create_open_pyramid())
    winding = round(np.linalg.det(matrix))
    original = write_mesh(tmp_path / "a/tent.off", vertices, faces)
    transformed = write_mesh(
        tmp_path / "b/tent.off", vertices @ np.transpose(matrix), faces[:, ::winding]
    )
    actual = Dataset(jaxvox.precompute(original, tmp_path / "c", axes=axes, **OPTIONS).output)
    expected = Dataset(jaxvox.precompute(transformed, tmp_path / "d", **OPTIONS).output)
    assert_same((actual[0], actual.surface(0)), (expected[0], expected.surface(0)))
    assert np.allclose(matrix @ actual.transform(0)[:3], expected.transform(0)[:3])


def test_shapes_of_earlier_revisions_are_outdated_if_their_result_may_differ(field_v2):
    (mesh,) = Dataset(field_v2 / "field").reader.manifest.entries
    voxels, sealed = mesh._replace(kind="voxels", file="a.binvox"), {"solidify": "sealed"}
    for entry, options, expected in (
        (mesh, {}, True),
        (mesh, sealed, False),
        (mesh, sealed | {"axes": "x,z,-y"}, True),
        (mesh, sealed | {"field": True}, True),
        (voxels, {}, False),
        (voxels, {"field": True}, True),
        (mesh._replace(revision=3), {}, False),
        (mesh._replace(revision=3), {"field": True}, True),
        (voxels._replace(revision=3), {"field": True}, False),
    ):
        assert is_outdated(entry, Settings(recipe=OPTIONS["recipe"], **options)) == expected
