"""Exporting a store to the layout of another trainer."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from jaxvox.errors import UsageError
from jaxvox.exporters.directories import export_directory
from jaxvox.filesystem import is_hdf5, to_local_path
from jaxvox.names import describe_unmatched_names, load_name_list, match_names
from jaxvox.options import EXPORT_FORMATS, ExportFormat, Progress, RunOptions, StrPath
from jaxvox.pipeline.export_hdf5 import export_hdf5
from jaxvox.pipeline.report import Report
from jaxvox.pipeline.revisions import is_outdated
from jaxvox.pipeline.sources import create_unmatched_records
from jaxvox.sampling.recipe import Recipe
from jaxvox.store.entries import Skipped
from jaxvox.store.reader import StoreReader
from jaxvox.store.storage import Location, parse_locations
from jaxvox.validation import check_choice


def export(
    store: StrPath | Iterable[StrPath],
    output: StrPath,
    *,
    format: ExportFormat | None = None,
    recipe: str | Recipe | None = None,
    names: StrPath | Iterable[str] | None = None,
    overwrite: bool = False,
    prune: bool = False,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Atomically write a store in the layout of another trainer, or as an Orbax checkpoint.

    Args:
        store: As the `path` of a `Dataset`, so it may be a URL or several stores.
        output: A .h5 or .hdf5 file for IM-NET's layout, with a .txt of names; else a directory.
        format: For a directory. "orbax" copies the samples. "onet", "deepsdf", "dora", "step1x",
            "vecset" and "sdfusion" sample new points, in that trainer's frame and counts, from a
            store that was made with a field. These resume after an interruption.
        recipe: For HDF5; required unless the store uses one of the IM-NET authors' recipes. The
            store's own recipe copies its samples. Any other solidifies and resamples its grids.
        names: Export only the shapes in this list, or list file. Unmatched lines are skipped.
        overwrite: Replace an output that jaxvox wrote with other settings.
        prune: Replace an output that has shapes which the new one lacks.
        workers: As for `precompute`, for the formats that sample new points.
        progress: For a directory, called with (completed shape count, total shape count).

    Returns:
        A `Report`.

    >>> report = jaxvox.precompute("examples/data", "out/store", resolutions=[16])
    >>> jaxvox.export("out/store", "out/two.h5", recipe="paper", names=["chair", "ring"]).names
    ['chair', 'ring']
    """
    stores, output = parse_locations(store), to_local_path(output).absolute()
    if format is not None:
        check_choice("format", format, EXPORT_FORMATS)
    if is_hdf5(output) == (is_directory := format not in (None, "hdf5")):
        raise UsageError(
            "output must end in .h5 or .hdf5, or else be a directory with --format "
            f"{', '.join(EXPORT_FORMATS[1:])}. Got output={output}, format={format}"
        )
    if is_directory and recipe is not None:
        raise UsageError(f"--recipe applies only to HDF5. Format {format} has fixed sample counts.")
    reader = StoreReader(stores)
    options = RunOptions(overwrite=overwrite, prune=prune, workers=workers)
    rows, unmatched = _select_rows(reader, names)

    def report_progress(done_count: int) -> None:
        if progress:
            progress(done_count, len(rows))

    if is_directory:
        output, dataset = output.resolve(), _get_dataset_name(stores)
        result = export_directory(
            reader, dataset, output, rows, str(format), options, report_progress
        )
        report = Report(output, reader.recipe, made=len(result.names), **result._asdict())
    else:
        report = export_hdf5(reader, output, rows, recipe, options)
    entries = (reader.manifest.entries[row] for row in rows)
    outdated = [entry.name for entry in entries if is_outdated(entry, reader.settings)]
    return dataclasses.replace(report, skipped=report.skipped + unmatched, outdated=outdated)


def _get_dataset_name(stores: Sequence[Location]) -> str:
    """The name of the one store, or of the directory that holds all of them."""
    paths = [path.resolve() if isinstance(path, Path) else Path("/", path) for path in stores]
    return Path(os.path.commonpath(paths)).name or "dataset"


def _select_rows(
    reader: StoreReader, names: StrPath | Iterable[str] | None
) -> tuple[list[int], list[Skipped]]:
    """The rows that match `names`, in store order, and the lines that match no shape."""
    if not reader.names:
        raise UsageError(f"{reader.label} has no shapes, as a partition of a few shapes can")
    if names is None:
        return list(range(len(reader.names))), []
    matched, unmatched = match_names(load_name_list(names), reader.names)
    if not (selected := set(matched)):
        raise UsageError(describe_unmatched_names(unmatched, reader.names))
    rows = [row for row, name in enumerate(reader.names) if name in selected]
    return rows, create_unmatched_records(unmatched)
