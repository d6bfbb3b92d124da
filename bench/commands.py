"""Time each command as a whole process, and `prepare` of many shapes against the NumPy peer."""

import os
import shutil
import statistics

import numpy as np

import jaxvox
from bench.timing import print_result, time_process


def time_jaxvox_process(temp_dir, *arguments):
    return time_process("-m", "jaxvox", *arguments, env={"XDG_CACHE_HOME": str(temp_dir / "cache")})


def time_command(temp_dir, name, *arguments):
    seconds, peak = time_jaxvox_process(temp_dir, *arguments)
    print_result("command", name, 1e3 * seconds, peak_mb=peak)


def remove_outputs(*outputs):
    """Also flush dirty pages, so that no run pays for the previous run's writes."""
    for output in outputs:
        shutil.rmtree(output, ignore_errors=True)
        output.unlink(missing_ok=True)
    os.sync()


def compare_with_peer(temp_dir, workload, source, outputs, rounds=5):
    """Time `prepare` interleaved with the peer. `outputs` maps output names to CLI options."""

    def time_prepare(name, options):
        remove_outputs(temp_dir / "peer", temp_dir / name)
        return time_jaxvox_process(temp_dir, "prepare", source, "-o", temp_dir / name, *options)

    for output in outputs.items():
        time_prepare(*output)  # Warms the compilation cache.
    measurements, peer_times = {name: [] for name in outputs}, []
    for _ in range(rounds):
        peer_times.append(
            time_process("-m", "bench.peers.files_peer", source, temp_dir / "peer")[0]
        )
        for name, options in outputs.items():
            measurements[name].append(time_prepare(name, options))
    peer_seconds = statistics.median(peer_times)
    for name, runs in measurements.items():
        seconds, peaks = zip(*runs, strict=True)
        jaxvox_seconds = statistics.median(seconds)
        print_result(
            workload,
            f"prepare -o {name}",
            1e3 * jaxvox_seconds,
            ratio=peer_seconds / jaxvox_seconds,
            peak_mb=max(peaks),
        )
    print_result(workload, "NumPy peer", 1e3 * peer_seconds, ratio=1)


def time_files_to_store(temp_dir, directory, rounds, **other_outputs):
    workload = f"{len(list(directory.iterdir())):,} binvox files, whole process"
    compare_with_peer(temp_dir, workload, directory, {"store": (), **other_outputs}, rounds)
    last_path = max(directory.iterdir())
    key = jaxvox.shape_key(0, last_path.stem)
    expected = jaxvox.prepare(key, jaxvox.read_voxels(last_path))[128]
    assert (jaxvox.Dataset(temp_dir / "store")[-1][128].indices == expected.indices).all()


def time_startup(temp_dir):
    runs = [
        (time_process("-c", "import jax")[0], time_jaxvox_process(temp_dir, "--help")[0])
        for _ in range(7)
    ]
    peer_seconds, jaxvox_seconds = map(statistics.median, zip(*runs, strict=True))
    print_result("command", "--help", 1e3 * jaxvox_seconds, ratio=peer_seconds / jaxvox_seconds)
    print_result("command", "import jax", 1e3 * peer_seconds, ratio=1)


def run_section(inputs, temp_dir):
    directory, store = (
        inputs.write_binvox_files(temp_dir / "in", 2000, 256, distinct_count=48),
        temp_dir / "store",
    )
    for cache in ("cold", "warm"):
        arguments = "prepare", min(directory.iterdir()), "-o", temp_dir / cache
        time_command(temp_dir, f"prepare, 1 file, {cache}", *arguments)
    time_startup(temp_dir)
    hdf5_outputs = {
        f"{recipe}.h5": ("--recipe", recipe) for recipe in ("im-net", "implicit-decoder")
    }
    time_files_to_store(temp_dir, directory, rounds=3, **hdf5_outputs)
    np.save(temp_dir / "stack.npy", np.resize(inputs.create_grids(500, 32), (10_000, 32, 32, 32)))
    compare_with_peer(
        temp_dir,
        "a stack of 10,000 × 32³",
        temp_dir / "stack.npy",
        {"small": ("--resolutions", "16,32")},
    )
    time_command(temp_dir, "prepare again, unchanged", "prepare", directory, "-o", store)
    time_command(temp_dir, "info", "info", store)
    time_command(temp_dir, "verify", "verify", store)
    time_command(temp_dir, "show, one shape", "show", store, "000003", "-o", temp_dir / "a.png")
    time_command(temp_dir, "show, 48 shapes", "show", store, "-o", temp_dir / "a.png")
    time_command(temp_dir, "export", "export", store, "-o", temp_dir / "a.h5", "--recipe", "paper")
