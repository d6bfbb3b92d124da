"""Fault injection into real processes: kills, signals, write failures and multi-host runs.

Set JAXVOX_KILLS to the number of random kills (default: 3).
"""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import jaxvox
from jaxvox import Dataset
from tests.conftest import ROOT, assert_same_datasets, build_command, run_process, write_shapes

SHAPE_COUNT = 41
LEVELS = ("--resolutions", "16,32", "--budget", "16=1024", "--budget", "32=4096")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    source_directory = write_shapes(tmp_path_factory.mktemp("faults") / "in", SHAPE_COUNT)
    # In a two-process run, this corrupt file is assigned to process 1.
    (source_directory / "s1.binvox").write_bytes(b"#binvox 1\n")
    return source_directory


@pytest.fixture(scope="module")
def expected_dataset(sources):
    jaxvox.precompute(sources, sources.parent / "out", recipe=jaxvox.Recipe({16: 1024, 32: 4096}))
    return Dataset(sources.parent / "out")


def build_prepare_command(sources, output_path, *extra):
    return build_command("prepare", sources, "-o", output_path, *LEVELS, "--shard-size", 3, *extra)


def prepend_code(code, arguments):
    """Return the command `arguments`, changed to run `code` first."""
    return [
        sys.executable,
        "-c",
        f"import time, jaxvox.cli\n{code}\njaxvox.cli.main()",
        *arguments[3:],
    ]


def inject_delay(arguments, seconds, function="ingest.load_source"):
    module = function.partition(".")[0]
    code = f"from jaxvox.pipeline import {module}; original = {function}\n"
    return prepend_code(
        f"{code}{function} = lambda *a: time.sleep({seconds}) or original(*a)", arguments
    )


def start_process(arguments):
    # A background job ignores SIGINT, and its children would too. A handled signal is reset.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen(
            arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd=ROOT
        )
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def wait_for_shards(store, count, process):
    """Wait until `count` shards are started, or with 0, until the store is locked."""
    while not (store / ".jaxvox-lock").exists() or len([*store.glob("shards/*/")]) < count:
        assert process.poll() is None
        time.sleep(0.002)


def assert_resumes(sources, output_path, expected_dataset):
    """The output is complete or fails to open, and a rerun builds only the missing shapes."""
    saved_count = sum(
        path.read_text().count(".binvox") for path in output_path.glob("shards/*.json")
    )
    try:
        assert_same_datasets(Dataset(output_path), expected_dataset)
    except jaxvox.StoreError as error:
        assert "finished" in str(error)  # noqa: PT017
    report = jaxvox.precompute(sources, output_path, recipe=expected_dataset.recipe)
    assert (report.unchanged, report.made) == (saved_count, SHAPE_COUNT - 1 - saved_count)
    assert_same_datasets(Dataset(output_path), expected_dataset)
    assert not list(output_path.rglob("*.__lock"))
    entries = Dataset(output_path).reader.manifest.entries
    assert {path.stem for path in output_path.glob("shards/*")} == {e.shard for e in entries}
    return saved_count


@pytest.mark.parametrize("trial", range(int(os.environ.get("JAXVOX_KILLS", 3))))
@pytest.mark.slow
def test_run_resumes_after_sigkill_at_random_time(sources, expected_dataset, tmp_path, trial):
    rng, output_path = random.Random(trial), tmp_path / "out"
    with start_process(inject_delay(build_prepare_command(sources, output_path), 0.02)) as process:
        wait_for_shards(output_path, rng.randrange(14), process)
        time.sleep(rng.uniform(0, 0.06))
        process.kill()
    assert_resumes(sources, output_path, expected_dataset)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_run_resumes_after_sigint_or_sigterm(sources, expected_dataset, tmp_path, number):
    output_path = tmp_path / "out"
    with start_process(inject_delay(build_prepare_command(sources, output_path), 0.02)) as process:
        wait_for_shards(output_path, 2, process)
        process.send_signal(number)
    assert process.returncode == 128 + number
    assert 0 < assert_resumes(sources, output_path, expected_dataset) < SHAPE_COUNT - 1


def wait_for_exit(processes):
    deadline = time.monotonic() + 20
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, process.cmdline()
                time.sleep(0.01)


def list_workers(process):
    children = psutil.Process(process.pid).children()
    return [child for child in children if "popen_loky" in " ".join(child.cmdline())]


def build_worker_command(sources, output_path):
    code = "from tests import faults; faults.install_processor(setattr, delay=0.05)"
    return prepend_code(code, build_prepare_command(sources, output_path, "--workers", 2))


@pytest.mark.slow
@pytest.mark.parametrize("trial", range(int(os.environ.get("JAXVOX_KILLS", 3))))
def test_randomly_killed_worker_causes_no_data_loss(sources, expected_dataset, tmp_path, trial):
    rng, output_path = random.Random(trial), tmp_path / "out"
    with start_process(build_worker_command(sources, output_path)) as process:
        wait_for_shards(output_path, rng.randrange(1, 9), process)
        time.sleep(rng.uniform(0, 0.1))
        children = psutil.Process(process.pid).children()
        rng.choice(list_workers(process)).kill()
    assert process.returncode == 3
    assert_same_datasets(Dataset(output_path), expected_dataset)
    wait_for_exit(children)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopped_coordinator_leaves_no_process(sources, expected_dataset, tmp_path, number):
    rng, output_path = random.Random(int(number)), tmp_path / "out"
    with start_process(build_worker_command(sources, output_path)) as process:
        wait_for_shards(output_path, rng.randrange(3, 7), process)
        time.sleep(rng.uniform(0, 0.1))
        children, workers = psutil.Process(process.pid).children(), list_workers(process)
        workers[0].suspend()  # Like a worker that hangs with the GIL, it cannot end itself.
        process.send_signal(number)
    assert (len(workers), process.returncode) == (2, -9 if number == 9 else 128 + number)
    wait_for_exit(children)
    assert 0 < assert_resumes(sources, output_path, expected_dataset) < SHAPE_COUNT - 1


