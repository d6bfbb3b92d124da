"""Filling the interior of hollow shapes, on packed words."""

import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxvox.grids import bits, packed, scans
from jaxvox.grids.bits import U32
from jaxvox.grids.kernels import pack_host_voxels
from jaxvox.grids.resize import crop_grid_like
from jaxvox.grids.voxels import PackedVoxels, Voxels, pack, unpack, validate_grid
from jaxvox.options import DEFAULT_GAP, METHODS, Method
from jaxvox.runtime.ops import Array, cast_varying_like, fusion_barrier, loop_vmap_on_cpu
from jaxvox.runtime.platform import is_cpu_target, platform_jit
from jaxvox.validation import check_choice, validate_int

MAX_GAP = 31


def solidify(voxels: Voxels, method: Method = "flood", *, gap: int = DEFAULT_GAP) -> Voxels:
    """Fill the inside of a 3D shape.

    Args:
        voxels: A grid indexed [x, y, z]: bool, integer or packed.
        method: One of:

            - "flood": occupy the empty voxels that are not 6-connected to the outside, as
              `scipy.ndimage.binary_fill_holes` does. One leak leaves a shape hollow.
            - "sealed": as "flood", but the outside cannot pass openings up to `gap` voxels wide.
            - "two-level": flood the half-size grid, occupy its interior, then flood at full size.
            - "carve": with y up, occupy what lies under an occupied voxel and is hidden from
              both ends of x and of z.
            - "none": change nothing.

    Returns:
        A grid of the same shape: packed voxels for packed input, else a bool array.

    >>> shell = jax.numpy.ones((3, 3, 3), bool).at[1, 1, 1].set(False)
    >>> bool(jaxvox.solidify(shell).all())
    True
    """
    grid = validate_grid(voxels, 3)
    check_choice("method", method, METHODS)
    gap = validate_int("gap", gap, 0, MAX_GAP)
    return _solidify_grid(pack_host_voxels(grid), method, gap, isinstance(grid, PackedVoxels))


@platform_jit("method", "gap", "is_packed")
def _solidify_grid(voxels: Voxels, method: Method, gap: int, is_packed: bool) -> Voxels:
    fill = {
        "none": lambda grid: grid,
        "flood": _flood_fill_grid,
        "sealed": lambda grid: _fill_sealed_grid(grid, gap),
        "two-level": _fill_two_level,
        "carve": _carve_grid,
    }[method]
    solid: PackedVoxels = loop_vmap_on_cpu(fill)(pack(voxels))
    return solid if is_packed else unpack(solid)


@platform_jit()
def has_large_cavity(grid: PackedVoxels) -> jax.Array:
    """Return whether the enclosed empty volume is more than 1/4 of the occupied volume."""
    occupied = bits.count_members(jnp.asarray(grid.words))
    filled = bits.count_members(jnp.asarray(loop_vmap_on_cpu(_flood_fill_grid)(grid).words))
    return filled - occupied > occupied // 4


