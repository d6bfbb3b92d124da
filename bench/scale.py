"""Measure time and memory as the dataset and the grids grow."""

import numpy as np
import trimesh

import jaxvox
from bench.commands import time_command, time_files_to_store, time_jaxvox_process
from bench.timing import print_result, time_process
from jaxvox.store.storage import Storage
from jaxvox.store.update import Update


def time_opening(inputs, temp_dir, shape_count=800_000):
    """Open a store with Objaverse's number of shapes. Its entries all refer to one real row."""
    source = inputs.write_binvox_files(temp_dir / "one", 1, 32)
    store = jaxvox.precompute(source, temp_dir / "many").output
    manifest, rng = jaxvox.Dataset(store).reader.manifest, np.random.default_rng(0)
    (real,), entries = manifest.entries, []
    for index in range(shape_count):
        text = rng.bytes(88).hex()
        name = f"glbs/000-{index // 5000:03d}/{text[:32]}"
        unique = {"sha256": text[32:96], "stamp": text[96:112], "digests": text[112:]}
        entries.append(real._replace(name=name, file=f"{name}.glb", size=index, **unique))
    entries[0] = real
    update = Update(Storage(store), manifest.settings, manifest.tables, overwrite=False)
    update.commit_entries(entries, [], [], 1)
    script = f"import jaxvox; assert jaxvox.Dataset({str(store)!r})[0]"
    seconds, peak = time_process("-c", script)
    workload = f"a store of {shape_count:,}, whole process"
    print_result(workload, "open and read one", 1e3 * seconds, peak_mb=peak)


def time_largest_meshes(temp_dir):
    for count in 1000, 2236:
        path = temp_dir / f"torus-{count}.ply"
        trimesh.creation.torus(1, 0.4, count, count // 2).export(path)
        for options in (), ("--field",):
            arguments = "prepare", path, "-o", temp_dir / path.stem, "--overwrite", *options
            time_command(temp_dir, f"{count**2:,} triangles {' '.join(options)}", *arguments)


def run_section(inputs, temp_dir):
    time_opening(inputs, temp_dir)
    time_largest_meshes(temp_dir)
    large_directory = inputs.write_binvox_files(temp_dir / "5000", 5000, 256)
    time_jaxvox_process(
        temp_dir, "prepare", min(large_directory.iterdir()), "-o", temp_dir / "warm"
    )
    time_files_to_store(temp_dir, large_directory, rounds=1)

    for resolution, count in ((512, 12), (1024, 3)):
        directory = inputs.write_binvox_files(
            temp_dir / f"resolution-{resolution}", count, resolution
        )
        for method in ("none", "sealed"):
            output = temp_dir / f"{resolution}-{method}"
            arguments = ("prepare", directory, "-o", output, "--solidify", method)
            time_command(temp_dir, f"prepare, {count} × {resolution}³, {method}", *arguments)

    np.save(temp_dir / "small.npy", np.tile(inputs.create_grids(500, 16), (100, 1, 1, 1)))
    arguments = ("prepare", temp_dir / "small.npy", "-o", temp_dir / "small", "--resolutions", 16)
    time_command(temp_dir, "prepare, 50,000 × 16³", *arguments)
    time_command(temp_dir, "the same, unchanged", *arguments)
