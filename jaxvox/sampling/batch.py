"""Sampling a batch of shapes on all cores or devices."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxvox.errors import UsageError
from jaxvox.grids import bits
from jaxvox.grids.kernels import Kernel, check_kernel, pack_host_voxels
from jaxvox.grids.voxels import Voxels, check_grid_shape, to_occupancy, validate_dtype
from jaxvox.runtime.ops import Array
from jaxvox.runtime.platform import (
    get_default_device,
    is_default_device_cpu,
    is_tracing,
    platform_jit,
)
from jaxvox.runtime.threads import check_not_forked
from jaxvox.sampling.cpu_batch import sample_on_threads
from jaxvox.sampling.keys import get_key_data
from jaxvox.sampling.prepare import sample_levels
from jaxvox.sampling.recipe import Recipe, resolve_recipe
from jaxvox.sampling.samples import Levels, Samples

_BATCH_SPEC = PartitionSpec("shapes")


def prepare_batch(
    keys: Array | Sequence[Array],
    voxels: Voxels,
    *,
    recipe: str | Recipe = "paper",
    resolutions: Iterable[int] | None = None,
    kernel: Kernel = "auto",
) -> dict[int, Samples]:
    """`prepare` for a batch of shapes, on every CPU core or every local device.

    Args:
        keys: One key for each shape, as an array of keys or a list.
        voxels: (B, X, Y, Z), in NumPy or JAX: bool, integer or packed.

    Returns:
        The same as `jax.vmap(prepare)`: `Samples` by level, with a leading axis of B.

    >>> keys = jax.random.split(jax.random.key(0), 3)
    >>> voxels = jax.numpy.ones((3, 16, 16, 16), bool)
    >>> jaxvox.prepare_batch(keys, voxels, resolutions=[16])[16].values.shape
    (3, 4096)
    """
    check_not_forked("JAX")
    recipe = resolve_recipe(recipe, resolutions)
    check_kernel(kernel)
    grids = validate_dtype(voxels)
    if grids.ndim != recipe.ndim + 1 or not grids.shape[0]:
        raise UsageError(
            f"voxels must be a non-empty batch of {recipe.ndim}D grids, but its shape is "
            f"{grids.shape}. For one grid use `prepare`; drop a channel axis with `squeeze`."
        )
    check_grid_shape(grids.shape[1:])
    if isinstance(keys, list | tuple):
        keys = jax.numpy.stack([get_key_data(key) for key in keys])
    key_data = get_key_data(keys, grids.shape[:1])

    if is_tracing():
        return _sample_batch_with_vmap(key_data, to_occupancy(grids), recipe, kernel)
    return cast(Levels, jax.device_put(sample_batch(key_data, grids, recipe, kernel)))


def sample_batch(
    keys: Array, grids: Voxels, recipe: Recipe, kernel: Kernel = "auto", batch_size: int = 0
) -> Levels:
    """Sample concrete, validated grids. A CPU returns NumPy arrays, an accelerator JAX arrays.

    Args:
        keys: (B, 2) or (B, 4) uint32 key data.
        batch_size: A batch shorter than this reuses the program compiled for this size.
    """
    check_not_forked("JAX")
    batch_size = max(batch_size, len(keys))
    if is_default_device_cpu():
        return sample_on_threads(keys, grids, recipe, kernel, batch_size)
    # Each device gets an equal shard of the batch, which is padded with empty grids.
    device = get_default_device()
    mesh = Mesh([device] if isinstance(device, jax.Device) else jax.local_devices(), "shapes")
    padded = jax.tree.map(
        lambda leaf: bits.pad_end(leaf, 0, batch_size + -batch_size % mesh.size),
        (keys, pack_host_voxels(to_occupancy(grids))),
    )
    sharded = jax.device_put(padded, NamedSharding(mesh, _BATCH_SPEC))
    levels = _sample_sharded_batch(sharded, mesh, recipe, kernel)
    count = len(keys)
    return cast(Levels, jax.tree.map(lambda x: x if len(x) == count else x[:count], levels))


@platform_jit("recipe", "kernel")
def _sample_batch_with_vmap(keys: Array, grids: Voxels, recipe: Recipe, kernel: Kernel) -> Levels:
    return jax.vmap(lambda key, grid: sample_levels(key, grid, recipe, kernel))(keys, grids)


@platform_jit("mesh", "recipe", "kernel")
def _sample_sharded_batch(
    keys_and_grids: Any, mesh: Mesh, recipe: Recipe, kernel: Kernel
) -> Levels:
    @jax.shard_map(mesh=mesh, in_specs=_BATCH_SPEC, out_specs=_BATCH_SPEC)
    def sample_shard(keys: Array, grids: Voxels) -> Levels:
        return _sample_batch_with_vmap(keys, grids, recipe, kernel)

    return sample_shard(*keys_and_grids)
