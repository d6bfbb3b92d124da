"""Resource limits: small files that declare huge sizes, concurrent large files and file locks."""

import json
import shutil
import struct
import subprocess
import sys
import zipfile
import zlib

import h5py
import numpy as np
import pytest

import jaxvox
from examples import shapes
from jaxvox.formats.arrays import ShapeArray
from jaxvox.pipeline import ingest
from tests import writers
from tests.conftest import DATA, run_process
from tests.formats.test_gltf import Model
from tests.store.helpers import precompute


def write_oversized_files(source_directory):
    """Write files that exceed a limit. Return the expected error text by file name."""
    for name in ("many.h5", "count.glb"):
        shutil.copy(DATA / "misread" / name, source_directory)
    model = Model()
    copies = {"attributes": {"TRANSLATION": model.add_accessor(np.zeros((1000, 3), np.float32))}}
    model.node["extensions"] = {"EXT_mesh_gpu_instancing": copies}
    model["nodes"] *= 1000
    model.write_gltf(source_directory / "copies.gltf")
    with zipfile.ZipFile(source_directory / "header.npz", "w") as archive:
        archive.writestr("a.npy", b"\x93NUMPY\2\0" + struct.pack("<I", 2**30))
    compressed = zlib.compress(struct.pack("<II", 14, 2**31))
    header = b"MATLAB 5.0".ljust(124) + b"\0\1IM" + struct.pack("<II", 15, len(compressed))
    (source_directory / "oversized.mat").write_bytes(header + compressed)
    (source_directory / "vertices.off").write_text("OFF\n1000000000 1 0\n")
    faces = (f"v 0 1 {index / 10**6}\nf 1 2 {index + 3}\n" for index in range(100_000))
    (source_directory / "overlap.obj").write_text("v 0 0 0\nv 1 0 0\n" + "".join(faces))
    with h5py.File(source_directory / "chunks.h5", "w") as file:
        file.create_dataset("voxels", (1024,) * 3, np.float16, chunks=(1024,) * 3)
    return {
        "many.h5": "must have 1 to 2,000,000 shapes",
        "count.glb": "1,000,000,000 vertices; the limit is 15,000,000",
        "copies.gltf": "the limit is 5,000,000",
        "header.npz": "the limit is 10,000",
        "oversized.mat": "the limit for MATLAB v5",
        "vertices.off": "the limit is 15,000,000",
        "overlap.obj": "the limit is 536,870,912",
        "chunks.h5": "the limit is 1,073,741,824",
    }


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's RLIMIT_DATA")
def test_only_oversized_files_are_skipped_under_memory_limit(source_directory, output_path):
    expected_causes = write_oversized_files(source_directory)
    model = Model()
    model["accessors"][0] = {"componentType": 5126, "count": 14_000_000, "type": "VEC3"}
    rows, values = model.add_buffer_view(bytes(range(8))), 0
    model["accessors"][0]["sparse"] = {
        "count": 8,
        "indices": {"bufferView": rows, "componentType": 5121},
        "values": {"bufferView": values},
    }
    model["nodes"] *= 200
    model.write_gltf(source_directory / "unused vertices.gltf")
    script = (
        "import resource, jaxvox.cli; resource.setrlimit(resource.RLIMIT_DATA, (3 * 10**9,) * 2)\n"
        "jaxvox.cli.main()"
    )
    arguments = [source_directory, "-o", output_path, "--resolutions", "16", "--solidify", "none"]
    run_process([sys.executable, "-c", script, "prepare", *arguments], status=3)
    skipped = {
        e["file"]: e["cause"]
        for e in json.loads((output_path / "manifest.json").read_text())["skipped"]
    }
    for file, cause in skipped.items():
        assert expected_causes[file] in cause
    assert (len(skipped), len(jaxvox.Dataset(output_path))) == (len(expected_causes), 8)


@pytest.mark.parametrize(
    "error", [MemoryError(), RuntimeError("RESOURCE_EXHAUSTED: Out of memory")]
)
@pytest.mark.parametrize("stage", ["load_source", "sample_shapes"])
def test_out_of_memory_error_skips_only_failing_file(
    source_directory, output_path, monkeypatch, stage, error
):
    shapes.write_binvox(source_directory / "s3.binvox", shapes.create_shape(0, 40))
    original = getattr(ingest, stage)

    def raise_for_one_shape(source, *arguments):
        if "s3" in ([source.stem] if stage == "load_source" else [shape.name for shape in source]):
            raise error
        return original(source, *arguments)

    monkeypatch.setattr(ingest, stage, raise_for_one_shape)
    report = precompute(source_directory, output_path)
    assert report.made == 6
    assert report.skipped == [("s3", "s3.binvox", "there is not enough memory for it")]


def test_read_ahead_is_bounded_by_source_size(tmp_path, output_path, monkeypatch):
    np.save(tmp_path / "a.npy", np.zeros((40, 128, 128, 128), bool))
    monkeypatch.setitem(ingest._BATCH_BYTES, True, 4 * 128**3)
    reads, read_ahead_counts, original = [], [], ShapeArray.read_grid
    monkeypatch.setattr(ShapeArray, "read_grid", lambda *a: reads.append(1) or original(*a))
    precompute(
        tmp_path / "a.npy",
        output_path,
        shard_size=None,
        progress=lambda done, _: read_ahead_counts.append(len(reads) - done),
    )
    assert 1 < max(read_ahead_counts) <= 4


def test_h5py_chunk_caches_are_bounded(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("voxels", (9, 64, 64, 64, 1), np.uint8, chunks=(1, 64, 64, 64, 1))
        for side in (16, 32, 64):
            file.create_dataset(f"points_{side}", (9, 100, 3), np.uint8, chunks=(4, 100, 3))
            file.create_dataset(f"values_{side}", (9, 100, 1), np.uint8, chunks=(4, 100, 1))
    datasets = jaxvox.Dataset(tmp_path / "a.h5").reader._datasets
    caches = {name: d.id.get_access_plist().get_chunk_cache()[1] for name, d in datasets.items()}
    assert caches["voxels"] == 64**3
    assert 2**27 < sum(caches.values()) <= 2**28


def test_locked_hdf5_file_is_reported_as_locked(source_directory, output_path, tmp_path):
    writers.write_h5(source_directory / "a.h5", voxels=shapes.create_batch(2, 32))
    precompute(source_directory / "s0.binvox", tmp_path / "b.h5")
    script = "import sys, h5py; files = [h5py.File(p, 'a') for p in sys.argv[1:]]; input('open\\n')"
    arguments = [sys.executable, "-c", script, source_directory / "a.h5", tmp_path / "b.h5"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert "the file is locked" in precompute(source_directory, output_path).skipped[0].cause
        with pytest.raises(jaxvox.StoreError, match="is locked"):
            jaxvox.Dataset(tmp_path / "b.h5")
        with pytest.raises(jaxvox.StoreError, match="is locked"):
            precompute(source_directory, tmp_path / "b.h5")
        holder.communicate(b"\n")
