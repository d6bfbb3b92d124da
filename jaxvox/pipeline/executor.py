"""Planning a run: which sources must be read, how long each may take, and the size of shards."""

import collections
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jaxvox.formats.registry import is_mesh
from jaxvox.options import RunOptions
from jaxvox.pipeline.ingest import FailedShape, SourceProcessor, SourceTask, StoredShape
from jaxvox.pipeline.revisions import is_outdated
from jaxvox.pipeline.sources import Source
from jaxvox.pipeline.stamps import compute_stamp, read_file_status
from jaxvox.runtime.scheduler import Crash, run_tasks
from jaxvox.store import records
from jaxvox.store.entries import Entry, Skipped
from jaxvox.store.settings import Settings
from jaxvox.store.update import Update

_SHARD_BYTES = 2**26
_MIN_SHAPES_PER_FIELD_SHARD, _MAX_SHAPES_PER_SHARD = 8, 1024


class ProcessingResults(NamedTuple):
    made: list[Entry]
    unchanged: list[Entry]
    failed: list[Skipped]
    misread: list[str]  # The names in `failed` whose stored shapes are known to be wrong.


def get_default_shard_size(tables: Mapping[str, records.Table]) -> int:
    minimum = _MIN_SHAPES_PER_FIELD_SHARD if "surface" in tables else 1
    row_bytes = sum(table.dtype.itemsize for table in tables.values())
    return min(max(_SHARD_BYTES // row_bytes, minimum), _MAX_SHAPES_PER_SHARD)


def process_sources(
    sources: Sequence[Source],
    update: Update,
    options: RunOptions,
    shard_size: int,
    on_progress: Callable[[int], None],
) -> ProcessingResults:
    """Store the shapes of `sources` that `update` cannot reuse, in shards of `shard_size`."""
    settings, results, tasks = update.writer.settings, ProcessingResults([], [], [], []), []
    now = time.time_ns()
    read_status = functools.lru_cache(functools.partial(read_file_status, read_time_ns=now))
    for source in sources:
        status, stored = read_status(source.path), update.reusable.get(source.name)
        if (
            stored
            and stored.stamp
            and stored.stamp == compute_stamp(source, status, stored.links, now)
            and not (options.repair or is_outdated(stored, settings))
        ):
            is_moved = stored.file != source.file
            results.unchanged.append(stored._replace(file=source.file) if is_moved else stored)
        else:
            tasks.append(SourceTask(source, status, stored))
    skipped_count = len(results.unchanged)
    outcomes = run_tasks(
        functools.partial(SourceProcessor, update.writer, shard_size, len(tasks), options.repair),
        tasks,
        _estimate_seconds(tasks, settings),
        options.workers,
        settings.estimate_worker_bytes(),
        lambda done_count: on_progress(skipped_count + done_count),
    )
    for outcome in outcomes:
        match outcome:
            case StoredShape(entry, is_new):
                (results.made if is_new else results.unchanged).append(entry)
            case Crash(task, cause):
                results.failed.append(Skipped(task.name, task.source.file, cause))
            case FailedShape(skipped, was_misread):
                results.failed.append(skipped)
                if was_misread:
                    results.misread.append(skipped.name)
    return results


def _estimate_seconds(tasks: Sequence[SourceTask], settings: Settings) -> list[float]:
    """Rough times on one core, which only decide the sizes of jobs and the number of workers."""
    point_count = 0 if settings.grids_only else sum(settings.recipe.budgets.values())
    field_seconds = 0.6 if settings.field and not settings.grids_only else 0
    shape_seconds = 3e-4 + 3e-8 * point_count + field_seconds
    mesh_seconds = 0.3 if settings.field else 0.08
    item_counts = collections.Counter(task.source.file for task in tasks)

    def estimate_task_seconds(source: Source, size: int) -> float:
        if source.item is not None:
            return shape_seconds + 1e-9 * size / item_counts[source.file]
        return shape_seconds + 2e-8 * size + (mesh_seconds if is_mesh(source.path) else 1e-3)

    return [estimate_task_seconds(source, status.size) for source, status, _ in tasks]
