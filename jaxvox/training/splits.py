"""The one rule that assigns shapes to splits, for `Dataset.split` and every export."""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from jaxvox.errors import UsageError
from jaxvox.names import strip_variant

DEFAULT_FRACTIONS = {"train": 0.8, "val": 0.1, "test": 0.1}
# In order of precedence: "test/train/0001" is a test shape of the class "train".
_PATTERNS = {"test": "test(ing)?", "val": "val(id|idation)?", "train": "train(ing)?"}
_DECLARATIONS = {
    split: re.compile(rf"(^|/){pattern}(/|#\d+$)", re.IGNORECASE)
    for split, pattern in _PATTERNS.items()
}


def find_declared_splits(names: Iterable[str]) -> dict[str, str]:
    """Map each name to the split that one of its directories, or its stack, is named after.

    A top-level directory "train" may be the vehicle class. It declares a split only if another
    name declares "val" or "test".
    """
    declared = {}
    for name in names:
        for split, pattern in _DECLARATIONS.items():
            if pattern.search(name):
                declared[name] = split
                break
    if set(declared.values()) == {"train"}:
        return {name: "train" for name in declared if not re.match("train/", name, re.IGNORECASE)}
    return declared


def assign_splits(
    names: Sequence[str],
    all_names: Iterable[str],
    fractions: Mapping[str, float] = DEFAULT_FRACTIONS,
    seed: int = 0,
) -> list[str]:
    """The split of each of `names`, which are a subset of a dataset's `all_names`.

    A hash of a shape's name and `seed` decides, unless the name declares a split. Declared
    training shapes also supply the splits that no name declares, except "test". Declarations are
    ignored if `fractions` has no "train", as for cross-validation folds.
    """
    if not min(fractions.values()) >= 0 or not math.isclose(sum(fractions.values()), 1):
        raise UsageError(f"fractions must be non-negative and add up to 1, got {dict(fractions)}")
    declared = find_declared_splits(all_names) if "train" in fractions else {}
    # A fixed order, so that the order of the keywords cannot move a shape.
    splits = [split for split in DEFAULT_FRACTIONS if split in fractions]
    splits += sorted(fractions.keys() - DEFAULT_FRACTIONS.keys())
    reserved = {"test", *declared.values()} - {"train"}
    from_train = [split for split in splits if split not in reserved]
    hashes = np.array([compute_split_hash(name, seed) for name in names])

    def choose_splits(choices: list[str], total: float) -> list[str]:
        ends = np.cumsum([fractions[split] for split in choices[:-1]])
        return [choices[index] for index in np.searchsorted(ends, hashes * total, "right")]

    hashed_splits = choose_splits(splits, 1)
    if not declared:
        return hashed_splits
    training_splits = choose_splits(from_train, sum(fractions[split] for split in from_train))
    assigned = []
    for name, hashed, if_training in zip(names, hashed_splits, training_splits, strict=True):
        split = if_training if declared.get(name) == "train" else declared.get(name)
        if split and split not in fractions:
            raise UsageError(
                f"the name {name!r} declares the split {split!r}, but the requested splits are "
                f"{list(fractions)}. Request {split!r} too, or take a subset without its shapes."
            )
        assigned.append(split or hashed)
    return assigned


def compute_split_hash(name: str, seed: int) -> float:
    """A number in [0, 1) that depends only on `name` and `seed`."""
    digest = hashlib.sha256(json.dumps(["split", seed, strip_variant(name)]).encode()).digest()
    return int.from_bytes(digest[:6]) / 2**48


def is_split_directory(part: str) -> bool:
    return any(pattern.search(f"{part}/") for pattern in _DECLARATIONS.values())
