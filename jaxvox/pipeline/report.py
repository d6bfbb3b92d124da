"""The summary of a run and of its output."""

import collections
import dataclasses
from collections.abc import Mapping

from jaxvox.pipeline.revisions import is_outdated
from jaxvox.sampling.recipe import Recipe
from jaxvox.sampling.samples import Strategy
from jaxvox.store.entries import Skipped
from jaxvox.store.manifest import Manifest
from jaxvox.store.storage import Location


@dataclasses.dataclass(frozen=True)
class Report:
    """The result of `precompute` or `export`.

    Attributes:
        output: The `Path` of the store or HDF5 file, or the URL of a store in a bucket.
        recipe: The recipe, with the levels that were sampled.
        names: All shapes in the output, in order.
        strategies: For each level, how many shapes used each strategy. Empty if grids-only.
        skipped: The inputs that could not be read, each with its `name`, `file` and `cause`.
        kept: The stored shapes whose source can no longer be read, with the same attributes.
        empty: The shapes without an occupied voxel.
        coarse: The shapes whose source is coarser than the finest level.
        hollow: The meshes that are mostly thin walls around empty space, or have no interior, and
            the voxel files that are unfilled shells.
        cap_fractions: For each mesh with capped holes: the fraction of its surface that is caps.
        buried_fractions: For each mesh with triangles inside its solid: their fraction, by area.
        enclosing: The meshes that enclose one of their own parts, as a room encloses its furniture.
        shrunk: The meshes that occupy only a few voxels, as when a stray part lies far away.
        outdated: The shapes that an older jaxvox processed, and may have misread or left hollow.
        ignored: How many files are not shapes that jaxvox reads, by suffix.
        made: How many shapes this run sampled.
        remade: How many of those were resampled because they were outdated.
        unchanged: How many shapes were already up to date.
        pruned: How many shapes this run removed.
        empty_splits: For an export to a directory: by split, the classes that have no shape in it.

    >>> report = jaxvox.precompute("examples/data", "out/store", resolutions=[16])
    >>> len(report.names), report.skipped, report.hollow
    (6, [], ['shell'])
    """

    output: Location
    recipe: Recipe
    names: list[str] = dataclasses.field(repr=False)
    strategies: dict[int, dict[Strategy, int]] = dataclasses.field(default_factory=dict)
    skipped: list[Skipped] = dataclasses.field(default_factory=list)
    kept: list[Skipped] = dataclasses.field(default_factory=list)
    empty: list[str] = dataclasses.field(default_factory=list, repr=False)
    coarse: list[str] = dataclasses.field(default_factory=list, repr=False)
    hollow: list[str] = dataclasses.field(default_factory=list, repr=False)
    outdated: list[str] = dataclasses.field(default_factory=list, repr=False)
    ignored: dict[str, int] = dataclasses.field(default_factory=dict)
    made: int = 0
    remade: int = 0
    unchanged: int = 0
    pruned: int = 0
    empty_splits: dict[str, list[str]] = dataclasses.field(default_factory=dict, repr=False)
    cap_fractions: dict[str, float] = dataclasses.field(default_factory=dict, repr=False)
    buried_fractions: dict[str, float] = dataclasses.field(default_factory=dict, repr=False)
    enclosing: list[str] = dataclasses.field(default_factory=list, repr=False)
    shrunk: list[str] = dataclasses.field(default_factory=list, repr=False)

    @staticmethod
    def from_manifest(output: Location, manifest: Manifest) -> "Report":
        recipe, entries = manifest.settings.recipe, list(manifest.entries)
        digits = zip(*(entry.strategies for entry in entries), strict=True)
        strategies = {
            level: {Strategy(int(d)): n for d, n in sorted(collections.Counter(column).items())}
            for level, column in zip(recipe.resolutions, digits, strict=False)
        }
        return Report(
            output,
            recipe,
            [entry.name for entry in entries],
            strategies,
            manifest.skipped,
            manifest.kept,
            empty=[entry.name for entry in entries if entry.empty],
            coarse=[entry.name for entry in entries if entry.side < max(recipe.resolutions)],
            hollow=[entry.name for entry in entries if entry.hollow],
            outdated=[entry.name for entry in entries if is_outdated(entry, manifest.settings)],
            cap_fractions={e.name: e.cap_fraction for e in entries if e.cap_fraction},
            buried_fractions={e.name: e.buried_fraction for e in entries if e.buried_fraction},
            enclosing=[entry.name for entry in entries if entry.enclosing],
            shrunk=[entry.name for entry in entries if entry.shrunk],
        )


def format_suffix_counts(counts: Mapping[str, int]) -> str:
    ranked = collections.Counter(counts).most_common()
    return ", ".join(f"{count:,} {suffix or 'without a suffix'}" for suffix, count in ranked)
