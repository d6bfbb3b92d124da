"""Writing each shape's files in a trainer's layout, in worker processes, so that it can resume."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from isal.isal_zlib import crc32

from jaxvox.errors import ReadError, StoreError, UsageError
from jaxvox.exporters import deepsdf, dora, onet, sdfusion, step1x, vecset
from jaxvox.exporters.paths import ModelPath
from jaxvox.exporters.shape import ExportedShape, Files
from jaxvox.runtime import memory
from jaxvox.runtime.scheduler import Crash, run_tasks
from jaxvox.runtime.threads import map_in_parallel
from jaxvox.store.entries import Skipped
from jaxvox.store.reader import SnapshotNumbers, StoreReader
from jaxvox.store.storage import Location

# Each has `TRAINERS`, `encode_shape` and `encode_split`.
LAYOUTS = {
    "onet": onet,
    "deepsdf": deepsdf,
    "dora": dora,
    "step1x": step1x,
    "vecset": vecset,
    "sdfusion": sdfusion,
}
# In a staged export, it has a file for each finished shape, with the checksums of its files.
MARKER_DIRECTORY = ".jaxvox-finished"
_SECONDS_PER_SHAPE = 1.0


class StagedExport(NamedTuple):
    """An export that is being written."""

    root: Path
    format: str
    dataset: str


class _ShapeTask(NamedTuple):
    name: str
    file: str
    row: int
    path: ModelPath
    marker: str  # Depends on everything that determines the shape's files.


class _WrittenShape(NamedTuple):
    name: str
    checksums: dict[str, int]


def write_shapes(
    reader: StoreReader,
    staged: StagedExport,
    paths: Mapping[int, ModelPath],
    worker_count: int | None,
    on_progress: Callable[[int], object],
) -> tuple[dict[str, int], list[Skipped]]:
    """Write the shapes whose rows `paths` has. Return their files' checksums, and the failures."""
    tasks, files = [], reader.manifest.entries.get_column("file")
    for row, path in paths.items():
        name = reader.names[row]
        identity = staged.format, staged.dataset, name, path, reader.compute_fingerprint([row])
        marker = f"{MARKER_DIRECTORY}/{hashlib.sha256(ascii(identity).encode()).hexdigest()}"
        tasks.append(_ShapeTask(name, files[row], row, path, marker))
    finished = map_in_parallel(functools.partial(_verify_finished_shape, staged.root), tasks)
    checksums = {file: crc for shape in finished for file, crc in shape.items()}
    pending = [task for task, shape in zip(tasks, finished, strict=True) if not shape]
    _delete_other_files(staged.root, {*checksums, *(task.marker for task in tasks)})
    outcomes = run_tasks(
        functools.partial(_ShapeWriter, reader.locations, reader.snapshot, staged),
        pending,
        [_SECONDS_PER_SHAPE] * len(pending),
        worker_count,
        reader.settings.estimate_worker_bytes(),
        lambda done_count: on_progress(len(tasks) - len(pending) + done_count),
    )
    skipped = []
    for outcome in outcomes:
        match outcome:
            case _WrittenShape():
                checksums |= outcome.checksums
            case Crash(task, cause):
                skipped.append(Skipped(task.name, task.file, cause))
            case Skipped():
                skipped.append(outcome)
    if skipped:  # A worker may have died after some of a shape's files.
        _delete_other_files(staged.root, {*checksums, *(task.marker for task in tasks)})
    return checksums, sorted(skipped)


def write_files(root: Path, files: Files) -> dict[str, int]:
    """Return the CRC-32 of each."""
    for file, content in files.items():
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).write_bytes(content)
    return {file: crc32(content) for file, content in files.items()}


def _verify_finished_shape(root: Path, task: _ShapeTask) -> dict[str, int]:
    """The checksums of the shape's files, or none unless an earlier run left all of them intact."""
    with contextlib.suppress(OSError, ValueError):
        checksums: dict[str, int] = json.loads((root / task.marker).read_bytes())
        if all(crc32((root / file).read_bytes()) == crc for file, crc in checksums.items()):
            return checksums
    return {}


def _delete_other_files(root: Path, kept_files: set[str]) -> None:
    for directory, _, names in root.walk(top_down=False):
        for path in (directory / name for name in names):
            if path.relative_to(root).as_posix() not in kept_files:
                path.unlink()
        if not any(directory.iterdir()):
            directory.rmdir()


class _ShapeWriter:
    """A `scheduler.Processor` for `_ShapeTask`."""

    def __init__(
        self, stores: Sequence[Location], snapshot: SnapshotNumbers, staged: StagedExport
    ) -> None:
        self._reader, self._staged = StoreReader(stores, snapshot), staged
        if self._reader.snapshot != snapshot:
            raise StoreError(f"{self._reader.label} changed during the export. Run it again.")

    def run_host_stages(self, tasks: Sequence[_ShapeTask]) -> Iterator[Any]:
        reader, (_, format, dataset) = self._reader, self._staged
        for task in tasks:
            if reader.manifest.entries.get_column("empty")[task.row]:
                yield task, None
                continue
            key = reader.derive_keys([task.row], [0])[0] ^ crc32(format.encode())
            surface, transforms = reader.read_surface(task.row), reader.read_transforms([task.row])
            yield task, ExportedShape(dataset, task.path, key, surface, transforms[0])

    def run_device_stages(self, results: Iterable[Any]) -> Iterator[list[_WrittenShape | Skipped]]:
        for task, shape in results:
            try:
                if shape is None:
                    raise ReadError("the shape is empty, so it has no surface")
                with memory.translate_memory_errors():
                    files = LAYOUTS[self._staged.format].encode_shape(shape)
            except (ReadError, UsageError) as error:
                yield [Skipped(task.name, task.file, str(error))]
                continue
            checksums = write_files(self._staged.root, files)
            write_files(self._staged.root, {task.marker: json.dumps(checksums).encode()})
            yield [_WrittenShape(task.name, checksums)]

    def flush_outcomes(self) -> list[Any]:
        return []  # Each shape is saved as it is processed.

    def close(self) -> None:
        del self._reader
