"""Measuring and sampling triangles. `corners` is (3, 3, F), indexed [corner, axis, face]."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import jax
import numpy as np
from numpy.typing import NDArray

from jaxvox.meshes.polygons import concatenate_ranges
from jaxvox.meshes.vectors import cross, dot

type Floats = NDArray[np.float64]

# Float32 does not determine the normal of a triangle that is narrower than this.
_MIN_WIDTH = 2e-7
_BLOCK_SIZE, _CHUNK_TOTAL = 2**17, 2**16
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def split_into_blocks(count: int) -> list[slice]:
    """Return at least one slice of `count` faces. Blocks bound the size of temporary arrays."""
    return [slice(start, start + _BLOCK_SIZE) for start in range(0, count or 1, _BLOCK_SIZE)]


def split_by_total(counts: NDArray[Any]) -> Iterator[slice]:
    """Yield runs of items whose `counts` add up to about `_CHUNK_TOTAL`."""
    ends = counts.cumsum()
    limits = np.arange(_CHUNK_TOTAL, ends[-1] if len(ends) else 0, _CHUNK_TOTAL)
    bounds = sorted({0, *ends.searchsorted(limits).tolist(), len(ends)})
    return itertools.starmap(slice, itertools.pairwise(bounds))


def map_blocks[Tree](function: Callable[[Any], Tree], array: NDArray[Any]) -> Tree:
    """Apply `function` to blocks of the last axis of `array`, and concatenate its results."""
    return concatenate_results(
        [function(array[..., b]) for b in split_into_blocks(array.shape[-1])]
    )


def concatenate_results[Tree](results: Sequence[Tree]) -> Tree:
    """Concatenate pytrees of arrays along the last axis."""
    if len(results) == 1:
        return results[0]
    return cast(Tree, jax.tree.map(lambda *parts: np.concatenate(parts, -1), *results))


def compute_normals(corners: NDArray[np.float64]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The (3, F) unit normals and the areas of (3, 3, F) triangles. A zero area has normal zero."""
    normals = np.array(cross(corners[1] - corners[0], corners[2] - corners[0]))
    lengths = np.sqrt(dot(normals, normals))
    return normals / np.where(lengths > 0, lengths, 1), lengths / 2


def compute_squared_lengths(corners: Floats) -> Floats:
    """(3, F): the squared length of the edge that starts at each corner."""
    return np.array([dot(edge, edge) for edge in np.roll(corners, -1, 0) - corners])


def rotate_corners(corners: NDArray[Any], firsts: NDArray[Any]) -> NDArray[Any]:
    """Return the same triangles, each starting at its corner `firsts`."""
    return np.take_along_axis(corners, (firsts + np.arange(3)[:, None, None]) % 3, 0)


def find_differing_corners(labels: NDArray[Any]) -> NDArray[Any]:
    """Return the corner of each triangle whose one of the (3, F) `labels` differs from the rest."""
    first, second, third = labels
    return np.asarray(np.where(second == third, 0, np.where(first == third, 1, 2)))


def split_off_corners(corners: Floats, fractions: Floats) -> Floats:
    """Cut at (2, F) `fractions` of the edges from corner 0. Result `i * F + j` has corner `i`."""
    (a, b, c), (p, q) = corners, corners[0] + fractions[:, None] * (corners[1:] - corners[0])
    return np.concatenate([[a, p, q], [b, q, p], [c, q, b]], 2)


def distribute_points(corners: Floats, counts: NDArray[Any]) -> tuple[Floats, NDArray[Any]]:
    """`counts` evenly spread points in each triangle, and the index of each point's triangle."""
    owners = np.arange(len(counts)).repeat(counts)
    ranks = concatenate_ranges(np.zeros_like(counts), counts)
    depth = np.sqrt((ranks + 0.47) / counts.take(owners))
    across = depth * (0.01 + 0.98 * ((np.arange(len(owners)) * _GOLDEN_RATIO + 0.3) % 1))
    a, b, c = corners.take(owners, 2)
    return a + (depth - across) * (b - a) + across * (c - a), owners


def sample_dense_points(corners: Floats, areas: Floats) -> Iterator[tuple[Floats, NDArray[Any]]]:
    """In chunks, `distribute_points` about a unit apart, and at least one in each nonzero area."""
    lengths = np.sqrt(map_blocks(compute_squared_lengths, corners).max(0))
    counts = (1 + np.maximum(areas / 2, lengths).astype(int)) * (areas > 0)
    for faces in split_by_total(counts):
        points, owners = distribute_points(corners[..., faces], counts[faces])
        yield points, faces.start + owners


def has_stable_normal(corners: Floats) -> NDArray[np.bool_]:
    """Whether each triangle in the unit cube is wider than rounding error."""
    longest_edges = np.sqrt(compute_squared_lengths(corners).max(0))
    return np.asarray(2 * compute_normals(corners)[1] > _MIN_WIDTH * longest_edges)


def apportion_by_area(areas: Floats, count: int, offset: float = 0.0) -> NDArray[np.int64]:
    """Divide `count` points among triangles in proportion to `areas`. `offset` is in [0, 1)."""
    ends = np.r_[0, areas.cumsum()]
    return np.diff(np.asarray(ends / ends[-1] * count + offset, np.int64))
