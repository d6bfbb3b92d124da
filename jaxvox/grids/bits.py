"""Bitsets. Member `i` of a bitset is bit `i % 32` of the uint32 word `i // 32`."""

import functools
import math
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxvox.runtime.ops import Array, exclusive_cumsum, fusion_barrier, gather, get_namespace

U32 = np.uint32
# By n: the mask of the lower half of every group of 2n bits.
_LOW_MASKS = {
    1: U32(0x55555555),
    2: U32(0x33333333),
    4: U32(0x0F0F0F0F),
    8: U32(0x00FF00FF),
    16: U32(0x0000FFFF),
}
_stack_on_device = jax.jit(jnp.stack)


def count_words(bit_count: int) -> int:
    return -(-bit_count // 32)


def pad_end(array: Array, axis: int, size: int) -> Array:
    """Append zeros along `axis` up to length `size`. This is faster than `np.pad`."""
    if size == array.shape[axis]:
        return array
    xp, padding_shape = get_namespace(array), list(array.shape)
    padding_shape[axis] = size - array.shape[axis]
    return cast(Array, xp.concatenate([array, xp.zeros(padding_shape, array.dtype)], axis))


def stack_and_pad_arrays(arrays: Sequence[Array], size: int) -> Array:
    """Stack `arrays` and pad the batch to length `size`. It is NumPy only if all `arrays` are."""
    if on_device := [array for array in arrays if not isinstance(array, np.ndarray)]:
        return cast(Array, _stack_on_device([*arrays, *on_device[:1] * (size - len(arrays))]))
    return pad_end(np.stack(arrays) if len(arrays) > 1 else arrays[0][None], 0, size)


def pack_bools(flags: Array) -> Array:
    """Pack bools (..., n) into words (..., ceil(n / 32))."""
    width = count_words(flags.shape[-1])
    flags = pad_end(flags, -1, 32 * width)
    if isinstance(flags, np.ndarray):
        # Whole slabs pack faster than rows, and those of a cropped grid need no copy.
        slabs = flags.reshape(*flags.shape[:-2], math.prod(flags.shape[-2:]))
        packed = np.ascontiguousarray(np.packbits(slabs, -1, bitorder="little"))
        return packed.view(U32).reshape(*flags.shape[:-1], width)
    return pack_bytes(to_unit_bytes(flags), 1)


def to_unit_bytes(flags: Array) -> jax.Array:
    """Convert bools to uint8 0 and 1. XLA's cast alone would keep Pillow's true byte of 255."""
    return jnp.minimum(flags.astype(np.uint8), np.uint8(1))


def pack_bytes(values: Array, bit_count: int) -> jax.Array:
    """Pack bytes (..., n) of `bit_count` bits each, 1 or 2, into words (..., n * bit_count / 32).

    It packs in stages, because XLA vectorizes strides of 4 and 2 but not of 8 or 32.
    """
    packed, outer_shape = jnp.asarray(values), values.shape[:-1]
    while bit_count < 8:
        group_size = min(4, 8 // bit_count)
        groups = packed.reshape(*outer_shape[:1], -1, group_size)
        shifted = (groups[..., i] << i * bit_count for i in range(group_size))
        packed = fusion_barrier(functools.reduce(jnp.bitwise_or, shifted))
        bit_count *= group_size
    return packed.view(U32).reshape(*outer_shape, -1)


def unpack_bools(words: Array, size: int) -> Array:
    """Unpack words (..., width) into bools (..., size)."""
    flags: Array
    if isinstance(words, np.ndarray):
        flags = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), bitorder="little")
        flags = flags.view(bool)
    else:
        shifts = lax.broadcasted_iota(U32, (1,) * words.ndim + (32,), words.ndim)
        flags = words[..., None] >> shifts & 1 != 0
    return flags.reshape(*words.shape[:-1], 32 * words.shape[-1])[..., :size]


def count_members(words: jax.Array) -> jax.Array:
    return lax.population_count(words).sum(dtype=U32)


def has_members(words: jax.Array, members: jax.Array) -> jax.Array:
    """Return whether each of `members` (N,) is in the bitset. They must be in bounds."""
    return words.ravel().at[members >> 5].get(mode="promise_in_bounds") >> (members & 31) & 1 != 0


def pack_members(members: jax.Array, width: int) -> jax.Array:
    """Build a bitset (width,) from distinct `members` (N,). Those out of bounds are dropped."""
    word_indices, masks = fusion_barrier((members >> 5, U32(1) << (members & 31)))
    return jnp.zeros(width, U32).at[word_indices].add(masks, mode="drop")


def find_nth_set_bit(words: jax.Array, n: jax.Array) -> jax.Array:
    """Find the index of each word's `n`th set bit, from 0, by binary search on partial sums."""
    sums = {1: words}
    for half in (1, 2, 4, 8):
        sums[2 * half] = (sums[half] & _LOW_MASKS[half]) + (sums[half] >> half & _LOW_MASKS[half])
    index = jnp.zeros_like(n)
    for half in (16, 8, 4, 2, 1):
        low_count = sums[half] >> index & U32((1 << half) - 1)
        index, n = jnp.where(n >= low_count, index + half, index), jnp.minimum(n, n - low_count)
    return index


