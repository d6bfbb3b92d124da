"""Stores with a field, and their exports for Occupancy Networks and DeepSDF."""

import errno
import json
import os
import pickle
import shutil
import time

import jax
import numpy as np
import pytest
import trimesh
from PIL import Image

import jaxvox
from examples import shapes
from jaxvox import Dataset, StoreError, UsageError
from jaxvox.cli import preview
from jaxvox.exporters import deepsdf, onet, paths
from tests.conftest import assert_same
from tests.store.helpers import create_interrupt_callback

pytestmark = pytest.mark.slow
BOUNDS = np.array([[10, 20, 30], [11, 22, 33]])
BOX = trimesh.creation.box(bounds=BOUNDS)
NAME = "03001627/1a2b/models/model_normalized"
OPTIONS = {"recipe": jaxvox.Recipe({16: 1024}), "field": True, "mesh_resolution": 64}


def compute_box_distance(points):
    offsets = np.abs(points - BOUNDS.mean(0)) - np.ptp(BOUNDS, axis=0) / 2
    return np.linalg.norm(offsets.clip(min=0), axis=1) + offsets.max(1).clip(max=0)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    root = tmp_path_factory.mktemp("fields")
    (root / "in" / NAME).parent.mkdir(parents=True)
    BOX.export(root / f"in/{NAME}.obj")
    shapes.write_binvox(root / "in/ring.binvox", shapes.create_shape(1, 32))
    shapes.write_binvox(root / "in/nothing.binvox", np.zeros((8, 8, 8), bool))
    assert jaxvox.precompute(root / "in", root / "toys", **OPTIONS).empty == ["nothing"]
    return root / "toys"


def test_stored_surface_and_field_equal_function_results(store):
    dataset = Dataset(store)
    ring = jaxvox.resample(shapes.create_shape(1, 32), 64)
    surfaces = {
        NAME: jaxvox.sample_mesh(jaxvox.shape_key(0, NAME), BOX.vertices, BOX.faces, resolution=64),
        "ring": jaxvox.sample_surface(jaxvox.shape_key(0, "ring"), ring),
    }
    for name, surface in surfaces.items():
        assert_same(dataset.surface(name), surface)
        assert_same(dataset.field(name), jaxvox.sample_field(jaxvox.shape_key(0, name), surface))
    assert not dataset.field("nothing").values.any()
    assert jaxvox.verify(store) == []


def test_grids_only_store_computes_field_on_read(store, output_path):
    jaxvox.precompute(store.parent / "in", output_path, grids_only=True, names=[NAME], **OPTIONS)
    datasets = Dataset(output_path), Dataset(store).subset([NAME])
    assert_same(*[(d.field(0), next(iter(jaxvox.batches(d, 1, field=99))).field) for d in datasets])


@pytest.mark.parametrize(
    "options", [{"axes": "-z,x,y"}, {"frame": "binvox", "normalize": "diagonal"}]
)
def test_field_is_transformed_with_grid(store, output_path, options):
    jaxvox.precompute(store.parent / "in", output_path, names=[NAME], **OPTIONS, **options)
    dataset = Dataset(output_path)
    field, matrix = dataset.field(0), dataset.transform(0)
    source_points = field.points @ matrix[:3, :3].T + matrix[:3, 3]
    expected = compute_box_distance(source_points) / abs(matrix[:3, :3]).max()
    assert (abs(field.distances - expected) < 0.25 / 64).mean() > 0.999


def test_missing_field_error_names_required_options(source_directory, output_path, tmp_path):
    jaxvox.precompute(source_directory, output_path, resolutions=[16])
    dataset = Dataset(output_path)
    for call in (
        lambda: dataset.surface(0),
        lambda: dataset.field(0),
        lambda: jaxvox.batches(dataset, 1, field=5),
        lambda: jaxvox.export(output_path, tmp_path / "onet", format="onet"),
    ):
        with pytest.raises(UsageError, match="--field --overwrite"):
            call()


