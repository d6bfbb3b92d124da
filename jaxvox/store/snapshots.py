"""Opening a commit, and on a local disk, locking it against garbage collection.

A reader holds a shared lock on a file of its commit. That needs no write access, and is released
even if the process is killed.
"""

import contextlib
import os
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path

from jaxvox.store import layout
from jaxvox.store.manifest import (
    CorruptStoreError,
    Manifest,
    parse_committed_manifest,
    read_valid_manifest,
)
from jaxvox.store.storage import Storage


class Snapshot:
    """A commit that no update removes while this object lives.

    Args:
        number: The commit to open. If it is None or has been removed, the latest is opened.
    """

    def __init__(self, storage: Storage, number: int | None = None) -> None:
        self.storage = storage
        while not self._open_commit(number):
            pass

    def _open_commit(self, number: int | None) -> bool:
        """Return False if an update removed the commit between reading and locking it."""
        storage, data = self.storage, self.storage.read_value(layout.MANIFEST_KEY)
        requested = None
        if number is not None:
            requested = read_valid_manifest(storage, layout.get_snapshot_key(number))
        self.manifest = requested or parse_committed_manifest(data, storage)
        if root := storage.local_root:
            # Without the file or lock support, the data can still be read, and is still verified.
            with contextlib.suppress(OSError, StopIteration):
                descriptor = os.open(next(_find_lock_files(root, self.manifest)), os.O_RDONLY)
                weakref.finalize(self, os.close, descriptor)
                _lock_file(descriptor, exclusive=False)
        try:
            self.manifest.entries.get_column("name")
        except CorruptStoreError:
            if data == storage.read_value(layout.MANIFEST_KEY):
                raise
            return False
        if not root or (root / layout.get_snapshot_key(self.manifest.snapshot)).exists():
            return True
        return not requested and data == storage.read_value(layout.MANIFEST_KEY)


def remove_unlocked_snapshot(root: Path, number: int, manifest: Manifest | None) -> bool:
    """Remove the snapshot of a commit, and return True, unless a reader has locked it."""
    path = root / layout.get_snapshot_key(number)
    try:
        with contextlib.ExitStack() as stack:
            for lock in _find_lock_files(root, manifest) if manifest else [path]:
                _lock_file(stack.enter_context(lock.open("rb")).fileno(), exclusive=True)
            path.unlink()
    except OSError:
        return False
    return True


def _find_lock_files(root: Path, manifest: Manifest) -> Iterator[Path]:
    """A reader locks the first of these. Format 1, or a commit in progress, has no snapshot."""
    if manifest.index:
        fallback = layout.get_index_key(manifest.index[0])
    else:
        fallback = layout.get_shard_manifest_key(manifest.entries.get_column("shard")[0])
    keys = layout.get_snapshot_key(manifest.snapshot), fallback
    return filter(Path.exists, (root / key for key in keys))


def _lock_file(descriptor: int, *, exclusive: bool) -> None:
    if sys.platform != "win32":  # On Windows, an open file already cannot be removed.
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
