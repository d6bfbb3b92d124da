"""Sampling a batch on the cores of one CPU device.

One XLA call scales poorly to a second core, so each thread makes its own calls, on one shape or on
a fixed-size group of small ones. A new batch size therefore causes no compilation.
"""

import math
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from numpy.typing import NDArray

from jaxvox.grids import bits
from jaxvox.grids.kernels import Kernel
from jaxvox.grids.packed import halve_bools
from jaxvox.grids.resize import can_halve_grid
from jaxvox.grids.voxels import PackedVoxels, Voxels, pack, unpack
from jaxvox.runtime.ops import Array, map_batch
from jaxvox.runtime.platform import platform_jit
from jaxvox.runtime.threads import map_in_parallel
from jaxvox.sampling.prepare import get_level_structs, sample_levels
from jaxvox.sampling.recipe import Recipe
from jaxvox.sampling.samples import Levels

# The approximate number of points plus grid words per call, which amortizes its fixed cost.
_WORK_PER_CALL = 2**19
_MAX_SHAPES_PER_CALL = 16
# JAX shares a NumPy array's memory only if its address is a multiple of this.
_ALIGNMENT = 64


class _CallConfig(NamedTuple):
    """The static arguments of `_sample_group`."""

    recipe: Recipe
    kernel: Kernel
    shape: tuple[int, ...]
    offset: int | None  # If set, `data` is one unpacked grid after this many bytes; else words.


def sample_on_threads(
    keys: Array, grids: Voxels, recipe: Recipe, kernel: Kernel, batch_size: int
) -> Levels:
    """Sample a batch into NumPy arrays. `batch_size` determines the number of shapes per call."""
    keys, grids = jax.tree.map(np.asarray, (keys, grids))
    work_per_shape = sum(recipe.budgets.values()) + math.prod(grids.shape[1:]) // 32
    group_size = min(_WORK_PER_CALL // work_per_shape, _MAX_SHAPES_PER_CALL)
    group_size = group_size if 4 <= group_size <= batch_size // 2 else 1
    can_share_memory = group_size == 1 and len(keys) >= 8 and kernel != "dense"
    offset = _get_zero_copy_offset(grids, recipe) if can_share_memory else None
    config = _CallConfig(recipe, kernel, grids.shape[1:], offset)
    leaves, structure = jax.tree.flatten(get_level_structs(recipe))
    results = _allocate_aligned_arrays([((len(keys), *leaf.shape), leaf.dtype) for leaf in leaves])

    def sample_rows(start: int) -> None:
        rows = slice(start, start + group_size)
        if offset is not None:
            data: Array = _get_aligned_bytes(np.asarray(grids), start, offset)
        else:
            data = grids.words[rows] if isinstance(grids, PackedVoxels) else pack(grids[rows]).words
        group_keys, data = (bits.pad_end(array, 0, group_size) for array in (keys[rows], data))
        for result, output in zip(results, _sample_group(group_keys, data, config), strict=True):
            result[rows] = np.asarray(output)[: len(keys) - start]

    map_in_parallel(sample_rows, range(0, len(keys), group_size))
    return cast(Levels, jax.tree.unflatten(structure, results))


@platform_jit("config")
def _sample_group(keys: Array, data: Array, config: _CallConfig) -> list[jax.Array]:
    def sample_shape(key: Array, data: Array) -> list[jax.Array]:
        grid: Voxels = PackedVoxels(data, config.shape[-1])
        if config.offset is not None:
            grid = halve_bools(unpack(data[config.offset :].reshape(config.shape)))
        return jax.tree.leaves(sample_levels(key, grid, config.recipe, config.kernel))

    return map_batch(sample_shape, keys, data)


def _get_zero_copy_offset(grids: Voxels, recipe: Recipe) -> int | None:
    """Return each grid's address modulo `_ALIGNMENT`, or None if the grids should be packed.

    XLA pools bytes faster than NumPy packs them, so zero-copy is faster if every level is pooled.
    """
    if not isinstance(grids, np.ndarray) or grids.itemsize > 1 or not grids.flags.c_contiguous:
        return None
    resolutions = (*recipe.budgets, recipe.index_side or 1)
    is_pooled = all(can_halve_grid(grids.shape[1:], resolution) for resolution in resolutions)
    return grids.ctypes.data % _ALIGNMENT if is_pooled and grids[0].size % _ALIGNMENT == 0 else None


def _get_aligned_bytes(grids: NDArray[Any], index: int, offset: int) -> NDArray[Any]:
    """Return (1, offset + size) bytes that end with `grids[index]`. Only grid 0 needs a copy."""
    size = grids[0].size
    if index * size >= offset:
        return grids.reshape(1, -1)[:, index * size - offset : (index + 1) * size]
    (copy,) = _allocate_aligned_arrays([((1, offset + size), grids.dtype)])
    copy[0, offset:] = grids[index].ravel()
    return copy


def _allocate_aligned_arrays(
    layouts: list[tuple[tuple[int, ...], np.dtype[Any]]],
) -> list[NDArray[Any]]:
    """Allocate an array per (shape, dtype), aligned so that JAX can use it without a copy.

    They share one buffer, large enough for huge pages. Page faults on small pages would take half
    as long as the sampling.
    """
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in layouts]
    memory = np.empty(sum(sizes) + _ALIGNMENT * len(sizes), np.uint8)
    arrays, start = [], -memory.ctypes.data % _ALIGNMENT
    for (shape, dtype), size in zip(layouts, sizes, strict=True):
        arrays.append(np.ndarray(shape, dtype, memory, start))
        start += size + -size % _ALIGNMENT
    return arrays
