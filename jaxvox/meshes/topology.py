"""Hash-based detection of boundary edges, duplicate faces and adjacent faces.

Each vertex position is hashed to a 2D point with coordinates modulo 2^64. The signed areas of the
hashed triangles sum to zero for a closed surface, and almost surely not for any other.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxvox.meshes.quantize import POSITION_BITS, QuantizedMesh

_MULTIPLIERS = np.array([0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)
_SHIFT = np.uint64(32)
_PAYLOAD_BITS = 24  # The low bits of an edge's sort key: its face index and its direction.


def _mix_bits(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    for multiplier in _MULTIPLIERS:
        values = (values ^ values >> _SHIFT) * multiplier
    return values ^ values >> _SHIFT


def hash_vertices(mesh: QuantizedMesh) -> NDArray[np.uint64]:
    x, y, z = np.rint(mesh.positions * (2**POSITION_BITS / mesh.resolution)).astype(np.uint64)
    return _mix_bits(_mix_bits(x << _SHIFT | y) + z)


def hash_faces(mesh: QuantizedMesh) -> NDArray[np.uint64]:
    """Return (F,) hashes that are equal for duplicate faces, and negated for reversed winding."""
    x = hash_vertices(mesh)
    (ax, bx, cx), (ay, by, cy) = x.take(mesh.faces.T), _mix_bits(x).take(mesh.faces.T)
    areas: NDArray[np.uint64] = (bx - ax) * (cy - ay) - (by - ay) * (cx - ax)
    return areas


def find_adjacent_faces(mesh: QuantizedMesh) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return the two faces of each manifold edge, and whether their windings are inconsistent."""
    starts = hash_vertices(mesh).take(mesh.faces.T)
    ends = np.roll(starts, 1, 0)
    faces = np.arange(len(mesh.faces), dtype=np.uint64)
    keys = (starts + ends) << _PAYLOAD_BITS | faces << 1 | (starts < ends)
    keys = np.sort(keys.compress((starts != ends).all(0), 1), None)
    is_same_edge = np.r_[False, keys[1:] ^ keys[:-1] < 1 << _PAYLOAD_BITS, False]
    pairs = np.flatnonzero(is_same_edge[1:-1] & ~is_same_edge[:-2] & ~is_same_edge[2:])
    first, second = (keys.take(pairs + i).astype(np.int32) & 2**_PAYLOAD_BITS - 1 for i in (0, 1))
    return first >> 1, second >> 1, (first ^ second) & 1 == 0


def find_repeated_faces(hashes: NDArray[np.uint64]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Mask the first copy of each face, and the faces that also occur with reversed winding."""
    undirected = np.minimum(hashes, -hashes)
    is_first: NDArray[np.bool_] = hashes == 0  # A degenerate face can still overlap voxels.
    ordered = np.sort(undirected[~is_first])
    if (ordered[1:] != ordered[:-1]).all():
        return np.ones(len(hashes), bool), np.zeros(len(hashes), bool)
    _, firsts, groups = np.unique(undirected, return_index=True, return_inverse=True)
    is_first[firsts] = True
    reversed_counts = np.bincount(groups, hashes != hashes.take(firsts).take(groups))
    return is_first, reversed_counts.take(groups) > 0


def merge_sets(
    links: NDArray[np.int32], first: NDArray[Any], second: NDArray[Any], parity: bool = False
) -> NDArray[np.int32]:
    """Run union-find on index pairs. A link is `2 * root + is_flipped`, for the lowest root."""
    while True:
        a, b = links.take(first), links.take(second)
        if not (unmerged := np.flatnonzero(a ^ b > 1)).size:
            return links
        first, second, a, b = (array.take(unmerged) for array in (first, second, a, b))
        low, high = np.minimum(a, b), np.maximum(a, b)
        np.minimum.at(links, high >> 1, low ^ high & 1 ^ parity)
        while not np.array_equal(links, compressed := links.take(links >> 1) ^ links & 1):
            links = compressed
