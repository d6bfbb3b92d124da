"""Atomic export of a store to a directory: another trainer's layout, or an Orbax checkpoint."""

import json
import shutil
import stat
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from isal.isal_zlib import crc32

from jaxvox.errors import ReadError, StoreError
from jaxvox.exporters import paths
from jaxvox.exporters.layouts import (
    LAYOUTS,
    MARKER_DIRECTORY,
    StagedExport,
    write_files,
    write_shapes,
)
from jaxvox.filesystem import acquire_sibling_lock, fsync_path, get_temporary_path
from jaxvox.names import get_sort_key
from jaxvox.options import RunOptions
from jaxvox.runtime.threads import map_in_parallel
from jaxvox.store.entries import Skipped
from jaxvox.store.pruning import check_shape_removal
from jaxvox.store.reader import StoreReader
from jaxvox.store.settings import Settings

_RECORD_FILE = ".jaxvox-export.json"


class DirectoryExport(NamedTuple):
    """The result of an export. `Report` documents the attributes."""

    names: list[str]
    skipped: list[Skipped]
    pruned: int
    empty_splits: dict[str, list[str]]


def export_directory(
    reader: StoreReader,
    dataset: str,
    output: Path,
    rows: Sequence[int],
    format: str,
    options: RunOptions,
    on_progress: Callable[[int], object],
) -> DirectoryExport:
    """Write the shapes in `rows` to a staging directory, then rename that to `output`.

    After a failure, that directory is kept if it has finished shapes, which the next run reuses.
    """
    if format in LAYOUTS:
        reader.check_has_geometry(rows)
    staged = StagedExport(get_temporary_path(output), format, dataset)
    backup, markers = output.with_name(f".{output.name}.jaxvox-old"), staged.root / MARKER_DIRECTORY

    def clean_up_directories() -> None:
        if backup.exists() and not output.exists():  # A run stopped between its two renames.
            backup.rename(output)
        shutil.rmtree(backup, ignore_errors=True)
        if format not in LAYOUTS or not markers.exists():
            shutil.rmtree(staged.root, ignore_errors=True)

    with acquire_sibling_lock(output):
        clean_up_directories()
        names, old_files = [reader.names[row] for row in rows], _stat_files(output)
        old_names = _check_output_replaceable(
            output, old_files, format, reader.settings, options.overwrite
        )
        check_shape_removal(output, old_names - set(names), [], options)
        try:
            if format in LAYOUTS:
                result, checksums = _write_layout(
                    reader, staged, output, rows, options, on_progress
                )
            else:
                from jaxvox.exporters.checkpoint import write_checkpoint  # Orbax imports slowly.

                write_checkpoint(reader, rows, staged.root, on_progress)
                result = DirectoryExport(names, [], 0, {})
                checksums = _compute_checksums(staged.root, _stat_files(staged.root))
            check_shape_removal(
                output, (), [s for s in result.skipped if s.name in old_names], options
            )
            settings = reader.settings.to_json()
            record = {"format": format, "settings": settings, "names": result.names}
            (staged.root / _RECORD_FILE).write_text(json.dumps(record | {"crc32": checksums}))
            map_in_parallel(fsync_path, staged.root.rglob("*"))
            if changed := _stat_files(output).items() - old_files.items():
                raise paths.create_foreign_file_error(output / min(changed)[0])
            shutil.rmtree(markers, ignore_errors=True)
            if output.exists():
                output.rename(backup)
            staged.root.rename(output)
            fsync_path(output.parent)
        finally:
            clean_up_directories()
    return result._replace(pruned=len(old_names - set(result.names)))


def _write_layout(
    reader: StoreReader,
    staged: StagedExport,
    output: Path,
    rows: Sequence[int],
    options: RunOptions,
    on_progress: Callable[[int], object],
) -> tuple[DirectoryExport, dict[str, int]]:
    """Write the shapes and the lists of splits. Also return the checksum of every file."""
    model_paths = paths.assign_model_paths(reader.names)
    selected = {row: model_paths[reader.names[row]] for row in rows}
    checksums, skipped = write_shapes(reader, staged, selected, options.workers, on_progress)
    exported = {reader.names[row] for row in rows} - {entry.name for entry in skipped}
    if not (names := sorted(exported, key=get_sort_key)):
        raise ReadError(f"no shape can be exported. For {skipped[0].name!r}: {skipped[0].cause}")
    splits, empty_splits = paths.group_by_split(names, model_paths), {}
    for split, models in splits.items():
        lists = LAYOUTS[staged.format].encode_split(output, staged.dataset, split, models)
        checksums |= write_files(staged.root, lists)
        if classes := sorted(splits["all"].keys() - models.keys()):
            empty_splits[split] = classes
    return DirectoryExport(names, skipped, 0, empty_splits), checksums


class _FileStatus(NamedTuple):
    size: int
    mtime_ns: int
    is_regular: bool


def _stat_files(root: Path) -> dict[str, _FileStatus]:
    """The status of every non-directory under `root`, by relative path."""
    statuses = ((path, path.lstat()) for path in root.rglob("*"))
    return {
        path.relative_to(root).as_posix(): _FileStatus(
            status.st_size, status.st_mtime_ns, stat.S_ISREG(status.st_mode)
        )
        for path, status in statuses
        if not stat.S_ISDIR(status.st_mode) and path.name not in (_RECORD_FILE, ".DS_Store")
    }


def _compute_checksums(root: Path, files: Collection[str]) -> dict[str, int]:
    checksums = map_in_parallel(lambda file: crc32((root / file).read_bytes()), files)
    return dict(zip(files, checksums, strict=True))


def _find_modified_files(
    output: Path, files: Mapping[str, _FileStatus], record: Mapping[str, Any]
) -> set[str]:
    """The `files` that were added or edited after the export that wrote `record`."""
    expected = record.get("crc32") or record["files"]
    known = {file for file, status in files.items() if file in expected and status.is_regular}
    actual = _compute_checksums(output, known)
    if "crc32" not in record:
        # Version 0.2 recorded sizes, except for split lists, and wrote the record last.
        finished_ns = (output / _RECORD_FILE).stat().st_mtime_ns
        actual |= {
            file: files[file].size
            for file in known
            if not file.endswith((".lst", ".json")) and files[file].mtime_ns <= finished_ns
        }
    return files.keys() - {file for file in known if actual[file] == expected[file]}


def _check_output_replaceable(
    output: Path, files: Mapping[str, _FileStatus], format: str, settings: Settings, overwrite: bool
) -> set[str]:
    """Raise unless `output` is absent, empty or an unmodified export. Return its shape names."""
    if not output.exists() or (output.is_dir() and not any(output.iterdir())):
        return set()
    try:
        record = json.loads((output / _RECORD_FILE).read_bytes())
    except (OSError, ValueError):
        raise paths.create_foreign_file_error(output) from None
    if modified := _find_modified_files(output, files, record):
        raise paths.create_foreign_file_error(output / min(modified))
    if not overwrite:
        if record["format"] != format:
            raise StoreError(
                f"{output} has the format {record['format']}, not {format}. Pass --overwrite."
            )
        settings.check_stored_settings(Settings.from_json(record["settings"]), output)
    return set(record["names"])
