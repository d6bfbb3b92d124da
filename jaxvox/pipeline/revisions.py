"""The solidify method for each kind of source, and which stored shapes are outdated."""

from pathlib import Path

from jaxvox.formats.reading import Kind
from jaxvox.formats.registry import is_image
from jaxvox.grids.voxels import MAX_RESOLUTION
from jaxvox.options import Method
from jaxvox.sampling.recipe import ENCODER_RESOLUTION
from jaxvox.store.entries import Entry
from jaxvox.store.settings import Settings

# Increment this when a file may produce a different shape, and update `is_outdated` to match.
REVISION = 4


def get_solidify_method(kind: Kind, settings: Settings) -> Method:
    default = settings.recipe.solidify
    if kind == "mesh":
        default = "sealed"
    elif kind == "hsp" and default == "two-level":
        default = "none"  # HSP's shapes are solid, and the 2018 script uses them unchanged.
    return settings.solidify or default


def get_max_solidify_resolution(kind: Kind, settings: Settings) -> int:
    """A finer grid is pooled to this resolution before it is solidified.

    The 2018 script works at 64³, where pooling has closed the small holes of a finer surface.
    """
    is_2018 = settings.recipe.name == "implicit-decoder"
    if is_2018 and get_solidify_method(kind, settings) == "two-level":
        return max(ENCODER_RESOLUTION, settings.grid_resolution)
    return MAX_RESOLUTION


def is_outdated(entry: Entry, settings: Settings) -> bool:
    """Whether the current revision may decode or solidify the source of `entry` differently."""
    if settings.field and entry.revision < (4 if entry.kind == "mesh" else 3):
        return True  # Its distances were approximate, or its exterior had gaps.
    if entry.kind == "mesh":
        # Revision 2 sealed watertight components, and transformed the grid instead of the vertices.
        has_changed = settings.solidify is None or settings.axes or settings.normalize
        return entry.revision < (3 if has_changed else 2)
    return entry.revision < 1 and (
        is_image(Path(entry.file)) or entry.side > get_max_solidify_resolution(entry.kind, settings)
    )
