"""Compatibility with data written by older and newer versions of jaxvox."""

import dataclasses
import json
import pickle
import shutil
import zipfile
import zlib

import h5py
import numpy as np
import pytest
import tensorstore

import jaxvox
from jaxvox import Dataset, Recipe, StoreError
from jaxvox.formats.gltf import scene
from jaxvox.options import ShapeOptions
from jaxvox.store import reader, records, schema
from jaxvox.store.entries import Entry, Skipped
from jaxvox.store.manifest import read_valid_manifest
from jaxvox.store.storage import Storage
from tests import golden
from tests.conftest import DATA, assert_same, write_shapes
from tests.store.helpers import assert_matches_sources, get_counts, precompute, read_contents


@pytest.mark.parametrize("name", ["store-v1", "grids-only-v1"])
def test_format_1_store_returns_its_stored_samples(name):
    dataset = Dataset(DATA / name)
    assert dataset.names == ("s0", "s1", "s2")
    shapes = list(read_contents(dataset).values())
    assert golden.compute_digest(shapes) == "46c80cc5d0bac20c"


def test_unknown_format_version_is_rejected(source_directory, output_path):
    precompute(source_directory, output_path)
    manifest = output_path / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 3', '"format_version": 4'))
    for call in (
        lambda: Dataset(output_path),
        lambda: precompute(source_directory, output_path, overwrite=True),
    ):
        with pytest.raises(StoreError, match=r"format version 4.*Upgrade"):
            call()


def test_resampling_with_different_stream_version_is_rejected(
    source_directory, output_path, tmp_path, monkeypatch
):
    precompute(source_directory, output_path)
    precompute(source_directory, tmp_path / "grids", grids_only=True)
    monkeypatch.setattr(reader, "STREAM_VERSION", 2)
    assert len(Dataset(output_path)[0]) == 2
    for call in (
        lambda: Dataset(tmp_path / "grids")[0],
        lambda: jaxvox.batches(Dataset(output_path), 1, fresh=True),
    ):
        with pytest.raises(StoreError, match="version 1 of the random stream"):
            call()


@pytest.mark.parametrize("name", ["store-v1", "grids-only-v1"])
def test_update_migrates_format_1_without_affecting_open_readers(tmp_path, output_path, name):
    shutil.copytree(DATA / name, output_path)
    old = Dataset(output_path)
    before = read_contents(old)
    options = {"recipe": old.recipe, "seed": 1, "grids_only": "grids" in name}
    source_directory = write_shapes(tmp_path / "in", 4, side=16)
    for index in range(2):
        (source_directory / f"s{index}.binvox").write_bytes(b"")
    report = precompute(source_directory, output_path, **options)
    assert (get_counts(report), [entry.name for entry in report.kept]) == ((2, 0, 0), ["s0", "s1"])
    assert json.loads((output_path / "manifest.json").read_text())["format_version"] == 3
    assert_same(read_contents(old), before)

    del old
    precompute(source_directory, output_path, **options)
    precompute(source_directory, tmp_path / "new", **options)
    assert not (output_path / "shards/000001").exists()
    assert_same(
        read_contents(Dataset(output_path)), before | read_contents(Dataset(tmp_path / "new"))
    )


def edit_manifest(output_path, edit_content):
    content = json.loads((output_path / "manifest.json").read_text())
    del content["crc32"]
    edit_content(content)
    checksum = zlib.crc32(json.dumps(content, sort_keys=True).encode())
    (output_path / "manifest.json").write_text(json.dumps({**content, "crc32": checksum}))


def test_format_1_store_opens_after_interrupted_update(output_path):
    shutil.copytree(DATA / "store-v1", output_path)
    edit_manifest(output_path, lambda content: content.update(complete=False))
    assert_same(read_contents(Dataset(output_path)), read_contents(Dataset(DATA / "store-v1")))


def test_missing_and_unknown_manifest_keys_are_readable(source_directory, output_path):
    precompute(source_directory, output_path)
    before = read_contents(Dataset(output_path))

    def edit_keys(content):
        path = output_path / f"indexes/{content['index']['id']}.zip"
        with zipfile.ZipFile(path) as index:
            columns = {name: index.read(name) for name in index.namelist()}
        del columns["revision.json"], content["settings"]["gap"]
        with zipfile.ZipFile(path, "w") as index:
            for name, column in (columns | {"colour.json": json.dumps(["red"] * 7)}).items():
                index.writestr(name, column)
        content["index"]["crc32"] = zlib.crc32(path.read_bytes())

    edit_manifest(output_path, edit_keys)
    assert_same(read_contents(Dataset(output_path)), before)
    assert get_counts(precompute(source_directory, output_path)) == (0, 7, 0)
    edit_manifest(output_path, lambda content: content["settings"].update(colours=True))
    assert_same(read_contents(Dataset(output_path)), before)
    with pytest.raises(StoreError, match=r"colours.*Upgrade"):
        precompute(source_directory, output_path)
    edit_manifest(output_path, lambda content: content["settings"]["recipe"].update(jitter=1))
    with pytest.raises(StoreError, match=r"jitter.*Upgrade"):
        Dataset(output_path)


