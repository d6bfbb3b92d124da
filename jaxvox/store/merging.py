"""Opening several stores as one, with their shapes in the order that one store would have."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from jaxvox.errors import StoreError
from jaxvox.names import get_sort_key
from jaxvox.store.entries import EntryTable
from jaxvox.store.manifest import Manifest
from jaxvox.store.snapshots import Snapshot
from jaxvox.store.storage import Storage


def merge_snapshots(snapshots: Sequence[Snapshot]) -> tuple[Manifest, list[Storage]]:
    """Return a manifest of all their shapes, and the storage that holds each shape."""
    first, manifests = snapshots[0], [snapshot.manifest for snapshot in snapshots]
    storages = [s.storage for s in snapshots for _ in range(len(s.manifest.entries))]
    if len(snapshots) == 1:
        return first.manifest, storages
    for snapshot in snapshots[1:]:
        _check_stores_compatible(first, snapshot)

    def concatenate_columns(key: str) -> list[Any]:
        return [value for manifest in manifests for value in manifest.entries.get_column(key)]

    names = concatenate_columns("name")
    order = sorted(range(len(names)), key=lambda index: get_sort_key(names[index]))
    if repeats := [(a, b) for a, b in itertools.pairwise(order) if names[a] == names[b]]:
        a, b = repeats[0]
        raise StoreError(
            f"the stores must have distinct shapes, but {len(repeats):,} name(s) repeat, such as "
            f"{names[a]!r} in {storages[a].location} and {storages[b].location}"
        )
    merged = dataclasses.replace(
        first.manifest,
        entries=EntryTable(lambda key: [*map(concatenate_columns(key).__getitem__, order)]),
        skipped=sorted({entry for manifest in manifests for entry in manifest.skipped}),
        kept=sorted({entry for manifest in manifests for entry in manifest.kept}),
        version=min(manifest.version for manifest in manifests),
    )
    return merged, [storages[index] for index in order]


def _check_stores_compatible(first: Snapshot, second: Snapshot) -> None:
    prefix = f"{first.storage.location} and {second.storage.location} have different"
    if differences := first.manifest.settings.find_differences(second.manifest.settings):
        details = "; ".join(f"{name}: {a} and {b}" for name, a, b in differences)
        raise StoreError(f"{prefix} settings ({details}), so they cannot be opened together")
    if [*first.manifest.tables.items()] != [*second.manifest.tables.items()]:
        raise StoreError(f"{prefix} arrays. Update both with this jaxvox's `prepare`.")
