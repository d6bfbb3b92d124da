"""Reading records from shards through TensorStore, and checking each against its digest."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxvox.errors import StoreError
from jaxvox.runtime.threads import check_not_forked
from jaxvox.store import layout, records
from jaxvox.store.entries import Entry
from jaxvox.store.manifest import REPAIR_HINT, CorruptStoreError
from jaxvox.store.records import POINTS_PER_BLOCK
from jaxvox.store.storage import Storage, describe_error, is_access_error


class RowAddress(NamedTuple):
    """Where a shape's records are, and what they must hold."""

    storage: Storage
    shard: str
    row: int
    name: str
    digests: str

    @staticmethod
    def from_entry(storage: Storage, entry: Entry) -> "RowAddress":
        return RowAddress(storage, entry.shard, entry.row, entry.name, entry.digests)


class ShardReader:
    """Reads the shards of any stores that have the arrays `tables`. Thread-safe."""

    def __init__(self, tables: Mapping[str, records.Table]) -> None:
        self._tables = tables
        self._has_format_2_blocks = "exterior" not in tables
        self._get_array = functools.lru_cache(maxsize=2**14)(self._open_array)

    @functools.cached_property
    def _context(self) -> Any:
        import tensorstore

        # Only the shards' indexes are worth caching: an epoch reads each record once.
        return tensorstore.Context({"cache_pool#index": {"total_bytes_limit": 2**26}})

    def _open_array(self, storage: Storage, shard: str, array: str) -> Any:
        import tensorstore

        base = storage.create_spec(f"{layout.get_shard_directory(shard)}/")
        kvstore = {"driver": "ocdbt", "base": base, "path": array, "cache_pool": "cache_pool#index"}
        if self._tables[array] == records.BLOBS:
            return tensorstore.KvStore.open(kvstore, context=self._context).result()
        spec = {
            "driver": "zarr",
            "kvstore": kvstore,
            "recheck_cached_data": "open",
            "fill_missing_data_reads": False,
        }
        return tensorstore.open(spec, read=True, context=self._context).result()

    def read_records(self, array: str, addresses: Sequence[RowAddress]) -> Any:
        """The records at `addresses` in one array, or a list of bytes for `records.BLOBS`.

        All reads are started before any is awaited.
        """
        check_not_forked("TensorStore")
        table, count = self._tables[array], len(addresses)
        has_blobs = table == records.BLOBS
        result: Any = [None] * count if has_blobs else np.empty(count, table.dtype)
        rows, reads = result if has_blobs else records.view_as_bytes(result), []
        try:
            for address in addresses:
                stored, row = self._get_array(address.storage, address.shard, array), address.row
                reads.append(stored.read(f"/{row}") if has_blobs else stored[row].read())
            for index, (address, read) in enumerate(zip(addresses, reads, strict=True)):
                data = read.result()
                rows[index] = np.frombuffer(data.value, np.uint8) if has_blobs else data
                if table.block_count > 1:
                    self._verify_blocks(array, address, result["blocks"][index], 0)
                elif records.compute_digest(rows[index]) != self._get_digest(array, address):
                    raise ValueError("CRC-32 mismatch")
        except (ValueError, IndexError) as error:
            raise _create_error(array, address, error) from None
        return result

    def read_windows(
        self,
        array: str,
        addresses: Sequence[RowAddress],
        starts: Sequence[int],
        count: int,
        point_count: int,
    ) -> dict[str, NDArray[Any]]:
        """By column, (B, `count`, ...) points from each start, wrapping at `point_count`."""
        check_not_forked("TensorStore")
        if self._has_format_2_blocks:
            # Their checksums depend only on a shape's name. These arrays identify the shard.
            for name in list(self._tables)[1:3]:
                self.read_records(name, addresses)
        record = self._tables[array].record
        columns = {
            name: np.empty((len(addresses), count, *record[name].shape[1:]), record[name].base)
            for name in (record.names or ())[:-1]
        }
        block_bytes, reads = record.itemsize, []
        try:
            for row, (address, start) in enumerate(zip(addresses, starts, strict=True)):
                stored = self._get_array(address.storage, address.shard, array)
                for offset, first_point, length in _split_window(start, count, point_count):
                    first, skip = divmod(first_point, POINTS_PER_BLOCK)
                    stop = math.ceil((first_point + length) / POINTS_PER_BLOCK)
                    read = stored[address.row, first * block_bytes : stop * block_bytes].read()
                    source, target = np.s_[skip : skip + length], np.s_[offset : offset + length]
                    reads.append((row, address, read, first, source, target))
            for row, address, read, first, source, target in reads:
                blocks = read.result().view(record)
                self._verify_blocks(array, address, blocks, first)
                for name, column in columns.items():
                    column[row, target] = blocks[name].reshape(-1, *column.shape[2:])[source]
        except (ValueError, IndexError) as error:
            raise _create_error(array, address, error) from None
        return columns

    def find_corruption(self, address: RowAddress) -> str | None:
        """The error message if any of a shape's records is corrupt, else None."""
        try:
            for array in self._tables:
                self.read_records(array, [address])
        except CorruptStoreError as error:
            return str(error)
        return None

    def _get_digest(self, array: str, address: RowAddress) -> str:
        return address.digests[8 * list(self._tables).index(array) :][:8]

    def _verify_blocks(
        self, array: str, address: RowAddress, blocks: records.Records, first_index: int
    ) -> None:
        digest = "" if self._has_format_2_blocks else self._get_digest(array, address)
        expected = records.compute_block_checksums(blocks, address.name + digest, first_index)
        if blocks["crc32"].tolist() != expected:
            raise ValueError("CRC-32 mismatch")


def _create_error(array: str, address: RowAddress, error: Exception) -> StoreError:
    path = address.storage.format_key(layout.get_shard_directory(address.shard))
    subject, cause = f"{array} of {address.name!r} in {path}", describe_error(error)
    if is_access_error(error):
        return StoreError(f"cannot read {subject}: {cause}")
    return CorruptStoreError(f"{subject} is corrupt: {cause}. {REPAIR_HINT}")


def _split_window(start: int, count: int, total: int) -> list[tuple[int, int, int]]:
    """The contiguous parts of a cyclic window, as (offset in the window, first point, length)."""
    head = min(count, total - start)
    return [(0, start, head)] if head == count else [(0, start, head), (head, 0, count - head)]
