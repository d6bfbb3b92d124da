"""The JSON description of a store's settings, arrays and shapes.

`manifest.json` describes the last commit, and `snapshots/` has a copy for each commit that may
still be read. These refer to an index for their shapes. Beside each shard, a manifest that lists
just its shapes lets an interrupted run resume.
"""

import dataclasses
import json
import zlib
from pathlib import Path
from typing import Any

from isal.isal_zlib import crc32

from jaxvox.errors import StoreError
from jaxvox.store import layout
from jaxvox.store.entries import EntryTable, Skipped
from jaxvox.store.records import Table, create_tables
from jaxvox.store.schema import ENTRY_KEYS, SKIPPED_KEYS, select_attributes
from jaxvox.store.settings import Settings
from jaxvox.store.storage import Storage

FORMAT_VERSION = 3
REPAIR_HINT = "Run the same `jaxvox prepare` with --repair to repair it."


class CorruptStoreError(StoreError):
    """Stored data is missing or has changed."""


@dataclasses.dataclass(frozen=True)
class Manifest:
    settings: Settings
    tables: dict[str, Table]  # In the order of an entry's digests.
    entries: EntryTable
    complete: bool = False
    snapshot: int = 0  # The number of the commit. Format 1 had none.
    skipped: list[Skipped] = dataclasses.field(default_factory=list)
    kept: list[Skipped] = dataclasses.field(default_factory=list)
    time: float | None = None  # Of the commit, in seconds since the Unix epoch.
    index: tuple[str, int] | None = None  # The id and CRC-32 of the index that holds `entries`.
    version: int = FORMAT_VERSION  # The format version of the file that it was read from.

    @property
    def is_commit(self) -> bool:
        # Format 1 marked a store as incomplete during an update, with its last commit still valid.
        return self.complete or len(self.entries) > 0

    def encode_json(self) -> bytes:
        content = {
            "format": layout.FORMAT,
            "format_version": FORMAT_VERSION,
            "complete": self.complete,
            "settings": self.settings.to_json(),
            "arrays": [{"name": name, **table.to_json()} for name, table in self.tables.items()],
            "snapshot": self.snapshot,
            "time": self.time,
            "skipped": [select_attributes(entry, SKIPPED_KEYS) for entry in self.skipped],
            "kept": [select_attributes(entry, SKIPPED_KEYS) for entry in self.kept],
        }
        if self.index:
            content["index"] = {"id": self.index[0], "crc32": self.index[1]}
        else:
            content["shapes"] = {key: self.entries.get_column(key) for key in ENTRY_KEYS}
        return json.dumps({**content, "crc32": _compute_checksum(content)}).encode()


def parse_manifest(data: bytes | None, storage: Storage, key: str) -> Manifest:
    """Parse `data`, the value of `key`. The index is read when the entries are first used."""
    path = storage.format_key(key)
    if data is None:
        message = f"{path} is missing, so this is not a finished jaxvox store. {REPAIR_HINT}"
        raise CorruptStoreError(message)
    try:
        content = json.loads(data)
        checksum, version = content.pop("crc32", None), content["format_version"]
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        message = f"{path} is corrupt, or is not a jaxvox manifest. {REPAIR_HINT}"
        raise CorruptStoreError(message) from error
    if version not in range(1, FORMAT_VERSION + 1):
        raise StoreError(
            f"{path} has format version {version}, but this jaxvox supports 1 to "
            f"{FORMAT_VERSION}. Upgrade jaxvox; or, if no newer version wrote it, delete that "
            "file and run the same `jaxvox prepare` again."
        )
    _verify_checksum(path, checksum, _compute_checksum(content))
    settings = Settings.from_json(content["settings"])
    tables = {table["name"]: Table.from_json(table) for table in content.get("arrays", ())}
    if index := content.get("index"):
        entries = EntryTable.from_index(lambda: _read_index(storage, index["id"], index["crc32"]))
    else:
        entries = EntryTable(content["shapes"].get)
    return Manifest(
        settings,
        tables or create_tables(settings),  # Format 1 derives them from the settings.
        entries,
        content["complete"],
        content.get("snapshot", 0),
        _parse_skipped_entries(content["skipped"]),
        _parse_skipped_entries(content["kept"]),
        content.get("time"),
        index and (index["id"], index["crc32"]),
        version,
    )


def parse_valid_manifest(data: bytes | None, storage: Storage, key: str) -> Manifest | None:
    """Return None if the manifest or its index is missing or corrupt."""
    try:
        manifest = parse_manifest(data, storage, key)
        manifest.entries.get_column("name")
    except CorruptStoreError:
        return None
    return manifest


def read_valid_manifest(storage: Storage, key: str) -> Manifest | None:
    return parse_valid_manifest(storage.read_value(key), storage, key)


def parse_committed_manifest(data: bytes | None, storage: Storage) -> Manifest:
    """Parse the value of `manifest.json`, and raise unless it describes a commit."""
    root = storage.location
    if data is None and isinstance(root, Path):
        root.stat()  # Raises `FileNotFoundError` for a missing store.
        if not root.is_dir():
            raise StoreError(f"{root} is not a jaxvox store: it is not a directory")
    if data is None and not layout.list_shards(storage):
        raise StoreError(
            f"{root} is not a finished jaxvox store. To create one from source files, run "
            "`jaxvox prepare DIRECTORY -o STORE`."
        )
    manifest = parse_manifest(data, storage, layout.MANIFEST_KEY)
    if not manifest.is_commit:
        raise StoreError(f"{root} is unfinished. Run the same `jaxvox prepare` again to finish it.")
    return manifest


def _read_index(storage: Storage, index: str, checksum: int) -> bytes:
    path = storage.format_key(key := layout.get_index_key(index))
    if (data := storage.read_value(key)) is None:
        raise CorruptStoreError(f"{path} is missing. {REPAIR_HINT}")
    _verify_checksum(path, checksum, crc32(data))
    return data


def _verify_checksum(path: str, stored: int | None, computed: int) -> None:
    if stored != computed:
        raise CorruptStoreError(
            f"CRC-32 mismatch in {path}: stored {stored}, computed {computed}. {REPAIR_HINT}"
        )


def _parse_skipped_entries(entries: list[dict[str, str]]) -> list[Skipped]:
    return [Skipped(*(entry[key] for key in SKIPPED_KEYS)) for entry in entries]


def _compute_checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
