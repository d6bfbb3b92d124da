"""Time whole `prepare` commands by the number of workers, with the CPU time of the coordinator."""

import subprocess
import sys

from bench.commands import remove_outputs
from bench.meshes import write_generated_meshes
from bench.timing import get_child_environment, print_result
from jaxvox.runtime.threads import count_cores

_SCRIPT = """
import resource, sys, time
start = time.perf_counter()
import jaxvox.cli
try:
    jaxvox.cli.main()
finally:
    own, workers = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    peak_kb = workers.ru_maxrss or own.ru_maxrss
    print(time.perf_counter() - start, time.process_time(), peak_kb / 1024)
"""


def time_prepare(temp_dir, source, *options, platform="cpu"):
    """Return the wall time, the coordinator's CPU time, and a worker's peak memory in MB."""
    remove_outputs(output := temp_dir / "workers-store")
    arguments = map(str, ["prepare", source, "-o", output, *options])
    variables = {"XDG_CACHE_HOME": str(temp_dir / "cache"), "JAX_PLATFORMS": platform}
    stdout = subprocess.check_output(
        [sys.executable, "-c", _SCRIPT, *arguments], env=get_child_environment(variables), text=True
    )
    return tuple(map(float, stdout.split()[-3:]))


def link_meshes(inputs, directory, count):
    """Fill `directory` with `count` links to meshes, which repeat if there are too few."""
    (generated := directory.with_suffix(".generated")).mkdir()
    paths = inputs.list_mesh_paths() or write_generated_meshes(generated, inputs.seed)[:4]
    directory.mkdir()
    for index in range(count):
        path = paths[index % len(paths)].absolute()
        (directory / f"{index:06d}{path.suffix}").symlink_to(path)
    return directory


def list_workloads(inputs, temp_dir):
    """Yield (name, directory, options). Their sizes grow with the number of cores."""
    cores = count_cores()
    voxels = inputs.write_binvox_files(temp_dir / "voxels", 1000 * cores, 256, distinct_count=48)
    yield "binvox files", voxels, ()
    yield "meshes", link_meshes(inputs, temp_dir / "meshes", 150 * cores), ()
    yield "meshes, --field", link_meshes(inputs, temp_dir / "fields", 24 * cores), ("--field",)


def run_section(inputs, temp_dir):
    cores = count_cores()
    worker_counts = sorted({min(2**power, cores) for power in range(cores.bit_length() + 1)})
    for name, directory, options in list_workloads(inputs, temp_dir):
        shape_count = len([*directory.iterdir()])
        time_prepare(temp_dir, directory, *options)  # Warms the compilation cache.
        for count in worker_counts:
            seconds, own_seconds, peak = time_prepare(
                temp_dir, directory, *options, "--workers", count
            )
            workload = f"{shape_count:,} {name}, per shape"
            print_result(workload, f"{count} worker(s)", 1e3 * seconds / shape_count, peak_mb=peak)
            print(
                f"  {shape_count / seconds:,.1f} shapes per second; the coordinator took "
                f"{own_seconds:.1f} s, or {own_seconds / seconds / cores:.1%} of the cores' time"
            )
