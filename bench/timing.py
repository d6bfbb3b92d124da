"""Interleaved timing of functions, timing of processes, and printing of results."""

import json
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import jax


def compare_runs(workload, runs, *, item_count=1, peer=None, rounds=7):
    """Print each run's median time per item, and return its median seconds per call, by name.

    The runs are interleaved, so that drift affects them equally. Two warm-up rounds are excluded.
    The first call's excess over the median is reported separately, as compilation. Ratios are
    relative to the run named `peer`.
    """
    times = {name: [] for name in runs}
    repeat_counts = dict.fromkeys(runs, 1)
    for _ in range(rounds + 2):
        for name, run in runs.items():
            time.sleep(0.05)  # Numba's threads spin after a call and would slow the next run.
            start = time.perf_counter()
            for _ in range(repeat_counts[name]):
                jax.block_until_ready(run())
            times[name].append((time.perf_counter() - start) / repeat_counts[name])
            # Repeat a short call, or thread wake-up latency would dominate the measurement.
            repeat_counts[name] = max(1, int(0.02 / times[name][-1]))
    medians = {name: statistics.median(seconds[2:]) for name, seconds in times.items()}
    for name, seconds in medians.items():
        ratio = medians[peer] / seconds if peer else None
        print_result(
            workload,
            name,
            1e3 * seconds / item_count,
            ratio=ratio,
            warmup_seconds=max(0, times[name][0] - seconds),
        )
    return medians


def print_result(workload, name, ms, *, ratio=None, warmup_seconds=0, peak_mb=None):
    notes = [
        "" if ratio is None else f"{ratio:7.2f}×",
        "" if warmup_seconds < 0.05 else f"first call +{warmup_seconds:.1f} s",
        "" if peak_mb is None else f"peak {peak_mb:,.0f} MB",
    ]
    print(f"{workload:42}{name:32}{ms:11.3f} ms {'  '.join(filter(None, notes))}", flush=True)
    if path := os.environ.get("JAXVOX_BENCH_RESULTS"):
        with Path(path).open("a") as file:
            print(json.dumps({"work": workload, "name": name, "ms": ms, "ratio": ratio}), file=file)


_MEASURE_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def time_process(*arguments, env=None):
    """Run Python with `arguments`. Return its wall time in seconds and its peak memory in MB.

    A small intermediate process starts it, because a child inherits its parent's peak memory.
    """
    command = [sys.executable, "-c", _MEASURE_SCRIPT, sys.executable, *map(str, arguments)]
    stdout = subprocess.check_output(command, env=get_child_environment(env or {}))
    seconds, peak = map(float, stdout.split())
    return seconds, _to_megabytes(peak)


def get_child_environment(variables):
    """Without the settings of in-process timings. Bytecode is cached, as in any installation."""
    excluded = ("MALLOC_", "PYTHONDONTWRITEBYTECODE", "JAX_NUM_CPU_DEVICES")
    return {k: value for k, value in os.environ.items() if not k.startswith(excluded)} | variables


def get_peak_memory_mb():
    return _to_megabytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def _to_megabytes(peak):
    return peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
