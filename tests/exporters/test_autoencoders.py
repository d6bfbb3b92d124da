"""The layouts of shape autoencoders, and Orbax checkpoints, mapped back onto a box."""

import csv
import json
import sys

import h5py
import jax
import numpy as np
import pytest
import trimesh
from scipy.spatial import KDTree

import jaxvox
from examples import shapes
from jaxvox import Dataset
from jaxvox.exporters import checkpoint, vecset
from tests.conftest import assert_same, run_process
from tests.exporters.test_directories import BOUNDS, BOX, compute_box_distance

pytestmark = pytest.mark.slow
UID = "crate/box"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    root = tmp_path_factory.mktemp("autoencoders")
    (root / "in/crate").mkdir(parents=True)
    BOX.export(root / f"in/{UID}.obj")
    options = {"resolutions": [16], "field": True, "grids_only": True, "mesh_resolution": 32}
    return jaxvox.precompute(root / "in", root / "store", **options).output


def export_arrays(store, output_path, format, file):
    jaxvox.export(store, output_path, format=format)
    with np.load(output_path / file) as arrays:
        return dict(arrays)


def assert_shapes(arrays, **expected):
    actual = {name: (arrays[name].shape, arrays[name].dtype) for name in expected}
    assert actual == {name: (shape, np.float32) for name, shape in expected.items()}


def to_source(arrays, rows):
    return rows[:, :3] * arrays["scale"] + arrays["loc"]


def assert_exact(arrays, rows, inside_sign):
    expected = -inside_sign * compute_box_distance(to_source(arrays, rows)) / arrays["scale"]
    assert abs(rows[:, 3] - expected).max() < 3e-6


def assert_on_edges(arrays, rows):
    gaps = np.sort(abs(to_source(arrays, rows)[:, None] - BOUNDS[None]).min(1), 1)
    assert gaps[:, 1].max() < 1e-5
    assert np.allclose(np.sort(abs(rows[:, 3:]), 1), [0, 0.5**0.5, 0.5**0.5], atol=1e-5)


def assert_deviations(rows, *deviations):
    """On a face, the median of the unsigned distance is 0.674 standard deviations."""
    medians = np.median(abs(rows[:, 3]).reshape(len(deviations), -1), 1)
    assert np.allclose(medians / 0.674, deviations, rtol=0.05)


def test_dora_export_is_exact_and_positive_inside(store, output_path):
    pytest.importorskip("fpsample")
    arrays = export_arrays(store, output_path, "dora", f"{UID}.npz")
    cloud_shapes = dict.fromkeys(("fps_coarse_surface", "fps_sharp_surface"), (32_768, 1, 6))
    assert_shapes(arrays, **cloud_shapes, sharp_near_surface=(131_072, 4), rand_points=(600_000, 4))
    for name in "sharp_near_surface", "rand_points":
        assert_exact(arrays, arrays[name], inside_sign=1)
    assert_on_edges(arrays, arrays["fps_sharp_surface"][:, 0])
    assert_deviations(arrays["rand_points"][:400_000], 0.001, 0.005)
    assert 1.049 < abs(arrays["rand_points"][400_000:, :3]).max() <= 1.05
    cloud = arrays["fps_coarse_surface"][:, 0, :3]
    assert np.allclose([cloud.min(0), cloud.max(0)], np.outer([-1, 1], [1, 2, 3]) / 3, atol=1e-5)
    spacings = KDTree(cloud).query(cloud, 2)[0][:, 1]
    assert spacings.min() > 0.7 * np.median(spacings)
    assert json.loads((output_path / "all.json").read_text()) == [f"{output_path}/{UID}.npz"]


def test_step1x_export_is_exact_and_positive_inside(store, output_path):
    arrays = export_arrays(store, output_path, "step1x", f"surfaces/{UID}.npz")
    assert_shapes(arrays, surface=(100_000, 6), sharp_surface=(100_000, 6))
    assert_shapes(arrays, near_surface_points=(200_000, 4), volume_rand_points=(100_000, 4))
    for name in "near_surface_points", "volume_rand_points":
        assert_exact(arrays, arrays[name], inside_sign=1)
    assert_on_edges(arrays, arrays["sharp_surface"])
    assert_deviations(arrays["near_surface_points"], 0.001, 0.01)
    assert np.allclose([*arrays["loc"], arrays["scale"]], [*BOUNDS.mean(0), 1.5])
    lists = (json.loads((output_path / f"{s}.json").read_text()) for s in ("train", "val", "test"))
    assert sorted(lists) == [[], [], [UID]]


