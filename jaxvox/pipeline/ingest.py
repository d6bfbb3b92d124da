"""Taking sources to saved shards: reading, comparing with the store, the stages, and encoding."""

import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from jaxvox.errors import ReadError, UsageError
from jaxvox.formats.reading import (
    LoadedSource,
    guard_file_read,
    load_source,
    translate_parse_errors,
)
from jaxvox.pipeline.revisions import REVISION, is_outdated
from jaxvox.pipeline.solidify import MAX_SHAPES_PER_CALL
from jaxvox.pipeline.sources import Source
from jaxvox.pipeline.stacks import StackReader
from jaxvox.pipeline.stages import HostShape, build_geometry, sample_shapes
from jaxvox.pipeline.stamps import FileStatus, compute_stamp
from jaxvox.runtime import memory, threads
from jaxvox.runtime.platform import is_default_device_cpu
from jaxvox.store import records
from jaxvox.store.entries import Entry, Skipped
from jaxvox.store.shards import RowAddress, ShardReader
from jaxvox.store.writer import ShardWriter

# Slow inputs are saved at this interval, so that an interruption loses little.
_SHARD_INTERVAL_SECONDS = 60
# Keyed by `is_default_device_cpu()`. The stages need about one byte per voxel.
_BATCH_BYTES = {True: 2**26, False: 2**30}


class SourceTask(NamedTuple):
    source: Source
    status: FileStatus  # From before it is read.
    stored: Entry | None

    @property
    def name(self) -> str:
        return self.source.name


class StoredShape(NamedTuple):
    entry: Entry
    is_new: bool  # Otherwise only its file's path or status has changed.

    @property
    def name(self) -> str:
        return self.entry.name


class FailedShape(NamedTuple):
    skipped: Skipped
    was_misread: bool  # An earlier revision stored a shape for these same bytes.

    @staticmethod
    def from_error(source: Source | Entry, cause: object, was_misread: bool) -> "FailedShape":
        skipped = Skipped(source.name, source.file, str(cause))
        return FailedShape(skipped, was_misread and skipped.cause != memory.OUT_OF_MEMORY)

    @property
    def name(self) -> str:
        return self.skipped.name


class _PendingShape(NamedTuple):
    shape: HostShape
    entry: Entry  # Without the results of the device stages.
    was_misread: bool


type Outcome = StoredShape | FailedShape


