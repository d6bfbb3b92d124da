"""Nearest-primitive search in an 8-ary tree, with one algorithm for all platforms.

Queries are sorted into packets of neighbours. A stack of (packet, node) pairs is consumed in chunks
of a fixed size, so every kernel is dense, and memory is bounded for any input.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxvox.runtime.ops import (
    cast_varying_like,
    exclusive_cumsum,
    fusion_barrier,
    gather,
    select_min,
)
from jaxvox.runtime.platform import is_cpu_target

BRANCHING = 8
# Packets grow with the number of queries, so that each spans a similar part of the surface.
_MIN_PACKET_SIZE, _MAX_PACKET_SIZE, _MIN_PACKET_COUNT = 8, 64, 2**11
# On a CPU, small chunks fit in the cache, and reach leaves sooner, which tightens the bounds.
_CPU_CHUNK_PACKETS, _CPU_LEAF_CHUNK_QUERIES, _ACCELERATOR_CHUNK_QUERIES = 2**9, 2**12, 2**19
_CURVE_BITS = 7  # Per axis.
_TIE_WEIGHT = 1e-3  # Of several boxes that contain a query, the most central one is preferred.
# Squares of this do not overflow, and from so far, float32 cannot tell primitives apart.
_MAX_COORDINATE = 1e7
_MIN_COST_BITS, _MAX_COST_BITS = np.array([2**-38, 2**25], np.float32).view(np.uint32)

type Vector = list[jax.Array]


class Children(NamedTuple):
    """The children of C nodes."""

    rows: jax.Array  # (C, 8, columns) float32, as the tree's `compute_upper_bound` takes them.
    ids: jax.Array  # (C, 8) int32: a node's id, `~id` for a leaf, or 0 if there is no such child.


class Tree(Protocol):
    """The root is node 0. A leaf holds 8 primitives. Costs are non-negative distances.

    The `compute_` functions get (C, packet_size) coordinates, and one (C, 1) array per column.
    """

    @property
    def depth(self) -> int: ...

    def get_children(self, nodes: jax.Array) -> Children: ...

    def get_primitives(self, leaves: jax.Array) -> jax.Array:
        """(C, 8, columns) float32."""

    def compute_upper_bound(self, query: Vector, row: Vector) -> jax.Array:
        """The square of an upper bound on the least cost in a node, less `cost_offset`."""

    def compute_box_distance(self, query: Vector, row: Vector) -> tuple[jax.Array, Any]:
        """The squared distance to a node's box, and the least that a cost within adds to it."""

    def compute_primitive_cost(self, query: Vector, row: Vector) -> jax.Array: ...

    @property
    def cost_offset(self) -> Any: ...


class _Pairs(NamedTuple):
    packets: jax.Array
    nodes: jax.Array


