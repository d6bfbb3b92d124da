"""Deleting the commits and shards that no reader or writer can still need.

On a local disk, a lock excludes other writers. Elsewhere, a writer's shards are kept because they
are named for a commit after the latest. If another writer commits first, its own commit fails.
"""

import contextlib
import math
import time

from jaxvox.errors import UsageError
from jaxvox.filesystem import LOCK_NAME, acquire_write_lock
from jaxvox.options import DEFAULT_MIN_AGE_DAYS, StrPath
from jaxvox.runtime.threads import map_in_parallel
from jaxvox.store import layout
from jaxvox.store.manifest import CorruptStoreError, Manifest, parse_manifest
from jaxvox.store.snapshots import Snapshot, remove_unlocked_snapshot
from jaxvox.store.storage import Storage, parse_location


def collect_garbage(store: StrPath, *, min_age_days: float = DEFAULT_MIN_AGE_DAYS) -> int:
    """Delete the superseded data of a store in a bucket, or on a network or FUSE file system.

    Readers cannot be detected there, so updates delete nothing. On a local disk, this deletes what
    no open `Dataset` needs, whatever its age, as every update does.

    Args:
        min_age_days: Keep each commit that was superseded less than this long ago. It must exceed
            the time for which any `Dataset` stays open.

    Returns:
        The number of deleted shards.

    >>> report = jaxvox.precompute("examples/data", "out/store", resolutions=[16])
    >>> jaxvox.collect_garbage("out/store")
    0
    """
    if not 0 <= min_age_days < math.inf:
        raise UsageError(f"min_age_days is {min_age_days}, but must be finite and at least 0")
    storage = Storage(parse_location(store))
    with contextlib.ExitStack() as stack:
        if root := storage.local_root:
            Snapshot(storage)  # Raises for any other directory, before a lock file is left in it.
            stack.enter_context(acquire_write_lock(root / LOCK_NAME, root))
        return delete_unused_data(storage, Snapshot(storage).manifest, min_age_days * 86_400)


def delete_unused_data(storage: Storage, latest: Manifest, min_age_seconds: float = 0) -> int:
    """Delete expired commits, then whatever no commit refers to. Return the number of shards."""
    try:
        retained = _remove_expired_snapshots(storage, latest, min_age_seconds)
        shards = {shard for manifest in retained for shard in manifest.entries.get_column("shard")}
    except CorruptStoreError:
        return 0  # The shards of a commit that may be open are unknown.
    # On a local disk, the caller's lock shows that no other run is writing a later commit.
    last_commit = math.inf if storage.local_root else latest.snapshot
    indexes = {manifest.index[0] for manifest in retained if manifest.index}
    for index in layout.list_indexes(storage):
        if index not in indexes and layout.get_commit_number(index) <= last_commit:
            storage.delete_value(layout.get_index_key(index))

    def delete_shard(shard: str) -> bool:
        key = layout.get_shard_manifest_key(shard)
        if shard.isdecimal() and not layout.is_manifest(storage, key):  # Perhaps a user's file.
            return False
        # Without its manifest, a partly deleted shard is never mistaken for a whole one.
        storage.delete_value(key)
        storage.delete_directory(layout.get_shard_directory(shard))
        return True

    if root := storage.local_root:  # TensorStore's temporary files, after a killed run.
        for path in root.glob("*/*.__lock"):
            path.unlink()
    unused = [
        shard
        for shard in layout.list_shards(storage)
        if shard not in shards and layout.get_commit_number(shard) <= last_commit
    ]
    return sum(map_in_parallel(delete_shard, unused))


def _remove_expired_snapshots(
    storage: Storage, latest: Manifest, min_age_seconds: float
) -> list[Manifest]:
    """Return the manifests of the remaining commits."""
    retained, superseded_at = [latest], latest.time or math.inf
    for number in reversed(layout.list_snapshots(storage)):
        if number >= latest.snapshot:
            continue
        key, manifest = layout.get_snapshot_key(number), None
        with contextlib.suppress(CorruptStoreError):
            manifest = parse_manifest(storage.read_value(key), storage, key)
        if storage.local_root:
            is_removed = remove_unlocked_snapshot(storage.local_root, number, manifest)
        elif is_removed := superseded_at <= time.time() - min_age_seconds:
            storage.delete_value(key)
        if not is_removed:
            retained.append(manifest or parse_manifest(storage.read_value(key), storage, key))
        superseded_at = manifest.time if manifest and manifest.time else superseded_at
    return retained
