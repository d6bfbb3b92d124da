"""The keys of a store.

A shard or an index is named by an id: the number of the commit that it was written for, and a
random token. So concurrent writers never share a key. A shard of format 1 or 2 has a plain number.
"""

import re
import secrets

from jaxvox.store.storage import Storage

FORMAT = "jaxvox-store"
MANIFEST_KEY = "manifest.json"
_TOKEN = "-[0-9a-f]{16}"
_ID = rf"\d{{6,}}(?:{_TOKEN})?"


def create_id(commit: int) -> str:
    return f"{commit:06d}-{secrets.token_hex(8)}"


def get_commit_number(identifier: str) -> int:
    """The commit that an id was created for, or 0 for a shard of format 1 or 2."""
    number, separator, _ = identifier.partition("-")
    return int(number) if separator else 0


def get_shard_directory(shard: str) -> str:
    return f"shards/{shard}"


def get_shard_manifest_key(shard: str) -> str:
    return f"shards/{shard}.json"


def get_index_key(index: str) -> str:
    return f"indexes/{index}.zip"


def get_snapshot_key(commit: int) -> str:
    return f"snapshots/{commit:06d}.json"


def is_manifest(storage: Storage, key: str) -> bool:
    """Whether jaxvox wrote the value of `key`, even if it has since been corrupted."""
    return FORMAT.encode() in (storage.read_value(key) or b"")[:64]


def list_snapshots(storage: Storage) -> list[int]:
    numbers = map(int, _match_keys(storage.list_keys("snapshots"), r"(\d{6,})\.json"))
    return sorted(number for number in numbers if is_manifest(storage, get_snapshot_key(number)))


def list_indexes(storage: Storage) -> list[str]:
    return _match_keys(storage.list_keys("indexes"), rf"(\d{{6,}}{_TOKEN})\.zip")


def list_finished_shards(storage: Storage, first_commit: int = 0) -> list[str]:
    """The shards that have a manifest and are for `first_commit` or a later one, oldest first."""
    shards = _match_keys(storage.list_keys("shards", f"{first_commit:06d}"), rf"({_ID})\.json")
    recent = (shard for shard in shards if get_commit_number(shard) >= first_commit)
    return sorted(recent, key=get_commit_number)


def list_shards(storage: Storage) -> list[str]:
    """Every shard of which any part exists, including the temporary ones of formats 1 and 2."""
    pattern = rf"({_ID})\.json|({_ID}|\.?\d{{6,}}\.(?:jaxvox-draft|orbax-checkpoint-tmp[^/]*))/.*"
    keys = storage.list_keys("shards")
    if root := storage.local_root:  # A shard that was just started has no key yet.
        keys += [f"{path.name}/" for path in root.glob("shards/*-*/")]
    return _match_keys(keys, pattern)


def _match_keys(keys: list[str], pattern: str) -> list[str]:
    """For each of `keys` that matches `pattern`, the group that matched, without repetitions."""
    matches = filter(None, map(re.compile(pattern).fullmatch, keys))
    return list(dict.fromkeys(match[match.lastindex or 0] for match in matches))
