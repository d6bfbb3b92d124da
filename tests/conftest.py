import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from jax.experimental.compilation_cache import compilation_cache

from examples import shapes
from jaxvox.runtime import platform
from tests.s3_server import S3Server

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests/data"

jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", 2)))
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


# Most tests run their code once, so XLA optimizations are off. CI also runs with them on.
_FAST_COMPILE_FLAG = "JAX_DISABLE_MOST_OPTIMIZATIONS"
jax.config.update(_FAST_COMPILE_FLAG.lower(), os.environ.setdefault(_FAST_COMPILE_FLAG, "1") == "1")


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory, worker_id):
    """Share one compilation cache between all workers, since compiling dominates the test time.

    CLI processes find their cache by `XDG_CACHE_HOME`. Yields the variables for other processes.
    """
    worker_directory = tmp_path_factory.getbasetemp()
    run_directory = worker_directory if worker_id == "master" else worker_directory.parent
    options = {
        "jax_compilation_cache_dir": str(run_directory / "compiled"),
        "jax_persistent_cache_min_compile_time_secs": 0.2,
        "jax_compilation_cache_max_size": 2**32,  # With a limit, JAX takes a lock.
    }
    for name, value in options.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(run_directory / "cache"))
        yield {name.upper(): str(value) for name, value in options.items()}


@pytest.fixture(scope="session")
def data():
    """The directory of public sample files, which is outside the repository."""
    if not (source_directory := os.environ.get("JAXVOX_TEST_DATA")):
        pytest.skip("JAXVOX_TEST_DATA is not set")
    return Path(source_directory).absolute()


@pytest.fixture(scope="session")
def field_v2(tmp_path_factory):
    """Format 2 stores with a field, their source, and a pickled dataset, from version 0.2."""
    directory = tmp_path_factory.mktemp("field-v2")
    shutil.unpack_archive(DATA / "field-v2.tar.xz", directory)
    return directory


@pytest.fixture(scope="session")
def s3_server():
    with contextlib.closing(S3Server()) as server:
        yield server


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """The URL of a new bucket, on a local server."""
    return s3_server.create_bucket(monkeypatch)


@pytest.fixture
def source_directory(tmp_path):
    """Seven 32³ binvox files, named s0 to s6."""
    return write_shapes(tmp_path / "in", 7)


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out #1 [é]"


def write_shapes(directory, count, side=32):
    for index in range(count):
        shapes.write_binvox(directory / f"s{index}.binvox", shapes.create_shape(index, side))
    return directory


@pytest.fixture
def as_accelerator(monkeypatch):
    """Trace the GPU and TPU implementation, but run it on the CPU."""
    jax.clear_caches()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(platform, "_traces_for_cpu", jax.make_user_context(False))
    yield
    jax.clear_caches()


@contextlib.contextmanager
def record_compilations():
    """Yield a list that records each compilation inside the block."""
    events = []

    def record_event(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


def build_command(*arguments):
    return [sys.executable, "-m", "jaxvox", *map(str, arguments)]


def run_process(arguments, *, status=0, env=None, cwd=ROOT):
    """Run a process, check its exit status, and return its stdout and stderr."""
    env = {**os.environ, **(env or {})}
    result = subprocess.run(
        arguments, capture_output=True, text=True, env=env, cwd=cwd, timeout=500
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def assert_same(a, b):
    """Assert that two pytrees have the same structure, dtypes and values."""
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        np.testing.assert_array_equal(np.asarray(x), np.asarray(y), strict=True)


def assert_same_datasets(a, b):
    assert a.names == b.names
    for index in range(len(a)):
        assert_same((a[index], a.grid(index)), (b[index], b.grid(index)))
