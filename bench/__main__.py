"""Time jaxvox against other implementations (peers). Results are checked before they are timed."""

import argparse
import importlib
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import jax

from bench import timing
from bench.inputs import Inputs
from jaxvox.runtime.threads import count_cores

SECTIONS = (
    "sampler",
    "sizes",
    "functions",
    "readers",
    "meshes",
    "fields",
    "training",
    "commands",
    "workers",
    "exports",
    "scale",
)
# By default, glibc may return the Numba peer's buffers to the system after every call, which
# halves the peer's speed. These thresholds prevent that.
MALLOC_ENVIRONMENT = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--shapes", type=Path, help="a directory of voxel files and meshes")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the generated shapes")
    parser.add_argument("--results", type=Path, help="append each result to this JSON Lines file")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"sections must be among {', '.join(SECTIONS)}, got {', '.join(unknown)}")
    if options.results:
        options.results.parent.mkdir(parents=True, exist_ok=True)
        os.environ["JAXVOX_BENCH_RESULTS"] = str(options.results)

    if len(options.sections) != 1 or "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        # One process per section isolates its compile time and peak memory.
        common_arguments = ["--seed", str(options.seed)]
        if options.shapes:
            common_arguments += ["--shapes", options.shapes]
        for section in options.sections or SECTIONS:
            subprocess.run(
                [sys.executable, "-m", "bench", section, *common_arguments],
                check=True,
                env=os.environ | MALLOC_ENVIRONMENT,
            )
        return
    (section,) = options.sections
    if section == "training":
        jax.config.update("jax_num_cpu_devices", count_cores())
    device = jax.devices()[0].device_kind
    versions = f"JAX {jax.__version__}, Python {platform.python_version()}"
    print(f"\n# {section}: {device}, {count_cores()} cores, {versions}")
    with tempfile.TemporaryDirectory() as temp_dir:
        importlib.import_module(f"bench.{section}").run_section(
            Inputs(options.shapes, options.seed), Path(temp_dir)
        )
    print(f"peak memory, including peers and inputs: {timing.get_peak_memory_mb():,.0f} MB")


if __name__ == "__main__":
    main()
