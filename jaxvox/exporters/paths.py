"""Helpers that the layouts share: output paths, coordinate frames and splits."""

import collections
import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxvox.errors import StoreError
from jaxvox.grids.transforms import Matrix
from jaxvox.names import get_class
from jaxvox.training.splits import (
    DEFAULT_FRACTIONS,
    assign_splits,
    find_declared_splits,
    is_split_directory,
)

_DEFAULT_CLASS = "shapes"

type Models = Mapping[str, list[str]]  # By class.


class ModelPath(NamedTuple):
    class_name: str
    model: str

    @property
    def uid(self) -> str:
        return f"{self.class_name}/{self.model}"


def list_models(models: Models) -> list[ModelPath]:
    return [ModelPath(class_name, model) for class_name in models for model in models[class_name]]


def create_foreign_file_error(path: Path) -> StoreError:
    return StoreError(
        f"{path} exists and would be replaced, but jaxvox did not write it, or it has been edited "
        "since. Choose another output, or move it."
    )


def assign_model_paths(names: Sequence[str]) -> dict[str, ModelPath]:
    """Map each name to its first two components, or to a longer path if those are not unique."""
    declared = find_declared_splits(names)

    def split_name(name: str) -> list[str]:
        path = name.split("/") if get_class(name) else [_DEFAULT_CLASS, name]
        if name in declared and is_split_directory(path[0]):  # A split is not a class.
            path = [path[1], path[0], *path[2:]] if len(path) > 2 else [_DEFAULT_CLASS, *path]
        if re.fullmatch(r"(objaverse_)?(train|val|test|all)\.(json|csv)", path[0]):
            path[0] += "_"  # Some layouts have a list of this name.
        # Names from a list file are arbitrary. Each part must be a safe file name on one line.
        return [re.sub(r"[\x00-\x1f\\:\ud800-\udfff]|^\.|^$", "_", part) for part in path]

    def get_short_path(name: str) -> ModelPath:
        class_name, model, *_ = split_name(name)
        # ModelNet's names are CLASS/SPLIT/MODEL.
        return get_long_path(name) if is_split_directory(model) else ModelPath(class_name, model)

    def get_long_path(name: str) -> ModelPath:
        class_name, *rest = split_name(name)
        return ModelPath(class_name, "_".join(rest))

    def get_hashed_path(name: str) -> ModelPath:
        class_name, model = get_long_path(name)
        digest = hashlib.sha256(ascii(name).encode()).hexdigest()[:12]
        return ModelPath(class_name, f"{model[-60:]}_{digest}")

    paths = {name: get_short_path(name) for name in names}
    for get_fallback_path in (get_long_path, get_hashed_path):
        # Some file systems are case-insensitive.
        counts = collections.Counter("/".join(path).lower() for path in paths.values())
        for name, path in paths.items():
            is_duplicate = counts["/".join(path).lower()] > 1
            if is_duplicate or path.model.endswith(".lst") or len(path.model.encode()) > 200:
                paths[name] = get_fallback_path(name)
    return paths


def group_by_split(
    names: Sequence[str], paths: Mapping[str, ModelPath]
) -> dict[str, dict[str, list[str]]]:
    """The models of `names` by split, including "all", and by class.

    `paths` covers the whole store. A class without a model in a split is absent from it.
    """
    groups: dict[str, dict[str, list[str]]] = {split: {} for split in (*DEFAULT_FRACTIONS, "all")}
    splits = assign_splits(names, paths)
    for path, split in sorted(zip([paths[name] for name in names], splits, strict=True)):
        for models in (groups[split], groups["all"]):
            models.setdefault(path.class_name, []).append(path.model)
    return groups


def decompose_transform(transform: Matrix) -> tuple[float, NDArray[np.float64]]:
    """The scale and (3,) shift from the unit cube to source coordinates, reoriented by --axes."""
    scale = float(np.abs(transform[:3, :3]).max())
    return scale, transform[:3, :3].T @ transform[:3, 3] / scale


def compute_bounds(points: NDArray[np.float32]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The (3,) centre and (3,) extents of the bounding box of (N, 3) `points`."""
    columns = np.ascontiguousarray(points.T, np.float64)
    low, high = columns.min(1), columns.max(1)
    return (low + high) / 2, high - low
