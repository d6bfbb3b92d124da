"""Select the array of a file that holds the shapes, infer its axis layout, and binarize it."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from jaxvox.errors import ReadError
from jaxvox.formats.images import find_foreground, is_border_set
from jaxvox.grids.resize import permute_axes
from jaxvox.grids.voxels import PackedVoxels, check_grid_shape, pack, unpack
from jaxvox.options import ReadOptions

UNNAMED = "(unnamed)"  # The key of the only array in a .npy file.

MAX_SHAPES_PER_FILE = 2_000_000
_BYTES_PER_BLOCK = 2**22
_VOXELS_PER_SLAB = 2**24
# An axis up to this length is more likely to hold coordinates or colours than to be spatial.
_MAX_CHANNELS = 4


class LazyArray(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    def __getitem__(self, index: Any, /) -> Any: ...


def has_external_data(array: LazyArray) -> bool:
    """Whether the values of `array` may be in another file than the one that was opened."""
    return getattr(array, "is_external", False)


@dataclasses.dataclass(frozen=True)
class BrokenLink:
    """Placeholder for an array that a file links to, but whose target is missing."""

    cause: str
    shape: tuple[int, ...] = ()
    dtype: np.dtype[Any] = np.dtype(object)

    def __getitem__(self, index: Any, /) -> Any:
        raise ReadError(self.cause)


class NoShapeError(ReadError):
    """The file is valid but holds other data, such as labels."""


@dataclasses.dataclass(frozen=True)
class ShapeArray:
    """An array of one shape or of a stack, with a letter in `layout` for each of its axes."""

    array: LazyArray
    layout: str
    options: ReadOptions
    packed: PackedVoxels | None = None  # All the shapes, if they are already decoded.

    @staticmethod
    def from_arrays(
        arrays: Mapping[str, LazyArray], ndim: int, options: ReadOptions
    ) -> "ShapeArray":
        array = _select_array(arrays, ndim, options)
        layout = options.layout or _infer_layout(array, ndim)
        if len(layout) != len(array.shape) or ("z" in layout) != (ndim == 3):
            raise ReadError(f"--layout {layout} does not fit {ndim}D shapes in {array.shape}")
        sizes = dict(zip(layout, array.shape, strict=True))
        if sizes.get("c", 1) not in (1, 4):
            raise ReadError(f"the channel count must be 1 or 4 (RGBA), got {sizes['c']}")
        if not 1 <= (count := sizes.get("n", 1)) <= MAX_SHAPES_PER_FILE:
            raise ReadError(f"a stack must have 1 to {MAX_SHAPES_PER_FILE:,} shapes, got {count:,}")
        check_grid_shape(tuple(sizes[axis] for axis in "xyz"[:ndim]))
        return ShapeArray(array, layout, options)

    @property
    def count(self) -> int | None:
        """The number of shapes in a stack, or None for a single shape."""
        return self.array.shape[self.layout.index("n")] if "n" in self.layout else None

    def read_grid(self, item: int | None = None) -> PackedVoxels:
        if self.packed:
            return PackedVoxels(self.packed.words[item], self.packed.depth)
        axes = [axis for axis in self.layout if axis in "xyz"]
        binarize = _binarize_image if len(axes) == 2 else _binarize_slabs
        grid = binarize(self._iterate_slabs(item, axes), self.options)
        return permute_axes(grid, [axes.index(axis) for axis in sorted(axes)])

    def read_block(self, item: int) -> tuple["ShapeArray", range]:
        """Read several small items from `item` on, to amortize the overhead of a read."""
        item_bytes = math.prod(self.array.shape[1:]) * self.array.dtype.itemsize
        items = range(item, min(item + _BYTES_PER_BLOCK // item_bytes, self.count or 0))
        if self.layout[0] != "n" or len(items) < 2:
            return self, range(self.count or 0)
        block = self.array[slice(item, items.stop), *[slice(None)] * (len(self.layout) - 1)]
        packed = None
        if self.layout.replace("c", "") == "nxyz":
            values = block.take(-1, self.layout.index("c")) if "c" in self.layout else block
            # A valid block binarizes as its items would. Otherwise `read_grid` validates each item.
            with contextlib.suppress(ReadError):
                packed = _binarize_slabs([values], self.options)
        return dataclasses.replace(self, array=block, packed=packed), items

    def _iterate_slabs(self, item: int | None, axes: list[str]) -> Iterator[NDArray[Any]]:
        """Yield slices along `axes[0]`, so that a large float grid is never fully in memory."""
        sizes = dict(zip(self.layout, self.array.shape, strict=True))
        step = max(1, _VOXELS_PER_SLAB // math.prod(sizes[axis] for axis in axes[1:]))
        for start in range(0, sizes[axes[0]], step):
            index = {"n": item, "c": sizes.get("c", 1) - 1, axes[0]: slice(start, start + step)}
            yield self.array[tuple(index.get(axis, slice(None)) for axis in self.layout)]


def _select_array(arrays: Mapping[str, LazyArray], ndim: int, options: ReadOptions) -> LazyArray:
    numeric = {name: array for name, array in arrays.items() if array.dtype.kind in "biuf"}
    default_key = "voxels" if ndim == 3 else "pixels"
    key = default_key if options.key is None else options.key.lstrip("/")
    # If no array is named `key`, any broken link may have been the shape.
    for array in [arrays[key]] if key in arrays else arrays.values():
        if isinstance(array, BrokenLink):
            raise ReadError(array.cause + ("" if key in arrays else ". Pick an array with --key."))
    if key in numeric:
        return numeric[key]
    if options.key is not None and UNNAMED not in arrays:
        raise ReadError(f"no numeric array {options.key!r}; found {_format_arrays(arrays)}")
    eligible = {name: array for name, array in numeric.items() if len(array.shape) >= ndim}
    grids = {name: array for name, array in eligible.items() if _is_grid_like(array.shape, ndim)}
    candidates = grids or (eligible if options.layout else {})
    if len(candidates) > 1:
        raise ReadError(f"found several grids: {_format_arrays(candidates)}; pick one with --key")
    if candidates:
        return next(iter(candidates.values()))
    hint = " If that is a shape, name its axes with --layout." if eligible else ""
    hint += " Images need --recipe pixels." if ndim == 3 else ""
    error_type = ReadError if eligible or not arrays else NoShapeError
    raise error_type(f"no {ndim}D grid; found {_format_arrays(arrays)}.{hint}")


def _format_arrays(arrays: Mapping[str, LazyArray]) -> str:
    text = ", ".join(f"{name!r} {arrays[name].shape}" for name in list(arrays)[:10]) or "no arrays"
    return f"{text}, ..." if len(arrays) > 10 else text


def _is_grid_like(shape: tuple[int, ...], ndim: int) -> bool:
    sizes = [size for size in shape if size != 1][-ndim:]
    is_cube = len(sizes) == ndim and len(set(sizes)) == 1
    # Point clouds with normals or colours, (N, 2048, 6), have one short axis beside a long one.
    is_table = len(shape) == ndim and shape[-1] <= 9 and shape[-2] >= 32 * shape[-1]
    return is_cube or (sum(size > _MAX_CHANNELS for size in shape) >= ndim and not is_table)


def _infer_layout(array: LazyArray, ndim: int) -> str:
    """Return the only plausible layout, or raise a `ReadError` that lists the candidates."""
    shape, axes = array.shape, "xyz"[:ndim]
    prefix = f"an array of shape {shape} may be"
    stack_or = f"{prefix} a stack of shapes (--layout n{axes}) or"
    if len(shape) == ndim:
        return axes
    if len(shape) == ndim + 2 and shape[-1] == 1:
        return f"n{axes}c"
    if len(shape) == ndim + 2 and shape[1] == 1:
        return f"nc{axes}"
    if len(shape) != ndim + 1:
        raise ReadError(f"name the axes of the {shape} array with --layout, such as n{axes}c")
    if shape[0] == 1:
        return f"c{axes}"
    if shape[-1] == 1:
        if ndim == 3 and shape[0] != shape[1] == shape[2]:
            raise ReadError(f"{prefix} an image stack (--recipe pixels) or a grid (--layout xyzc)")
        return f"{axes}c"
    if len(set(shape[1:])) > 1 and (len(set(shape[:-1])) == 1 or shape[-1] <= _MAX_CHANNELS):
        last_axis = f"a stack along the last axis (--layout {axes}n)"
        raise ReadError(f"{stack_or} {last_axis} or one RGBA shape (--layout {axes}c)")
    if shape[0] == 4 or (shape[0], ndim) == (3, 2):
        rest = (slice(None),) * (ndim - 1)
        if any(array[i, x, *rest].max() > 1 for i in range(shape[0]) for x in range(shape[1])):
            raise ReadError(f"{stack_or} one RGBA shape (--layout c{axes})")
    return f"n{axes}"


def _binarize_slabs(slabs: Iterable[NDArray[Any]], options: ReadOptions) -> PackedVoxels:
    """Apply `above` or `below`. By default, integers > 0 and probabilities > 0.5 are occupied."""
    parts, is_integral, high = [], True, 0.0
    for slab in slabs:
        if slab.dtype == bool:
            pass  # Any threshold is intended for the run's non-boolean files.
        elif options.below is not None:
            slab = slab < options.below
        elif options.above is not None:
            slab = slab > options.above
        else:
            low, high, is_float = slab.min(), max(high, slab.max()), slab.dtype.kind == "f"
            is_integral = is_integral and (not is_float or bool((slab == np.floor(slab)).all()))
            if not low >= 0 or high == math.inf or (high > 1 and not is_integral):
                found = "NaN" if np.isnan(low) else f"values from {low:g} to {high:g}"
                raise ReadError(
                    f"occupancy is ambiguous for an array with {found}. Pass a threshold: "
                    "--below 0 for signed distances, or --above 0.5 for densities."
                )
            slab = slab > (0.5 if is_float else 0)
        parts.append(pack(slab))
    return PackedVoxels(np.concatenate([part.words for part in parts]), parts[0].depth)


def _binarize_image(slabs: Iterable[NDArray[Any]], options: ReadOptions) -> PackedVoxels:
    """Like `_binarize_slabs`, but an image with a light background requires `options.ink`."""
    values = np.concatenate(list(slabs))
    if options.ink in ("dark", "light"):
        return pack(find_foreground(values, np.ones(values.shape, bool), options.ink))
    grid = _binarize_slabs([values], options)
    mask = np.asarray(unpack(grid))
    if options.above is None and options.below is None and is_border_set(mask) and not mask.all():
        raise ReadError(
            "the border is nonzero, so the array may be a dark shape on a light background "
            "(--ink dark) or a mask (--ink light)"
        )
    return grid
