"""Atomic updates of a store, which can be resumed after any interruption.

Shards are never changed, only added. The commit is a conditional write of the manifest, which
fails if another run has replaced it.
"""

import collections
import contextlib
import dataclasses
import itertools
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from isal.isal_zlib import crc32

from jaxvox.errors import StoreError
from jaxvox.filesystem import LOCK_NAME, acquire_write_lock
from jaxvox.runtime.threads import map_in_parallel
from jaxvox.store import layout
from jaxvox.store.entries import Entry, EntryTable, Skipped
from jaxvox.store.garbage import delete_unused_data
from jaxvox.store.layout import MANIFEST_KEY
from jaxvox.store.manifest import (
    FORMAT_VERSION,
    Manifest,
    parse_valid_manifest,
    read_valid_manifest,
)
from jaxvox.store.records import Table, split_into_rows
from jaxvox.store.settings import Settings
from jaxvox.store.shards import RowAddress, ShardReader
from jaxvox.store.storage import Storage
from jaxvox.store.writer import ShardWriter

# A shard is rewritten once this fraction of its rows is unused.
_MAX_UNUSED_FRACTION = 0.1
# One commit merges small shards up to this fraction of a full one, which bounds its cost.
_MAX_MERGED_FRACTION = 0.25


@contextlib.contextmanager
def lock_store(storage: Storage) -> Iterator[None]:
    """Check that `storage` is empty or a jaxvox store. On a local disk, exclude other writers."""
    if not _is_store_or_empty(storage):
        raise StoreError(
            f"{storage.location} exists and is not a jaxvox store. jaxvox never replaces what it "
            "did not write: choose another output, or remove this one."
        )
    if not (root := storage.local_root):
        yield
        return
    is_new = not root.exists()
    root.mkdir(parents=True, exist_ok=True)
    with acquire_write_lock(root / LOCK_NAME, root):
        try:
            yield
        finally:
            if is_new and {path.name for path in root.iterdir()} <= {LOCK_NAME, MANIFEST_KEY}:
                shutil.rmtree(root)


def _is_store_or_empty(storage: Storage) -> bool:
    if layout.is_manifest(storage, MANIFEST_KEY):
        return True
    if not isinstance(root := storage.location, Path):
        names = storage.list_keys("")
    elif root.exists() and not root.is_dir():
        return False
    else:
        names = [path.name for path in root.glob("*")]
    # Some tools mark a bucket's directory by an empty name. A killed write leaves a lock file.
    ignored = "", LOCK_NAME, ".DS_Store", "lost+found"
    if all(name in ignored or name.endswith(".__lock") for name in names):
        return True
    snapshots = map(layout.get_snapshot_key, layout.list_snapshots(storage))
    shards = map(layout.get_shard_manifest_key, layout.list_finished_shards(storage))
    return any(layout.is_manifest(storage, key) for key in itertools.chain(snapshots, shards))