def test_vecset_export_is_exact_and_equal_with_workers(store, output_path, tmp_path):
    arrays = export_arrays(store, output_path, "vecset", f"{UID}.npz")
    assert_shapes(arrays, surface_points=(125_000, 3), vol_sdf=(250_000,), near_sdf=(250_000,))
    for name in "vol", "near":
        assert_exact(arrays, np.c_[arrays[f"{name}_points"], arrays[f"{name}_sdf"]], inside_sign=-1)
    assert np.isclose(abs(arrays["surface_points"]).max(), 0.9)
    assert (output_path / "objaverse_all.csv").read_text() == "crate,box,crate\n"
    jaxvox.export(store, tmp_path / "other", format="vecset", workers=1)
    with np.load(tmp_path / f"other/{UID}.npz") as other:
        assert_same(dict(other), arrays)


def test_vecset_list_keeps_names_as_text(tmp_path):
    (content,) = vecset.encode_split(tmp_path, "", "val", {"=1+1": ['a,"b"']}).values()
    assert list(csv.reader([content.decode()])) == [["./=1+1", 'a,"b"', "./=1+1"]]


def test_sdfusion_grid_is_exact_with_x_fastest(store, output_path):
    jaxvox.export(store, output_path, format="sdfusion")
    path = output_path / f"ShapeNet/SDF_v1/resolution_64/{UID}/ori_sample_grid.h5"
    with h5py.File(path) as file:
        samples, (*centre, radius) = file["pc_sdf_sample"][:], file["norm_params"][:]
        low, high = file["sdf_params"][:].reshape(2, 3)
    points = low + np.indices((64,) * 3).reshape(3, -1)[::-1].T * (high - low) / 64
    expected = compute_box_distance(points * radius + centre)[:, None] / radius
    assert (samples.dtype, abs(samples - expected).max() < 3e-6) == (np.float32, True)
    assert np.allclose([radius, *(high - low) * radius], [14**0.5 / 2, 3.9, 3.9, 3.9], rtol=0.01)


def test_orbax_export_restores_without_jaxvox_and_sharded(tmp_path, output_path, monkeypatch):
    import orbax.checkpoint as ocp

    for index in range(3):
        shapes.write_binvox(tmp_path / f"in/a/{index}.binvox", shapes.create_shape(index, 32))
    trimesh.creation.box().export(tmp_path / "in/box.obj")
    options = {"field": True, "mesh_resolution": 32, "near": {0.01: 900}, "uniform": 100}
    jaxvox.precompute(tmp_path / "in", tmp_path / "store", resolutions=[16], **options)
    monkeypatch.setattr(checkpoint, "_BATCH_BYTES", 20 * 10**6)  # Three shapes.
    progress = []
    jaxvox.export(tmp_path / "store", output_path, format="orbax")
    jaxvox.export(
        tmp_path / "store", output_path, format="orbax", progress=lambda n, _: progress.append(n)
    )
    script = (
        "import sys; sys.modules['jaxvox'] = None; import orbax.checkpoint as ocp\n"
        "tree = ocp.StandardCheckpointer().restore(sys.argv[1])\n"
        "print(tree['field']['points'].shape, tree['level_16']['values'].dtype, tree['labels'])"
    )
    output = run_process([sys.executable, "-c", script, output_path])
    assert ("(4, 1000, 3) bool [ 0  0  0 -1]" in output, progress) == (True, [3, 4])

    dataset, checkpointer = Dataset(tmp_path / "store"), ocp.StandardCheckpointer()
    metadata = checkpointer.metadata(output_path)
    assert metadata.custom_metadata["names"] == list(dataset.names)
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))
    target = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding),
        metadata.item_metadata.tree,
    )
    tree = checkpointer.restore(output_path, target)
    assert tree["field"]["points"].sharding == sharding
    for index in range(4):
        actual = jax.tree.map(lambda leaf, index=index: np.asarray(leaf)[index], tree)
        level, field, surface = dataset[index][16], dataset.field(index), dataset.surface(index)
        assert_same(actual["level_16"], {"points": level.points, "values": level.values})
        assert_same(actual["field"], {"points": field.points, "distances": field.distances})
        assert_same(actual["surface"], {"points": surface.points, "normals": surface.normals})
        assert_same(actual["voxels"], dataset.voxels(index))