def find_nearest_primitives(
    tree: Tree, points: Vector, max_costs: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return each point's primitive of least cost, as `8 * leaf + index`, and that cost.

    Args:
        points: Three (N,) finite coordinates.
        max_costs: (N,). Without a cheaper primitive, a point gets primitive 0 and this cost. So a
            negative one causes no work.
    """
    count = len(points[0])
    packet_size = (1 << count.bit_length() - 1) // _MIN_PACKET_COUNT
    packet_size = min(max(packet_size, _MIN_PACKET_SIZE), _MAX_PACKET_SIZE)
    packet_count = -(-count // packet_size)
    chunk_size = (
        _CPU_CHUNK_PACKETS if is_cpu_target() else _ACCELERATOR_CHUNK_QUERIES // packet_size
    )
    chunk_size = min(chunk_size, BRANCHING * packet_count)
    points = [axis.clip(-_MAX_COORDINATE, _MAX_COORDINATE) for axis in points]
    order, ranks = _sort_by_hilbert_code(points)
    order = jnp.pad(order, (0, -count % packet_size), "edge")
    queries = fusion_barrier(
        jnp.stack([gather(axis, order).reshape(-1, packet_size) for axis in points], 1)
    )
    # A node chunk's last leaf chunk is partly padding. A GPU prefers that to more iterations.
    cpu_leaf_chunk_size = min(chunk_size // 4, _CPU_LEAF_CHUNK_QUERIES // packet_size)
    leaf_chunk_size = cpu_leaf_chunk_size if is_cpu_target() else chunk_size

    def read_chunk(
        pairs: _Pairs, start: jax.Array, stop: jax.Array, size: int
    ) -> tuple[_Pairs, jax.Array]:
        packets, nodes = (lax.dynamic_slice_in_dim(column, start, size) for column in pairs)
        chunk_rows = lax.iota(np.int32, size)
        is_valid = start + chunk_rows < stop
        # Padding must not all hit one packet, or a GPU's atomic updates would serialize.
        packets = jnp.where(is_valid, packets, chunk_rows % packet_count)
        return fusion_barrier(_Pairs(packets, jnp.where(is_valid, nodes, 0))), is_valid

    def is_node_within(query: Vector, row: Vector, cost: jax.Array) -> jax.Array:
        squared_distance, offset = tree.compute_box_distance(query, row)
        return jnp.asarray(squared_distance <= (cost - offset) * abs(cost - offset))

    def expand_chunk(state: Any) -> Any:
        stack, stack_size, costs, nearest = state
        start = jnp.maximum(stack_size - chunk_size, 0)
        (packets, nodes), is_valid = read_chunk(stack, start, stack_size, chunk_size)
        chunk, children = gather(queries, packets), fusion_barrier(tree.get_children(nodes))
        bounds = _map_children(tree.compute_upper_bound, chunk, children.rows)
        upper = _pad_bound(jnp.sqrt(functools.reduce(select_min, bounds)) + tree.cost_offset)
        costs = costs.at[packets].min(fusion_barrier(upper), mode="promise_in_bounds")
        within = _map_children(is_node_within, chunk, children.rows, gather(costs, packets))
        masks = sum(flags.astype(np.int32) << index for index, flags in enumerate(within))
        masks = fusion_barrier(lax.reduce_or(fusion_barrier(jnp.asarray(masks)), [1]))
        is_visited = masks[:, None] >> np.arange(BRANCHING, dtype=np.int32)[None] & 1 != 0
        ids = fusion_barrier(jnp.where(is_visited & is_valid[:, None], children.ids, 0).ravel())

        pushed, push_count = _compact_pairs(packets, ids)
        stack = jax.tree.map(lambda a, b: lax.dynamic_update_slice(a, b, [start]), stack, pushed)
        leaves, leaf_count = _compact_pairs(packets, -ids)
        leaves = leaves._replace(nodes=leaves.nodes - 1)

        def visit_leaves(index: jax.Array, best: Any) -> Any:
            first = index * leaf_chunk_size
            (packets, ids), _ = read_chunk(leaves, first, leaf_count, leaf_chunk_size)
            chunk, rows = gather(queries, packets), fusion_barrier(tree.get_primitives(ids))
            found = _map_children(tree.compute_primitive_cost, chunk, rows)
            return _update_nearest_primitives(best[0], best[1], packets, ids, found)

        best = lax.fori_loop(
            np.int32(0), -(-leaf_count // leaf_chunk_size), visit_leaves, (costs, nearest)
        )
        return stack, start + push_count, *best

    # Each level leaves at most 7 chunks on the stack, and a push writes 8.
    capacity = packet_count + (tree.depth + 1) * BRANCHING * chunk_size
    initial_state = (
        _Pairs(lax.iota(np.int32, capacity), jnp.zeros(capacity, np.int32)),
        jnp.int32(packet_count),
        select_min(gather(max_costs, order).reshape(-1, packet_size), _bound_costs(tree, queries)),
        jnp.zeros((packet_count, packet_size), np.int32),
    )
    initial_state = cast_varying_like(initial_state, queries)
    *_, costs, nearest = lax.while_loop(lambda state: state[1] > 0, expand_chunk, initial_state)
    return gather(nearest.ravel(), ranks), gather(costs.ravel(), ranks)


def to_max_costs(is_active: jax.Array) -> jax.Array:
    return jnp.where(is_active, np.float32(np.inf), -1)


def _bound_costs(tree: Tree, queries: jax.Array) -> jax.Array:
    """Return each packet's costs in the leaf to which its middle query descends greedily.

    Among large triangles, this bound is much tighter than those of `compute_upper_bound`.
    """
    middle = list(jnp.unstack(queries[:, :, queries.shape[2] // 2, None], axis=1))

    def select_children(_: jax.Array, nodes: jax.Array) -> jax.Array:
        rows, ids = fusion_barrier(tree.get_children(nodes))
        row = list(jnp.unstack(rows, axis=2))
        distances, _ = tree.compute_box_distance(middle, row)
        scores = distances + _TIE_WEIGHT * tree.compute_upper_bound(middle, row)
        best = jnp.where(ids != 0, scores, np.inf).argmin(1, keepdims=True)
        return jnp.take_along_axis(ids, best, 1)[:, 0]

    roots = cast_varying_like(jnp.zeros(len(queries), np.int32), queries)
    leaves = jnp.maximum(~lax.fori_loop(0, tree.depth, select_children, roots), 0)
    rows = fusion_barrier(tree.get_primitives(leaves))
    costs = functools.reduce(select_min, _map_children(tree.compute_primitive_cost, queries, rows))
    return fusion_barrier(_pad_bound(costs))


def _pad_bound(costs: jax.Array) -> jax.Array:
    """Exceed any rounding error, so that some primitive always improves on the bound."""
    return costs * 1.0001 + 2e-6


def _map_children(
    function: Callable[..., jax.Array], chunk: jax.Array, rows: jax.Array, *others: jax.Array
) -> list[jax.Array]:
    """One (C, packet_size) result per child. A CPU vectorizes only this layout well."""
    # Slicing each child's rows first would make XLA copy them.
    width, flat_rows = rows.shape[2], rows.reshape(len(rows), -1)
    columns = [lax.index_in_dim(flat_rows, index, 1) for index in range(BRANCHING * width)]
    # Traced once for all children. Without `partial`, `jit` would hash a bound method's tree.
    query, evaluate_child = list(jnp.unstack(chunk, axis=1)), jax.jit(functools.partial(function))
    return [evaluate_child(query, list(row), *others) for row in itertools.batched(columns, width)]


def _compact_pairs(packets: jax.Array, ids: jax.Array) -> tuple[_Pairs, jax.Array]:
    """The pairs with a positive id among (8 * C,) children, moved to the front, and their count."""
    is_kept = (ids > 0).astype(np.int32)
    slots = exclusive_cumsum(is_kept)
    targets = fusion_barrier(jnp.where(is_kept, slots, len(ids)))
    sources = (
        jnp.zeros_like(ids)
        .at[targets]
        .set(lax.iota(np.int32, len(ids)), mode="drop", wrap_negative_indices=False)
    )
    pairs = _Pairs(gather(packets, sources // BRANCHING), gather(ids, sources))
    return pairs, slots[-1] + is_kept[-1]


def _update_nearest_primitives(
    costs: jax.Array,
    nearest: jax.Array,
    packets: jax.Array,
    leaves: jax.Array,
    found: list[jax.Array],
) -> tuple[jax.Array, jax.Array]:
    """A scatter has no argmin, so improved entries are reset, and then set by their winners.

    The last leaf wins a tie, so a result depends on neither the order of visits nor other queries.
    """
    # Positive floats sort as their bits do. These need 29, so 3 remain for the primitive's index.
    bits = (cost.view(np.uint32).clip(_MIN_COST_BITS, _MAX_COST_BITS) for cost in found)
    keys = (value - _MIN_COST_BITS << 3 | index for index, value in enumerate(bits))
    key = fusion_barrier(functools.reduce(jnp.minimum, keys))
    best = ((key >> 3) + _MIN_COST_BITS).view(np.float32)
    primitives = leaves[:, None] * BRANCHING + (key % BRANCHING).astype(np.int32)
    is_improved = fusion_barrier(best < gather(costs, packets))
    costs = costs.at[packets].min(fusion_barrier(best), mode="promise_in_bounds")
    reset = fusion_barrier(jnp.where(is_improved, np.int32(0), np.iinfo(np.int32).max))
    is_winner = best == gather(costs, packets)
    winners = fusion_barrier(jnp.where(is_winner, primitives, 0))
    nearest = nearest.at[packets].min(reset, mode="promise_in_bounds")
    return costs, nearest.at[packets].max(winners, mode="promise_in_bounds")


def _compute_hilbert_codes(points: Vector) -> jax.Array:
    """Return each point's cell on a Hilbert curve, by the method of Skilling (2004).

    A Morton curve jumps, so its packets are less compact and visit more leaves.
    """
    size = 2**_CURVE_BITS
    cells = [((axis + 0.6) * (size / 1.2)).clip(0, size - 1).astype(np.int32) for axis in points]
    for bit in range(_CURVE_BITS - 1, 0, -1):
        cells = fusion_barrier(cells)
        for axis in range(3):
            # Reflect the lower bits of the first axis, or exchange them with those of this one.
            is_set, lower = cells[axis] & 2**bit != 0, 2**bit - 1
            swapped = jnp.where(is_set, 0, (cells[0] ^ cells[axis]) & lower)
            cells[axis] ^= swapped
            cells[0] ^= jnp.where(is_set, lower, swapped)
    codes = jnp.zeros_like(cells[0])
    for spread in cells:
        for shift, mask in (8, 0x300F00F), (4, 0x30C30C3), (2, 0x9249249):
            spread = (spread | spread << shift) & mask
        codes = codes << 1 | spread
    for shift in (1, 2, 4, 8, 16):  # The interleaved bits are a Gray code.
        codes ^= codes >> shift
    return codes


def _sort_by_hilbert_code(points: Vector) -> tuple[jax.Array, jax.Array]:
    """Return the permutation that orders `points` along the curve, and its inverse."""
    indices = lax.iota(np.int32, len(points[0]))
    code_bits = min(len(indices).bit_length() + 2, 3 * _CURVE_BITS)  # More would separate few.
    codes = fusion_barrier(_compute_hilbert_codes(points) >> 3 * _CURVE_BITS - code_bits)
    if not is_cpu_target() or len(codes) < 2**12:
        order = jnp.argsort(codes).astype(np.int32)
        return order, jnp.zeros_like(order).at[order].set(indices, unique_indices=True)

    # A counting sort, because XLA's own sort on a CPU would take as long as the search.
    def take_slot(next_slots: jax.Array, code: jax.Array) -> tuple[jax.Array, jax.Array]:
        def read_slot(slots: jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(slots, code, 1, allow_negative_indices=False)

        next_slots = lax.dynamic_update_slice_in_dim(
            next_slots, read_slot(next_slots) + 1, code, 0, allow_negative_indices=False
        )
        # Reading the old value instead would let XLA copy the whole table in each step.
        return next_slots, read_slot(next_slots)[0] - 1

    counts = jnp.zeros_like(codes, shape=2**code_bits).at[codes].add(1, mode="promise_in_bounds")
    ranks = lax.scan(take_slot, exclusive_cumsum(counts), codes)[1]
    return jnp.zeros_like(ranks).at[ranks].set(indices, mode="promise_in_bounds"), ranks
