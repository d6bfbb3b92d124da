"""Dense and bit-packed occupancy grids, and validation of grid arguments."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxvox.errors import UsageError
from jaxvox.grids import bits
from jaxvox.runtime.ops import Array, get_namespace
from jaxvox.runtime.platform import platform_jit

MAX_RESOLUTION = 1024
MARGIN = (2, 2, 32)  # Along z it is one word, to avoid bit shifts.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PackedVoxels:
    """A grid at one bit per voxel, as a pytree. Create one with `pack`.

    Attributes:
        words: uint32, (..., ceil(depth / 32)). Voxel `z` of a row is bit `z % 32` of word
            `z // 32`. Bits past `depth` are zero.
        depth: The length of the last axis. Static.

    >>> packed = jaxvox.pack(np.ones((4, 4, 40), bool))
    >>> packed.shape, packed.words.shape, np.asarray(packed).dtype.name
    ((4, 4, 40), (4, 4, 2), 'bool')
    """

    words: Array
    depth: int = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the unpacked grid."""
        return (*self.words.shape[:-1], self.depth)

    @property
    def ndim(self) -> int:
        return self.words.ndim

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        """Unpack for NumPy and SciPy, which would otherwise treat this as a scalar object."""
        if copy is False:
            raise ValueError("copy=False is invalid: unpacking voxels always copies. Use `unpack`.")
        return np.asarray(bits.unpack_bools(np.asarray(self.words), self.depth), dtype)


type Voxels = Array | PackedVoxels


def pack(voxels: Voxels) -> PackedVoxels:
    """Pack a grid, or a batch of grids, along its last axis. NumPy input stays on the host.

    Returns:
        For (..., depth) voxels, (..., ceil(depth / 32)) uint32 words.

    >>> jaxvox.pack(np.ones((64, 64, 64), bool)).words.shape
    (64, 64, 2)
    """
    voxels = to_occupancy(voxels)
    if isinstance(voxels, PackedVoxels):
        return voxels
    pack_bools = bits.pack_bools if isinstance(voxels, np.ndarray) else _pack_on_device
    return PackedVoxels(pack_bools(voxels), voxels.shape[-1])


def unpack(packed: Voxels) -> Array:
    """Unpack a grid, or a batch of grids, to bools. NumPy words give a NumPy array.

    Returns:
        (..., depth) bools.

    >>> jaxvox.unpack(jaxvox.pack(np.eye(2, dtype=int))).tolist()
    [[True, False], [False, True]]
    """
    packed = to_occupancy(packed)
    if not isinstance(packed, PackedVoxels):
        return packed
    unpack_bools = bits.unpack_bools if isinstance(packed.words, np.ndarray) else _unpack_on_device
    return unpack_bools(packed.words, packed.depth)


_pack_on_device = platform_jit()(bits.pack_bools)
_unpack_on_device = platform_jit("size")(bits.unpack_bools)


def to_occupancy(voxels: Any) -> Voxels:
    """Return `voxels` as bools or packed bits. Positive integers are occupied."""
    grid = validate_dtype(voxels)
    return grid if isinstance(grid, PackedVoxels) or grid.dtype == bool else grid > 0


def validate_dtype(voxels: Any) -> Voxels:
    """Return `voxels` as an array or packed bits. Reject floats: either sign may mean inside."""
    if isinstance(voxels, PackedVoxels):
        return voxels
    array: Array = voxels if isinstance(voxels, jax.Array) else np.asarray(voxels)
    if array.dtype != bool and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(
            f"voxels must be bool or integer, not {array.dtype}. Pass `voxels > 0.5` for "
            "occupancy, or `sdf < 0` for signed distances."
        )
    return array


def validate_grid(voxels: Any, *ndims: int) -> Voxels:
    """Return `to_occupancy(voxels)`, which must be one grid whose `ndim` is in `ndims`."""
    grid = to_occupancy(voxels)
    if grid.ndim not in ndims:
        if grid.ndim < min(ndims):
            hint = "For an image, use `sample_pixels` or the recipe 'pixels'."
        elif 1 in grid.shape:
            hint = "Drop the axis of length 1 with `voxels.squeeze()`."
        else:
            hint = "For a batch, use `jax.vmap` or `prepare_batch`."
        expected = " or ".join(map(str, ndims))
        raise UsageError(f"voxels must have {expected} axes, but its shape is {grid.shape}. {hint}")
    check_grid_shape(grid.shape)
    return grid


def check_grid_shape(shape: tuple[int, ...]) -> None:
    if not all(1 <= length <= MAX_RESOLUTION for length in shape):
        raise UsageError(f"grid shape is {shape}, but lengths must be from 1 to {MAX_RESOLUTION}")


def lookup_voxels(grid: PackedVoxels, indices: Any) -> Any:
    """Whether each voxel at (3, N) integer `indices` is occupied. Outside the cube, none is."""
    xp, (x, y, z) = get_namespace(indices[0]), indices
    low, high = xp.minimum(xp.minimum(x, y), z), xp.maximum(xp.maximum(x, y), z)
    is_within, rows = (low >= 0) & (high < grid.depth), x * grid.depth + y
    words = xp.ravel(grid.words).take(rows * grid.words.shape[2] + (z >> 5), mode="clip")
    return is_within & (words >> (z & 31).astype(np.uint32) & 1 != 0)


def set_voxels(grid: PackedVoxels, indices: NDArray[Any]) -> None:
    """In a NumPy `grid`, set the voxels at (3, N) integer `indices`."""
    x, y, z = indices
    masks = np.uint32(1) << (z & 31).astype(np.uint32)
    np.bitwise_or.at(np.asarray(grid.words), (x, y, z >> 5), masks)


def count_voxels(words: Array) -> int:
    """Count the occupied voxels in NumPy `words`."""
    return int(np.bitwise_count(np.asarray(words)).sum())


def create_empty_grid(resolution: int) -> PackedVoxels:
    words = np.zeros((resolution, resolution, bits.count_words(resolution)), np.uint32)
    return PackedVoxels(words, resolution)


def add_margin(grid: PackedVoxels) -> Array:
    """Return the words of a 3D `grid`, with `MARGIN` empty voxels at both ends of each axis."""
    padded: Array = get_namespace(grid.words).pad(grid.words, ((2, 2), (2, 2), (1, 1)))
    return padded
