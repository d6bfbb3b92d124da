"""Recognizing an unchanged source without reading it, by its files' status, as git does."""

import hashlib
import os
from collections.abc import Sequence
from typing import NamedTuple

from jaxvox.pipeline.sources import Source

# A file that changed this recently could change again within the same tick of its timestamps.
RACY_NANOSECONDS = 2 * 10**9


class FileStatus(NamedTuple):
    size: int
    stamp: str  # Empty if the status does not identify the content.


def read_file_status(path: os.PathLike[str], read_time_ns: int) -> FileStatus:
    """The status of a file whose content is read after `read_time_ns`."""
    try:
        status = os.stat(path)  # noqa: PTH116 - it is faster
    except OSError:
        return FileStatus(0, "")
    if max(status.st_mtime_ns, status.st_ctime_ns) > read_time_ns - RACY_NANOSECONDS:
        return FileStatus(status.st_size, "")
    fields = status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
    return FileStatus(status.st_size, repr(fields))


def compute_stamp(
    source: Source, status: FileStatus, links: Sequence[str], read_time_ns: int
) -> str:
    """A digest of the status of `source` and of the files `links`, or "" if any is unreliable."""
    linked = (read_file_status(source.path.parent / link, read_time_ns) for link in links)
    stamps = [status.stamp, *(linked_status.stamp for linked_status in linked)]
    if not all(stamps):
        return ""
    return hashlib.blake2b(f"{source.item}{stamps}".encode(), digest_size=8).hexdigest()
