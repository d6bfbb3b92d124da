"""Uniform draws without replacement and without a sort, from a keyed permutation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from jaxvox.grids import bits
from jaxvox.grids.bits import U32
from jaxvox.runtime.ops import exclusive_cumsum, fusion_barrier, get_namespace
from jaxvox.runtime.platform import is_cpu_target

# A CPU draws candidates in blocks of this size, so that it stops soon after it has enough.
_CPU_BLOCK_SIZE = 4096
# Narrower permutations mix poorly, so smaller ranges use rejection sampling at this width.
_MIN_BITS = 8


def generate_words[Words: (jax.Array, NDArray[np.uint32])](seed: Words, counters: Words) -> Words:
    """Hash each of `counters` to a pseudo-random uint32, under the (2,) uint32 `seed`."""
    value = counters
    for word in (seed[0], seed[1], seed[0]):
        value = (value ^ word) * U32(0x9E3779B1)
        value = (value ^ value >> 15) * U32(0x85EBCA6B)
        value ^= value >> 16
    return value


def to_unit_interval(words: jax.Array | NDArray[np.uint32]) -> Any:
    """Convert random uint32 to float32 in (0, 1), without rounding."""
    return ((words >> 9).astype(np.float32) + np.float32(0.5)) * np.float32(2**-23)


def count_rounds(width: int) -> int:
    """Return the round count for a `width`-bit permutation. Narrow ones mix less per round."""
    return 5 if width >= 15 else 8


def create_permutation[Words: (jax.Array, NDArray[np.uint32])](
    seed: Words, width: Any, rounds: int
) -> Callable[[Words], Words]:
    """Create a pseudo-random bijection on the `width`-bit integers.

    A round multiplies by a random odd number and adds another, which mixes low bits upward,
    then XORs the upper half onto the lower. Each of those steps is invertible.
    """
    keys = fusion_barrier(generate_words(seed, get_namespace(seed).arange(2 * rounds, dtype=U32)))
    mask, half = (U32(1) << width) - U32(1), (width + 1) // 2

    def permute_values(value: Words) -> Words:
        for index in range(rounds):
            value = value * (keys[2 * index] | 1) + keys[2 * index + 1] & mask
            value ^= value >> half
        return fusion_barrier(value)

    return permute_values


def get_permutation_width(total: int) -> int:
    """Return the bit width of a permutation that covers [0, total)."""
    return max(_MIN_BITS, (total - 1).bit_length())


def append_accepted_rows(
    rows: jax.Array,
    filled_count: jax.Array,
    get_candidates: Callable[[jax.Array], jax.Array],
    is_accepted: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """Fill `rows[filled_count:]` with the accepted values of `get_candidates([0, 1, ...])`."""
    block_size = min(len(rows), _CPU_BLOCK_SIZE) if is_cpu_target() else len(rows)
    block_size = max(block_size, 2**_MIN_BITS)
    type State = tuple[jax.Array, jax.Array, jax.Array]

    def append_block(state: State) -> State:
        rows, filled_count, drawn_count = state
        candidates = get_candidates(drawn_count + lax.iota(U32, block_size))
        accepted = is_accepted(candidates).astype(U32)
        slots = filled_count + exclusive_cumsum(accepted)
        targets = jnp.where(accepted, slots, len(rows)).astype(np.int32)
        rows = rows.at[targets].set(candidates, mode="drop", wrap_negative_indices=False)
        return rows, slots[-1] + accepted[-1], drawn_count + block_size

    initial = (rows, filled_count, jnp.zeros_like(filled_count))
    return lax.while_loop(lambda state: state[1] < len(rows), append_block, initial)[0]


def draw_shuffled_ranks(seed: jax.Array, total: jax.Array, size: int) -> jax.Array:
    """Draw `size` distinct integers uniformly from [0, total), in random order."""
    width = jnp.maximum(32 - lax.clz(total - 1), _MIN_BITS)
    permutation = create_permutation(seed, width, count_rounds(get_permutation_width(size)))
    rows = jnp.zeros_like(seed, shape=size)
    return append_accepted_rows(rows, jnp.zeros_like(total), permutation, lambda rank: rank < total)


def draw_rank_set(seed: jax.Array, total: jax.Array, size: int, max_total: int) -> jax.Array:
    """`draw_shuffled_ranks` as a bitset with a final padding word. `max_total` is a bound."""
    # Accelerators run both branches of a condition, so the loop must end even if `total < size`.
    ranks = draw_shuffled_ranks(seed, jnp.maximum(total, size), size)
    return bits.pack_members(ranks, bits.count_words(max_total) + 2)


def draw_row_order(seed: NDArray[np.uint32], count: int) -> NDArray[np.uint32]:
    """Draw a random permutation of [0, count), on the host."""
    rows = np.arange(count, dtype=U32)
    return np.sort(generate_words(seed, rows).astype(np.uint64) << 32 | rows).astype(U32)


def draw_sorted_rows(seed: NDArray[np.uint32], total: int, size: int) -> NDArray[np.uint32]:
    """Draw `size` distinct integers uniformly from [0, total), ascending, on the host."""
    width = get_permutation_width(total)
    permutation, candidate_count = create_permutation(seed, width, count_rounds(width)), size
    while True:
        candidates = permutation(np.arange(candidate_count, dtype=U32))
        if len(rows := candidates[candidates < total]) >= size:
            return np.sort(rows[:size])
        candidate_count = min(2 * candidate_count + 64, 2**width)