class SourceProcessor:
    """A `scheduler.Processor` for `SourceTask`. A shard is saved while the next one is filled.

    Args:
        max_batch_size: The size that programs are compiled for, if memory allows.
        repair: Whether to read a stored shape before it is reused.
    """

    def __init__(
        self, writer: ShardWriter, shard_size: int, max_batch_size: int, repair: bool
    ) -> None:
        self._writer, self._settings = writer, writer.settings
        self._shard_size = shard_size
        self._max_batch_size = min(max_batch_size, shard_size, MAX_SHAPES_PER_CALL)
        self._shards = ShardReader(writer.tables) if repair else None
        self._resources = resources = contextlib.ExitStack()
        self._stacks = resources.enter_context(contextlib.closing(StackReader(writer.settings)))
        self._write_thread = resources.enter_context(threads.create_pool("write", 1, drain=True))
        self._pending_write: Future[list[Entry]] | None = None
        self._buffer: list[tuple[Entry, records.Row]] = []
        self._deadline = time.monotonic() + _SHARD_INTERVAL_SECONDS

    def close(self) -> None:
        self._resources.close()

    def run_host_stages(self, tasks: Sequence[SourceTask]) -> Iterator[_PendingShape | Outcome]:
        next_items = [task.source.item for task in tasks[1:]]
        for task, next_item in itertools.zip_longest(tasks, next_items):
            yield self._build_shape(task, read_ahead=task.source.item == (next_item or 0) - 1)

    def _build_shape(self, task: SourceTask, read_ahead: bool) -> _PendingShape | Outcome:
        """Read and hash a source, and decode it unless the store has a valid shape for it."""
        (source, status, stored), was_misread = task, False
        try:
            read_time_ns = time.time_ns()
            loaded = self._load_source(source, read_ahead)
            links, sha256 = loaded.links, loaded.sha256()
            stamp = "" if links is None else compute_stamp(source, status, links, read_time_ns)
            links = list(links or ())
            if stored and stored.sha256 == sha256:
                was_misread = is_outdated(stored, self._settings)
                if not was_misread and not self._is_corrupt(stored):
                    entry = stored._replace(file=source.file, size=status.size)
                    return StoredShape(entry._replace(stamp=stamp, links=links), is_new=False)
            with translate_parse_errors():
                content, kind = loaded.decode()
            del loaded  # The file's bytes.
            with memory.translate_memory_errors():
                shape = build_geometry(source.name, content, kind, self._settings)
        except (ReadError, UsageError) as error:
            return FailedShape.from_error(source, error, was_misread)
        entry = Entry(
            *(source.name, source.file, status.size, sha256, kind, shape.source_resolution),
            empty=False,
            revision=REVISION,
            stamp=stamp,
            links=links,
            face_count=len(shape.exterior.faces) if shape.exterior else 0,
            **shape.diagnostics._asdict(),
        )
        return _PendingShape(shape, entry, was_misread)

    def _load_source(self, source: Source, read_ahead: bool) -> LoadedSource:
        if source.item is not None:
            return self._stacks.load_item(source.path, source.item, read_ahead=read_ahead)
        with guard_file_read(source.path):
            return load_source(source.path, self._settings.recipe.ndim, self._settings.read)

    def _is_corrupt(self, entry: Entry) -> bool:
        address = RowAddress.from_entry(self._writer.storage, entry)
        return bool(self._shards and self._shards.find_corruption(address))

    def run_device_stages(
        self, results: Iterable[_PendingShape | Outcome]
    ) -> Iterator[list[Outcome]]:
        batch: list[_PendingShape] = []
        capacity, batch_size = _BATCH_BYTES[is_default_device_cpu()], self._max_batch_size
        for result in results:
            if not isinstance(result, _PendingShape):
                yield [result]
                continue
            batch.append(result)
            batch_size = min(batch_size, capacity // result.shape.estimate_bytes(self._settings))
            del result  # Otherwise it outlives its batch while the next source is decoded.
            if len(batch) >= batch_size:
                yield from self._process_batch(batch, max(batch_size, 1))
                batch, batch_size = [], self._max_batch_size
        if batch:
            yield from self._process_batch(batch, batch_size)

    def _process_batch(self, batch: list[_PendingShape], size: int) -> Iterator[list[Outcome]]:
        """If a stage fails, each shape is retried alone, so that one bad shape fails no other."""
        try:
            with memory.translate_memory_errors():
                encoded = self._encode_batch(batch, size)
        except (ReadError, UsageError) as error:
            if len(batch) == 1:
                yield [FailedShape.from_error(batch[0].entry, error, batch[0].was_misread)]
                return
            encoded = []
        for shape in () if encoded else batch:
            yield from self._process_batch([shape], size)
        for entry_and_row in encoded:
            self._buffer.append(entry_and_row)
            is_due = len(self._buffer) == self._shard_size or time.monotonic() > self._deadline
            yield self._start_shard_write() if is_due else []

    def _encode_batch(
        self, shapes: Sequence[_PendingShape], size: int
    ) -> list[tuple[Entry, records.Row]]:
        batch = sample_shapes([pending.shape for pending in shapes], self._settings, size)
        names = [pending.entry.name for pending in shapes]
        rows = records.encode_shapes(names, batch.arrays, batch.levels, self._writer.tables)
        strategies = [samples.strategy.tolist() for samples in batch.levels.values()]
        encoded = []
        for index, (row, digests) in enumerate(rows):
            entry = shapes[index].entry._replace(
                empty=not batch.arrays[index].encoder.words.any(),
                hollow=shapes[index].entry.hollow or batch.is_hollow[index],
                strategies="".join(str(level[index]) for level in strategies),
                digests=digests,
            )
            encoded.append((entry, row))
        return encoded

    def _start_shard_write(self) -> list[Outcome]:
        """Wait for the previous shard and return its outcomes. Then start to save the buffer."""
        saved = self._pending_write.result() if self._pending_write else []
        self._pending_write = None
        if self._buffer:
            entries, rows = zip(*self._buffer, strict=True)
            self._pending_write = self._write_thread.submit(self._writer.add_shard, entries, rows)
        self._buffer, self._deadline = [], time.monotonic() + _SHARD_INTERVAL_SECONDS
        return [StoredShape(entry, is_new=True) for entry in saved]

    def flush_outcomes(self) -> list[Outcome]:
        return [*self._start_shard_write(), *self._start_shard_write()]
