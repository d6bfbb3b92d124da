"""The public grid operations, and the choice between the two kernels."""

from typing import Literal, get_args

import numpy as np

from jaxvox.errors import UsageError
from jaxvox.grids import dense, packed
from jaxvox.grids.resize import can_halve_grid, is_cube, resize_grid
from jaxvox.grids.voxels import MAX_RESOLUTION, PackedVoxels, Voxels, pack, unpack, validate_grid
from jaxvox.runtime.platform import platform_jit
from jaxvox.validation import check_choice, validate_int

Kernel = Literal["auto", "dense", "packed"]
MAX_RADIUS = 32


def check_kernel(kernel: Kernel) -> None:
    check_choice("kernel", kernel, get_args(Kernel))


def pack_host_voxels(grid: Voxels) -> Voxels:
    """Pack a NumPy grid, which makes the transfer to the device 8 times smaller."""
    return pack(grid) if isinstance(grid, np.ndarray) else grid


def compute_level(voxels: Voxels, resolution: int, kernel: Kernel) -> PackedVoxels:
    """Resize the grid to `resolution`. The dense kernel applies only to integer factors."""
    if kernel == "dense" and is_cube(voxels) and voxels.shape[0] % resolution == 0:
        return pack(dense.pool_grid(voxels, resolution))
    return resize_grid(voxels, resolution)


def compute_band(voxels: Voxels, radius: int, kernel: Kernel) -> PackedVoxels:
    if kernel == "dense":
        return pack(dense.compute_band(voxels, radius))
    return packed.compute_band(voxels, radius)


def downsample(voxels: Voxels, resolution: int, *, kernel: Kernel = "auto") -> Voxels:
    """Max-pool a square or cubic grid: a coarse voxel is occupied if any voxel inside it is.

    Args:
        voxels: (S, S) or (S, S, S), bool, integer or packed.
        resolution: The output edge length. It must divide S; `resample` accepts any value.
        kernel: "dense" (`lax.reduce_window`), "packed" or "auto". All give the same bits.

    Returns:
        (resolution,) * ndim: packed voxels for packed input, else a bool array.

    >>> jaxvox.downsample(np.eye(4, dtype=bool), 2).tolist()
    [[True, False], [False, True]]
    """
    grid = validate_grid(voxels, 2, 3)
    resolution = validate_int("resolution", resolution, 1, MAX_RESOLUTION)
    check_kernel(kernel)
    if not is_cube(grid) or grid.shape[0] % resolution:
        raise UsageError(
            f"voxels has shape {grid.shape}, but must be a square or cube whose edge length is a "
            f"multiple of resolution={resolution}. Use `resample(voxels, {resolution})` instead."
        )
    return _resample_grid(
        pack_host_voxels(grid), resolution, kernel, isinstance(grid, PackedVoxels)
    )


def resample(voxels: Voxels, resolution: int) -> Voxels:
    """Resize a 2D or 3D grid of any shape to a square or cube of edge length `resolution`.

    The grid is centred in a cube; if the padding is odd, the extra voxel goes last. An output voxel
    is occupied if it overlaps an occupied input voxel with positive volume. Unlike
    nearest-neighbour or linear resizing, this never loses a thin part.

    Returns:
        (resolution,) * ndim: packed voxels for packed input, else a bool array.

    >>> jaxvox.resample(np.array([[1, 0, 0]]), 2).tolist()
    [[True, False], [True, False]]
    """
    grid = validate_grid(voxels, 2, 3)
    resolution = validate_int("resolution", resolution, 1, MAX_RESOLUTION)
    return _resample_grid(
        pack_host_voxels(grid), resolution, "auto", isinstance(grid, PackedVoxels)
    )


@platform_jit("resolution", "kernel", "is_packed")
def _resample_grid(grid: Voxels, resolution: int, kernel: Kernel, is_packed: bool) -> Voxels:
    if kernel != "dense" and not isinstance(grid, PackedVoxels):
        while can_halve_grid(grid.shape, resolution):
            grid = packed.halve_bools(grid)
        if grid.shape == (resolution,) * grid.ndim:
            return grid
    result = compute_level(grid, resolution, kernel)
    return result if is_packed else unpack(result)


def boundary_band(voxels: Voxels, radius: int = 3, *, kernel: Kernel = "auto") -> Voxels:
    """Find the voxels of a 2D or 3D grid within Chebyshev distance `radius` of the surface.

    Their window of size `2 * radius + 1` contains both an occupied and an empty voxel. Voxels
    outside the grid are empty, so a shape that touches the grid boundary has a surface there.

    Returns:
        A grid of the same shape: packed voxels for packed input, else a bool array.

    >>> int(jaxvox.boundary_band(np.ones((8, 8), bool), 1).sum())
    28
    """
    grid = validate_grid(voxels, 2, 3)
    radius = validate_int("radius", radius, 0, MAX_RADIUS)
    check_kernel(kernel)
    return _find_band(pack_host_voxels(grid), radius, kernel, isinstance(grid, PackedVoxels))


@platform_jit("radius", "kernel", "is_packed")
def _find_band(grid: Voxels, radius: int, kernel: Kernel, is_packed: bool) -> Voxels:
    result = compute_band(grid, radius, kernel)
    return result if is_packed else unpack(result)
