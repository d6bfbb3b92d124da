"""Shape names, and the name lists that define a split."""

import collections
import json
import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from jaxvox.errors import UsageError
from jaxvox.filesystem import to_local_path
from jaxvox.formats.registry import get_suffixes
from jaxvox.options import StrPath


def normalize_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a shape's name must be a str, not {name!r}")
    return unicodedata.normalize("NFC", name)


def get_sort_key(name: str) -> tuple[str, int, str]:
    """Sort shapes by name, and the items of a stack (`name#index`) numerically."""
    stem, separator, index = name.rpartition("#")
    return (stem, int(index), name) if separator and index.isdecimal() else (name, -1, name)


def read_names(path: Path) -> list[str]:
    """Read the non-blank lines of a name list, such as the .txt file next to an HDF5 dataset."""
    try:
        return [line for line in path.read_text("utf-8-sig").split("\n") if line.strip()]
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def load_name_list(names: StrPath | Iterable[str]) -> list[str]:
    """Return `names` as a list, or read it from a file: one name per line, or a DeepSDF split."""
    if not isinstance(names, str | os.PathLike):
        return list(names)
    if not (path := to_local_path(names)).exists() or path.is_dir():
        raise UsageError(f"no such list of names: {path}")
    lines = read_names(path)
    if path.suffix.lower() != ".json":
        return lines
    try:
        # `.copy()` rejects a string in place of a list of models.
        sets = json.loads("".join(lines)).values()
        return [f"{group}/{model}" for s in sets for group in s for model in s[group].copy()]
    except (ValueError, AttributeError, TypeError) as error:
        schema = "{SET: {CLASS: [MODEL, ...]}}"
        raise UsageError(f"{path} is not a DeepSDF split: expected {schema}") from error


def match_names(lines: Iterable[str], known: Collection[str]) -> tuple[list[str], list[str]]:
    """Return the `known` names that `lines` match, in line order, and the unmatched lines.

    A line matches the identical name, or else every name that contains it as whole path components.
    So "03001627/1a2b", "1a2b" and "03001627" all match "03001627/1a2b/models/model.solid".
    """
    known_set, names, unmatched = set(known), [], []
    index: dict[str, list[tuple[str, str]]] = {}
    matched: set[str] = set()
    partially_matched: set[str] = set()  # Only an exact name that is listed twice counts twice.
    for line in map(normalize_name, lines):
        path = "/".join(p for p in line.strip().replace("\\", "/").split("/") if p not in ("", "."))
        if (name := line if line in known_set else path) in known_set:
            if name not in partially_matched:
                names.append(name)
            matched.add(name)
            continue
        index = index or _index_by_component(known)
        found: list[str] = []
        for query in dict.fromkeys((path, _strip_suffix(path))):
            candidates = min((index.get(part, []) for part in query.split("/")), key=len)
            found = found or [name for name, alias in candidates if f"/{query}/" in alias]
        if not found:
            unmatched.append(line.strip())
        names += [name for name in dict.fromkeys(found) if name not in matched]
        partially_matched.update(found)
        matched.update(found)
    if not names and not unmatched:
        raise UsageError("the list of names is empty")
    return names, unmatched


def describe_unmatched_names(lines: Sequence[str], known: Iterable[str]) -> str:
    return (
        f"{len(lines):,} name(s) match no shape: {', '.join(map(repr, lines[:5]))}. A name is a "
        f"path in the input directory, such as {min(known, default='a/b')!r}, or part of one."
    )


def strip_variant(name: str) -> str:
    """Strip ".solid" or ".surface", the two variants in which ShapeNet stores each model."""
    return re.sub(r"\.(solid|surface)(?=(#\d+)?$)", "", name)


def _index_by_component(names: Iterable[str]) -> dict[str, list[tuple[str, str]]]:
    """Map each path component to (name, "/alias/") pairs. An alias may omit variant and item."""
    index = collections.defaultdict(list)
    for name in names:
        aliases = (name, strip_variant(name), strip_variant(get_sort_key(name)[0]))
        for alias in dict.fromkeys(aliases):
            for component in set(alias.split("/")):
                index[component].append((name, f"/{alias}/"))
    return index


def _strip_suffix(line: str) -> str:
    stem, dot, suffix = line.rpartition(".")
    return stem if dot + suffix.lower() in (*get_suffixes(2), *get_suffixes(3)) else line


def get_class(name: str) -> str | None:
    """Return the first directory in `name`, or None if it has none."""
    return name.partition("/")[0] if "/" in name else None


def list_classes(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(filter(None, map(get_class, names)))))


def compute_labels(names: Iterable[str], classes: Sequence[str]) -> list[int]:
    """Return the index in `classes` of each name's class, or -1 if it has none."""
    indices: dict[str | None, int] = {name: index for index, name in enumerate(classes)}
    return [indices.get(get_class(name), -1) for name in names]
