"""Running tasks in worker processes, so that a task that ends its worker fails no other.

Tasks are grouped into jobs. Each worker is driven by a thread that takes the next job from a shared
queue. If a worker dies, its job's tasks are retried one at a time, which finds the cause.
"""

import collections
import contextlib
import functools
import itertools
import multiprocessing
import os
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax

from jaxvox.runtime import memory, threads
from jaxvox.runtime.platform import get_default_device, is_default_device_cpu
from jaxvox.runtime.workers import Worker, WorkerDiedError

# Estimated times on one core. A worker takes about 1.5 seconds to start.
_MIN_SECONDS_FOR_WORKERS, _MIN_SECONDS_PER_WORKER, _SECONDS_PER_JOB = 5, 1.5, 0.5
_MAX_TASKS_PER_JOB = 256
_MAX_TRANSFER_BYTES = 2**28
_MAX_DEATHS_WITHOUT_JOB = 3
_THREADS_PER_DEVICE = 4  # So that transfers and host code overlap the device's work.


class Task(Protocol):
    @property
    def name(self) -> str: ...


class Crash(NamedTuple):
    """A task that ended every worker that ran it."""

    task: Any
    cause: str


class _ProgressEvent(NamedTuple):
    """How many more tasks were processed, and the outcomes that can no longer be lost."""

    task_count: int
    outcomes: list[Any]


class Processor(Protocol):
    """The work of one process. Each task has exactly one outcome, with the same `name`."""

    def run_host_stages(self, tasks: Sequence[Any]) -> Iterator[Any]:
        """Yield a picklable result for each task. No accelerator is needed."""

    def run_device_stages(self, results: Iterable[Any]) -> Iterator[list[Any]]:
        """For each of `results`, yield the outcomes of any tasks that have been saved since."""

    def flush_outcomes(self) -> list[Any]:
        """Save what is buffered, and return the remaining outcomes."""

    def close(self) -> None: ...


