"""The sampler's output types."""

import dataclasses
import enum
from typing import Any, cast

import jax
import numpy as np

from jaxvox.grids.voxels import PackedVoxels, unpack
from jaxvox.runtime.ops import Array, get_namespace


class Strategy(enum.IntEnum):
    """The set of voxels in the leading rows of a level.

    Attributes:
        BAND: All the voxels near the surface.
        LATTICE: Those whose coordinates are all even.
        RANDOM: No set fitted the budget, so every row is random.
        ALL: Every voxel.
        BAND_SUBSET: A uniform subset of those near the surface.
        UNKNOWN: The rows come from an HDF5 file, which does not record the strategy.

    >>> jaxvox.Strategy(int(jaxvox.sample_pixels(np.eye(2, dtype=bool)).strategy)).name
    'ALL'
    """

    BAND = 0
    LATTICE = 1
    RANDOM = 2
    ALL = 3
    BAND_SUBSET = 4
    UNKNOWN = -1


def get_index_dtype(resolution: int) -> np.dtype[Any]:
    return np.min_scalar_type(resolution - 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Samples:
    """The point-value pairs of one level, as a pytree. Leaves may have leading batch axes.

    The first `num_structured` rows are the strategy's set and the rest are random, so a prefix
    is a biased minibatch: use `subsample`.

    Attributes:
        indices: (N, ndim) voxel coordinates; uint8, or uint16 if `index_side` is over 256.
        values: (N,) bool: whether each point is inside the shape.
        grid: The level's grid, packed.
        strategy: A `Strategy`, as int8.
        num_structured: How many leading rows are not random fill, as int32.
        resolution: The edge length of the level's grid. Static.
        index_side: The edge length of the grid that `indices` refer to. Static.

    >>> samples = jaxvox.sample_pixels(np.eye(2, dtype=bool))
    >>> samples.points[0].tolist(), samples.values.shape
    ([-0.25, -0.25], (4,))
    """

    indices: Array
    values: Array
    grid: PackedVoxels
    strategy: Array
    num_structured: Array
    resolution: int = dataclasses.field(metadata={"static": True})
    index_side: int = dataclasses.field(metadata={"static": True})

    @property
    def points(self) -> Array:
        """(N, ndim) float32 voxel centres, `(index + 0.5) / index_side - 0.5`."""
        # Only the product is rounded, so every back end gives the same bits.
        points = self.indices.astype(np.float32)
        points -= np.float32((self.index_side - 1) / 2)
        points *= np.float32(1 / self.index_side)
        return points

    @property
    def weights(self) -> Array:
        """(N,) float32 ones."""
        return cast(Array, get_namespace(self.values).ones(self.values.shape, np.float32))

    @property
    def voxels(self) -> Array:
        """The level's bool grid."""
        return unpack(self.grid)


type Levels = dict[int, Samples]


def take_rows(samples: Samples, rows: Array) -> Samples:
    """Select the ascending `rows` (M,). For a batch of NumPy samples, `rows` may be (B, M)."""

    def take_column(column: Array) -> Array:
        if rows.ndim == 1:
            return column.take(rows, 0, mode="clip")
        return np.stack(
            [item.take(item_rows, 0) for item, item_rows in zip(column, rows, strict=True)]
        )

    is_structured = rows.astype(np.int32) < samples.num_structured[..., None]
    return dataclasses.replace(
        samples,
        indices=take_column(samples.indices),
        values=take_column(samples.values),
        num_structured=is_structured.sum(-1, dtype=np.int32),
    )
