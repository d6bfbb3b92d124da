"""The sampler's public functions, each for one shape."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvox.errors import UsageError
from jaxvox.grids import bits, kernels
from jaxvox.grids.bits import U32
from jaxvox.grids.kernels import Kernel, check_kernel, pack_host_voxels
from jaxvox.grids.voxels import PackedVoxels, Voxels, validate_grid
from jaxvox.runtime.ops import Array, cast_varying_like, loop_vmap_on_cpu
from jaxvox.runtime.platform import platform_jit
from jaxvox.sampling import random
from jaxvox.sampling.keys import Purpose, derive_stream_seed, get_key_data
from jaxvox.sampling.recipe import Recipe, resolve_recipe
from jaxvox.sampling.refine import draw_cell_points
from jaxvox.sampling.samples import Levels, Samples, get_index_dtype, take_rows
from jaxvox.sampling.selection import select_voxels, unravel_positions
from jaxvox.validation import validate_int


def prepare(
    key: Array,
    voxels: Voxels,
    *,
    recipe: str | Recipe = "paper",
    resolutions: Iterable[int] | None = None,
    kernel: Kernel = "auto",
) -> dict[int, Samples]:
    """Pool one shape to each level of a recipe, and sample it there.

    A level's samples depend on the key, the voxels and the recipe, and on nothing else.

    Args:
        key: A JAX key, such as `shape_key(seed, name)`.
        voxels: A grid of any size, indexed [x, y, z]: bool, integer or packed. It is resized to
            each level as by `resample`.
        recipe: A preset's name or a `Recipe`.
        resolutions: Which of the recipe's levels to sample. The others cost nothing.
        kernel: "dense", "packed" or "auto". All give the same samples.

    Returns:
        By level, `Samples` of (budget, ndim) points.

    >>> ball = np.square(np.indices((64, 64, 64)) - 31.5).sum(0) < 10**2
    >>> jaxvox.prepare(jax.random.key(0), ball, resolutions=[32])[32].points.shape
    (8192, 3)
    """
    recipe = resolve_recipe(recipe, resolutions)
    check_kernel(kernel)
    grid = pack_host_voxels(validate_grid(voxels, recipe.ndim))
    return sample_levels(get_key_data(key), grid, recipe, kernel)


@platform_jit("recipe", "kernel")
def sample_levels(key: Array, voxels: Voxels, recipe: Recipe, kernel: Kernel) -> Levels:
    """`prepare` for validated arguments. `key` is uint32 key data."""
    grids: dict[int, PackedVoxels] = {}
    for level in sorted({*recipe.budgets, recipe.index_side or min(recipe.budgets)}, reverse=True):
        finer = [grid for grid in grids.values() if grid.depth % level == 0]
        grids[level] = kernels.compute_level(finer[-1] if finer else voxels, level, kernel)

    def sample_level(key: Array, grid: PackedVoxels, fine: PackedVoxels) -> Samples:
        positions, strategy, num_structured = select_voxels(key, grid, recipe, kernel)
        values = bits.has_members(jnp.asarray(grid.words), positions)
        indices = unravel_positions(positions, grid)
        if fine.depth != grid.depth:
            seed = derive_stream_seed(key, grid.depth, Purpose.WITHIN_CELL)
            indices = draw_cell_points(seed, indices, values, fine, fine.depth // grid.depth)
        indices = indices.astype(get_index_dtype(fine.depth))
        return Samples(indices, values, grid, strategy, num_structured, grid.depth, fine.depth)

    @loop_vmap_on_cpu
    def sample_grids(key: Array, grids: dict[int, PackedVoxels]) -> Levels:
        return {
            level: sample_level(key, grids[level], grids[recipe.index_side or level])
            for level in recipe.budgets
        }

    return sample_grids(*cast_varying_like((key, grids), (key, grids)))


def get_level_structs(recipe: Recipe) -> Levels:
    """Return the output of `sample_levels` as `ShapeDtypeStruct` leaves, without tracing it."""
    struct: Any = jax.ShapeDtypeStruct
    levels, scalars = {}, (struct((), np.int8), struct((), np.int32))
    for level, budget in recipe.budgets.items():
        index_side = recipe.index_side or level
        indices = struct((budget, recipe.ndim), get_index_dtype(index_side))
        words = struct((*[level] * (recipe.ndim - 1), bits.count_words(level)), U32)
        grid = PackedVoxels(words, level)
        levels[level] = Samples(indices, struct((budget,), bool), grid, *scalars, level, index_side)
    return levels


def sample_points(
    key: Array, voxels: Voxels, num_points: int, *, radius: int = 3, kernel: Kernel = "auto"
) -> Samples:
    """Sample a 2D or 3D grid at its own resolution, by the paper's rules.

    This is `prepare` with one level, the grid's longest axis, and `num_points` as its budget.

    Returns:
        `Samples` of (num_points, ndim) points.

    >>> jaxvox.sample_points(jax.random.key(0), np.ones((12, 12, 12), bool), 500).indices.shape
    (500, 3)
    """
    grid = validate_grid(voxels, 2, 3)
    resolution = max(grid.shape)
    recipe = Recipe({resolution: num_points}, radius=radius, ndim=grid.ndim)
    return prepare(key, grid, recipe=recipe, kernel=kernel)[resolution]


def sample_pixels(image: Voxels) -> Samples:
    """Sample every pixel centre of a 2D shape in C order, after padding it to a square.

    Returns:
        `Samples` of (resolution², 2) points.

    >>> jaxvox.sample_pixels(np.eye(2, dtype=bool)).values.tolist()
    [True, False, False, True]
    """
    image = validate_grid(image, 2)
    unused_key = np.zeros(2, U32)
    return sample_points(unused_key, image, max(image.shape) ** 2)


def subsample(key: Array, samples: Samples, num_points: int) -> Samples:
    """Draw `num_points` of one shape's rows uniformly without replacement, keeping their order.

    Returns:
        `Samples` of (num_points, ndim) points.

    >>> samples = jaxvox.sample_pixels(np.eye(8, dtype=bool))
    >>> jaxvox.subsample(jax.random.key(0), samples, 10).points.shape
    (10, 2)
    """
    if not isinstance(samples, Samples):
        raise TypeError(f"samples must be `Samples`, as in `prepare(...)[64]`, not {type(samples)}")
    if samples.values.ndim != 1:
        raise UsageError(
            f"samples.values must have 1 axis, but its shape is {samples.values.shape}. "
            "For a batch, use `jax.vmap`."
        )
    num_points = validate_int("num_points", num_points, 1, len(samples.values))
    return _subsample_rows(get_key_data(key), samples, num_points)


@platform_jit("size")
def _subsample_rows(key: Array, samples: Samples, size: int) -> Samples:
    total = len(samples.values)

    @loop_vmap_on_cpu
    def draw_rows(key: Array) -> jax.Array:
        seed = derive_stream_seed(key, samples.resolution, Purpose.SUBSAMPLE)
        ranks = random.draw_rank_set(seed, jnp.full_like(seed[0], total), size, total)
        return bits.list_members(ranks, size)

    return take_rows(jax.tree.map(jnp.asarray, samples), draw_rows(key))