@pytest.mark.parametrize("fresh", [False, True])
def test_each_step_samples_new_field_and_surface_rows(store, fresh):
    dataset = Dataset(store).subset([NAME])
    batches = jaxvox.batches(dataset, 2, epochs=40, field=5000, surface=100_000, fresh=fresh)
    field, surface, start_fractions = dataset.field(0), dataset.surface(0), []
    for batch in batches:
        batch = jax.device_get(jax.jit(jaxvox.GridBatch.sample)(batch)) if fresh else batch
        for sampled, stored, attribute in (
            (batch.field, field, "distances"),
            (batch.surface, surface, "normals"),
        ):
            start = (stored.points == sampled.points[1, 0]).all(1).argmax()
            rows = np.arange(start, start + sampled.points.shape[1]) % len(stored.points)
            assert np.array_equal(sampled.points[1], stored.points[rows])
            assert np.array_equal(getattr(sampled, attribute)[1], getattr(stored, attribute)[rows])
            start_fractions.append(start / len(stored.points))
    assert len(set(start_fractions)) == 40
    assert np.histogram(start_fractions, 4, (0, 1))[0].min() > 3


def test_partial_field_read_verifies_only_requested_blocks(store, output_path):
    shutil.copytree(store, output_path)
    data = max(output_path.glob("shards/*/d/*"), key=lambda path: path.stat().st_size)
    content, field = bytearray(data.read_bytes()), Dataset(store).field(0)
    content[content.index(field.points[5000].tobytes())] ^= 1
    data.write_bytes(content)
    reader = Dataset(output_path).reader
    assert np.array_equal(
        reader.read_field_rows([0], [6144], 3000).points[0], field.points[6144:9144]
    )
    with pytest.raises(StoreError, match=r"field of '03001627.*corrupt"):
        reader.read_field_rows([0], [6143], 3000)


