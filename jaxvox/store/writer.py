"""Saving shards: Zarr arrays in an OCDBT database, each under a prefix of its own."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxvox.errors import StoreError, UsageError
from jaxvox.store import layout
from jaxvox.store.entries import Entry, EntryTable
from jaxvox.store.manifest import Manifest
from jaxvox.store.records import BLOBS, Row, Table
from jaxvox.store.settings import Settings
from jaxvox.store.shards import RowAddress, ShardReader
from jaxvox.store.storage import Location, Storage, describe_error

_OCDBT_CONFIG = {
    "manifest_kind": "single",
    "max_inline_value_bytes": 1024,
    "max_decoded_node_bytes": 100_000_000,
}


def check_location(location: Location) -> None:
    """TensorStore treats a backslash as a separator, and requires UTF-8."""
    text = location.resolve().as_posix() if isinstance(location, Path) else location
    if re.search("[\\\\\ud800-\udfff]", text):
        raise UsageError(f"the output path must be UTF-8 and have no backslash, got {location}")


@dataclasses.dataclass(frozen=True)
class ShardWriter:
    """Adds shards for the commit with the number `commit`. Any process can use a copy."""

    storage: Storage
    settings: Settings
    tables: dict[str, Table]
    commit: int

    def add_shard(self, entries: Sequence[Entry], rows: Sequence[Row]) -> list[Entry]:
        """Save a shard, verify its last row, then write its manifest. Returns its entries."""
        shard = layout.create_id(self.commit)
        directory = layout.get_shard_directory(shard)
        try:
            self._save_rows(directory, rows)
        except ValueError as error:  # As TensorStore reports every failure, even a full disk.
            raise StoreError(
                f"cannot write {self.storage.format_key(directory)}: {describe_error(error)}. "
                "Rerun the command to resume."
            ) from None
        added = [
            entry._replace(shard=shard, row=row, shard_size=len(rows))
            for row, entry in enumerate(entries)
        ]
        last_row = RowAddress.from_entry(self.storage, added[-1])
        if corruption := ShardReader(self.tables).find_corruption(last_row):
            raise StoreError(f"verification of a newly written shard failed: {corruption}")
        manifest = Manifest(self.settings, self.tables, EntryTable.from_entries(added))
        self.storage.write_value(layout.get_shard_manifest_key(shard), manifest.encode_json())
        return added

    def _save_rows(self, directory: str, rows: Sequence[Row]) -> None:
        """Save one (len(rows), row_bytes) uint8 array per table, with a chunk per record."""
        import tensorstore

        base = self.storage.create_spec(f"{directory}/")
        kvstore_spec = {"driver": "ocdbt", "base": base, "config": _OCDBT_CONFIG}
        kvstore = tensorstore.KvStore.open(kvstore_spec).result()
        transaction = tensorstore.Transaction(atomic=True)
        for (name, table), *table_rows in zip(self.tables.items(), *rows, strict=True):
            if table == BLOBS:
                for index, blob in enumerate(table_rows):
                    kvstore.with_transaction(transaction)[f"{name}/{index}"] = blob.tobytes()
                continue
            metadata = {
                "shape": [len(rows), table.dtype.itemsize],
                "chunks": [1, table.record.itemsize],
                "dtype": "|u1",
                # Blocks hold random floats, which do not compress.
                "compressor": {"id": "zstd", "level": 1} if table.block_count == 1 else None,
            }
            spec = {"driver": "zarr", "metadata": metadata, "store_data_equal_to_fill_value": True}
            stored = tensorstore.open(
                spec, kvstore=kvstore / f"{name}/", create=True, transaction=transaction
            ).result()
            stored.write(np.stack(table_rows), can_reference_source_data_indefinitely=True).result()
        transaction.commit_sync()
