"""Text and JSON summaries of a dataset, and the progress bar."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxvox.cli.text import print_message
from jaxvox.exporters.hdf5 import TRAINERS
from jaxvox.exporters.layouts import LAYOUTS
from jaxvox.filesystem import is_hdf5
from jaxvox.pipeline.report import Report, format_suffix_counts
from jaxvox.sampling.recipe import Recipe
from jaxvox.sampling.samples import Strategy
from jaxvox.store.entries import Skipped
from jaxvox.store.layout import MANIFEST_KEY
from jaxvox.store.reader import StoreReader
from jaxvox.store.schema import UNMATCHED
from jaxvox.store.storage import Location, parse_locations
from jaxvox.training.readers import open_reader

_STRATEGY_LABELS = {
    Strategy.BAND: "near the surface",
    Strategy.BAND_SUBSET: "at some of the voxels near it",
    Strategy.LATTICE: "on a regular grid",
    Strategy.RANDOM: "uniformly at random",
    Strategy.ALL: "in every voxel",
}
_MAX_LISTED_ENTRIES = 50
_REPORT_KEYS = (
    *("empty", "coarse", "hollow", "cap_fractions", "buried_fractions"),
    *("enclosing", "shrunk", "outdated", "names"),
)


@contextlib.contextmanager
def create_progress_bar(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """Yield a callback that takes `(completed, total)`, or None if stderr is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=None)
        yield lambda completed, total: bar.update(task, completed=completed, total=total)


def describe_dataset(paths: Sequence[str]) -> tuple[Report, dict[str, Any]]:
    """Return the report and the JSON description of stores or an HDF5 file."""
    reader = open_reader(locations := parse_locations(paths))
    path = Path(paths[0]) if isinstance(locations[0], Path) else locations[0]
    details: dict[str, Any] = {}
    if isinstance(reader, StoreReader):
        report = Report.from_manifest(reader.label if len(paths) > 1 else path, reader.manifest)
        details = {"format_version": reader.manifest.version, "settings": reader.settings.to_json()}
    else:
        report = Report(path, reader.recipe, reader.names)
    strategies = report.strategies.items()
    return report, {
        "shapes": len(report.names),
        "recipe": report.recipe.name,
        "budgets": dict(report.recipe.budgets),
        **details,
        "strategies": {level: {s.name: n for s, n in row.items()} for level, row in strategies},
        "skipped": [entry._asdict() for entry in report.skipped],
        "kept": [entry._asdict() for entry in report.kept],
        **{key: getattr(report, key) for key in _REPORT_KEYS},
    }


def print_report(report: Report, format: str | None = None) -> None:
    heading = f"{report.output}: {len(report.names):,} shape(s)"
    if format in LAYOUTS:
        print_message(f"{heading}, for {LAYOUTS[str(format)].TRAINERS}")
    else:
        print_message(f"{heading}, recipe {report.recipe.name}")
        _print_levels(report)
    for split, classes in report.empty_splits.items():
        _print_names(classes, f"class(es) without a {split} shape")
    if report.empty_splits and format == "onet":
        print_message(
            "Such a class has no list for that split. Omit it from the trainer's data.classes."
        )
    if report.remade:
        print_message(
            f"{report.remade:,} rebuilt, since an older jaxvox's results may be incorrect"
        )
    if ignored := report.ignored:
        print_message(f"{sum(ignored.values()):,} file(s) ignored: {format_suffix_counts(ignored)}")
    _print_names(report.empty, "empty")
    _print_names(report.coarse, f"coarser than level {max(report.recipe.resolutions)}")
    _print_names(report.hollow, "hollow, with thin walls and little or no interior")
    _print_fractions(report.cap_fractions, "with capped holes (fraction of the surface)")
    _print_fractions(report.buried_fractions, "with buried triangles (fraction of their area)")
    _print_names(report.enclosing, "enclosing other parts, which add no surface")
    _print_names(report.shrunk, "shrunk to a few voxels, as by a stray part far away")
    _print_names(
        report.outdated, "built by an older jaxvox, maybe incorrectly (rerun `jaxvox prepare`)"
    )
    _print_failures(report.kept, "kept, though now unreadable", report.output)
    _print_failures(report.skipped, "skipped", report.output)
    if is_hdf5(report.output):
        _print_trainer_compatibility(report.recipe)


def _print_names(
    names: list[str], description: str, format_name: Callable[[str], str] = repr
) -> None:
    if names:
        examples = ", ".join(map(format_name, names[:5])) + (", ..." if len(names) > 5 else "")
        print_message(f"{len(names):,} {description}: {examples}")


def _print_fractions(fractions: dict[str, float], description: str) -> None:
    names = sorted(fractions, key=lambda name: -fractions[name])
    _print_names(names, description, lambda name: f"{name!r} {fractions[name]:.1%}")


def _print_failures(entries: Sequence[Skipped], description: str, output: Location) -> None:
    if not entries:
        return
    print_message(f"{len(entries):,} {description}:")
    # A published list may name thousands of missing models, which must not hide other failures.
    unmatched = [entry for entry in entries if entry.cause == UNMATCHED]
    others = [entry for entry in entries if entry.cause != UNMATCHED]
    # Only a store records the causes, so for any other output the list is not truncated.
    is_store = isinstance(output, str) or (output / MANIFEST_KEY).exists()
    listed = others[: _MAX_LISTED_ENTRIES if is_store else None] + unmatched[:_MAX_LISTED_ENTRIES]
    for entry in listed:
        print_message(f"  {entry.label}: {entry.cause}")
    if len(listed) < len(entries):
        print_message("  ... `jaxvox info --json` lists them all" if is_store else "  ...")


def _print_levels(report: Report) -> None:
    used = sorted({strategy for counts in report.strategies.values() for strategy in counts})
    print_message("".join(f"{title:>12}" for title in ("level", "points", *(s.name for s in used))))
    for resolution, budget in report.recipe.budgets.items():
        counts = (report.strategies.get(resolution, {}).get(strategy, 0) for strategy in used)
        print_message("".join(f"{number:12,}" for number in (resolution, budget, *counts)))
    if legend := [f"{s.name} {_STRATEGY_LABELS[s]}" for s in used if s in _STRATEGY_LABELS]:
        print_message(f"Shapes by where their points are sampled: {', '.join(legend)}.")
    if Strategy.RANDOM in used or (Strategy.LATTICE in used and report.recipe.name == "paper"):
        print_message("--recipe adaptive keeps them near the surface.")


def _print_trainer_compatibility(recipe: Recipe) -> None:
    if recipe.name in TRAINERS:
        print_message(f"This file is compatible with {TRAINERS[recipe.name]}.")
    else:
        grid = f"a grid of {recipe.index_side}" if recipe.index_side else "each level's own grid"
        print_message(f"This is neither of the authors' recipes. Its points index {grid}.")
