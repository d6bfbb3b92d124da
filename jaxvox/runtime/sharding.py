"""Calling array code on explicitly sharded arguments, whose axes it cannot merge or loop over."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec


def find_explicit_mesh(tree: Any) -> AbstractMesh | None:
    """Return the mesh of the arrays in `tree`, if it has explicit axes."""
    shardings = (
        getattr(jax.typeof(leaf) if isinstance(leaf, jax.core.Tracer) else leaf, "sharding", None)
        for leaf in jax.tree.leaves(tree)
    )
    meshes = (s.mesh.abstract_mesh for s in shardings if isinstance(s, NamedSharding))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def call_per_device(
    function: Callable[..., Any], args: Sequence[Any], specs: Sequence[Any], out_spec: PartitionSpec
) -> Any:
    """Run `function` on each device's part of `args`, which are resharded to `specs`."""
    mesh: Any = find_explicit_mesh(args)
    with jax.sharding.use_abstract_mesh(mesh):
        shardings = [NamedSharding(mesh, spec) for spec in specs]
        parts = map(jax.sharding.reshard, args, shardings)
        options: Any = {"in_specs": tuple(specs), "out_specs": out_spec, "check_vma": False}
        return jax.shard_map(function, **options)(*parts)


def call_with_replicated_result(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function`, which has no gradient, with a replicated result.

    Under a `vmap` along a sharded axis, each device instead maps it over its own part of the batch.
    """
    leaves, structure = jax.tree.flatten(lax.stop_gradient(args))
    mesh: Any = find_explicit_mesh(leaves)

    def call_with_leaves(*leaves: Any) -> Any:
        return function(*jax.tree.unflatten(structure, leaves))

    def call_with_auto_axes(*leaves: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(call_with_leaves, out_sharding=PartitionSpec())(*leaves)

    wrapped = jax.custom_batching.custom_vmap(call_with_auto_axes)

    @wrapped.def_vmap
    def map_batch(size: int, is_batched: Sequence[bool], *leaves: Any) -> tuple[Any, Any]:
        in_axes = tuple(0 if flag else None for flag in is_batched)
        batches = (leaf for leaf, flag in zip(leaves, is_batched, strict=True) if flag)
        leading_axes = (tuple(jax.typeof(batch).sharding.spec)[:1] for batch in batches)
        if axis := next((axes for axes in leading_axes if any(axes)), None):
            specs = [PartitionSpec(*axis) if flag else PartitionSpec() for flag in is_batched]
            mapped = jax.vmap(call_with_leaves, in_axes)
            results = call_per_device(mapped, leaves, specs, PartitionSpec(*axis))
        else:
            results = jax.vmap(call_with_auto_axes, in_axes)(*leaves)
        return results, jax.tree.map(lambda _: True, results)

    return wrapped(*leaves)
