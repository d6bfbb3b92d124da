"""Worker processes: equal results, isolated faults, and their default number."""

import sys

import numpy as np
import psutil
import pytest

import jaxvox
from examples import shapes
from jaxvox import Dataset
from jaxvox.runtime import memory, scheduler, workers
from tests import faults
from tests.conftest import DATA, assert_same, assert_same_datasets, run_process
from tests.store.helpers import precompute


def assert_no_workers():
    commands = (" ".join(child.cmdline()) for child in psutil.Process().children())
    assert not [command for command in commands if "popen_loky" in command]


def get_entries(store):
    """The entries, without what depends on the order of processing or on the time."""
    entries = Dataset(store).reader.manifest.entries
    return [entry._replace(shard="", row=0, shard_size=0, stamp="") for entry in entries]


@pytest.mark.parametrize("worker_count", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_store_is_identical_for_any_worker_count(source_directory, tmp_path, worker_count):
    np.savez_compressed(
        source_directory / "stack.npz", np.tile(shapes.create_batch(4, 32), (80, 1, 1, 1))
    )
    (source_directory / "s1.binvox").write_bytes(b"#binvox")
    progress, options = [], {"shard_size": 50}
    expected = precompute(source_directory, tmp_path / "a", workers=0, **options)
    options |= {"workers": worker_count, "progress": lambda *counts: progress.append(counts)}
    actual = precompute(source_directory, tmp_path / "b", **options)
    assert (actual.made, actual.skipped, progress[-1]) == (326, expected.skipped, (327, 327))
    assert get_entries(tmp_path / "b") == get_entries(tmp_path / "a")
    assert jaxvox.verify(tmp_path / "b") == []
    assert_no_workers()


@pytest.mark.slow
def test_fields_are_identical_with_and_without_workers(tmp_path):
    sources = [DATA / "solids/buried_faces.obj", DATA / "misread/open_bottom.obj"]
    options = {"field": True, "mesh_resolution": 64}
    a, b = (
        Dataset(precompute(sources, tmp_path / str(count), workers=count, **options).output)
        for count in (0, 2)
    )
    assert_same_datasets(a, b)
    assert_same(*([(d.surface(i), d.field(i)) for i in range(2)] for d in (a, b)))


@pytest.mark.slow
def test_crash_kill_and_hang_fail_only_their_files(source_directory, output_path, monkeypatch):
    precompute(source_directory, expected := output_path.with_name("expected"), workers=2)
    faults.install_processor(monkeypatch.setattr, s1="crash", s3="kill", s5="hang")
    monkeypatch.setattr(workers, "TIMEOUT_SECONDS", 10)
    progress = []
    report = precompute(
        source_directory, output_path, workers=2, progress=lambda done, _: progress.append(done)
    )
    assert {entry.name: entry.cause for entry in report.skipped} == {
        "s1": "the worker process crashed: Segmentation fault",
        "s3": "the worker process was killed, probably for lack of memory",
        "s5": "the worker process timed out after 10 seconds",
    }
    assert_same_datasets(Dataset(output_path), Dataset(expected).subset([0, 2, 4, 6]))
    assert progress[-1] == 7
    assert_no_workers()


@pytest.mark.slow
def test_unexpected_error_in_worker_is_raised(source_directory, output_path, monkeypatch):
    monkeypatch.setattr("jaxvox.pipeline.executor.SourceProcessor", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError, match="In a worker process"):
        precompute(source_directory, output_path, workers=2)
    assert_no_workers()


@pytest.mark.slow
def test_worker_that_cannot_start_fails_run(source_directory, output_path, monkeypatch):
    monkeypatch.setattr("jaxvox.pipeline.executor.SourceProcessor", lambda *_: sys.exit(7))
    with pytest.raises(OSError, match="exited with status 7, while starting"):
        precompute(source_directory, output_path, workers=1)


@pytest.mark.slow
def test_script_without_main_guard_runs_once(source_directory, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import jaxvox\nprint('started')\n"
        "print(jaxvox.precompute('in', 'out', resolutions=[16], workers=2).made)"
    )
    assert run_process([sys.executable, script], cwd=tmp_path).split() == ["started", "7"]


@pytest.mark.parametrize(
    ("seconds", "cores", "gigabytes", "expected"),
    [(4, 64, 256, 0), (15, 64, 256, 10), (1e4, 64, 256, 64), (1e4, 64, 6, 4), (1e4, 2, 1, 1)],
)
def test_default_worker_count_depends_on_workload_and_resources(
    monkeypatch, seconds, cores, gigabytes, expected
):
    monkeypatch.setattr("loky.cpu_count", lambda: cores)
    monkeypatch.setattr(memory, "get_usable_bytes", lambda: gigabytes * 10**9)
    assert scheduler._choose_worker_count(seconds, 15 * 10**8) == expected


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/memory.limit_in_bytes")],
)
def test_usable_memory_respects_ancestor_cgroup(tmp_path, monkeypatch, membership, file):
    for path, text in (
        ("self", f"1:cpu:/\n{membership}\n"),
        (file, "1234\n"),
        ("job/step/memory.max", "max"),
    ):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIPS", tmp_path / "self")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    assert memory.get_usable_bytes() == 1234