def test_store_with_unknown_array_is_readable_but_not_updatable(
    source_directory, output_path, monkeypatch
):
    with monkeypatch.context() as patch:
        colours, tables = records.Table(np.dtype([("rgb", "u1", 3)])), records.create_tables
        patch.setattr(
            records, "create_tables", lambda settings: {"colours": colours, **tables(settings)}
        )
        precompute(source_directory, output_path)
    assert jaxvox.verify(output_path) == []
    assert_matches_sources(output_path, source_directory)
    with pytest.raises(StoreError, match=r"arrays unknown to this version"):
        precompute(source_directory, output_path)


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Sources that version 0.1 processed incorrectly, and its outputs for them.

    `meshopt.glb` is the source that 0.1 stored and the current reader rejects. It requires
    `EXT_meshopt_compression` but holds uncompressed data, so that extension is disabled here.
    """
    monkeypatch.setattr(scene, "_SUPPORTED", scene._SUPPORTED - {"EXT_meshopt_compression"})
    return shutil.copytree(DATA / "released-0.1", tmp_path / "released")


def compute_dataset_digest(dataset):
    return golden.compute_digest([(dataset[i], dataset.voxels(i)) for i in range(len(dataset))])


@pytest.mark.slow
def test_rerun_repairs_store_written_by_version_0_1(released, output_path):
    recipe = Recipe.named("implicit-decoder").replace(budgets={16: 256})
    assert compute_dataset_digest(Dataset(released / "store")) == "a14fb0682852f202"
    assert len(jaxvox.export(released / "store", output_path / "a.h5").outdated) == 5
    with pytest.raises(StoreError, match=r"(?s)drop 1 shape.*--prune.*meshopt"):
        jaxvox.precompute(released / "in", released / "store", recipe=recipe)
    assert compute_dataset_digest(Dataset(released / "store")) == "a14fb0682852f202"
    released = shutil.copytree(DATA / "released-0.1", released.with_name("pruned"))
    report = jaxvox.precompute(released / "in", released / "store", recipe=recipe, prune=True)
    assert (get_counts(report), report.remade, report.outdated) == ((6, 1, 1), 4, [])
    assert "EXT_meshopt_compression" in report.skipped[0].cause
    jaxvox.precompute(released / "in", output_path / "new", recipe=recipe)
    assert_same(
        read_contents(Dataset(released / "store")), read_contents(Dataset(output_path / "new"))
    )
    assert Dataset(output_path / "new").voxels("leaky_shell_128").sum() == 27_719
    report = jaxvox.precompute(released / "in", released / "store", recipe=recipe)
    assert get_counts(report) == (0, 7, 0)


@pytest.mark.slow
def test_rerun_repairs_hdf5_file_written_by_version_0_1(released, output_path):
    recipe = Recipe.named("im-net").replace(budgets={16: 256})
    assert compute_dataset_digest(Dataset(released / "a.hdf5")) == "c7155b39a1272acd"
    for output, remade in (
        (released / "a.hdf5", 3),
        (released / "a.hdf5", 0),
        (output_path / "a.hdf5", 0),
    ):
        assert jaxvox.precompute(released / "in", output, recipe=recipe).remade == remade
    with h5py.File(released / "a.hdf5") as repaired, h5py.File(output_path / "a.hdf5") as new:
        assert_same(*[{name: file[name][:] for name in file} for file in (repaired, new)])


def test_format_2_store_returns_its_stored_samples():
    dataset = Dataset(DATA / "store-v2")
    assert (dataset.names, jaxvox.verify(DATA / "store-v2")) == (("s0", "s1", "s2"), [])
    shapes = list(read_contents(dataset).values())
    assert golden.compute_digest(shapes) == "46c80cc5d0bac20c"


def test_store_without_snapshots_retains_shards_for_open_reader(source_directory, output_path):
    precompute(source_directory, output_path)
    shutil.rmtree(output_path / "snapshots")
    old = Dataset(output_path)
    precompute(source_directory, output_path, seed=1, overwrite=True)
    precompute(source_directory, output_path.with_name("same"))
    assert_same(read_contents(old), read_contents(Dataset(output_path.with_name("same"))))


def test_stale_staging_store_with_different_settings_does_not_block_hdf5_output(
    source_directory, tmp_path
):
    precompute(source_directory, file := tmp_path / "a.h5")
    precompute(source_directory, tmp_path / ".a.h5.jaxvox-store", seed=5)
    assert len(precompute(source_directory, file).names) == 7


@pytest.mark.parametrize("name", ["field", pytest.param("grids-only", marks=pytest.mark.slow)])
def test_format_2_store_with_field_returns_its_stored_rows(field_v2, name):
    dataset = Dataset(field_v2 / name)
    assert (dataset.names, jaxvox.verify(dataset.path)) == (("open_bottom",), [])
    surface = dataset.surface(0)
    rows = *read_contents(dataset)["open_bottom"], surface.points, surface.normals, surface.grid
    assert golden.compute_digest(*rows) == "f2640e85197918ee"
    stored_field = Dataset(field_v2 / "field").field(0)
    assert golden.compute_digest(stored_field) == "54b38b2ce0bfb5f3"
    # A grids-only store derives its distances from its points, now through another search.
    field = dataset.field(0)
    assert np.allclose(field.points, stored_field.points, atol=1e-6)
    errors = abs(field.distances - stored_field.distances) * surface.grid.depth
    assert (np.quantile(errors, [0.5, 0.99]) < [1e-4, 0.5]).all()


@pytest.mark.parametrize("name", ["field", "grids-only"])
@pytest.mark.slow
def test_update_rebuilds_format_2_store_with_field(field_v2, tmp_path, name):
    old = Dataset(shutil.copytree(field_v2 / name, tmp_path / "old"))
    before, settings = old.field(0), old.reader.settings
    options = {"recipe": old.recipe, "seed": settings.seed, "grids_only": settings.grids_only}
    options |= {"field": True, "mesh_resolution": settings.mesh_resolution}
    source = DATA / "misread/open_bottom.obj"
    report = jaxvox.precompute(source, old.path, **options)
    assert (report.made, report.remade, report.outdated) == (1, 1, [])
    assert jaxvox.precompute(source, old.path, **options).unchanged == 1
    jaxvox.precompute(source, tmp_path / "new", **options)
    updated, new = (
        (read_contents(dataset), dataset.surface(0), dataset.field(0))
        for dataset in map(Dataset, (old.path, tmp_path / "new"))
    )
    assert_same(updated, new)
    assert_same(old.field(0), before)


@pytest.mark.slow
def test_rebuild_of_format_2_store_keeps_shape_without_source(field_v2, tmp_path):
    old = Dataset(shutil.copytree(field_v2 / "field", tmp_path / "old"))
    settings, source = old.reader.settings, tmp_path / "open_bottom.obj"
    options = {"recipe": old.recipe, "seed": settings.seed, "field": True}
    source.write_text("truncated")
    shutil.copy(DATA / "solids/thin_part.obj", tmp_path)
    with pytest.raises(StoreError, match="--prune"):
        jaxvox.precompute(
            [*tmp_path.glob("*.obj")], old.path, mesh_resolution=settings.mesh_resolution, **options
        )
    assert_same(Dataset(old.path).field("open_bottom"), old.field(0))


def test_format_2_mesh_gives_no_new_approximate_distances(field_v2, output_path):
    dataset = Dataset(field_v2 / "field")
    for call in (
        lambda: jaxvox.signed_distance(dataset.surface(0), np.zeros(3)),
        lambda: jaxvox.batches(dataset, 1, surface=8, geometry=True),
        lambda: jaxvox.export(dataset.path, output_path, format="deepsdf"),
    ):
        with pytest.raises(jaxvox.UsageError, match=r"older jaxvox.*`jaxvox prepare` again"):
            call()


def test_dataset_pickled_by_version_0_2_loads(field_v2, monkeypatch):
    monkeypatch.chdir(field_v2)
    dataset = pickle.loads((field_v2 / "field.pickle").read_bytes())
    assert_same(read_contents(dataset), read_contents(Dataset(field_v2 / "field")))


def test_schema_lists_every_stored_attribute():
    assert (Entry._fields, Skipped._fields) == (schema.ENTRY_KEYS, schema.SKIPPED_KEYS)
    for owner, keys in (
        (ShapeOptions, schema.SHAPE_OPTION_KEYS + schema.FIELD_OPTION_KEYS),
        (jaxvox.ReadOptions, schema.READ_OPTION_KEYS),
        (Recipe, schema.RECIPE_KEYS),
    ):
        assert tuple(field.name for field in dataclasses.fields(owner)) == keys


def test_rewriting_released_manifest_keeps_every_value(field_v2):
    old = json.loads((field_v2 / "field/manifest.json").read_text())
    new = json.loads(
        read_valid_manifest(Storage(field_v2 / "field"), "manifest.json").encode_json()
    )
    new["shapes"] = {key: new["shapes"][key] for key in old["shapes"]}
    new["shapes"]["shard"] = [*map(int, new["shapes"]["shard"])]
    assert new.pop("time") is None
    assert new | {"crc32": old["crc32"], "format_version": 2, "next_shard": 1} == old


def test_format_2_field_from_another_store_is_detected(field_v2, tmp_path):
    old = Dataset(shutil.copytree(field_v2 / "field", tmp_path / "old"))
    base = f"file://{old.path}/shards/000000/"
    shard = tensorstore.KvStore.open({"driver": "ocdbt", "base": base}).result()
    # As in another store's shard, the field's blocks are valid, but the other arrays differ.
    shard["encoder/0.0"] = shard["grid/0.0"]
    with pytest.raises(StoreError, match="'open_bottom'"):
        Dataset(old.path).field(0)