def list_members(words: jax.Array, size: int) -> jax.Array:
    """List the first `size` members, ascending. Slots after the last member are unspecified.

    Each word writes the tag `word_index << 5 | slot % 32` to the slot of its first member. A word
    has at most 32 members, so a sliding maximum over 36 slots, in two passes, gives each its tag.
    """
    words = words.ravel()
    starts = exclusive_cumsum(lax.population_count(words))
    tags = fusion_barrier(lax.iota(U32, words.size) << 5 | starts & 31)
    slots = jnp.zeros(size + 35, U32).at[starts.astype(np.int32) + 35]
    tags = slots.max(tags, mode="drop", wrap_negative_indices=False)
    for stride in (1, 6):
        taps = (tags[tap * stride :][: tags.size - 5 * stride] for tap in range(6))
        tags = fusion_barrier(functools.reduce(jnp.maximum, taps))
    ranks = (lax.iota(U32, size) - tags) & 31
    return fusion_barrier(tags & ~U32(31) | find_nth_set_bit(gather(words, tags >> 5), ranks))


def select_by_rank(words: jax.Array, ranks: jax.Array) -> jax.Array:
    """Keep the members whose rank is in the bitset `ranks`, which needs a last word of padding."""
    flat = words.ravel()
    starts = exclusive_cumsum(lax.population_count(flat))
    low, high = gather(ranks, starts >> 5), gather(ranks, (starts >> 5) + 1)
    keep_bits = low >> (starts & 31) | high << 1 << 31 - (starts & 31)
    selected = jnp.zeros_like(flat)
    for bit in range(32):
        is_member = flat >> bit & 1
        selected, keep_bits = selected | (is_member & keep_bits) << bit, keep_bits >> is_member
    return fusion_barrier(selected).reshape(words.shape)


def fill_row_spans(words: jax.Array) -> jax.Array:
    """Fill each row of words (..., width <= 32) from its first set bit to its last."""

    def extend_bits(word: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return masks from the lowest set bit upward, and from the highest downward."""
        return word | -word, ~U32(0) >> lax.clz(word)

    rows, columns = words.reshape(-1, words.shape[-1]), np.arange(words.shape[-1], dtype=U32)
    flags = (jnp.minimum(rows[:, column], 1) << column for column in columns)
    nonzero_columns = fusion_barrier(functools.reduce(jnp.bitwise_or, flags))
    up, down = fusion_barrier(extend_bits(nonzero_columns))
    after_first, before_last = (-(m[:, None] >> columns[None] & 1) for m in (up << 1, down >> 1))
    up, down = extend_bits(rows)
    return ((up | after_first) & (down | before_last)).reshape(words.shape)


def pool_bit_pairs(words: Array) -> Array:
    """Reduce rows of n bits to rows of n / 2, each the OR of two adjacent bits."""
    words = (words | words >> 1) & _LOW_MASKS[1]
    for half in (1, 2, 4, 8):
        words = (words | words >> half) & _LOW_MASKS[2 * half]
    pairs = pad_end(words, -1, words.shape[-1] + words.shape[-1] % 2).reshape(-1, 2)
    return (pairs[:, 0] | pairs[:, 1] << 16).reshape(*words.shape[:-1], -1)


def duplicate_bits(words: Array) -> Array:
    """Expand rows of n bits to rows of 2n, by repeating each bit."""
    halves = [words & _LOW_MASKS[16], words >> 16]
    words = get_namespace(words).stack(halves, -1).reshape(*words.shape[:-1], -1)
    for half in (8, 4, 2, 1):
        words = (words | words << half) & _LOW_MASKS[half]
    return cast(Array, words | words << 1)


def transpose_bits(words: Array, column_count: int) -> Array:
    """Transpose bit matrices (..., row_count, words) to (..., column_count, words).

    Each 32×32 tile swaps its off-diagonal blocks of size 16, then 8, 4, 2 and 1.
    """
    *outer_shape, row_count, width = words.shape
    xp, height = get_namespace(words), count_words(row_count)
    tiles = pad_end(words, -2, 32 * height).reshape(-1, height, 32, width).transpose(2, 0, 1, 3)
    for half, mask in _LOW_MASKS.items():
        pairs = tiles.reshape(16 // half, 2, -1)
        upper, lower = pairs[:, 0], pairs[:, 1]
        delta = (upper >> half ^ lower) & mask
        tiles = fusion_barrier(xp.stack([upper ^ delta << half, lower ^ delta], 1))
    tiles = tiles.reshape(32, -1, height, width).transpose(1, 3, 0, 2)
    return tiles.reshape(*outer_shape, 32 * width, height)[..., :column_count, :]
