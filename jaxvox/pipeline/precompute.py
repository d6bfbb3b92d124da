"""Processing source files into a store, or into IM-NET's HDF5 layout."""

import contextlib
import dataclasses
import inspect
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxvox.errors import ReadError, UsageError
from jaxvox.exporters import hdf5
from jaxvox.filesystem import acquire_sibling_lock, is_hdf5, to_local_path
from jaxvox.formats.registry import get_suffixes
from jaxvox.names import load_name_list
from jaxvox.options import (
    OPTIONS,
    Progress,
    ReadOptions,
    RunOptions,
    StrPath,
    expand_signature,
    filter_options,
)
from jaxvox.pipeline.export_hdf5 import count_outdated_shapes, write_hdf5
from jaxvox.pipeline.report import Report, format_suffix_counts
from jaxvox.pipeline.sources import SourceListing, find_sources, select_partition, select_sources
from jaxvox.pipeline.update_store import UpdateRequest, check_dropped_shapes, update_store
from jaxvox.runtime.distributed import Hosts, propagate_host_errors
from jaxvox.sampling.recipe import Recipe, resolve_recipe
from jaxvox.store import records, update
from jaxvox.store.entries import Skipped
from jaxvox.store.layout import MANIFEST_KEY
from jaxvox.store.manifest import read_valid_manifest
from jaxvox.store.reader import StoreReader
from jaxvox.store.schema import UNMATCHED
from jaxvox.store.settings import Settings
from jaxvox.store.storage import Location, Storage, parse_location
from jaxvox.store.writer import check_location


def precompute(
    inputs: StrPath | Iterable[StrPath],
    output: StrPath,
    *,
    recipe: str | Recipe | None = None,
    resolutions: Iterable[int] | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Sample every shape under `inputs` with `shape_key(seed, name)`, and store the results.

    A rerun processes only the shapes that are missing or have changed. Unreadable files are
    skipped and reported. Under `jax.distributed`, call it in every process: they divide the files.

    Args:
        inputs: Local files and directories.
        output: A store's directory or s3:// or gs:// URL, or a .h5 or .hdf5 file for IM-NET.
        recipe: A preset name or a `Recipe`. Defaults to "paper" for a store; required for HDF5.
        resolutions: Which of the recipe's levels to sample.
        progress: Called with (completed shape count, total shape count) for this process.
        **options: The command's options.

    Raises:
        UsageError: If an argument is invalid, or a shape exists in several file variants.
        ReadError: If no shape could be read.
        StoreError: If the output is in use, has other settings, or would lose shapes.

    Returns:
        A `Report`.

    >>> report = jaxvox.precompute("examples/data", "out/store", resolutions=[16])
    >>> report.names[:3]
    ['blobs', 'boulder', 'chair']
    """
    # Connect the hosts first, so that every error reaches them and a slow search blocks none.
    with propagate_host_errors() as hosts, contextlib.ExitStack() as locks:
        check_location(output := parse_location(output))
        resolved = resolve_recipe("paper" if recipe is None else recipe, resolutions)
        settings, run_options = _partition_options(resolved, options)
        if is_hdf5(output):
            if recipe is None:
                raise UsageError(f"HDF5 output has no default recipe. {hdf5.RECIPE_HINT}")
            if settings.grids_only or settings.field or run_options.partition or hosts.count > 1:
                raise UsageError(
                    "--grids-only, --field, --partition and --distributed require a store. Export "
                    "it afterwards."
                )
        inputs = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
        listing = _list_sources([*map(to_local_path, inputs)], output, settings, run_options, hosts)
        request = UpdateRequest(listing, settings, run_options, hosts, progress)
        if is_hdf5(output):
            return _precompute_hdf5(Path(output), request)
        storage = Storage(output)
        if hosts.index == 0:
            locks.enter_context(update.lock_store(storage))
        hosts.gather_values(None)
        return update_store(storage, request, records.create_tables(settings))


# List each option in the signature and the docstring, for `help` and editors.
expand_signature(
    precompute, {name: (inspect.Parameter.empty, o.default) for name, o in OPTIONS.items()}
)
_OPTION_DOCS = "".join(f"\n    {name}: {option.help}" for name, option in OPTIONS.items())
precompute.__doc__ = (inspect.getdoc(precompute) or "").replace(
    "\n    **options: The command's options.", _OPTION_DOCS
)


def _list_sources(
    paths: list[Path], output: Location, settings: Settings, options: RunOptions, hosts: Hosts
) -> SourceListing:
    if not paths:
        raise UsageError("inputs is empty, but must have at least one file or directory")
    ndim, globs = settings.recipe.ndim, options.patterns
    lines = None if options.names is None else load_name_list(options.names)
    excluded = output if isinstance(output, Path) else None
    listing = find_sources(paths, ndim, settings.read, globs, excluded, hosts.raise_if_failed)
    if not listing.sources and not listing.listing_errors:
        raise ReadError(
            f"there are no shapes in {', '.join(map(str, paths))}"
            + (f" that match {' or '.join(globs)}" if globs else "")
            + (f", only {format_suffix_counts(listing.ignored)}" if listing.ignored else "")
            + f". Supported suffixes are {' '.join(get_suffixes(ndim))}"
            + ("; images need --recipe pixels." if ndim == 3 else ".")
        )
    listing = listing if lines is None else select_sources(listing, lines)
    return select_partition(listing, *options.parse_partition())


def _precompute_hdf5(output: Path, request: UpdateRequest) -> Report:
    """Write `output` through a hidden staging store, so that an interrupted run can resume."""
    staging, settings = output.with_name(f".{output.name}.jaxvox-store"), request.settings
    source_names = [source.name for source in request.listing.sources]

    def check_output(names: list[str], failed: list[Skipped]) -> set[str]:
        old_names = hdf5.check_output_replaceable(output, settings, names, request.options)
        return check_dropped_shapes(output, old_names, names, failed, request)

    with acquire_sibling_lock(output):
        # Fail early, except when resuming: the interrupted run may have replaced the .txt already.
        if not staging.exists():
            check_output(source_names, [])
        tables = records.create_tables(settings)
        if settings.grid_resolution not in settings.recipe.budgets:
            del tables["grid"]  # The HDF5 file omits it, and at 256³ it is most of the work.
        staged = read_valid_manifest(Storage(staging), MANIFEST_KEY)
        if staged and (staged.settings, staged.tables) != (settings, tables):
            check_output(source_names, [])
            shutil.rmtree(staging)  # It belongs to a run with other settings.
        staged_options = dataclasses.replace(request.options, prune=True)
        report = update_store(Storage(staging), request._replace(options=staged_options), tables)
        pruned = check_output(report.names, [s for s in report.skipped if s.cause != UNMATCHED])
        reader = StoreReader([staging])
        remade = count_outdated_shapes(output, reader.manifest.entries, settings)
        write_hdf5(reader, output, settings, range(len(report.names)))
        shutil.rmtree(staging)
    return dataclasses.replace(report, output=output, pruned=len(pruned), remade=remade)


def _partition_options(recipe: Recipe, options: Mapping[str, Any]) -> tuple[Settings, RunOptions]:
    """Pass each keyword of `precompute` to the dataclass that declares it."""
    if unknown := options.keys() - OPTIONS.keys():
        raise TypeError(f"there is no option {min(unknown)!r}, only: {', '.join(OPTIONS)}")
    read = ReadOptions(**filter_options(ReadOptions, options))
    settings = Settings(recipe, read=read, **filter_options(Settings, options))
    return settings, RunOptions(**filter_options(RunOptions, options))
