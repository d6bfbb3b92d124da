"""The keys of stored JSON, listed apart from the classes so that no rename can change a file.

Each key is read from the attribute of the same name, so renaming one raises `AttributeError`.
Keys may be appended. A file that lacks a key is read with the attribute's default.
"""

from collections.abc import Iterable
from typing import Any

ENTRY_KEYS = (
    *("name", "file", "size", "sha256", "kind", "side", "empty", "hollow"),
    *("strategies", "digests", "shard", "row", "revision"),
    *("cap_fraction", "buried_fraction", "enclosing", "shrunk", "shard_size", "stamp", "links"),
    "face_count",
)
SKIPPED_KEYS = ("name", "file", "cause")
SHAPE_OPTION_KEYS = (
    *("seed", "solidify", "gap", "axes", "normalize", "frame"),
    *("mesh_resolution", "grids_only", "field"),
)
FIELD_OPTION_KEYS = ("near", "uniform")  # Stored only if they are set.
READ_OPTION_KEYS = ("key", "layout", "above", "below", "binvox_dims", "ink")
RECIPE_KEYS = (
    *("budgets", "radius", "min_radius", "clear_walls", "exact_fit", "overflow"),
    *("subset_share", "index_side", "solidify", "ndim"),
)
# A `cause` that is stored in manifests and compared by value.
UNMATCHED = "it is in the list of names, but matches no shape"


def select_attributes(value: object, keys: Iterable[str]) -> dict[str, Any]:
    return {key: getattr(value, key) for key in keys}
