"""Updating a store: which shapes to process, which to retain and which may be dropped."""

import dataclasses
import hashlib
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from jaxvox.errors import ReadError, StoreError
from jaxvox.names import get_sort_key
from jaxvox.options import Progress, RunOptions
from jaxvox.pipeline.executor import ProcessingResults, get_default_shard_size, process_sources
from jaxvox.pipeline.report import Report
from jaxvox.pipeline.revisions import is_outdated
from jaxvox.pipeline.sources import SourceListing
from jaxvox.runtime.distributed import Hosts
from jaxvox.store.entries import Entry, EntryTable, Skipped
from jaxvox.store.manifest import Manifest
from jaxvox.store.pruning import check_shape_removal, format_causes
from jaxvox.store.records import Table
from jaxvox.store.settings import Settings
from jaxvox.store.storage import Location, Storage
from jaxvox.store.update import Update


class UpdateRequest(NamedTuple):
    listing: SourceListing
    settings: Settings
    options: RunOptions
    hosts: Hosts
    progress: Progress | None


def update_store(storage: Storage, request: UpdateRequest, tables: dict[str, Table]) -> Report:
    """Update the store in `storage` from the sources. Process 0 must be within `lock_store`."""
    listing, settings, options, hosts, _ = request
    update = Update(storage, settings, tables, options.overwrite)
    root, committed = storage.location, update.committed
    _check_host_consistency(request, update.reusable.values())
    unreachable = _find_unreachable_entries(committed.values(), listing)
    listed = {name for source in listing.sources for name in (source.name, source.numbered_name)}
    missing = committed.keys() - listed - {entry.name for entry in unreachable}
    # A rebuild cannot retain the old records of unreachable shapes.
    check_shape_removal(root, missing, unreachable if update.is_rebuild else [], options)

    if hosts.index == 0:
        update.mark_new_store()
    shard_size = options.shard_size or get_default_shard_size(tables)
    results = _process_on_all_hosts(update, request, shard_size)
    failed, misread = [*unreachable, *results.failed], set(results.misread)
    retained = [
        entry
        for entry in failed
        if entry.name in committed
        and entry.name not in misread
        and not update.is_rebuild
        and not update.find_corruption(committed[entry.name])
    ]
    entries = [*results.made, *results.unchanged, *(committed[entry.name] for entry in retained)]
    skipped = _sort_skipped_entries(
        {*failed, *listing.listing_errors, *listing.unmatched} - {*retained}
    )
    dropped = check_dropped_shapes(root, committed, (e.name for e in entries), failed, request)
    if not entries and (listing.sources or not options.partition):
        message = f"none of the {len(skipped):,} input(s) could be read:"
        raise ReadError(message, *format_causes(skipped))

    entries.sort(key=lambda entry: get_sort_key(entry.name))
    kept = _sort_skipped_entries(retained)
    # Other processes may still be checking shards that the commit removes.
    hosts.gather_values(None)
    if hosts.index == 0:
        update.commit_entries(entries, skipped, kept, shard_size)
    hosts.gather_values(None)
    outdated = {name for name, entry in committed.items() if is_outdated(entry, settings)}
    table = EntryTable.from_entries(entries)
    manifest = Manifest(settings, tables, table, skipped=skipped, kept=kept)
    return dataclasses.replace(
        Report.from_manifest(root, manifest),
        made=len(results.made),
        remade=sum(entry.name in outdated for entry in results.made),
        unchanged=len(results.unchanged),
        pruned=len(dropped),
        ignored=dict(listing.ignored.most_common()),
    )


def _process_on_all_hosts(
    update: Update, request: UpdateRequest, shard_size: int
) -> ProcessingResults:
    """Store this process's partition of the sources, and gather the results of all processes."""
    listing, _, options, hosts, progress = request
    partition = listing.sources[hosts.index :: hosts.count]

    def report_progress(done_count: int) -> None:
        hosts.raise_if_failed()
        if progress:
            progress(done_count, len(partition))

    local = process_sources(partition, update, options, shard_size, report_progress)
    if hosts.count == 1:
        return local
    results = ProcessingResults([], [], [], [])
    for made, unchanged, failed, misread in hosts.gather_values(local):  # Tuples arrive as lists.
        results.made.extend(map(Entry._make, made))
        results.unchanged.extend(map(Entry._make, unchanged))
        results.failed.extend(map(Skipped._make, failed))
        results.misread.extend(misread)
    return results


def check_dropped_shapes(
    output: Location,
    old_names: Iterable[str],
    new_names: Iterable[str],
    failed: Sequence[Skipped],
    request: UpdateRequest,
) -> set[str]:
    """Return the old names that match no new name or stack item. Without --prune, raise if any."""
    sources, remaining = request.listing.sources, set(new_names)
    remaining |= {source.numbered_name for source in sources if source.name in remaining}
    dropped = set(old_names) - remaining
    errors = {entry.name: entry for entry in (*failed, *request.listing.listing_errors)}
    errors |= {s.numbered_name: errors[s.name] for s in sources if s.name in errors}
    unreadable = []
    for name in dropped:
        # The error may belong to the shape, to its stack, or to a parent directory.
        keys = (name, get_sort_key(name)[0], *map(str, PurePosixPath(name).parents))
        if error := next((errors[key] for key in keys if key in errors), None):
            unreadable.append(error._replace(name=name))
    check_shape_removal(output, dropped, _sort_skipped_entries(unreadable), request.options)
    return dropped


def _sort_skipped_entries(skipped: Iterable[Skipped]) -> list[Skipped]:
    return sorted(skipped, key=lambda entry: (get_sort_key(entry.name), entry))


def _check_host_consistency(request: UpdateRequest, stored: Iterable[Entry]) -> None:
    listing, settings, options, hosts, _ = request
    if hosts.count > 1:
        names = [source.name for source in listing.sources]
        state = names, settings, options.prune, options.overwrite, list(stored)
        if len(set(hosts.gather_values(hashlib.sha256(ascii(state).encode()).hexdigest()))) > 1:
            raise StoreError(
                "the processes see different inputs, settings or outputs. Give each the same "
                "command, and paths on a shared file system."
            )


def _find_unreachable_entries(stored: Iterable[Entry], listing: SourceListing) -> list[Skipped]:
    """The stored shapes from stacks and directories that can no longer be listed."""
    causes = {entry.file: entry.cause for entry in listing.listing_errors}
    listed = {source.name for source in listing.sources}
    return [
        Skipped(entry.name, entry.file, causes[file])
        for entry in stored
        if causes and entry.name not in listed
        for file in (entry.file, *map(str, PurePosixPath(entry.file).parents))
        if file in causes
    ]
