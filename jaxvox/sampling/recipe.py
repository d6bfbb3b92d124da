"""Recipes: the sampler's settings."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, Self, get_args

from jaxvox.errors import UsageError
from jaxvox.grids.kernels import MAX_RADIUS
from jaxvox.grids.voxels import MAX_RESOLUTION
from jaxvox.options import METHODS, Method
from jaxvox.validation import check_choice, validate_int

Overflow = Literal["lattice", "cells", "subset"]

MAX_BUDGET = 2**27
# IM-NET's encoder takes a grid of this resolution, whichever levels are sampled.
ENCODER_RESOLUTION = 64


def validate_resolutions(resolutions: Iterable[int]) -> list[int]:
    if not isinstance(resolutions, Iterable) or not (levels := list(resolutions)):
        raise UsageError(f"resolutions is {resolutions!r}, but must list levels, such as (32, 64)")
    return [validate_int("a level", level, 1, MAX_RESOLUTION) for level in levels]


class Budgets(Mapping[int, int]):
    """A frozen, hashable mapping from resolution to point count, coarsest level first."""

    def __init__(self, budgets: Mapping[int, int], ndim: int) -> None:
        if not isinstance(budgets, Mapping) or not budgets:
            raise UsageError(f"budgets is {budgets!r}, but must be like {{level: point_count}}")
        self._points: dict[int, int] = {}
        for level in sorted(validate_resolutions(budgets)):
            name, voxel_count = f"the budget at level {level}", level**ndim
            self._points[level] = budget = validate_int(name, budgets[level], 1, MAX_BUDGET)
            if budget > voxel_count:
                raise UsageError(
                    f"{name} is {budget:,} points, but that grid has only {voxel_count:,} voxels. "
                    f"Request {voxel_count} or fewer, or use a finer level."
                )

    def __getitem__(self, level: int) -> int:
        return self._points[level]

    def __iter__(self) -> Iterator[int]:
        return iter(self._points)

    def __len__(self) -> int:
        return len(self._points)

    def __hash__(self) -> int:
        return hash(tuple(self._points.items()))

    def __repr__(self) -> str:
        return repr(self._points)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What to sample at each level. Frozen and hashable; the defaults are the paper's.

    Attributes:
        budgets: The number of points at each level, by resolution.
        radius: The band's distance from the surface, in voxels of the level.
        min_radius: If set, a band that is over budget narrows, down to this radius.
        clear_walls: Exclude from the band all voxels within its radius of the grid boundary.
        exact_fit: Whether a band of exactly the budget fits.
        overflow: What replaces a band that does not fit. "lattice": the voxels with even
            coordinates. "cells": a voxel of each 2×2×2 cell, occupied if possible. Either falls
            back to random points if it is over budget too. "subset": a uniform subset of the band.
        subset_share: The fraction of the budget used for that subset.
        index_side: If set, each point moves to a voxel of a grid of this resolution, drawn
            uniformly from those in its cell that have the cell's value.
        solidify: How `precompute` fills voxel files by default. `prepare` does not use it.
        ndim: 3, or 2 for images.

    >>> jaxvox.Recipe(budgets={48: 20_000}, radius=2).resolutions
    (48,)
    >>> jaxvox.Recipe.named("im-net").budgets
    {16: 4096, 32: 4096, 64: 16384}
    """

    budgets: Mapping[int, int] = dataclasses.field(
        default_factory=lambda: {16: 4096, 32: 8192, 64: 32768, 128: 131072}
    )
    _: dataclasses.KW_ONLY
    radius: int = 3
    min_radius: int | None = None
    clear_walls: bool = False
    exact_fit: bool = True
    overflow: Overflow = "lattice"
    subset_share: float = 1.0
    index_side: int | None = None
    solidify: Method = "none"
    ndim: int = 3

    def __post_init__(self) -> None:
        def validate_field(name: str, low: int, high: int) -> None:
            object.__setattr__(self, name, validate_int(name, getattr(self, name), low, high))

        validate_field("ndim", 2, 3)
        validate_field("radius", 0, MAX_RADIUS)
        object.__setattr__(self, "budgets", Budgets(self.budgets, self.ndim))
        check_choice("overflow", self.overflow, get_args(Overflow))
        check_choice("solidify", self.solidify, METHODS)
        if self.min_radius is not None:
            validate_field("min_radius", 0, self.radius)
        if not 0 < self.subset_share <= 1:
            raise UsageError(f"subset_share is {self.subset_share}, but must be in (0, 1]")
        if self.index_side is not None:
            validate_field("index_side", 1, MAX_RESOLUTION)
            factors = [factor for factor in (32, 16, 8, 4, 2, 1) if self.index_side % factor == 0]
            choices = tuple(str(self.index_side // factor) for factor in factors)
            for level in self.budgets:
                check_choice(f"with index_side={self.index_side}, a level", str(level), choices)

    @staticmethod
    def named(name: str) -> "Recipe":
        """Get a preset: "paper", "implicit-decoder", "im-net", "adaptive" or "pixels"."""
        check_choice("recipe", name, tuple(PRESETS))
        return PRESETS[name]

    def replace(self, **changes: Any) -> Self:
        """Return a copy with the given fields changed."""
        return dataclasses.replace(self, **changes)

    @property
    def resolutions(self) -> tuple[int, ...]:
        """The resolutions of the levels, ascending."""
        return tuple(self.budgets)

    @property
    def name(self) -> str:
        """The preset that matches this in all fields but `budgets` and `solidify`, or "custom"."""
        ignored = {"budgets": None, "solidify": None}
        fields = vars(self) | ignored
        return next((name for name in PRESETS if vars(PRESETS[name]) | ignored == fields), "custom")


PRESETS = {
    "paper": Recipe(),
    "implicit-decoder": Recipe(
        {16: 4096, 32: 8192, 64: 32768},
        clear_walls=True,
        exact_fit=False,
        overflow="cells",
        solidify="two-level",
    ),
    "im-net": Recipe(
        {16: 4096, 32: 4096, 64: 16384},
        radius=1,
        clear_walls=True,
        overflow="subset",
        index_side=256,
        solidify="carve",
    ),
    "adaptive": Recipe(min_radius=1, overflow="subset", subset_share=7 / 8),
    "pixels": Recipe({16: 16**2, 32: 32**2, 64: 64**2}, ndim=2),
}


def resolve_recipe(recipe: str | Recipe, resolutions: Iterable[int] | None = None) -> Recipe:
    """Look up `recipe` if it is a preset's name, and restrict it to `resolutions`."""
    recipe = recipe if isinstance(recipe, Recipe) else Recipe.named(recipe)
    if resolutions is None:
        return recipe
    budgets = {}
    for level in validate_resolutions(resolutions):
        if level not in recipe.budgets and recipe.ndim == 3:
            example = min(level**3, 4 * level**2)
            raise UsageError(
                f"the recipe has no budget for level {level}, only for {recipe.resolutions}. Set "
                f"one with `recipe=Recipe.named(...).replace(budgets={{{level}: {example}}})`, "
                f"or with `--budget {level}={example}`."
            )
        budgets[level] = recipe.budgets.get(level, level**2)
    return recipe.replace(budgets=budgets)
