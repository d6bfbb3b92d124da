"""A rerun reads only the sources whose status has changed, and no stored data."""

import base64
import json
import os
import shutil

import h5py
import numpy as np
import pytest

import jaxvox
from examples import shapes
from jaxvox import Dataset
from jaxvox.pipeline import ingest, stamps
from jaxvox.store.shards import ShardReader
from tests import writers
from tests.formats.test_gltf import Model
from tests.store.helpers import (
    assert_matches_sources,
    get_counts,
    get_shard_path,
    precompute,
    write_source,
)


@pytest.fixture
def loaded_names(monkeypatch):
    """The names of the sources that are read. Even a file that was just written is trusted."""
    monkeypatch.setattr(stamps, "RACY_NANOSECONDS", 0)
    names, load_source = [], ingest.SourceProcessor._load_source

    def record_name(processor, source, read_ahead):
        names.append(source.name)
        return load_source(processor, source, read_ahead)

    monkeypatch.setattr(ingest.SourceProcessor, "_load_source", record_name)
    return names


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_unchanged_rerun_reads_and_writes_nothing(
    source_directory, output_path, loaded_names, monkeypatch
):
    np.save(source_directory / "stack.npy", shapes.create_batch(2, 32))
    precompute(source_directory, output_path)
    files = read_files(output_path)
    monkeypatch.setattr(ShardReader, "read_records", None)
    assert get_counts(precompute(source_directory, output_path)) == (0, 9, 0)
    assert (len(loaded_names), read_files(output_path)) == (9, files)


def test_only_added_and_touched_sources_are_read(source_directory, output_path, loaded_names):
    precompute(source_directory, output_path)
    shard = get_shard_path(output_path, "s0")
    write_source(source_directory, "t", 9)
    (source_directory / "s1.binvox").touch()
    for expected in (1, 7, 0), (0, 8, 0):
        assert get_counts(precompute(source_directory, output_path)) == expected
    assert (loaded_names[7:], get_shard_path(output_path, "s0")) == (["s1", "t"], shard)


def test_edit_that_preserves_size_and_mtime_is_detected(tmp_path, output_path, loaded_names):
    np.save(path := tmp_path / "a.npy", shapes.create_shape(0, 32))
    precompute(path, output_path)
    status = path.stat()
    np.save(path, shapes.create_shape(1, 32))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert get_counts(precompute(path, output_path)) == (1, 0, 0)


def test_file_written_just_before_run_is_read_again(
    source_directory, output_path, loaded_names, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(stamps, "RACY_NANOSECONDS", 10**12)
        precompute(source_directory, output_path)
    for _ in range(2):
        assert get_counts(precompute(source_directory, output_path)) == (0, 7, 0)
    assert len(loaded_names) == 14


def test_changed_gltf_buffer_is_detected(tmp_path, output_path, loaded_names):
    Model().write_gltf(path := tmp_path / "a.gltf")
    document = json.loads(path.read_text())
    data = base64.b64decode(document["buffers"][0]["uri"].partition(",")[2])
    document["buffers"][0]["uri"] = "a.bin"
    path.write_text(json.dumps(document))
    for padding, expected in (b"", (1, 0, 0)), (None, (0, 1, 0)), (bytes(4), (1, 0, 0)):
        if padding is not None:
            (tmp_path / "a.bin").write_bytes(data + padding)
        assert get_counts(precompute(path, output_path, mesh_resolution=64)) == expected
    assert len(loaded_names) == 2


@pytest.mark.parametrize("kind", ["virtual", "link", "raw"])
@pytest.mark.parametrize("shape", [(8, 8, 8), (2, 8, 8, 8)])
def test_hdf5_file_with_external_data_is_always_read(
    tmp_path, output_path, loaded_names, kind, shape
):
    writers.write_h5(tmp_path / "part.data", part=np.ones(shape, np.uint8))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        if kind == "link":
            file["voxels"] = h5py.ExternalLink("part.data", "part")
        elif kind == "raw":
            file.create_dataset("voxels", shape, np.uint8, external=tmp_path / "part.data")
        else:
            layout = h5py.VirtualLayout(shape, np.uint8)
            layout[:] = h5py.VirtualSource("part.data", "part", shape)
            file.create_virtual_dataset("voxels", layout)
    made = precompute(tmp_path / "a.h5", output_path).made
    precompute(tmp_path / "a.h5", output_path)
    assert len(loaded_names) == 2 * made > 0


def test_reordered_names_of_unchanged_stack_are_detected(tmp_path, output_path, loaded_names):
    grids = shapes.create_batch(2, 32)
    writers.write_h5(tmp_path / "a.h5", voxels=grids[..., None], points_16=np.zeros((2, 1, 3)))
    for names in "p\nq\n", "q\np\n":
        (tmp_path / "a.txt").write_text(names)
        assert precompute(tmp_path / "a.h5", output_path).made == 2
    assert np.array_equal(Dataset(output_path)["q"][32].voxels, grids[0])


def test_repair_rebuilds_shapes_of_missing_shard(source_directory, output_path, loaded_names):
    precompute(source_directory, output_path)
    shutil.rmtree(get_shard_path(output_path, "s3"))
    assert get_counts(precompute(source_directory, output_path)) == (0, 7, 0)
    assert ["--repair" in message for message in jaxvox.verify(output_path)] == [True] * 3
    assert get_counts(precompute(source_directory, output_path, repair=True)) == (3, 4, 0)
    assert_matches_sources(output_path, source_directory)
