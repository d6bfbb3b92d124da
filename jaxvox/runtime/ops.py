"""Operations with separate CPU and accelerator implementations that give the same results."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from jaxvox.runtime.platform import is_cpu_target, is_default_device_cpu

type Array = jax.Array | NDArray[Any]


def get_namespace(array: Array) -> ModuleType:
    """Return `numpy` for a NumPy array, which avoids compilation, else `jax.numpy`."""
    return np if isinstance(array, np.ndarray) else jnp


def to_numpy_on_cpu(array: Array) -> Array:
    """On a CPU, return a zero-copy NumPy view of `array`. On an accelerator, return `array`."""
    return np.asarray(array) if is_default_device_cpu() else array


def fusion_barrier[Tree](value: Tree) -> Tree:
    """On a CPU, materialize `value` instead of fusing it into its consumers.

    XLA would recompute it for each consumer, and fuse it with gathers into loops that do not
    vectorize. Accelerators benefit from the fusion, so there this is the identity.
    """
    if isinstance(value, np.ndarray) or not is_cpu_target():
        return value
    flat = lax.optimization_barrier(jax.tree.map(_merge_short_rows, value))
    return cast(Tree, jax.tree.map(lambda leaf, old: leaf.reshape(old.shape), flat, value))


def _merge_short_rows(array: jax.Array) -> jax.Array:
    """Flatten each slab: a loop over rows of a few words is ten times slower."""
    return array.reshape(len(array), -1) if array.ndim > 2 and array.shape[-1] <= 32 else array


def gather(table: jax.Array, index: jax.Array) -> jax.Array:
    """Return `table[index]`, without bounds checks or negative-index wrapping."""
    rows = table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return fusion_barrier(rows)


def select_min(a: Any, b: Any) -> jax.Array:
    """`minimum` for values that are not NaN. On a CPU, it is one instruction instead of three."""
    return jnp.where(a < b, a, b)


def select_max(a: Any, b: Any) -> jax.Array:
    return jnp.where(a > b, a, b)


def select_by_max_key(keys: Sequence[jax.Array], options: Sequence[Any]) -> Any:
    """Select elementwise, from three pytrees, the one with the largest key."""
    a, b, c = keys
    first, second = (a >= b) & (a >= c), b >= c
    return jax.tree.map(lambda x, y, z: jnp.where(first, x, jnp.where(second, y, z)), *options)


def exclusive_cumsum(counts: jax.Array) -> jax.Array:
    """Return the exclusive prefix sum (N,). On a CPU, a loop is six times as fast as `cumsum`."""
    if not is_cpu_target() or jax.config.values["jax_disable_jit"]:
        return jnp.cumsum(counts, dtype=counts.dtype) - counts
    zero = jnp.zeros_like(counts[0])
    return lax.scan(lambda total, n: (total + n, total), zero, counts, unroll=4)[1]


def cast_varying_like[Tree](value: Tree, other: Any) -> Tree:
    """Under `shard_map`, mark `value` as varying over the mesh axes over which `other` varies.

    The branches of a `cond`, and a loop's carry, must agree in that. XLA removes the operation.
    """
    zeros = (jnp.zeros_like(leaf, np.uint8, shape=()) for leaf in jax.tree.leaves(other))
    zero = functools.reduce(jnp.bitwise_or, zeros)

    def cast_leaf(leaf: Array) -> Array:
        is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
        return leaf - zero.astype(leaf.dtype) if is_float else leaf | zero.astype(leaf.dtype)

    return cast(Tree, jax.tree.map(cast_leaf, value))


def cond_or_select[Tree](
    condition: jax.Array, if_true: Callable[[], Tree], if_false: Callable[[], Tree]
) -> Tree:
    """Run one branch on a CPU. On an accelerator, run both, as `vmap` would, without a sync."""
    if is_cpu_target():
        branches = (lambda f=f: cast_varying_like(f(), condition) for f in (if_true, if_false))
        return cast(Tree, lax.cond(condition, *branches))
    return cast(Tree, jax.tree.map(functools.partial(jnp.where, condition), if_true(), if_false()))


def loop_vmap_on_cpu[Function: Callable[..., Any]](function: Function) -> Function:
    """Make `vmap(function)` a loop on a CPU, which stays in cache and skips untaken branches."""
    if not is_cpu_target():
        return function
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def apply_loop(size: int, is_batched: Any, *args: Any) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(args)
        batched = {i: leaves[i] for i, flag in enumerate(jax.tree.leaves(is_batched)) if flag}

        def call_on_item(items: dict[int, jax.Array]) -> Any:
            merged = [items.get(i, leaf) for i, leaf in enumerate(leaves)]
            return wrapped(*jax.tree.unflatten(structure, merged))

        results = lax.map(call_on_item, batched)
        return results, jax.tree.map(lambda _: True, results)

    return cast(Function, functools.wraps(function)(wrapped))


def map_batch[Tree](function: Callable[..., Tree], *batches: Array) -> Tree:
    """Return `vmap(function)(*batches)`. A batch of one, typical on a CPU, is faster unmapped."""
    if len(batches[0]) > 1:
        return jax.vmap(function)(*batches)
    result = function(*(batch[0] for batch in batches))
    return cast(Tree, jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], result))
