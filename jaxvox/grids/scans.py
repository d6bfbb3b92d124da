"""Segmented scans over packed words, which cast a ray from every voxel, and vote counting."""

import operator
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxvox.grids.bits import U32
from jaxvox.grids.packed import BinaryOp
from jaxvox.grids.resize import permute_axes
from jaxvox.grids.voxels import PackedVoxels
from jaxvox.runtime.ops import Array, fusion_barrier
from jaxvox.runtime.platform import is_cpu_target

# By axis, the permutation that moves it first. Each is its own inverse.
AXIS_FIRST_ORDERS = ((0, 1, 2), (1, 0, 2), (2, 1, 0))


@jax.jit(static_argnums=1)  # Traced once for each axis.
def move_axis_first(words: Array, axis: int) -> jax.Array:
    """Swap `axis` with axis 0 in the words of a cube."""
    permuted = permute_axes(PackedVoxels(words, len(words)), AXIS_FIRST_ORDERS[axis])
    return fusion_barrier(jnp.asarray(permuted.words))


def shift_voxels(words: jax.Array, offsets: Sequence[int]) -> jax.Array:
    """Return `result[p] = grid[p + offsets]`, with an offset per axis. Out of bounds is empty."""

    def shift_words(word_offset: int) -> jax.Array:
        shifts = np.clip([*offsets[:-1], word_offset], np.negative(words.shape), words.shape)
        padding = [(-shift, shift, 0) for shift in shifts.tolist()]
        return lax.pad(words, U32(0), padding) if shifts.any() else words

    word_offset, bit_offset = divmod(offsets[-1], 32)
    if not bit_offset:
        return shift_words(word_offset)
    return shift_words(word_offset) >> bit_offset | shift_words(word_offset + 1) << 32 - bit_offset


def run_parallel_scan(
    values: jax.Array, mask: jax.Array, step: Sequence[int], length: int, op: BinaryOp
) -> jax.Array:
    """`segmented_scan` in log2(`length`) passes over the whole grid, which suits accelerators."""
    for power in range((length - 1).bit_length()):
        offsets = [offset << power for offset in step]
        values = op(values, mask & shift_voxels(values, offsets))
        mask = mask & shift_voxels(mask, offsets)
    return values


def segmented_scan(
    values: jax.Array, mask: jax.Array, step: tuple[int, int, int], op: BinaryOp = operator.or_
) -> jax.Array:
    """Solve `result[p] = op(values[p], mask[p] & result[p + step])` on words (X, Y, width).

    `step[0]` is 1 or -1. The other two offsets are 1, 0 or -1.
    """
    if not is_cpu_target():
        return run_parallel_scan(values, mask, step, len(values), op)

    def update_slab(carry: jax.Array, slab_mask: jax.Array, slab: jax.Array) -> jax.Array:
        return op(slab, slab_mask & _shift_flat_slabs(carry, values.shape[-1], *step[1:]))

    flat_mask, flat_values = (words.reshape(len(words), -1) for words in (mask, values))
    return sweep_slabs(flat_mask, flat_values, 0, step[0] < 0, update_slab).reshape(values.shape)


def sweep_slabs(
    slabs: jax.Array, others: jax.Array, axis: int, forward: bool, update: Callable[..., jax.Array]
) -> jax.Array:
    """Along `axis`, replace each `slabs[i]` by `update(previous_result, slabs[i], others[i])`.

    It updates in place. `lax.scan` would fill a new array, which takes twice as long on a CPU.
    """

    def run_step(step: jax.Array, state: Sequence[jax.Array]) -> Sequence[jax.Array]:
        result, carry = state
        index = step if forward else slabs.shape[axis] - 1 - step
        carry = update(carry, *(lax.dynamic_index_in_dim(a, index, axis) for a in (result, others)))
        return lax.dynamic_update_index_in_dim(result, carry, index, axis), carry

    initial = slabs, jnp.zeros_like(lax.index_in_dim(slabs, 0, axis))
    result: jax.Array = lax.fori_loop(U32(0), U32(slabs.shape[axis]), run_step, initial)[0]
    return result


def shift_by_step(words: jax.Array, step: tuple[int, int, int]) -> jax.Array:
    """`shift_voxels` by a `step` as in `segmented_scan`."""
    if not is_cpu_target():
        return shift_voxels(words, step)
    slabs = lax.pad(words.reshape(len(words), -1), U32(0), [(-step[0], step[0], 0), (0, 0, 0)])
    return _shift_flat_slabs(fusion_barrier(slabs), words.shape[-1], *step[1:]).reshape(words.shape)


def _shift_flat_slabs(slabs: jax.Array, width: int, y_step: int, z_step: int) -> jax.Array:
    """`shift_voxels` within slabs (N, Y * width), flat since CPUs loop slowly over short rows."""
    if not (offset := y_step * width + z_step):
        return slabs
    shifted = fusion_barrier(lax.pad(slabs, U32(0), [(0, 0, 0), (-offset, offset, 0)]))
    if not z_step:
        return shifted
    is_same_row = (np.arange(slabs.shape[1])[None] % width + z_step) // width == 0
    shifted &= np.where(is_same_row, ~U32(0), U32(0))
    return slabs >> 1 | shifted << 31 if z_step > 0 else slabs << 1 | shifted >> 31


def stack_axes(words: Array) -> jax.Array:
    """Concatenate `move_axis_first` for each axis of a cube (R, R, width) into (R, 3R, width)."""
    return fusion_barrier(jnp.concatenate([move_axis_first(words, axis) for axis in range(3)], 1))


def unstack_axes(*stacks: jax.Array) -> list[jax.Array]:
    """Invert `stack_axes`. The cubes are ordered by axis, then by stack."""
    return [
        move_axis_first(jnp.split(stack, 3, 1)[axis], axis) for axis in range(3) for stack in stacks
    ]


def cast_axis_rays(targets: Array, blockers: Array) -> list[jax.Array]:
    """For each of the six directions, find the voxels whose ray hits a target before a blocker."""
    hits, passable = stack_axes(targets), ~stack_axes(blockers)
    return unstack_axes(*(segmented_scan(hits, passable, (step, 0, 0)) for step in (1, -1)))


def count_votes(bitsets: Iterable[jax.Array]) -> list[jax.Array]:
    """Count the bitsets that contain each voxel, by full adders. Returns bit planes, LSB first."""
    addends, planes = list(bitsets), []
    while addends:
        plane, carries = addends.pop(), []
        while addends:
            a = addends.pop()
            b = addends.pop() if addends else U32(0)
            carries.append(plane & a | (plane ^ a) & b)
            plane ^= a ^ b
        planes.append(plane)
        addends = carries
    return planes


def threshold_vote_counts(planes: list[jax.Array], threshold: int) -> jax.Array:
    """Return the bitset of voxels whose count, from `count_votes`, is `threshold` or more."""
    result = jnp.full_like(planes[0], ~U32(0))
    for bit, plane in enumerate(planes):
        result = result & plane if threshold >> bit & 1 else result | plane
    return result