def test_preview_renders_field(store):
    image = preview.render_shape(Dataset(store), NAME)
    red, _, blue = np.asarray(image, int)[400:, image.width // 2 + 30 :].T
    assert (red - blue > 50).sum() > 10_000 < (blue - red > 30).sum()
    assert isinstance(preview.render_shape(Dataset(store), "nothing"), Image.Image)


def test_unpickling_fails_if_only_field_changed(tmp_path, output_path):
    def precompute_mesh(faces):
        trimesh.Trimesh(BOX.vertices, faces).export(tmp_path / "a.obj")
        jaxvox.precompute(tmp_path / "a.obj", output_path, **OPTIONS)
        return Dataset(output_path)

    pickled = pickle.dumps(precompute_mesh(BOX.faces))
    precompute_mesh(BOX.faces[::-1])
    with pytest.raises(jaxvox.StoreError, match="has changed"):
        pickle.loads(pickled)


def test_onet_export_matches_analytic_box(store, output_path):
    report = jaxvox.export(store, output_path, format="onet")
    assert (report.names, [entry.name for entry in report.skipped]) == ([NAME, "ring"], ["nothing"])
    lists = {path.name: path.read_text() for path in output_path.glob("03001627/*.lst")}
    assert lists == {"train.lst": "1a2b", "all.lst": "1a2b"}
    assert report.empty_splits["val"] == ["03001627", "shapes"]
    with (
        np.load(output_path / "03001627/1a2b/points.npz") as points,
        np.load(output_path / "03001627/1a2b/pointcloud.npz") as cloud,
    ):
        for array in (points["points"], cloud["points"], cloud["normals"]):
            assert (array.shape, array.dtype) == ((100_000, 3), np.float16)
        assert np.allclose(
            [*points["loc"], points["scale"], abs(points["points"]).max()],
            [10.5, 21, 31.5, 3, 0.55],
            atol=1e-3,
        )
        expected = compute_box_distance(
            points["points"].astype(float) * points["scale"] + points["loc"]
        )
        is_correct = np.unpackbits(points["occupancies"]) == (expected < 0)
        assert is_correct[abs(expected) > 1e-3].mean() > 0.9999
        on_surface = cloud["points"].astype(float) * cloud["scale"] + cloud["loc"]
        assert np.allclose(
            compute_box_distance(on_surface + 0.1 * cloud["normals"]), 0.1, atol=2e-3
        )


def test_deepsdf_export_matches_analytic_box(store, output_path):
    jaxvox.export(store, output_path, format="deepsdf", names=["1a2b"])
    assert json.loads((output_path / "splits/all.json").read_text()) == {
        "toys": {"03001627": ["1a2b"]}
    }
    with (
        np.load(output_path / "SdfSamples/toys/03001627/1a2b.npz") as rows,
        np.load(output_path / "NormalizationParameters/toys/03001627/1a2b.npz") as frame,
    ):
        samples, offset, scale = np.r_[rows["pos"], rows["neg"]], frame["offset"], frame["scale"]
        assert rows["pos"][:, 3].min() >= 0 > rows["neg"][:, 3].max()
    assert (samples.shape, samples.dtype) == ((500_000, 4), np.float32)
    assert (offset.shape, scale.shape) == ((3,), (1,))
    assert np.allclose([*offset, *(scale * 1.03 * 14**0.5 / 2)], [-10.5, -21, -31.5, 1], atol=0.01)
    expected = compute_box_distance(samples[:, :3] / scale - offset) * scale
    assert (abs(expected - samples[:, 3]) < 0.005).mean() > 0.999
    assert abs(np.median(abs(samples[:, 3])) - 0.027) < 0.003
    cloud = trimesh.load(output_path / "SurfaceSamples/toys/03001627/1a2b.ply").vertices
    assert len(cloud) == 30_000
    assert abs(compute_box_distance(cloud)).max() < 1e-4


def test_export_is_atomic_and_preserves_foreign_files(store, output_path, monkeypatch):
    def export_store(**options):
        return jaxvox.export(store, output_path, **{"format": "onet", "names": ["ring"], **options})

    export_store()
    export_store()
    with pytest.raises(StoreError, match="has the format onet"):
        export_store(format="deepsdf")
    with pytest.raises(StoreError, match="drop 1 shape"):
        export_store(names=["1a2b"])
    with monkeypatch.context() as patch:
        patch.setattr(deepsdf, "encode_split", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            export_store(format="deepsdf", overwrite=True)
    assert (output_path / "shapes/ring/points.npz").exists()
    export_store()
    assert [path.name for path in output_path.parent.iterdir()] == [output_path.name]
    assert [path.name for path in output_path.glob("*/")] == ["shapes"]
    for foreign in ("shapes/ring/notes.txt", "shapes/train.lst"):
        (output_path / foreign).write_text("user data")
        with pytest.raises(StoreError, match=f"{foreign} exists.*did not write"):
            export_store(overwrite=True)
        (output_path / foreign).unlink()
    with pytest.raises(StoreError, match="did not write"):
        jaxvox.export(store, store.parent / "in", format="onet", overwrite=True)


def test_model_paths_are_unique_and_inside_output_directory():
    names = [
        NAME,
        "chair/train/chair_0001",
        "a/b/c",
        "a/b/d",
        "a/B_c",
        "x",
        "shapes/x",
        "../../up",
        "a/train.lst",
    ]
    model_paths = paths.assign_model_paths(names)
    assert [model_paths[name] for name in names[:2]] == [
        ("03001627", "1a2b"),
        ("chair", "train_chair_0001"),
    ]
    assert model_paths["a/b/d"] == ("a", "b_d")
    assert len({"/".join(path).lower() for path in model_paths.values()}) == len(names)
    parts = [part for path in model_paths.values() for part in path]
    assert not [part for part in parts if part[0] == "." or part.endswith(".lst")]


def test_onet_export_writes_validation_voxels(store, output_path):
    jaxvox.export(store, output_path, format="onet", names=["1a2b"])
    path = output_path / "03001627/1a2b/model.binvox"
    expected = np.zeros((32, 32, 32), bool)
    expected[10:22, 5:27] = True  # The box's edges are 1/3, 2/3 and 1 of the cube's.
    assert np.array_equal(jaxvox.read_voxels(path), expected)
    translate, scale = path.read_bytes().split(b"\n")[2:4]
    header = [*map(float, translate.split()[1:] + scale.split()[1:])]
    assert np.allclose(header, [9, 19.5, 30, 3], atol=1e-3)


def test_deepsdf_export_preserves_precision_far_from_origin(tmp_path, output_path):
    shift = np.array([500_000.3, 5_400_000.2, 300.1])
    trimesh.Trimesh(BOX.vertices + shift, BOX.faces).export(tmp_path / "far.obj")
    jaxvox.precompute(tmp_path / "far.obj", tmp_path / "store", grids_only=True, **OPTIONS)
    jaxvox.export(tmp_path / "store", output_path, format="deepsdf")
    with np.load(output_path / "NormalizationParameters/store/shapes/far.npz") as frame:
        assert np.abs(frame["offset"] + shift + BOUNDS.mean(0)).max() < 1e-4
    cloud = trimesh.load(output_path / "SurfaceSamples/store/shapes/far.ply").vertices
    assert abs(compute_box_distance(cloud - shift)).max() < 1e-4


@pytest.mark.parametrize(("name", "options"), [("onet", {"format": "onet"}), ("a.h5", {})])
def test_export_with_overwrite_drops_shapes_only_with_prune(store, tmp_path, name, options):
    options = {"output": tmp_path / name, **(options or {"recipe": "paper"})}
    jaxvox.export(store, names=["ring", "1a2b"], **options)
    with pytest.raises(StoreError, match=r"drop 1 shape.*--prune"):
        jaxvox.export(store, names=["ring"], overwrite=True, **options)
    assert jaxvox.export(store, names=["ring"], prune=True, **options).pruned == 1


@pytest.mark.parametrize("version", ["current", "0.2"])
def test_export_preserves_edited_file_of_unchanged_size(store, output_path, version):
    def export_store():
        jaxvox.export(store, output_path, format="onet", names=["ring"], overwrite=True)
        if version == "0.2":
            record = json.loads((output_path / ".jaxvox-export.json").read_text())
            record["files"] = {
                file: checksum if file.endswith(".lst") else (output_path / file).stat().st_size
                for file, checksum in record.pop("crc32").items()
            }
            (output_path / ".jaxvox-export.json").write_text(json.dumps(record))

    export_store()
    export_store()
    path = output_path / "shapes/ring/points.npz"
    with np.load(path) as arrays:
        edited = {**arrays, "occupancies": ~arrays["occupancies"]}
    np.savez(path, **edited)
    os.utime(path, (time.time() + 1,) * 2)  # Later than the export, at any clock resolution.
    content = path.read_bytes()
    with pytest.raises(StoreError, match=r"points\.npz exists.*edited"):
        export_store()
    assert path.read_bytes() == content


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_export_that_finishes_no_shape_leaves_no_temporary_directory(
    store, output_path, monkeypatch, error
):
    def raise_error(shape):
        raise error

    monkeypatch.setattr(onet, "encode_shape", raise_error)
    with pytest.raises(type(error)) as raised:
        jaxvox.export(store, output_path, format="onet")
    assert not list(output_path.parent.iterdir())
    assert isinstance(error, KeyboardInterrupt) or str(output_path) in str(raised.value)


@pytest.mark.parametrize("is_truncated", [False, True])
def test_interrupted_export_reuses_intact_shapes(store, output_path, monkeypatch, is_truncated):
    models = []

    def encode_shape(shape):
        models.append(shape.path.model)
        return {shape.path.uid: b"content"}

    monkeypatch.setattr(onet, "encode_shape", encode_shape)
    with pytest.raises(KeyboardInterrupt):
        jaxvox.export(store, output_path, format="onet", progress=create_interrupt_callback(1))
    (written,) = output_path.parent.glob(".*/03001627/1a2b")
    written.write_bytes(b"con" if is_truncated else b"content")
    written.with_name("partial").touch()
    progress = []
    jaxvox.export(store, output_path, format="onet", progress=lambda *p: progress.append(p))
    assert (models.count("1a2b"), progress[-1]) == (2 if is_truncated else 1, (3, 3))
    assert [path.name for path in output_path.glob("03001627/*[!t]")] == ["1a2b"]
    assert (output_path / "03001627/1a2b").read_bytes() == b"content"
    assert list(output_path.parent.iterdir()) == [output_path]
