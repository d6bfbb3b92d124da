"""The dense kernel: pooling by `reduce_window` and the band by convolution, on bool arrays."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxvox.grids.voxels import Voxels, unpack

_WINDOWS_PER_STEP = 16


def pool_grid(voxels: Voxels, resolution: int) -> jax.Array:
    """Max-pool a cube whose edge length is a multiple of `resolution`."""
    grid = jnp.asarray(unpack(voxels), np.uint8)
    window = (len(grid) // resolution,) * grid.ndim
    pooled: jax.Array = lax.reduce_window(grid, np.uint8(0), lax.max, window, window, "VALID")
    return pooled > 0


def compute_band(voxels: Voxels, radius: int) -> jax.Array:
    """Find the voxels whose window contains both an occupied and an empty voxel.

    Windows are summed one axis at a time, and thresholded to "any" or "all" after each. So each
    convolution adds only zeros and ones, which is exact at any float precision.
    """
    dilated = eroded = jnp.asarray(unpack(voxels))
    for axis in range(voxels.ndim):
        dilated = _sum_windows(dilated, axis, radius) > 0.5
        eroded = _sum_windows(eroded, axis, radius) > 2 * radius + 0.5
    return dilated & ~eroded


def _sum_windows(grid: jax.Array, axis: int, radius: int) -> jax.Array:
    """Count the occupied voxels within `radius` of each voxel along `axis`.

    Each convolution step outputs several adjacent windows as channels, since a single-channel
    convolution cannot use any back end's matrix units.
    """
    lines = jnp.moveaxis(grid, axis, -1).astype(np.float32)
    length = lines.shape[-1]
    offset = np.arange(_WINDOWS_PER_STEP + 2 * radius)[:, None, None] - np.arange(_WINDOWS_PER_STEP)
    counts = lax.conv_general_dilated(
        lines.reshape(-1, length, 1),
        jnp.asarray((offset >= 0) & (offset <= 2 * radius), np.float32),
        window_strides=[_WINDOWS_PER_STEP],
        padding=[(radius, radius + -length % _WINDOWS_PER_STEP)],
        dimension_numbers=("NWC", "WIO", "NWC"),
    )
    return jnp.moveaxis(counts.reshape(*lines.shape[:-1], -1)[..., :length], -1, axis)
