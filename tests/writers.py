"""Writers that save a grid in each input format, as third-party programs do."""

import h5py
import numpy as np
import scipy.io

from examples.shapes import write_binvox


def encode_hsp_variables(grid):
    """Invert the HSP authors' decoding: assemble, swap axes 0 and 2, flip axis 2."""
    stored = np.flip(grid, 2).transpose(2, 1, 0)
    blocks = stored.reshape((16,) * 6).transpose(0, 2, 4, 1, 3, 5).reshape(4096, -1)
    rows = np.ascontiguousarray(blocks).view("V4096").ravel()
    _, first, table = np.unique(rows, return_index=True, return_inverse=True)
    return {
        "b": blocks[first].reshape(-1, 16, 16, 16).astype(float),
        "bi": table.reshape(16, 16, 16) + 1.0,
    }


def write_hsp(path, grid):
    scipy.io.savemat(path, encode_hsp_variables(grid), do_compression=True)


def write_h5(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, compression="gzip")


def write_mat73(path, **arrays):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            file[name] = array.T
    with path.open("rb+") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


WRITERS = {
    "plain.binvox": write_binvox,
    "upper.BINVOX": write_binvox,
    "v5.mat": lambda path, grid: scipy.io.savemat(
        path, {"instance": grid.astype(np.int8), "note": "hi"}
    ),
    "zipped.mat": lambda path, grid: scipy.io.savemat(path, {"v": grid}, do_compression=True),
    "v73.mat": lambda path, grid: write_mat73(path, instance=grid.astype(np.uint8)),
    "bool.npy": np.save,
    "fortran.npy": lambda path, grid: np.save(path, np.asfortranarray(grid.astype(">f4"))),
    "channel last.npy": lambda path, grid: np.save(path, grid[..., None] * np.uint8(255)),
    "channel first.npy": lambda path, grid: np.save(path, grid[None] * 7),
    "probabilities.npy": lambda path, grid: np.save(path, np.where(grid, 0.51, 0.5).astype("f2")),
    "beside others.npz": lambda path, grid: np.savez_compressed(
        path, occupancy=grid, label=3, points=np.ones((9, 100, 3)), meta=np.array({}, object)
    ),
    "fortran.npz": lambda path, grid: np.savez(path, np.asfortranarray(grid * 2.0)),
    "nested.h5": lambda path, grid: write_h5(path, **{"group/data": grid}, labels=np.arange(4)),
    "voxels.hdf5": lambda path, grid: write_h5(path, voxels=grid[..., None] * 1.0, other=~grid),
}
