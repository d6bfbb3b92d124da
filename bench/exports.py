"""Time each directory export per shape, as a whole process with a warm compilation cache."""

import importlib.util

import jaxvox
from bench.commands import remove_outputs, time_jaxvox_process
from bench.timing import print_result
from bench.workers import link_meshes
from jaxvox.options import EXPORT_FORMATS

SHAPE_COUNT = 12


def run_section(inputs, temp_dir):
    meshes, store = link_meshes(inputs, temp_dir / "meshes", SHAPE_COUNT), temp_dir / "store"
    jaxvox.precompute(meshes, store, field=True)
    for format in EXPORT_FORMATS[1:]:
        if format == "dora" and not importlib.util.find_spec("fpsample"):
            continue
        for _ in range(2):
            remove_outputs(output := temp_dir / "export")
            arguments = "export", store, "-o", output, "--format", format
            seconds, peak = time_jaxvox_process(temp_dir, *arguments)
        workload = f"export of {SHAPE_COUNT} meshes, per shape"
        print_result(workload, format, 1e3 * seconds / SHAPE_COUNT, peak_mb=peak)
