"""A worker process that holds one object, and calls its methods for the coordinator.

loky starts it, without importing the caller's `__main__`. It has a pipe of its own instead of a
pool's shared queue, so its death affects no other worker and cannot leave a message half read.
"""

import contextlib
import ctypes
import faulthandler
import gc
import multiprocessing.connection
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

# The limit for one shape. The largest supported input needs a few minutes.
TIMEOUT_SECONDS = 900

_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_CPU_ENABLE_ASYNC_DISPATCH": "0",  # No other core is free to run a call meanwhile.
    "OPENBLAS_NUM_THREADS": "1",  # Its idle threads would busy-wait.
    # Keep freed memory for the next shape, instead of faulting its pages in again.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
}
_PR_SET_PDEATHSIG = 1
# Starting any process reaps all that have ended, which must not race with a join or a kill.
_process_lock = threading.Lock()


class WorkerDiedError(Exception):
    """The process ended during a call. A negative `exit_code` is a signal."""

    def __init__(self, exit_code: int) -> None:
        self.was_killed = exit_code == -signal.SIGKILL
        if exit_code == -signal.SIGALRM:
            cause = f"timed out after {TIMEOUT_SECONDS} seconds"
        elif self.was_killed:
            cause = "was killed, probably for lack of memory"
        elif exit_code < 0:
            cause = f"crashed: {signal.strsignal(-exit_code)}"
        else:
            cause = f"exited with status {exit_code}"
        super().__init__(f"the worker process {cause}")


class Worker:
    """Holds the result of `create_target` in a process, which restarts on a call after its death.

    Make all calls from one thread. On Linux, the process is killed if that thread ends.

    Args:
        cores: The cores that the process may use, or none for any.
    """

    def __init__(self, create_target: Callable[[], object], cores: Sequence[int]) -> None:
        self._create_target, self._cores = create_target, cores
        self._process: Any = None
        self._is_closed = False

    def start_process(self) -> None:
        """Do nothing if the process is running. Otherwise start it, and create its target."""
        import cloudpickle
        import loky.backend

        with _process_lock:
            if self._process or self._is_closed:
                return
            context = loky.backend.get_context("loky")
            self._connection, connection = context.Pipe()
            arguments = connection, os.getpid(), self._cores, TIMEOUT_SECONDS
            process = context.Process(target=_serve_calls, args=arguments, env=_ENVIRONMENT)
            with connection:
                process.start()
            self._process = process
        # Pickled separately, so that the process is set up before it imports JAX.
        self._exchange_message(cloudpickle.dumps(self._create_target))

    def call_method(self, name: str, *arguments: Any) -> Any:
        """Return the method's result. An iterator becomes a list, with a timeout for each item."""
        self.start_process()
        return self._exchange_message((name, arguments))

    def _exchange_message(self, message: Any) -> Any:
        try:
            self._connection.send(message)
            result, error = self._connection.recv()
        except (EOFError, OSError):
            raise WorkerDiedError(self.join_process()) from None
        if error:
            raise error
        return result

    def join_process(self) -> int:
        """Wait for the process to end, and return its exit code."""
        if not (process := self._process):
            return -signal.SIGKILL
        self._connection.close()
        multiprocessing.connection.wait([process.sentinel])
        with _process_lock:
            process.join()
            self._process = None
        return int(process.exitcode)

    def kill_process(self) -> None:
        """End the process for good, from any thread. A pending call raises `WorkerDiedError`."""
        with _process_lock:
            self._is_closed = True
            if self._process and self._process.exitcode is None:
                os.kill(self._process.pid, signal.SIGKILL)


def _serve_calls(connection: Any, parent_id: int, cores: Sequence[int], timeout: int) -> None:
    import cloudpickle

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The coordinator handles Ctrl-C.
    # The kernel ends a process that times out or is orphaned, even if it holds the GIL for ever.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if cores:
            os.sched_setaffinity(0, cores)
    faulthandler.enable()
    target: Any = None

    def handle_message(message: Any) -> Any:
        nonlocal target
        if target is None:
            gc.disable()
            create_target = cloudpickle.loads(message)
            configure_process()
            target = create_target()
            return None
        result = getattr(target, message[0])(*message[1])
        if isinstance(result, Iterator):
            return [(item, signal.alarm(timeout))[0] for item in result]
        return result

    with contextlib.suppress(EOFError, ConnectionError):
        while os.getppid() == parent_id:
            message = connection.recv()
            signal.alarm(timeout)
            try:
                reply: Any = handle_message(message), None
            except Exception as error:
                error.add_note(f"In a worker process:\n{traceback.format_exc()}")
                reply = None, error
            signal.alarm(0)
            connection.send(reply)
            del message, reply


def configure_process() -> None:
    """Tune a process that jaxvox owns, after its imports. The library never changes a caller's."""
    from jaxvox.runtime.compilation_cache import enable_compilation_cache

    gc.freeze()  # Objects that the imports created need no scan for cycles.
    gc.set_threshold(50_000)  # Tracing allocates many long-lived objects.
    gc.enable()
    enable_compilation_cache()
