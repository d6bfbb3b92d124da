"""On a GPU or TPU: check the golden digests, then time sampling, distances and whole commands.

Without one, compile for an H100 and count launches; `--time` instead runs the timings on the CPU.
Run: python -m bench.accelerator
"""

import argparse
import functools
import importlib.util
import os
import tempfile
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leave memory for PyTorch.

import jax
import numpy as np

import jaxvox
from bench import launches, meshes, workers
from bench.inputs import Inputs
from bench.timing import compare_runs, print_result
from examples import shapes
from tests import golden, reference


def create_torch_runs(grids):
    import torch

    from bench.peers import torch_peer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    on_device = torch.from_numpy(grids).to(device)
    for resolution, level in torch_peer.prepare_batch(on_device).items():
        reference.check_in_any_order(
            reference.resample(grids[0], resolution), *(part[0].cpu().numpy() for part in level)
        )
    return {f"PyTorch on {device}": lambda: torch_peer.prepare_batch(on_device)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=6 if jax.default_backend() == "cpu" else 64)
    parser.add_argument("--time", action="store_true", help="run the timings even on a CPU")
    parser.add_argument("--shapes", type=Path, help="a directory of meshes")
    options = parser.parse_args()
    if jax.default_backend() == "cpu" and not options.time:
        launches.main()
        return
    golden.check_digests()
    time_sampler(options.batch)
    with tempfile.TemporaryDirectory() as temp_dir:
        inputs = Inputs(options.shapes, 0)
        time_distances(inputs.list_mesh_paths() or meshes.write_generated_meshes(Path(temp_dir), 0))
        time_commands(inputs, Path(temp_dir))


def time_distances(paths):
    """The CUDA peer's tree is built beforehand, and it computes no sign."""
    key = jax.random.key(0)
    for path in paths:
        surface = jax.device_put(jaxvox.sample_mesh(key, *jaxvox.read_mesh(path)))
        field = jaxvox.sample_field(key, surface)
        runs = {"signed_distance": functools.partial(jaxvox.signed_distance, surface, field.points)}
        if jax.default_backend() == "gpu" and importlib.util.find_spec("cupy"):
            import cupy

            from bench.peers import cuda_peer

            count = int(surface.geometry.count)
            rows = np.arange(max(1 << (count - 1).bit_length(), 16)).clip(max=count - 1)
            bvh = cuda_peer.build_bvh(np.asarray(surface.geometry.corners)[rows])
            points = cupy.asarray(np.asarray(field.points))
            runs["CUDA"] = functools.partial(cuda_peer.compute_distances, bvh, points)
            errors = abs(runs["CUDA"]().get() - abs(np.asarray(field.distances)))
            assert errors.max() < 1 / 256  # A sheet is half a voxel thicker.
        compare_runs(path.name, runs, peer="CUDA" if "CUDA" in runs else None, rounds=3)


def time_commands(inputs, temp_dir):
    """Whole commands on the accelerator, beside the same on the host's cores alone."""
    for name, directory, options in workers.list_workloads(inputs, temp_dir):
        shape_count, cpu_seconds = len([*directory.iterdir()]), None
        for label, platform in ("cores", "cpu"), (jax.default_backend(), ""):
            for _ in range(2):  # The first run warms the compilation cache.
                seconds, *_ = workers.time_prepare(temp_dir, directory, *options, platform=platform)
            cpu_seconds = cpu_seconds or seconds
            workload, ms = f"{shape_count:,} {name}, per shape", 1e3 * seconds / shape_count
            print_result(workload, label, ms, ratio=cpu_seconds / seconds)


def time_sampler(batch_size):
    grids = shapes.create_batch(batch_size, 256)
    keys = jax.random.split(jax.random.key(0), batch_size)
    on_device, as_words = jax.device_put((grids, grids.view(np.uint32)))
    runs = {
        f"kernel={kernel}": functools.partial(
            jax.jit(jax.vmap(functools.partial(jaxvox.prepare, kernel=kernel))), keys, on_device
        )
        for kernel in ("packed", "dense")
    }
    assert len({golden.compute_digest(run()) for run in runs.values()}) == 1
    runs["one read of the input"] = functools.partial(jax.jit(lambda words: words.max()), as_words)
    peer = create_torch_runs(grids) if importlib.util.find_spec("torch") else {}
    seconds = compare_runs(
        "paper, a dense 256³ shape",
        runs | peer,
        item_count=batch_size,
        peer=next(iter(peer), None),
        rounds=5,
    )
    print(f"{batch_size / seconds['kernel=packed']:,.0f} shapes per second with the default kernel")


if __name__ == "__main__":
    main()