class Update:
    """One run's changes to a store. Any host or worker adds shards, and one process commits them.

    Attributes:
        is_rebuild: Whether no record of the last commit can be part of the next.
        committed: By name, the shapes of the last commit.
        reusable: By name, the shapes that are stored under this run's settings, committed or not.
    """

    def __init__(
        self, storage: Storage, settings: Settings, tables: dict[str, Table], overwrite: bool
    ) -> None:
        self._storage, self._shards = storage, ShardReader(tables)
        snapshots = layout.list_snapshots(storage)
        self._last = last = self._read_last_commit(snapshots)
        new_shards = layout.list_finished_shards(storage, last.snapshot + 1 if last else 0)
        uncommitted = list(filter(None, map_in_parallel(self._read_shard_manifest, new_shards)))
        compatible = [m for m in uncommitted if (m.settings, m.tables) == (settings, tables)]
        if not overwrite and (last or uncommitted):
            stored = last or (compatible or uncommitted)[-1]
            settings.check_stored_settings(stored.settings, storage.location)
            # A format 2 store with a field has other arrays, so all its shapes are rebuilt.
            overwrite = settings.field and stored.version < 3
            if stored.tables != tables and not overwrite:
                message = f"{storage.location} has arrays unknown to this version. Upgrade jaxvox."
                raise StoreError(message)
        self.is_rebuild = overwrite
        # A commit supersedes the shards of an abandoned run, so that they can be deleted.
        self._needs_commit = overwrite or bool(new_shards) or not self._is_manifest_valid
        reusable = [last, *compatible] if last and not overwrite else compatible
        self.reusable = {entry.name: entry for m in reusable for entry in m.entries}
        # If the store's manifest is lost, these shards may be all that remains of a commit.
        committed = [last] if last else uncommitted if overwrite else compatible
        self.committed = {entry.name: entry for m in committed for entry in m.entries}
        number = max([last.snapshot if last else 0, *snapshots]) + 1
        number = max([number, *map(layout.get_commit_number, new_shards)])
        self.writer = ShardWriter(storage, settings, tables, number)

    def _read_last_commit(self, snapshots: Sequence[int]) -> Manifest | None:
        """The store's manifest or, if that is missing or corrupt, the newest valid snapshot."""
        self._last_bytes, self._generation = self._storage.read_with_generation(MANIFEST_KEY)
        last = parse_valid_manifest(self._last_bytes, self._storage, MANIFEST_KEY)
        self._is_manifest_valid = bool(last and last.is_commit)
        if self._is_manifest_valid:
            return last
        copies = (
            read_valid_manifest(self._storage, layout.get_snapshot_key(n)) for n in snapshots[::-1]
        )
        return next(filter(None, copies), None)

    def _read_shard_manifest(self, shard: str) -> Manifest | None:
        return read_valid_manifest(self._storage, layout.get_shard_manifest_key(shard))

    def find_corruption(self, entry: Entry) -> str | None:
        return self._shards.find_corruption(RowAddress.from_entry(self._storage, entry))

    def mark_new_store(self) -> None:
        """Give a store without a commit a manifest, which says that it is unfinished."""
        if not self._last:
            entries = EntryTable.from_entries([])
            self._replace_manifest(Manifest(self.writer.settings, self.writer.tables, entries))

    def commit_entries(
        self, entries: list[Entry], skipped: list[Skipped], kept: list[Skipped], shard_size: int
    ) -> None:
        """Make `entries` the store's content. On a local disk, then delete the unused data."""
        storage, writer, latest = self._storage, self.writer, self._last
        content = entries, skipped, kept, FORMAT_VERSION
        if latest and self._is_manifest_valid:
            # Format 1 has no snapshot, and a run may have been killed before it wrote one.
            self._save_snapshot(latest.snapshot, self._last_bytes or b"")
        if (
            not latest
            or self._needs_commit
            or content != ([*self.committed.values()], latest.skipped, latest.kept, latest.version)
        ):
            table = EntryTable.from_entries(self._compact_shards(entries, shard_size))
            index, index_bytes = layout.create_id(writer.commit), table.encode_index()
            storage.write_value(layout.get_index_key(index), index_bytes)
            latest = Manifest(writer.settings, writer.tables, table, True, writer.commit)
            latest = dataclasses.replace(
                latest,
                skipped=skipped,
                kept=kept,
                time=time.time(),
                index=(index, crc32(index_bytes)),
            )
            self._save_snapshot(latest.snapshot, self._replace_manifest(latest))
        if storage.local_root:
            delete_unused_data(storage, latest)

    def _replace_manifest(self, manifest: Manifest) -> bytes:
        data = manifest.encode_json()
        self._generation = self._storage.write_value(MANIFEST_KEY, data, self._generation)
        if not self._generation:
            raise StoreError(
                f"another jaxvox run has written {self._storage.location} since this one started, "
                "so this one changed nothing. Run it again when the other has ended."
            )
        return data

    def _save_snapshot(self, number: int, data: bytes) -> None:
        # Rewriting a snapshot would detach its readers' locks.
        if self._storage.read_value(key := layout.get_snapshot_key(number)) is None:
            self._storage.write_value(key, data)

    def _compact_shards(self, entries: list[Entry], size: int) -> list[Entry]:
        """Merge partly unused and small shards into shards of `size`. Returns the new entries."""
        counts = collections.Counter(entry.shard for entry in entries)
        sizes = {entry.shard: entry.shard_size for entry in entries}
        for shard in (shard for shard in counts if not sizes[shard]):  # Formats 1 and 2.
            manifest = self._read_shard_manifest(shard)
            sizes[shard] = len(manifest.entries) if manifest else 2 * counts[shard]
        to_merge = {s for s in counts if counts[s] <= (1 - _MAX_UNUSED_FRACTION) * sizes[s]}
        by_count = sorted(counts, key=counts.__getitem__)
        totals = itertools.accumulate(counts[shard] for shard in by_count)
        small = by_count[: sum(total <= _MAX_MERGED_FRACTION * size for total in totals)]
        to_merge.update(small if len(small) > 1 else ())
        moved: dict[str, Entry] = {}
        for chunk in itertools.batched((e for e in entries if e.shard in to_merge), size):
            addresses = [RowAddress.from_entry(self._storage, entry) for entry in chunk]
            arrays = (self._shards.read_records(name, addresses) for name in self.writer.tables)
            moved |= {e.name: e for e in self.writer.add_shard(chunk, split_into_rows(arrays))}
        return [moved.get(entry.name, entry) for entry in entries]
