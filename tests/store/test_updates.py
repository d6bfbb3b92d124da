"""Repeated updates of a store that has concurrent readers."""

import pickle
import shutil
import sys

import h5py
import numpy as np
import pytest

from examples import shapes
from jaxvox import Dataset, StoreError
from jaxvox.pipeline import ingest
from jaxvox.store import snapshots
from jaxvox.store.storage import Storage
from tests import writers
from tests.conftest import assert_same, build_command, run_process, write_shapes
from tests.store.helpers import (
    RECIPE,
    assert_matches_sources,
    create_interrupt_callback,
    get_counts,
    get_directory_size,
    list_shards,
    precompute,
    read_contents,
    write_source,
)


def test_interrupted_update_preserves_last_commit(source_directory, output_path):
    precompute(source_directory, output_path)
    before = read_contents(Dataset(output_path))
    for index in range(7):
        write_source(source_directory, f"s{index}", 10 + index)
    with pytest.raises(KeyboardInterrupt):
        precompute(source_directory, output_path, progress=create_interrupt_callback(4))
    assert_same(read_contents(Dataset(output_path)), before)
    assert get_counts(precompute(source_directory, output_path)) == (4, 3, 0)
    assert_matches_sources(output_path, source_directory)


def test_open_dataset_is_unaffected_by_overwrite_from_another_process(
    source_directory, output_path
):
    precompute(source_directory, output_path)
    dataset = Dataset(output_path)
    before, pickled = read_contents(dataset), pickle.dumps(dataset)
    write_source(source_directory, "s0", 9)
    run_process(
        build_command(
            "prepare", source_directory, "-o", output_path, "--resolutions", 16, "--overwrite"
        )
    )
    assert_same(read_contents(dataset), before)
    assert_same(read_contents(pickle.loads(pickled)), before)


def test_pickled_dataset_loads_until_its_shapes_change(source_directory, output_path):
    precompute(source_directory, output_path)
    before, pickled = read_contents(Dataset(output_path)), pickle.dumps(Dataset(output_path))
    write_source(source_directory, "added first", 9)
    precompute(source_directory, output_path)
    assert_same(read_contents(pickle.loads(pickled)), before)
    write_source(source_directory, "s3", 9)
    precompute(source_directory, output_path)
    with pytest.raises(StoreError, match="has changed"):
        pickle.loads(pickled)


def test_update_between_read_and_lock_makes_reader_open_new_commit(
    source_directory, output_path, monkeypatch
):
    precompute(source_directory, output_path)
    lock = snapshots._lock_file

    def update_then_lock(descriptor, exclusive):
        monkeypatch.setattr(snapshots, "_lock_file", lock)
        precompute(source_directory, output_path, seed=1, overwrite=True)
        lock(descriptor, exclusive=exclusive)

    monkeypatch.setattr(snapshots, "_lock_file", update_then_lock)
    assert_matches_sources(output_path, source_directory, seed=1)


def test_reader_opens_no_file_for_writing(source_directory, output_path):
    precompute(source_directory, output_path)
    script = (
        "import os, sys, jaxvox\n"
        "def check_open_event(event, args):\n"
        "    if event == 'open' and str(args[0]).startswith(sys.argv[1]):\n"
        "        assert not args[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT), args\n"
        "        print('opened', args[0])\n"
        "sys.addaudithook(check_open_event)\n"
        "list(jaxvox.Dataset(sys.argv[1]))"
    )
    before = {path: path.stat().st_mtime_ns for path in output_path.rglob("*")}
    assert "snapshots" in run_process([sys.executable, "-c", script, output_path])
    assert {path: path.stat().st_mtime_ns for path in output_path.rglob("*")} == before


def test_repeated_updates_do_not_grow_store(source_directory, output_path, tmp_path):
    for step in range(10):
        write_source(source_directory, f"s{step % 7}", 20 + step)
        write_source(source_directory, f"t{step}", step)
        precompute(source_directory, output_path, shard_size=None)
    precompute(source_directory, tmp_path / "new", shard_size=None)
    assert get_directory_size(output_path) < 1.05 * get_directory_size(tmp_path / "new")


def test_manifest_is_written_before_shards_are_deleted(source_directory, output_path, monkeypatch):
    precompute(source_directory, output_path)
    seeds, delete_directory = [], Storage.delete_directory

    def record_seed(storage, directory):
        seeds.append(Dataset(output_path).reader.settings.seed)
        delete_directory(storage, directory)

    monkeypatch.setattr(Storage, "delete_directory", record_seed)
    precompute(source_directory, output_path, seed=1, overwrite=True)
    assert seeds == [1, 1, 1]