def _flood_fill_grid(grid: PackedVoxels) -> PackedVoxels:
    """Flood the exterior from the grid boundary, one axis at a time, until it converges."""
    full = _to_layers(packed.create_box(grid.shape))
    empty = fusion_barrier(full & ~_to_layers(grid.words))
    empty_by_y = fusion_barrier(empty.swapaxes(1, 2))

    def can_grow_exterior(outside: jax.Array) -> jax.Array:
        # The last sweep was along z, so only a step along x or y can remain.
        unreached = empty ^ outside
        in_x = unreached[:, 1:] & outside[:, :-1] | unreached[:, :-1] & outside[:, 1:]
        in_y = unreached[..., 1:] & outside[..., :-1] | unreached[..., :-1] & outside[..., 1:]
        # Reduce over the layers first, since a CPU is slow to reduce all three axes at once.
        in_x, in_y = fusion_barrier([lax.reduce_or(steps, [0]) for steps in (in_x, in_y)])
        return (jnp.max(in_x, initial=0) | jnp.max(in_y, initial=0)) != 0

    def grow_exterior(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        outside = _propagate_across_rows(state[0].swapaxes(1, 2), empty_by_y).swapaxes(1, 2)
        outside = _propagate_across_rows(outside, empty)
        outside = _sweep_z(_sweep_z(outside, empty, forward=True), empty, forward=False)
        return outside, can_grow_exterior(outside)

    seeds = empty & ~_to_layers(packed.create_box(grid.shape, margin=1))
    initial = cast_varying_like((seeds, jnp.asarray(True)), empty)
    outside, _ = lax.while_loop(lambda state: state[1], grow_exterior, initial)
    return PackedVoxels(_from_layers(full ^ outside), grid.depth)


def _to_layers(words: Array) -> jax.Array:
    """Transpose words (X, Y, width) to layers (width, X, Y), whose long rows vectorize on a CPU."""
    return jnp.moveaxis(words, 2, 0)


def _from_layers(layers: jax.Array) -> jax.Array:
    return jnp.moveaxis(fusion_barrier(layers), 0, 2)


def _scan_layers(seeds: jax.Array, passable: jax.Array, step: list[int], length: int) -> jax.Array:
    """Sweep on an accelerator, where a loop would launch a kernel for each slab."""
    seeds, passable = _from_layers(seeds), _from_layers(passable)
    return _to_layers(scans.run_parallel_scan(seeds, passable, step, length, operator.or_))


def _propagate_across_rows(seeds: jax.Array, passable: jax.Array) -> jax.Array:
    """Propagate `seeds` through `passable` voxels, in both directions along axis 1 of layers."""
    for forward in (True, False):
        if is_cpu_target():
            seeds = scans.sweep_slabs(
                seeds, passable, 1, forward, lambda carry, slab, mask: slab | carry & mask
            )
        else:
            seeds = _scan_layers(seeds, passable, [-1 if forward else 1, 0, 0], seeds.shape[1])
    return seeds


def _sweep_z(seeds: jax.Array, passable: jax.Array, forward: bool) -> jax.Array:
    """Propagate `seeds` one way along z: from word to word, and in log steps within a word."""
    if not is_cpu_target():
        return _scan_layers(seeds, passable, [0, 0, -1 if forward else 1], 32 * len(seeds))

    def update_layer(carry: jax.Array, words: jax.Array, mask: jax.Array) -> jax.Array:
        words |= (carry >> 31 if forward else carry << 31) & mask
        shift = operator.lshift if forward else operator.rshift
        for step in (1, 2, 4, 8, 16):
            words, mask = words | shift(words, step) & mask, mask & shift(mask, step)
        return words

    return scans.sweep_slabs(seeds, passable, 0, forward, update_layer)


def seal_gaps(
    grid: PackedVoxels, gap: int, flood_fill: Callable[[PackedVoxels], PackedVoxels]
) -> PackedVoxels:
    """Fill all that a cube of edge length `gap + 1` cannot sweep, starting outside the grid.

    Each axis of `grid` must begin with `gap` empty slabs.
    """
    # A voxel is blocked if the cube whose lowest corner is at that voxel intersects the shape.
    blocked = flood_fill(packed.reduce_window(grid, operator.or_, 0, gap))
    return packed.reduce_window(blocked, operator.and_, gap, 0)


def _fill_sealed_grid(grid: PackedVoxels, gap: int) -> PackedVoxels:
    # The padding along z is a whole word, which avoids bit shifts.
    padded = PackedVoxels(_pad_start(grid.words, gap, 1), grid.depth + 32)
    solid = seal_gaps(padded, gap, _flood_fill_grid)
    return PackedVoxels(fusion_barrier(_pad_start(solid.words, -gap, -1)), grid.depth)


def _pad_start(words: Array, xy_pad: int, z_pad: int) -> jax.Array:
    """Prepend `xy_pad` empty voxels along x and y, and `z_pad` words along z. Negative values crop.

    It pads rows and then slabs, since a CPU is slow to pad three axes at once.
    """
    x, y, width = words.shape
    rows = fusion_barrier(lax.pad(words.reshape(-1, width), U32(0), [(0, 0, 0), (z_pad, 0, 0)]))
    padding = [(xy_pad, 0, 0), (xy_pad * (width + z_pad), 0, 0)]
    return lax.pad(rows.reshape(x, -1), U32(0), padding).reshape(x + xy_pad, y + xy_pad, -1)


def _fill_two_level(grid: PackedVoxels) -> PackedVoxels:
    padded = jnp.pad(grid.words, ((0, grid.shape[0] % 2), (0, grid.shape[1] % 2), (0, 0)))
    coarse = _flood_fill_grid(packed.halve_grid(PackedVoxels(padded, grid.depth + grid.depth % 2)))
    interior = packed.upsample_grid(packed.erode_grid(coarse))
    return _flood_fill_grid(
        PackedVoxels(grid.words | crop_grid_like(interior.words, grid).words, grid.depth)
    )


def _carve_grid(grid: PackedVoxels) -> PackedVoxels:
    words = fusion_barrier(jnp.asarray(grid.words))
    after_first_x = scans.segmented_scan(words, jnp.full_like(words, ~U32(0)), (-1, 0, 0))
    x_spans = scans.segmented_scan(words, after_first_x, (1, 0, 0))
    hidden = fusion_barrier(x_spans & bits.fill_row_spans(words))
    solid = scans.segmented_scan(jnp.swapaxes(grid.words, 0, 1), hidden.swapaxes(0, 1), (1, 0, 0))
    return PackedVoxels(fusion_barrier(solid.swapaxes(0, 1)), grid.depth)
