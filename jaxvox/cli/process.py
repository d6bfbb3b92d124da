"""Process-wide settings of the command. The library itself changes none of them."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator

import jax

from jaxvox.cli.text import print_message
from jaxvox.errors import UsageError
from jaxvox.runtime import threads, workers
from jaxvox.runtime.distributed import Hosts

_SHUTDOWN_TIMEOUT_SECONDS = 10


def configure_process() -> None:
    workers.configure_process()
    # Exit as for Ctrl-C: the workers are ended, and the other hosts are notified.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def join_cluster(coordinator: str | None, count: int | None, index: int | None) -> None:
    """Start `jax.distributed`, from all three values or else by JAX's own cluster detection."""
    jax.config.update("jax_enable_preemption_service", False)  # It would intercept SIGTERM.
    if coordinator is None and count is None and index is None:
        try:
            jax.distributed.initialize()
        except ValueError as error:
            raise UsageError(
                f"JAX found no cluster ({error}). "
                "Pass --coordinator, --num-processes and --process-id."
            ) from error
    elif coordinator is None or count is None or index is None or not 0 <= index < count:
        raise UsageError(
            "--coordinator HOST:PORT, --num-processes N and --process-id in [0, N) are required "
            f"together, got {coordinator}, {count} and {index}"
        )
    else:
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator,  # By default it listens on every interface.
        )


@contextlib.contextmanager
def exit_on_host_failure(hosts: Hosts) -> Iterator[None]:
    """Exit soon after any host fails, even if a host is blocked, as on an unresponsive mount."""
    if hosts.count == 1:
        yield
        return
    finished, poll_lock = threading.Event(), threading.Lock()

    def exit_after_timeout(cause: str | None = None) -> None:
        # The coordinator exits last, since the others would crash without it.
        time.sleep(_SHUTDOWN_TIMEOUT_SECONDS * (1 if hosts.index else 1.5))
        if cause and not finished.is_set():
            print_message(f"error: {cause}", stderr=True)
        os._exit(1)

    def poll_failures() -> None:
        while not finished.wait(1):
            with poll_lock:
                cause = None if finished.is_set() else hosts.get_failure()
            if cause:
                exit_after_timeout(cause)

    threads.start_daemon_thread("watch", poll_failures)
    try:
        yield
    except BaseException:
        # JAX's shutdown would wait five minutes for the other hosts.
        threads.start_daemon_thread("exit", exit_after_timeout)
        raise
    finally:
        with poll_lock:
            finished.set()