def test_source_modified_after_loading_is_stored_with_matching_hash(
    source_directory, output_path, monkeypatch
):
    def load_then_modify_source(path, *options):
        loaded = load(path, *options)
        write_source(source_directory, path.stem, 9)
        return loaded

    load = ingest.load_source
    with monkeypatch.context() as patch:
        patch.setattr(ingest, "load_source", load_then_modify_source)
        precompute(source_directory, output_path)
    write_shapes(source_directory, 7)
    assert get_counts(precompute(source_directory, output_path)) == (0, 7, 0)
    assert_matches_sources(output_path, source_directory)


def test_shapes_under_dangling_symlink_are_dropped_only_with_overwrite_and_prune(
    source_directory, output_path, tmp_path
):
    (source_directory / "more").symlink_to(write_shapes(tmp_path / "disk", 2))
    (source_directory / "one.binvox").symlink_to(tmp_path / "disk/s0.binvox")
    hdf5 = {"output": tmp_path / "a.h5", "recipe": RECIPE}
    precompute(source_directory, output_path)
    precompute(source_directory, **hdf5)
    shutil.rmtree(tmp_path / "disk")
    kept = precompute(source_directory, output_path, prune=True).kept
    names = [entry.name for entry in kept if "link to" in entry.cause]
    assert names == ["more/s0", "more/s1", "one"]
    for options in ({"output": output_path}, hdf5):
        with pytest.raises(StoreError, match=r"(?s)--prune.*link to.*missing"):
            precompute(source_directory, overwrite=True, **options)
        assert precompute(source_directory, overwrite=True, prune=True, **options).pruned == 3


@pytest.mark.parametrize("name", ["store", "store without manifests", "a.h5"])
def test_overwrite_drops_shapes_only_with_prune(source_directory, tmp_path, name):
    output = tmp_path / name
    precompute(source_directory, output)
    if name == "store without manifests":
        (output / "manifest.json").unlink()
        shutil.rmtree(output / "snapshots")
    (source_directory / "s3.binvox").unlink()
    with pytest.raises(StoreError, match=r"drop 1 shape.*'s3'.*--prune"):
        precompute(source_directory, output, seed=1, overwrite=True)
    assert name == "store without manifests" or "s3" in Dataset(output)
    assert precompute(source_directory, output, seed=1, overwrite=True, prune=True).pruned == 1


@pytest.mark.parametrize("kind", ["virtual", "external"])
@pytest.mark.parametrize("batch_shape", [(), (2,)])
def test_changes_to_linked_hdf5_data_are_detected(tmp_path, output_path, kind, batch_shape):
    def write_linked_file(variant):
        grids = np.broadcast_to(
            shapes.create_shape(variant, 32), (*batch_shape, 32, 32, 32)
        ).astype(np.uint8)
        writers.write_h5(tmp_path / "part.data", part=grids)
        return grids

    grids, count = write_linked_file(0), 2 if batch_shape else 1
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["other"] = 1 - grids
        if kind == "external":
            file["voxels"] = h5py.ExternalLink("part.data", "part")
        else:
            layout = h5py.VirtualLayout(grids.shape, np.uint8)
            layout[:] = h5py.VirtualSource("part.data", "part", grids.shape)
            file.create_virtual_dataset("voxels", layout)
    precompute(tmp_path / "a.h5", output_path)
    write_linked_file(1)
    assert get_counts(precompute(tmp_path / "a.h5", output_path)) == (count, 0, 0)
    (tmp_path / "part.data").unlink()
    report = precompute(tmp_path / "a.h5", output_path)
    assert ["missing" in entry.cause for entry in report.kept] == [True] * count
    assert np.array_equal(Dataset(output_path)[0][32].voxels, shapes.create_shape(1, 32))


def test_open_dataset_is_unaffected_by_symlink_change(source_directory, tmp_path):
    for seed in 0, 1:
        precompute(source_directory, tmp_path / f"v{seed}", seed=seed)
    (link := tmp_path / "latest").symlink_to("v0")
    dataset = Dataset(link)
    link.unlink()
    link.symlink_to("v1")
    assert_same(read_contents(dataset), read_contents(Dataset(tmp_path / "v0")))


def test_unchanged_rerun_deletes_shards_of_abandoned_run(source_directory, output_path):
    precompute(source_directory, output_path)
    options = {"seed": 1, "overwrite": True}
    with pytest.raises(KeyboardInterrupt):
        precompute(source_directory, output_path, progress=create_interrupt_callback(4), **options)
    assert len(list_shards(output_path)) == 4
    precompute(source_directory, output_path)
    assert len(list_shards(output_path)) == 3
