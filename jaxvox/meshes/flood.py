"""Flood filling a mesh's voxels on the host, by union-find on runs of empty voxels."""

import numpy as np

from jaxvox.grids import bits
from jaxvox.grids.crop import apply_cropped
from jaxvox.grids.solidify import seal_gaps
from jaxvox.grids.voxels import PackedVoxels
from jaxvox.meshes.polygons import concatenate_ranges
from jaxvox.meshes.topology import merge_sets


def fill_enclosed_voxels(grid: PackedVoxels, gap: int = 0) -> PackedVoxels:
    """Return `solidify(grid, "sealed", gap=gap)` of a NumPy grid. With no gap, that is "flood"."""
    return apply_cropped(lambda box: seal_gaps(box, gap, _fill_enclosed_runs), grid, gap + 1)


def _fill_enclosed_runs(grid: PackedVoxels) -> PackedVoxels:
    """Flood a grid whose boundary is empty. As one bit string, its runs then span its rows."""
    words = np.ravel(grid.words)
    transitions = words ^ (words << 1 | np.roll(words, 1) >> 31)
    indices = np.flatnonzero(transitions != 0)
    members = np.flatnonzero(bits.unpack_bools(transitions.take(indices), 32 * len(indices)))
    bounds = np.r_[0, indices.take(members >> 5) << 5 | members & 31, 32 * len(words)]
    starts, stops = bounds.reshape(-1, 2).T.copy()

    # A run that reaches the end of its row is outside, and gets the label 0.
    is_gap = starts // grid.depth == stops // grid.depth
    gaps, labels = np.flatnonzero(is_gap), is_gap.cumsum() * is_gap
    offsets = grid.depth * np.array([1, -1, grid.shape[1], -grid.shape[1]])[:, None]
    firsts = stops.searchsorted(starts.take(gaps) + offsets, "right").ravel()
    counts = starts.searchsorted(stops.take(gaps) + offsets).ravel() - firsts
    links = merge_sets(
        np.arange(0, 2 * len(gaps) + 2, 2, dtype=np.int32),
        np.tile(labels.take(gaps), 4).repeat(counts),
        labels.take(concatenate_ranges(firsts, counts)),
    )
    if not len(enclosed := gaps[links[1:] != 0]):
        return grid

    # Toggle a bit at each end of the enclosed runs. The prefix XOR then fills them.
    ends, runs = np.r_[starts[enclosed], stops[enclosed]], np.zeros_like(words)
    np.bitwise_xor.at(runs, ends >> 5, np.uint32(1) << (ends & 31).astype(np.uint32))
    for step in (1, 2, 4, 8, 16):
        runs ^= runs << step
    runs[1:] ^= -np.bitwise_xor.accumulate(runs[:-1] >> 31)
    return PackedVoxels((words | runs).reshape(grid.words.shape), grid.depth)
