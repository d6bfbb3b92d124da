"""All threads that jaxvox starts, and fork detection."""

import collections
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait

from jaxvox.runtime.private_api import has_jax_started

_SHARED_THREAD_NAME = "jaxvox-shared"

_started_libraries: set[str] = set()
_started_before_fork: set[str] = set()


def check_not_forked(library: str) -> None:
    """Raise if `library` started before a fork. Without its threads, it would hang or abort."""
    if library in _started_before_fork:
        raise RuntimeError(
            f"this process was forked after {library} had started, so it cannot use it. Start "
            'workers by "spawn": `multiprocessing.get_context("spawn")`, or '
            '`DataLoader(..., multiprocessing_context="spawn")`.'
        )
    _started_libraries.add(library)


def _reset_after_fork() -> None:
    _started_before_fork.update(_started_libraries, ["JAX"] if has_jax_started() else [])
    _get_shared_pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def count_cores() -> int:
    """Count the cores in this process's CPU affinity, which a job scheduler may restrict."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """`map` on the process-wide thread pool."""
    items = list(items)
    # A pool thread that waited for its own pool could deadlock.
    is_pool_thread = threading.current_thread().name.startswith(_SHARED_THREAD_NAME)
    # Pools reject jobs after the main thread exits.
    is_serial = is_pool_thread or not threading.main_thread().is_alive()
    if is_serial or len(items) < 2 or count_cores() < 2:
        return list(map(function, items))
    bound_function, futures = _bind_default_device(function), []
    try:
        for item in items:
            futures.append(_get_shared_pool().submit(bound_function, item))
        return [future.result() for future in futures]
    finally:
        # After an error or Ctrl-C, no call may still be writing while the caller cleans up.
        wait([future for future in reversed(futures) if not future.cancel()])


def _bind_default_device[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Bind `function` to the caller's default JAX device, which is thread-local."""
    jax = sys.modules.get("jax")
    if not jax or (device := jax.config.jax_default_device) is None:
        return function

    def call_on_device(item: object) -> Result:
        with jax.default_device(device):
            return function(item)

    return call_on_device


@functools.cache
def _get_shared_pool() -> Executor:
    """Use two threads per core: one can run Python while XLA runs the other's call."""
    return ThreadPoolExecutor(2 * count_cores(), _SHARED_THREAD_NAME)


def start_daemon_thread(name: str, function: Callable[[], object]) -> None:
    """Call `function` on a thread that does not keep the process alive."""
    threading.Thread(target=function, name=f"jaxvox-{name}", daemon=True).start()


@contextlib.contextmanager
def create_pool(name: str, size: int, *, drain: bool = False) -> Iterator[Executor]:
    """Create a pool of `size` threads. At exit, queued jobs are cancelled unless `drain`."""
    executor = ThreadPoolExecutor(size, f"jaxvox-{name}")
    try:
        yield executor
    finally:
        executor.shutdown(cancel_futures=not drain)


def map_ahead[Item, Result](
    executor: Executor, function: Callable[[Item], Result], items: Iterable[Item], max_pending: int
) -> Iterator[Result]:
    """`executor.map`, with at most `max_pending` results computed before they are consumed."""
    pending: collections.deque[Future[Result]] = collections.deque()
    for item in items:
        pending.append(executor.submit(function, item))
        if len(pending) > max_pending:
            yield pending.popleft().result()
    yield from (future.result() for future in pending)