def run_tasks(
    create_processor: Callable[[], Processor],
    tasks: Sequence[Task],
    seconds: Sequence[float],
    worker_count: int | None,
    worker_bytes: int,
    on_progress: Callable[[int], object],
) -> list[Any]:
    """Return an outcome or a `Crash` for each task, in any order.

    Args:
        seconds: The estimated time of each task on one core.
        worker_count: 0 to run in this process, or None to choose by the work and the resources.
        worker_bytes: The peak memory of one worker.
        on_progress: Called on this thread with the number of processed tasks.
    """
    if worker_count is None:
        worker_count = _choose_worker_count(sum(seconds), worker_bytes)
    if worker_count := min(worker_count, len(tasks)):
        # Every worker gets jobs, even if the estimates are far too low.
        max_size = min(-(-len(tasks) // (2 * worker_count)), _MAX_TASKS_PER_JOB)
        jobs = _group_into_jobs(tasks, seconds, max_size)
        events = _run_in_workers(create_processor, jobs, worker_count)
    else:
        events = _run_in_this_process(create_processor(), tasks)
    outcomes, done_count = [], 0
    with contextlib.closing(events):
        for event in events:
            outcomes += event.outcomes
            on_progress(done_count := done_count + event.task_count)
    return outcomes


class _Job(NamedTuple):
    tasks: Sequence[Task]
    is_retry: bool = False  # Whether its one task was in the job of a worker that died.


def _group_into_jobs(tasks: Sequence[Task], seconds: Sequence[float], max_size: int) -> list[_Job]:
    jobs, start, total = [], 0, 0.0
    for stop, duration in enumerate(seconds, 1):
        total += duration
        if total >= _SECONDS_PER_JOB or stop - start == max_size or stop == len(tasks):
            jobs.append(_Job(tasks[start:stop]))
            start, total = stop, 0.0
    return jobs


def _choose_worker_count(seconds: float, worker_bytes: int) -> int:
    # A daemonic process, as in a `multiprocessing.Pool`, cannot have children.
    if seconds < _MIN_SECONDS_FOR_WORKERS or multiprocessing.current_process().daemon:
        return 0
    import loky

    limits = loky.cpu_count(), memory.get_usable_bytes() // worker_bytes
    return max(1, min(*limits, int(seconds / _MIN_SECONDS_PER_WORKER)))


def _run_in_this_process(processor: Processor, tasks: Sequence[Task]) -> Generator[_ProgressEvent]:
    with contextlib.closing(processor):
        for outcomes in processor.run_device_stages(processor.run_host_stages(tasks)):
            yield _ProgressEvent(1, outcomes)
        yield _ProgressEvent(0, processor.flush_outcomes())


def _run_in_workers(
    create_processor: Callable[[], Processor], jobs: Iterable[_Job], worker_count: int
) -> Generator[_ProgressEvent]:
    pool = _WorkerPool(create_processor, jobs, worker_count)
    yield from pool.run_jobs()
    # What ran out of memory beside other workers may fit alone.
    if pool.killed_jobs:
        yield from _WorkerPool(create_processor, pool.killed_jobs, 1).run_jobs()


class _WorkerTarget:
    """The methods that the coordinator calls in a worker."""

    def __init__(self, create_processor: Callable[[], Processor]) -> None:
        self._processor = create_processor()
        self.flush_outcomes = self._processor.flush_outcomes

    def run_all_stages(self, tasks: Sequence[Task]) -> Iterator[list[Any]]:
        return self._processor.run_device_stages(self._processor.run_host_stages(tasks))

    def run_host_stages(self, tasks: Sequence[Task]) -> Iterator[Any]:
        """Stop early if the results are large."""
        byte_count = 0
        for result in self._processor.run_host_stages(tasks):
            yield result
            byte_count += sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(result))
            if byte_count > _MAX_TRANSFER_BYTES:
                return


class _WorkerPool:
    """On a CPU, workers run all stages. An accelerator's stages run here, where it is claimed."""

    def __init__(
        self, create_processor: Callable[[], Processor], jobs: Iterable[_Job], worker_count: int
    ) -> None:
        self._create_processor, self._jobs = create_processor, collections.deque(jobs)
        create_target = functools.partial(_WorkerTarget, create_processor)
        self._workers = [Worker(create_target, cores) for cores in _partition_cores(worker_count)]
        self._events: queue.SimpleQueue[_ProgressEvent | None] = queue.SimpleQueue()
        self._is_stopped = threading.Event()
        self._free_devices: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._has_accelerator = not is_default_device_cpu()
        if self._has_accelerator:
            default = get_default_device()
            for device in ([default] if default else jax.local_devices()) * _THREADS_PER_DEVICE:
                self._free_devices.put(device)
        self.killed_jobs: list[_Job] = []

    def run_jobs(self) -> Iterator[_ProgressEvent]:
        with threads.create_pool("worker", len(self._workers)) as pool:
            try:
                futures = [pool.submit(self._run_worker_thread, worker) for worker in self._workers]
                for future in futures:
                    future.add_done_callback(lambda _: self._events.put(None))
                for _ in futures:
                    yield from iter(self._events.get, None)
                    for future in futures:
                        if future.done():
                            future.result()
            finally:
                self._is_stopped.set()
                for worker in self._workers:
                    worker.kill_process()

    def _run_worker_thread(self, worker: Worker) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(worker.join_process)
            stack.callback(worker.kill_process)
            if not self._has_accelerator:
                self._run_queued_jobs(worker, None)
                return
            local = stack.enter_context(contextlib.closing(self._create_processor()))
            self._run_queued_jobs(worker, local)
            self._events.put(_ProgressEvent(0, local.flush_outcomes()))

    def _run_queued_jobs(self, worker: Worker, local: Processor | None) -> None:
        """Run jobs until none is queued, and none has results that only `worker` holds."""
        unsaved: dict[str, Task] = {}
        idle_death_count = 0
        while (self._jobs or unsaved) and not self._is_stopped.is_set():
            job = None
            try:
                worker.start_process()
                with contextlib.suppress(IndexError):
                    job = self._jobs.popleft()
                if job and local:
                    self._events.put(self._run_on_accelerator(worker, local, job))
                    continue
                if job:
                    batches = worker.call_method("run_all_stages", job.tasks)
                    unsaved |= {task.name: task for task in job.tasks}
                else:
                    batches = [worker.call_method("flush_outcomes")]
            except WorkerDiedError as error:
                idle_death_count += job is None
                if idle_death_count > _MAX_DEATHS_WITHOUT_JOB:
                    raise OSError(f"{error}, while starting or saving its results") from None
                self._requeue_tasks(job, [*unsaved.values()], error)
                unsaved.clear()
                continue
            outcomes = list(itertools.chain.from_iterable(batches))
            for outcome in outcomes:
                del unsaved[outcome.name]
            self._events.put(_ProgressEvent(len(job.tasks) if job else 0, outcomes))

    def _run_on_accelerator(self, worker: Worker, local: Processor, job: _Job) -> _ProgressEvent:
        results = worker.call_method("run_host_stages", job.tasks)
        if remaining := job.tasks[len(results) :]:
            self._jobs.appendleft(_Job(remaining))
        device = self._free_devices.get()
        try:
            with jax.default_device(device):
                batches = list(local.run_device_stages(results))
        finally:
            self._free_devices.put(device)
        return _ProgressEvent(len(results), list(itertools.chain.from_iterable(batches)))

    def _requeue_tasks(self, job: _Job | None, unsaved: list[Task], error: WorkerDiedError) -> None:
        if unsaved:
            self._events.put(_ProgressEvent(-len(unsaved), []))
            self._jobs.appendleft(_Job(unsaved))
        if not job:
            return
        if not job.is_retry:
            self._jobs.extendleft(_Job([task], is_retry=True) for task in reversed(job.tasks))
        elif error.was_killed and len(self._workers) > 1:
            self.killed_jobs.append(job)
        else:
            self._events.put(_ProgressEvent(1, [Crash(job.tasks[0], str(error))]))


def _partition_cores(worker_count: int) -> list[list[int]]:
    """Give each worker its own cores, if they suffice: XLA's threads are much slower unpinned."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if len(cores) < worker_count:
        return [[]] * worker_count
    return [cores[index::worker_count] for index in range(worker_count)]
