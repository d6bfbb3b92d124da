"""The interior of an open mesh: the voxels whose rays mostly hit the back of an open surface.

An open surface is a run of solid voxels in which a line crosses an odd number of faces. Closed
components and doubled faces have even parity whatever their winding, so rays pass through them.

At most 9 of the 18 ray directions hit one side of a plane. A voxel with more votes lies between
two open surfaces, so the cap of a hole is nearly flat and never protrudes.
"""

import functools
from operator import or_, xor

import jax
import jax.numpy as jnp

from jaxvox.grids import packed, scans
from jaxvox.grids.solidify import solidify
from jaxvox.grids.voxels import PackedVoxels, pack
from jaxvox.runtime.ops import Array, fusion_barrier
from jaxvox.runtime.platform import platform_jit

_MIN_VOTES = 10
# Voxels between aligned holes get fewer votes. This many suffice if the interior surrounds them.
_MIN_SEAM_VOTES = 7
# The face diagonals of a cube: the axis to scan along, and a step's offsets in rows and bits.
_DIAGONALS = [(0, (1, 0)), (0, (-1, 0)), (0, (0, 1)), (0, (0, -1)), (1, (0, 1)), (1, (0, -1))]
_SIGNS = 1, -1


@platform_jit()
def fill_interior(words: Array, crossings: Array) -> jax.Array:
    """Add the interior to (R, R, R // 32) packed surface voxels, given `Crossings.sets`."""
    surface = PackedVoxels(words, len(words))
    odd, negative, positive = crossings
    is_half_resolution = len(odd) < surface.depth
    surface_cells = packed.halve_grid(surface) if is_half_resolution else surface
    solid = jnp.asarray(pack(solidify(surface_cells)).words)
    stacked = scans.stack_axes(solid)

    backfaces = {s: _find_next_backfaces(negative, positive, s) for s in _SIGNS}
    parity = {s: scans.segmented_scan(odd & stacked, stacked, (s, 0, 0), xor) for s in _SIGNS}
    hits = {s: _cast_rays_at_backfaces(stacked, parity[s], backfaces[s], s) for s in _SIGNS}
    neighbors = scans.stack_axes(_find_backface_neighbors(stacked, hits))

    # At a boundary edge, a ray can hit a voxel without crossing a face. It ends in a neighbor too.
    axial = (hits[s] | _cast_rays(neighbors, stacked, (s, 0, 0)) for s in _SIGNS)
    axis_votes = scans.unstack_axes(*axial)
    by_axis = list(zip(jnp.split(neighbors, 3, 1), jnp.split(stacked, 3, 1), strict=True))
    diagonal_votes = [
        scans.move_axis_first(_cast_rays(*by_axis[axis], (sign, *offsets)), axis)
        for axis, offsets in _DIAGONALS
        for sign in _SIGNS
    ]
    inside = _take_majority_vote(solid, axis_votes, diagonal_votes) | solid & ~surface_cells.words
    filled = _upsample_interior(inside, solid, surface) if is_half_resolution else inside
    return jnp.asarray(words | filled)


def _find_next_backfaces(negative: jax.Array, positive: jax.Array, sign: int) -> jax.Array:
    """Mask the voxels whose next face toward `sign` is a back face. Both in one voxel cancel."""
    back, front = (positive, negative) if sign > 0 else (negative, positive)
    return scans.segmented_scan(back & ~front, ~front, (sign, 0, 0))


def _cast_rays_at_backfaces(
    solid: jax.Array, is_odd: jax.Array, is_backface: jax.Array, sign: int
) -> jax.Array:
    """Mask the voxels whose ray toward `sign` hits the next open surface from behind."""
    precedes_surface = scans.shift_by_step(is_odd, (sign, 0, 0)) & ~solid
    return scans.segmented_scan(precedes_surface & is_backface, ~precedes_surface, (sign, 0, 0))


def _find_backface_neighbors(stacked: jax.Array, hits: dict[int, jax.Array]) -> Array:
    """Mask the voxels adjacent to the back of an open surface, with 26-connectivity."""
    above, below = (hits[sign] & scans.shift_by_step(stacked, (sign, 0, 0)) for sign in _SIGNS)
    by_axis = scans.unstack_axes(fusion_barrier((above | below) & ~stacked))
    return _dilate_cube(functools.reduce(or_, by_axis))


def _dilate_cube(words: Array) -> Array:
    return packed.dilate_grid(PackedVoxels(words, len(words))).words


def _cast_rays(targets: jax.Array, solid: jax.Array, step: tuple[int, int, int]) -> jax.Array:
    """Mask the voxels whose ray along `step` has its last empty voxel in `targets`."""
    return scans.segmented_scan(targets & ~solid & scans.shift_by_step(solid, step), ~solid, step)


def _take_majority_vote(
    solid: jax.Array, axis_votes: list[jax.Array], diagonal_votes: list[jax.Array]
) -> jax.Array:
    counts = scans.count_votes([*axis_votes, *diagonal_votes])
    inside = fusion_barrier(scans.threshold_vote_counts(counts, _MIN_VOTES) & ~solid)
    enclosed = map(or_, axis_votes, scans.cast_axis_rays(inside, solid))
    seams = scans.threshold_vote_counts(counts, _MIN_SEAM_VOTES)
    seams &= scans.threshold_vote_counts(scans.count_votes(enclosed), 4)
    return fusion_barrier(inside | seams & ~solid)


def _upsample_interior(inside: jax.Array, solid: jax.Array, surface: PackedVoxels) -> Array:
    """Double the resolution, dropping a cap's outer voxels: its cells may extend past the hole.

    The mesh's bounding box clips a cap exactly, as at the open base of a scan.
    """
    box = packed.fill_bounding_box(surface)
    caps, outside = (
        packed.upsample_grid(PackedVoxels(cells, len(cells))).words & box
        for cells in (inside, ~(inside | solid))
    )
    return jnp.asarray(caps & ~_dilate_cube(fusion_barrier(outside)))