@pytest.mark.parametrize("name", ["out", "out.h5"])
@pytest.mark.slow
def test_write_failure_exits_with_error_and_leaves_no_partial_output(
    sources, expected_dataset, tmp_path, name
):
    limit = 20_000 if name == "out" else 300_000
    script = (
        f"import resource, jaxvox.cli; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit},) * 2)\n"
        "jaxvox.cli.main()"
    )
    arguments = build_prepare_command(sources, tmp_path / name, "--recipe", "paper")[3:]
    output = run_process(
        [sys.executable, "-c", script, *arguments],
        status=1,
        env={"JAX_ENABLE_COMPILATION_CACHE": "0"},
    )
    assert "File too large" in output
    assert "error: " in output
    # jaxvox prints no traceback, although TensorStore's threads may.
    assert "app.py" not in output
    if name == "out":
        assert_resumes(sources, tmp_path / name, expected_dataset)
    else:
        assert [path.name for path in tmp_path.iterdir()] == [".out.h5.jaxvox-store"]


@pytest.mark.slow
def test_four_devices_match_one_device(sources, expected_dataset, tmp_path):
    run_process(
        build_prepare_command(sources, tmp_path / "out"), status=3, env={"JAX_NUM_CPU_DEVICES": "4"}
    )
    assert_same_datasets(Dataset(tmp_path / "out"), expected_dataset)


def build_host_commands(arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    cluster = ["--distributed", "--coordinator", address, "--num-processes", "2"]
    return [[*arguments, *cluster, "--process-id", str(index)] for index in range(2)]


@pytest.mark.slow
def test_two_processes_with_workers_match_one_process(sources, expected_dataset, tmp_path):
    command = build_prepare_command(sources, tmp_path / "out", "--workers", 2)
    run_concurrently(build_host_commands(command), status=3)
    assert_same_datasets(Dataset(tmp_path / "out"), expected_dataset)


@pytest.mark.slow
def test_two_processes_match_one_process_and_share_errors(sources, expected_dataset, tmp_path):
    def run_both_hosts(*extra, status):
        return run_concurrently(
            build_host_commands(build_prepare_command(sources, tmp_path / "out", *extra)), status
        )

    assert "s1.binvox: the header" in run_both_hosts(status=3)[0]
    assert_same_datasets(Dataset(tmp_path / "out"), expected_dataset)
    assert all("seed: stored 0" in output for output in run_both_hosts("--seed", 1, status=1))


@pytest.mark.slow
def test_killed_two_process_run_resumes_on_one_process(sources, expected_dataset, tmp_path):
    output_path = tmp_path / "out"
    first, second = (
        start_process(inject_delay(a, 0.1))
        for a in build_host_commands(build_prepare_command(sources, output_path))
    )
    with first, second:
        try:
            wait_for_shards(output_path, 4, first)
        finally:
            first.kill()
            second.kill()
    assert 0 < assert_resumes(sources, output_path, expected_dataset) < SHAPE_COUNT - 1


def run_concurrently(commands, status):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda arguments: run_process(arguments, status=status), commands))


@pytest.mark.slow
@pytest.mark.parametrize("failing_host", [0, 1])
@pytest.mark.parametrize("fault", ["error", "no input", "error while the other is stuck"])
def test_host_failure_propagates_to_all_hosts(sources, tmp_path, failing_host, fault):
    commands = build_host_commands(build_prepare_command(sources, tmp_path / "out"))
    if fault == "no input":
        commands[failing_host][4], cause = "nowhere", "no such file or directory: nowhere"
    else:
        code = "from jaxvox.pipeline import ingest; ingest.sample_shapes = lambda *_: 1 / 0"
        commands[failing_host], cause = (
            prepend_code(code, commands[failing_host]),
            "division by zero",
        )
    if "stuck" in fault:
        commands[1 - failing_host] = inject_delay(commands[1 - failing_host], 9999)
    assert all(cause in output for output in run_concurrently(commands, status=1))


@pytest.mark.slow
def test_slow_host_causes_no_timeout(sources, expected_dataset, tmp_path):
    seconds = float(os.environ.get("JAXVOX_SLOW_HOST", 2))
    first, second = build_host_commands(build_prepare_command(sources, tmp_path / "out"))
    run_concurrently([first, inject_delay(second, seconds, "precompute.find_sources")], status=3)
    assert_same_datasets(Dataset(tmp_path / "out"), expected_dataset)


@pytest.mark.slow
def test_sigterm_stops_every_host(sources, expected_dataset, tmp_path):
    output_path = tmp_path / "out"
    first, second = (
        start_process(inject_delay(a, 0.3))
        for a in build_host_commands(build_prepare_command(sources, output_path))
    )
    with first, second:
        wait_for_shards(output_path, 3, second)
        second.terminate()
    assert (first.returncode, second.returncode) == (1, 143)
    assert 0 < assert_resumes(sources, output_path, expected_dataset) < SHAPE_COUNT - 1
