"""What a manifest records about each shape, and the index that stores it by column."""

import functools
import io
import json
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from jaxvox.formats.reading import Kind
from jaxvox.store.schema import ENTRY_KEYS


class Skipped(NamedTuple):
    """A shape, or an entire file or directory, that could not be read."""

    name: str
    file: str
    cause: str

    @property
    def label(self) -> str:
        """The file, followed by the shape's index or name if the file is a stack."""
        item = self.name.removeprefix(self.file.removesuffix(PurePosixPath(self.file).suffix))
        if item.startswith("#"):
            return self.file + item
        return self.file if item in ("", self.file) else f"{self.file} ({item})"


class Entry(NamedTuple):
    """One stored shape."""

    name: str
    file: str
    size: int  # Of the source file, in bytes.
    sha256: str  # Of the bytes that were read; for a file of arrays, of the shape's voxels.
    kind: Kind
    side: int  # The length of the source grid's longest axis.
    empty: bool
    hollow: bool  # Whether it is still hollow after solidification.
    strategies: str = ""  # One digit per level: the value of its `Strategy`.
    digests: str = ""  # For each array, the CRC-32 of the shape's record, as 8 hex digits.
    shard: str = ""
    row: int = 0
    revision: int = 0  # The revision of the code that decoded and solidified it.
    # For a mesh, as in `Report`.
    cap_fraction: float = 0.0
    buried_fraction: float = 0.0
    enclosing: bool = False
    shrunk: bool = False
    shard_size: int = 0  # The number of rows in its shard, if recorded.
    stamp: str = ""  # Identifies the source files' status when they were read, if that is reliable.
    links: Sequence[str] = ()  # The files that the source references, relative to its directory.
    face_count: int = 0  # Of its stored exterior surface.


class EntryTable:
    """Entries by column. A column is parsed on first use, so a large store opens quickly.

    Args:
        load_column: Returns the column for a key, or None if the version that wrote it had none.
    """

    def __init__(self, load_column: Callable[[str], list[Any] | None]) -> None:
        self._load_column = load_column
        self._columns: dict[str, list[Any]] = {}

    @staticmethod
    def from_entries(entries: Sequence[Entry]) -> "EntryTable":
        return EntryTable(lambda key: [getattr(entry, key) for entry in entries])

    @staticmethod
    def from_index(read_index: Callable[[], bytes]) -> "EntryTable":
        """The table in the result of `encode_index`. `read_index` is called once, when needed."""
        read_index = functools.cache(read_index)

        def load_column(key: str) -> list[Any] | None:
            with zipfile.ZipFile(io.BytesIO(read_index())) as archive:
                has_column = (member := f"{key}.json") in archive.namelist()
                return json.loads(archive.read(member)) if has_column else None

        return EntryTable(load_column)

    def encode_index(self) -> bytes:
        """Return a ZIP archive with one JSON array per column."""
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for key in ENTRY_KEYS:
                archive.writestr(f"{key}.json", json.dumps(self.get_column(key)))
        return buffer.getvalue()

    def get_column(self, key: str) -> list[Any]:
        if key not in self._columns:
            if (column := self._load_column(key)) is None:
                column = [Entry._field_defaults[key]] * len(self)
            elif key == "shard" and column and isinstance(column[0], int):  # Formats 1 and 2.
                column = [f"{number:06d}" for number in column]
            self._columns[key] = column
        return self._columns[key]

    def __len__(self) -> int:
        return len(self.get_column("name"))

    def __getitem__(self, index: int) -> Entry:
        return Entry._make(self.get_column(key)[index] for key in ENTRY_KEYS)

    def __iter__(self) -> Iterator[Entry]:
        return map(Entry._make, zip(*map(self.get_column, ENTRY_KEYS), strict=True))
