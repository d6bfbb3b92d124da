"""The rule, for every kind of output, that only `--prune` drops a shape."""

from collections.abc import Collection, Sequence

from jaxvox.errors import StoreError
from jaxvox.options import RunOptions
from jaxvox.store.entries import Skipped
from jaxvox.store.storage import Location


def check_shape_removal(
    output: Location, removed: Collection[str], unreadable: Sequence[Skipped], options: RunOptions
) -> None:
    """Raise if `removed` or `unreadable` names any shape, unless `options.prune` is set."""
    names = {*removed, *(entry.name for entry in unreadable)}
    if names and not options.prune:
        remedy = "repair these inputs:" if unreadable else "pass all the inputs."
        raise StoreError(
            f"this run would drop {len(names):,} shape(s) from {output}, such as {min(names)!r}. "
            f"Pass --prune to drop them, or {remedy}",
            *format_causes(unreadable),
        )


def format_causes(skipped: Sequence[Skipped]) -> list[str]:
    return [f"{entry.label}: {entry.cause}" for entry in skipped[:20]]
