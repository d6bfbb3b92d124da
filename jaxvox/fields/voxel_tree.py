"""An implicit octree over the boundary faces of a voxel solid, and signed distances from it.

A primitive is a lattice corner, with whichever of the three unit faces that start there separate an
occupied voxel from an empty one. A leaf is a block of 2×2×2 corners. Lengths are in the unit cube.
"""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxvox.fields.traversal import (
    BRANCHING,
    Children,
    Vector,
    find_nearest_primitives,
    to_max_costs,
)
from jaxvox.grids.voxels import PackedVoxels, lookup_voxels, unpack
from jaxvox.meshes.vectors import dot, subtract
from jaxvox.runtime.ops import fusion_barrier, gather, select_max, select_min

_OCTANTS = np.array(list(itertools.product((0, 1), repeat=3)), np.int32)
# A node's id packs its level, counted from the root, above 9 bits for each coordinate.
_NODE_SHIFTS, _LEVEL_SHIFT, _LEAF_SHIFTS = (18, 9, 0), 27, (20, 10, 0)
_NO_FACE = np.float32(1e18)
_MIN_GRADIENT_DISTANCE = 1e-6


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class VoxelGeometry:
    """Says that a `Surface` is the boundary of its own grid."""


class VoxelTree(NamedTuple):
    """A `traversal.Tree`.

    Attributes:
        face_bits: For each leaf, flat: bit `3 * corner + axis` is set for a boundary face.
        landmarks: For each node below the root, level by level: the packed coordinates of a leaf in
            it that has a face, or -1.
        sizes: The number of nodes along an axis, for each of those levels.
    """

    face_bits: jax.Array
    landmarks: jax.Array
    sizes: list[int]
    resolution: int

    @staticmethod
    def from_grid(grid: PackedVoxels) -> "VoxelTree":
        size = grid.depth // 2 + 1
        padded = fusion_barrier(jnp.pad(unpack(grid), [(1, 2 * size - grid.depth)] * 3))
        face_bits = jnp.zeros((size,) * 3, np.int32)
        for bit, (octant, step) in enumerate(itertools.product(_OCTANTS, np.eye(3, dtype=int))):
            starts: Any = octant + 1, octant + 1 - step
            above, below = (jax.lax.slice(padded, s, s + 2 * size - 1, (2, 2, 2)) for s in starts)
            face_bits |= (above != below).astype(np.int32) << bit
        face_bits = fusion_barrier(face_bits)
        leaves = dot(jnp.indices(face_bits.shape, np.int32), [1 << s for s in _LEAF_SHIFTS])
        levels = [jnp.where(face_bits != 0, leaves, -1)]
        while len(levels[0]) > 2:
            levels.insert(0, _select_central_landmarks(levels[0], 2 ** len(levels)))
        landmarks = jnp.concatenate([level.ravel() for level in levels])
        return VoxelTree(
            face_bits.ravel(), fusion_barrier(landmarks), [*map(len, levels)], grid.depth
        )

    @property
    def depth(self) -> int:
        return len(self.sizes)

    @property
    def cost_offset(self) -> float:
        """A landmark's centre is within this of each of its corners."""
        return 0.87 / self.resolution

    def get_children(self, nodes: jax.Array) -> Children:
        level, sizes = nodes[:, None] >> _LEVEL_SHIFT, np.array(self.sizes, np.int32)
        size, start = (
            gather(jnp.asarray(a, np.int32), level) for a in (sizes, np.cumsum(sizes**3) - sizes**3)
        )
        x, y, z = cell = [
            2 * (nodes[:, None] >> shift & 511) + octant[None]
            for shift, octant in zip(_NODE_SHIFTS, _OCTANTS.T, strict=True)
        ]
        exists = (x < size) & (y < size) & (z < size)
        index = jnp.where(exists, (x * size + y) * size + z, 0)
        landmark = jnp.where(exists, gather(self.landmarks, fusion_barrier(start + index)), -1)
        ids = (level + 1 << _LEVEL_SHIFT) + sum(
            a << s for a, s in zip(cell, _NODE_SHIFTS, strict=True)
        )
        ids = jnp.where(landmark < 0, 0, jnp.where(level == self.depth - 1, ~index, ids))
        half_width = jnp.broadcast_to(1 << self.depth - 1 - level, index.shape)
        centre = [self._to_unit_cube((2 * axis + 1) * half_width) for axis in cell]
        point = [
            self._to_unit_cube(2 * axis) + 0.5 / self.resolution
            for axis in _unpack_landmarks(landmark)
        ]
        point[0] = jnp.where(landmark < 0, _NO_FACE, point[0])
        half_extent = half_width.astype(np.float32) / self.resolution + 1e-6
        return Children(jnp.stack(fusion_barrier([*centre, half_extent, *point]), 2), ids)

    def get_primitives(self, leaves: jax.Array) -> jax.Array:
        return jnp.stack(
            self.tabulate_corners(leaves[:, None], np.arange(BRANCHING, dtype=np.int32)[None]), 2
        )

    def tabulate_corners(self, leaves: jax.Array, corners: jax.Array | np.ndarray) -> Vector:
        """Return each corner's position, then per axis 0 if it has that face, else `_NO_FACE`."""
        size, faces = self.sizes[-1], gather(self.face_bits, leaves) >> 3 * corners
        cell = leaves // size**2, leaves // size % size, leaves % size
        position = [self._to_unit_cube(2 * cell[i] + (corners >> 2 - i & 1)) for i in range(3)]
        return fusion_barrier(
            [*position, *(jnp.where(faces >> i & 1, np.float32(0), _NO_FACE) for i in range(3))]
        )

    @staticmethod
    def compute_upper_bound(query: Vector, row: Vector) -> jax.Array:
        offset = subtract(query, row[4:])
        return jnp.asarray(dot(offset, offset))

    @staticmethod
    def compute_box_distance(query: Vector, row: Vector) -> tuple[jax.Array, float]:
        gaps = [select_max(abs(offset) - row[3], 0) for offset in subtract(query, row)]
        return dot(gaps, gaps), 0.0

    def compute_primitive_cost(self, query: Vector, row: Vector) -> jax.Array:
        squares = (
            dot(offset, offset) + row[3 + i]
            for i, offset in enumerate(self.compute_face_offsets(query, row))
        )
        return jnp.sqrt(functools.reduce(select_min, squares))

    def compute_face_offsets(self, query: Vector, row: Vector) -> list[Vector]:
        """The offset of `query` from the closest point of each of a corner's three faces."""
        across = subtract(query, row)
        along = [
            offset - select_min(select_max(offset, 0), 1 / self.resolution) for offset in across
        ]
        return [[*along[:axis], across[axis], *along[axis + 1 :]] for axis in range(3)]

    def _to_unit_cube(self, lattice: jax.Array) -> jax.Array:
        return lattice.astype(np.float32) / self.resolution - 0.5


