"""Adjacency of triangles that meet at T-junctions, by comparing edges as intervals of lines."""

import numpy as np
from numpy.typing import NDArray

from jaxvox.meshes.triangles import Floats, map_blocks
from jaxvox.meshes.vectors import dot

# Irrational, so that no edge of a real mesh is perpendicular to the first, and lines differ.
_PROJECTION, *_HASH_WEIGHTS = np.sqrt([[0.2, 0.3, 0.5], [0.7, 0.11, 0.13], [0.17, 0.19, 0.023]])


type EdgeKeys = NDArray[np.int64]


def encode_edges(corners: Floats) -> EdgeKeys:
    """Return (2, 3 * F) keys of the edges' ends: a hash of the line, then the position on it.

    `corners` is (3, 3, F), in voxel coordinates. Edge `i` starts at corner `i`.
    """
    return map_blocks(_encode_block, corners).reshape(2, -1)


def count_adjacent_edges(edges: EdgeKeys, *groups: EdgeKeys) -> NDArray[np.int64]:
    """Return (groups, 3, F): how many edges of each group pass through the middle of `edges`."""
    middles = edges[0] + (edges[1] - edges[0]) // 2
    order, counts = np.argsort(middles), np.empty((len(groups), len(middles)), np.int64)
    for row, group in zip(counts, groups, strict=True):
        opened, closed = (keys.searchsorted(middles.take(order)) for keys in np.sort(group))
        row[order] = opened - closed
    return counts.reshape(len(groups), 3, -1)


def find_unpaired_edges(edges: EdgeKeys) -> NDArray[np.bool_]:
    """Return (3, F): whether no other edge has the same two ends."""
    starts, ends = edges.view(np.uint64)
    keys = starts * np.uint64(0x9E3779B97F4A7C15) + ends
    _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    return np.asarray(sizes.take(groups).reshape(3, -1) == 1)


def _encode_block(corners: Floats) -> NDArray[np.int64]:
    starts, ends = corners.swapaxes(0, 1), np.roll(corners, -1, 0).swapaxes(0, 1)
    first, last = dot(starts, _PROJECTION), dot(ends, _PROJECTION)
    slopes = (ends - starts) / np.where(first == last, 1, last - first)
    lines = dot(slopes, _HASH_WEIGHTS[0]) + dot(starts - first * slopes, _HASH_WEIGHTS[1])
    positions = np.array([np.minimum(first, last), np.maximum(first, last)])
    hashes = (np.fmod(lines, 2**12) * 2**22).astype(np.int64)
    return np.asarray(hashes << 28 | (positions * 2**17).astype(np.int64))
