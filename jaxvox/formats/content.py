"""File contents, read once so that the hashed bytes are the parsed bytes."""

import dataclasses
import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from jaxvox.errors import ReadError


@dataclasses.dataclass(frozen=True)
class Content:
    """A file's bytes, and those of the files that it references, keyed by reference."""

    data: bytes
    linked: Mapping[str, bytes] = dataclasses.field(default_factory=dict)

    def compute_sha256(self) -> str:
        digest = hashlib.sha256(self.data)
        for data in self.linked.values():
            digest.update(hashlib.sha256(data).digest())
        return digest.hexdigest()


def read_bytes(path: Path, limit: int, bytes_read: int = 0) -> bytes:
    """Read a file if its size, plus the `bytes_read` from sibling parts, is within `limit`."""
    if (size := bytes_read + path.stat().st_size) > limit:
        raise ReadError(f"the file has {size:,} bytes; the limit for its format is {limit:,}")
    return path.read_bytes()


def read_linked_files(path: Path, names: Iterable[str], limit: int) -> dict[str, bytes]:
    """Read the files that `path` references. An untrusted model must not escape its directory."""
    # If the model is a symlink, as in a download cache, its parts may be next to the target.
    roots, linked = (path.parent.resolve(), path.resolve().parent), dict[str, bytes]()
    for name in dict.fromkeys(names):
        part = Path(os.path.normpath(name))
        target = (path.parent / part).resolve()
        if part.is_absolute() or ".." in part.parts or not any(map(target.is_relative_to, roots)):
            raise ReadError(f"the model references {name!r}, which is outside its directory")
        if not target.is_file():
            raise ReadError(f"the model references {name!r}, which is missing")
        linked[name] = read_bytes(target, limit, sum(map(len, linked.values())))
    return linked
