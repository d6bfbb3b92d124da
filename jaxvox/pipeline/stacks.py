"""Reading the items of stacks, which is fastest in ascending order."""

import contextlib
from pathlib import Path

from jaxvox.formats.arrays import has_external_data
from jaxvox.formats.reading import LoadedSource, open_shapes, translate_parse_errors
from jaxvox.grids.transforms import TransformedGrid
from jaxvox.store.settings import Settings


class StackReader:
    """Keeps the last stack open, since a zipped one would be inflated again from its start."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._open_file = settings, contextlib.ExitStack()
        self._path: Path | None = None

    def load_item(self, path: Path, item: int, *, read_ahead: bool) -> LoadedSource:
        """Load one item. With `read_ahead`, a block of the following ones is read with it."""
        if path != self._path:
            self.close()
            shapes = open_shapes(path, self._settings.recipe.ndim, self._settings.read)
            self._stack = self._block = self._open_file.enter_context(shapes)
            self._path, self._block_items = path, range(0)
        with translate_parse_errors():
            if read_ahead and item not in self._block_items:
                with contextlib.suppress(OSError):  # A corrupt chunk fails only its own items.
                    self._block, self._block_items = self._stack.read_block(item)
            if item in self._block_items:
                voxels = self._block.read_grid(item - self._block_items.start)
            else:
                voxels = self._stack.read_grid(item)
        grid, is_external = TransformedGrid.from_grid(voxels), has_external_data(self._stack.array)
        return LoadedSource.from_grid(grid, "voxels", is_external=is_external)

    def close(self) -> None:
        self._path = None
        self._open_file.close()
