"""Local paths, atomic writes and exclusive write locks."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from jaxvox.errors import StoreError, UsageError
from jaxvox.options import StrPath

LOCK_NAME = ".jaxvox-lock"
_LOCAL_FILE_SYSTEMS = re.compile(
    r"ext\d|xfs|btrfs|zfs|f2fs|bcachefs|tmpfs|ramfs|overlay|apfs|hfs|ntfs\d?|exfat|vfat"
)


def match_url(path: StrPath) -> re.Match[str] | None:
    """Match the scheme and the rest of a URL, even if `Path` has merged its two slashes."""
    return re.match(r"([A-Za-z][A-Za-z0-9+.-]+):/+(.*)", os.fspath(path), re.DOTALL)


def to_local_path(path: StrPath) -> Path:
    """Convert to `Path`, rejecting URLs, which `Path` would treat as a directory named "gs:"."""
    if url := match_url(path):
        raise UsageError(
            f"got a {url[1]}:// URL where a local path is required. Only a store can be in a "
            "bucket. For anything else, mount it, as with gcsfuse or s3fs, and pass the path."
        )
    return Path(path)


def is_on_local_disk(path: Path) -> bool:
    """Whether `path`, which need not exist, is on a file system that no other host mounts."""
    import psutil

    resolved = path.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if resolved.is_relative_to(m.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return bool(innermost and _LOCAL_FILE_SYSTEMS.fullmatch(innermost.fstype.lower()))


def fsync_path(path: Path) -> None:
    """Flush a file's data, or a directory's entries, to disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def get_temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.jaxvox-draft")


@contextlib.contextmanager
def add_path_to_errors(path: Path) -> Iterator[None]:
    """Set `path` as the filename of an `OSError` that has none, such as ENOSPC from a write."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = os.fspath(path)
        raise


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success. The caller must hold a lock."""
    temporary_path = get_temporary_path(path)
    try:
        with add_path_to_errors(path):
            yield temporary_path
            fsync_path(temporary_path)
        temporary_path.replace(path)
        fsync_path(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextlib.contextmanager
def acquire_write_lock(lock: Path, target: Path) -> Iterator[None]:
    """Hold an OS lock on the file `lock`. The OS releases it even if the process is killed."""
    import filelock

    try:
        acquired_lock = filelock.FileLock(lock).acquire(blocking=False)
    except filelock.Timeout:
        raise StoreError(f"another jaxvox run is writing {target}. Wait for it to end.") from None
    with acquired_lock:
        yield


@contextlib.contextmanager
def acquire_sibling_lock(output: Path) -> Iterator[None]:
    """Lock a file next to `output`, which is replaced as a whole and cannot contain its lock."""
    output.parent.mkdir(parents=True, exist_ok=True)
    lock = output.with_name(f".{output.name}.jaxvox-lock")
    with add_path_to_errors(output), acquire_write_lock(lock, output):
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


def is_hdf5(path: Path | str) -> bool:
    """Whether `path` names an HDF5 file. A `str` is the URL of a store."""
    return isinstance(path, Path) and path.suffix.lower() in (".h5", ".hdf5")
