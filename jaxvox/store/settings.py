"""Everything other than the input files that determines a store's content."""

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from jaxvox.errors import StoreError, UsageError
from jaxvox.fields.field import NEAR, UNIFORM, validate_counts
from jaxvox.grids.solidify import MAX_GAP
from jaxvox.grids.transforms import parse_axes
from jaxvox.grids.voxels import MAX_RESOLUTION
from jaxvox.meshes.quantize import validate_frame
from jaxvox.options import METHODS, ReadOptions, ShapeOptions
from jaxvox.sampling.keys import MAX_SEED, STREAM_VERSION
from jaxvox.sampling.recipe import Recipe
from jaxvox.store.schema import (
    FIELD_OPTION_KEYS,
    READ_OPTION_KEYS,
    RECIPE_KEYS,
    SHAPE_OPTION_KEYS,
    select_attributes,
)
from jaxvox.validation import check_choice, validate_int

_DEFAULT_MESH_RESOLUTION = 256
_MAX_STORED_FIELD_POINTS = 2**22


@dataclasses.dataclass(frozen=True)
class Settings(ShapeOptions):
    """The recipe and the options that affect the stored data, validated and in canonical form."""

    recipe: Recipe
    read: ReadOptions = dataclasses.field(default_factory=ReadOptions)
    stream_version: int = STREAM_VERSION
    # The settings of a newer jaxvox, by name. Its store can be read, but not updated.
    unknown: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        canonical: dict[str, Any] = {
            "seed": validate_int("seed", self.seed, 0, MAX_SEED),
            "gap": validate_int("gap", self.gap, 0, MAX_GAP),
            "frame": validate_frame(self.frame),
        }
        if self.axes is not None:
            axes = parse_axes(self.axes, self.recipe.ndim)
            canonical["axes"] = ",".join(("-" if flip else "") + "xyz"[axis] for axis, flip in axes)
        if self.mesh_resolution is not None:
            resolution = validate_int("mesh_resolution", self.mesh_resolution, 1, MAX_RESOLUTION)
            canonical["mesh_resolution"] = resolution
        if self.near is not None:
            near = validate_counts("near", self.near)
            canonical["near"] = None if dict(near) == NEAR else dict(near)
        if self.uniform is not None:
            uniform = validate_int("uniform", self.uniform, 0, _MAX_STORED_FIELD_POINTS)
            canonical["uniform"] = None if uniform == UNIFORM else uniform
        if not self.field and (self.near, self.uniform) != (None, None):
            raise UsageError("--near and --uniform require --field")
        for name, value in canonical.items():
            object.__setattr__(self, name, value)
        validate_int("the number of field points", self.field_size, 1, _MAX_STORED_FIELD_POINTS)
        if self.normalize is not None:
            check_choice("normalize", self.normalize, ("diagonal",))
        method = self.recipe.solidify if self.solidify is None else self.solidify
        if self.recipe.ndim == 3:
            check_choice("solidify", method, METHODS)
        else:
            check_choice("for 2D shapes, solidify", method, ("none",))
        if self.field and self.recipe.ndim == 2:
            raise UsageError("--field requires a 3D recipe, got recipe.ndim=2")
        if self.grid_resolution > MAX_RESOLUTION:
            raise UsageError(
                f"levels {self.recipe.resolutions} must be pooled from one grid of resolution "
                f"{self.grid_resolution}, but the limit is {MAX_RESOLUTION}. Use separate stores."
            )

    @property
    def grid_resolution(self) -> int:
        """The resolution of the coarsest grid that every level can be pooled from exactly."""
        return self.recipe.index_side or math.lcm(*self.recipe.resolutions)

    @property
    def raster_resolution(self) -> int:
        """The resolution at which meshes are voxelized, and of the grid stored with a surface."""
        return self.mesh_resolution or max(_DEFAULT_MESH_RESOLUTION, *self.recipe.resolutions)

    @property
    def field_counts(self) -> dict[str, Any]:
        """The keywords of `sample_field`."""
        near = NEAR if self.near is None else self.near
        return {"near": near, "uniform": UNIFORM if self.uniform is None else self.uniform}

    @property
    def field_size(self) -> int:
        return int(sum(self.field_counts["near"].values()) + self.field_counts["uniform"])

    @property
    def _option_keys(self) -> list[str]:
        return [*SHAPE_OPTION_KEYS, *(k for k in FIELD_OPTION_KEYS if getattr(self, k) is not None)]

    def estimate_worker_bytes(self) -> int:
        """The peak memory of a process that prepares or exports ordinary shapes."""
        is_large = max(self.raster_resolution, self.grid_resolution) > 512
        return 4 * 10**9 if is_large else 15 * 10**8

    def to_json(self) -> dict[str, Any]:
        recipe = select_attributes(self.recipe, RECIPE_KEYS)
        content = {
            **select_attributes(self, self._option_keys),
            "recipe": {**recipe, "budgets": dict(self.recipe.budgets)},
            "read": select_attributes(self.read, READ_OPTION_KEYS),
            "stream_version": self.stream_version,
            **self.unknown,
        }
        return dict(json.loads(json.dumps(content)))  # The round trip converts tuples and int keys.

    def format_for_fingerprint(self) -> str:
        """The text that a pickled `Dataset` hashes. Changing it invalidates existing pickles."""

        def format_fields(value: object, keys: Iterable[str]) -> str:
            return ", ".join(f"{key}={getattr(value, key)!a}" for key in keys)

        return (
            f"Settings({format_fields(self, self._option_keys)}, "
            f"recipe=Recipe({format_fields(self.recipe, RECIPE_KEYS)}), "
            f"read=ReadOptions({format_fields(self.read, READ_OPTION_KEYS)}), "
            f"{format_fields(self, ('stream_version', 'unknown'))})"
        )

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Settings":
        """A missing setting gets its default, which is the behaviour of versions that lack it."""
        keys = *SHAPE_OPTION_KEYS, *FIELD_OPTION_KEYS
        shape_options = {key: fields[key] for key in keys if key in fields}
        if near := shape_options.get("near"):
            shape_options["near"] = {float(key): count for key, count in near.items()}
        read = {key: fields["read"][key] for key in READ_OPTION_KEYS if key in fields["read"]}
        known = {*shape_options, *read, "recipe", "read", "stream_version"}
        unknown = {key: item for key, item in (fields | fields["read"]).items() if key not in known}
        try:
            return Settings(
                parse_recipe(fields["recipe"]),
                read=ReadOptions(**read),
                stream_version=fields["stream_version"],
                unknown=unknown,
                **shape_options,
            )
        except UsageError as error:
            raise StoreError(f"unsupported stored settings: {error}. Upgrade jaxvox.") from error

    def check_stored_settings(self, stored: "Settings", output: object) -> None:
        """Raise a `StoreError` if `output` was written with different settings, `stored`."""
        if stored.unknown:
            raise StoreError(
                f"{output} has settings that this jaxvox does not support: {dict(stored.unknown)}. "
                "Upgrade jaxvox, or replace it with --overwrite."
            )
        if changed := stored.find_differences(self):
            differences = [f"{name}: stored {old}, requested {new}" for name, old, new in changed]
            raise StoreError(
                f"{output} was written with different settings ({'; '.join(differences)}). Use the "
                "same settings or another output, or replace it with --overwrite."
            )

    def find_differences(self, other: "Settings") -> list[tuple[str, Any, Any]]:
        """Return (name, own value, other value) for each setting that differs."""
        own, others = self._to_flat_dict(), other._to_flat_dict()
        changed = [name for name in own if own[name] != others[name]]
        return [(n, own[n], others[n]) for n in (["recipe"] if "recipe" in changed else changed)]

    def _to_flat_dict(self) -> dict[str, Any]:
        recipe = {f"recipe.{name}": value for name, value in vars(self.recipe).items()}
        options = {name: value for name, value in vars(self).items() if name != "read"}
        return {**options, "recipe": self.recipe.name, **recipe, **vars(self.read)}


def parse_recipe(fields: Mapping[str, Any]) -> Recipe:
    if unknown := fields.keys() - RECIPE_KEYS:
        raise StoreError(f"a newer jaxvox wrote a recipe with {sorted(unknown)}. Upgrade jaxvox.")
    budgets = {int(resolution): budget for resolution, budget in fields["budgets"].items()}
    return Recipe(**{**fields, "budgets": budgets})