def query_voxels(
    grid: PackedVoxels, points: Vector, is_valid: jax.Array
) -> tuple[jax.Array, Vector]:
    """The signed distances of `points` to the boundary of a cubic `grid`, and their gradients."""
    tree = VoxelTree.from_grid(grid)
    nearest, _ = find_nearest_primitives(tree, points, to_max_costs(is_valid))
    corner = tree.tabulate_corners(*divmod(nearest, BRANCHING))
    offsets = jnp.array(tree.compute_face_offsets(points, corner))  # (face, axis, N)
    squares = jnp.array([dot(offset, offset) + corner[3 + i] for i, offset in enumerate(offsets)])
    face, distance = squares.argmin(0), jnp.sqrt(squares.min(0))
    offset = [
        jnp.where(face == 0, x, jnp.where(face == 1, y, z)) for x, y, z in offsets.swapaxes(0, 1)
    ]
    side = jnp.where(is_in_occupied_voxel(grid, points), np.float32(-1), np.float32(1))
    is_solid_above = is_in_occupied_voxel(grid, [axis + 0.5 / grid.depth for axis in corner[:3]])
    normal = [
        (face == axis).astype(np.float32) * jnp.where(is_solid_above, -1, 1) for axis in range(3)
    ]
    return side * distance, compute_direction([side * x for x in offset], distance, normal)


def compute_direction(offset: Vector, length: jax.Array, fallback: Vector) -> Vector:
    """Return `offset / length`, or `fallback` where rounding leaves no direction."""
    has_direction = length > _MIN_GRADIENT_DISTANCE
    scale = 1 / jnp.where(has_direction, length, 1)
    return [jnp.where(has_direction, scale * x, y) for x, y in zip(offset, fallback, strict=True)]


def is_in_occupied_voxel(grid: PackedVoxels, points: Vector) -> jax.Array:
    """Whether each point lies in an occupied voxel of `grid`, which fills the unit cube."""
    indices = [jnp.floor((axis.clip(-1, 1) + 0.5) * grid.depth).astype(np.int32) for axis in points]
    return jnp.asarray(lookup_voxels(grid, fusion_barrier(indices)))


def _unpack_landmarks(landmarks: jax.Array) -> Vector:
    return [landmarks >> shift & 1023 for shift in _LEAF_SHIFTS]


def _select_central_landmarks(children: jax.Array, width: int) -> jax.Array:
    """For each parent, `width` leaves wide, pick the child's landmark nearest to its centre."""
    size = -(-len(children) // 2)
    children = jnp.pad(children, [(0, len(children) % 2)] * 3, constant_values=-1)
    octants = children.reshape(size, 2, size, 2, size, 2).transpose(1, 3, 5, 0, 2, 4)
    options = octants.reshape(BRANCHING, -1)
    offset = [2 * (axis % width) + 1 - width for axis in _unpack_landmarks(options)]
    best = jnp.where(options < 0, np.iinfo(np.int32).max, dot(offset, offset)).argmin(0)
    return fusion_barrier(jnp.take_along_axis(options, best[None], 0).reshape(size, size, size))
