"""The volumes that components enclose together, where they meet at non-manifold edges.

Each component has a front and a back. Sorting the faces around each edge tells which of those sides
face the same region of space. The sides of one region form a closed *shell*.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxvox.meshes.quantize import QuantizedMesh
from jaxvox.meshes.topology import hash_vertices, merge_sets
from jaxvox.meshes.vectors import cross, dot

_GENERIC_DIRECTION = np.sqrt([0.2, 0.3, 0.5])  # No edge of a real mesh is parallel to it.


def label_shells(mesh: QuantizedMesh, labels: NDArray[np.intp], count: int) -> NDArray[Any]:
    """Return the (count, 2) shells of the front and the back of the components `labels`."""
    hashes = hash_vertices(mesh).take(mesh.faces)
    starts, ends = hashes.ravel(), np.roll(hashes, -1, 1).ravel()
    keys, is_forward = starts + ends, starts < ends
    # Two consistent faces of one component join no new sides, and they are most of the edges.
    _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    is_manifold = (sizes == 2) & (np.bincount(groups, is_forward) == 1)
    edges = np.flatnonzero(~is_manifold.take(groups))
    edges = edges[np.lexsort((_compute_angles(mesh, edges, is_forward[edges]), groups[edges]))]

    groups, following = groups.take(edges), np.arange(len(edges)) + 1
    is_last = np.diff(groups, append=-1) != 0
    following[is_last] = groups.searchsorted(groups[is_last])
    # A face's front looks toward larger angles if it runs forward along the edge.
    upper_sides = 2 * labels.take(edges // 3) + ~is_forward.take(edges)
    links = np.arange(0, 4 * count, 2, dtype=np.int32)
    return merge_sets(links, upper_sides, upper_sides.take(following) ^ 1).reshape(-1, 2) >> 1


def _compute_angles(mesh: QuantizedMesh, edges: NDArray[Any], is_forward: NDArray[Any]) -> Any:
    """Return a value that grows with each face's angle around its edge, `3 * face + corner`."""
    faces, corners = np.divmod(edges, 3)
    a, b, apex = (mesh.positions[:, mesh.faces[faces, (corners + i) % 3]] for i in range(3))
    start, direction = np.where(is_forward, a, b), np.where(is_forward, b - a, a - b)
    u = cross(direction, _GENERIC_DIRECTION)
    x, y = dot(apex - start, u), dot(apex - start, cross(direction, u))
    # Unlike `arctan2`, this rounds alike on every machine.
    slopes = y / np.maximum(abs(x) + abs(y), 1e-300)
    return np.where(x < 0, 2 - slopes, slopes)
