"""Time `read_voxels` on each format against that format's usual reader."""

import h5py
import numpy as np
import scipy.io
from PIL import Image

import jaxvox
from bench.peers.files_peer import read_binvox
from bench.timing import compare_runs
from examples.shapes import write_binvox
from tests import writers


def read_hsp(path):
    variables = scipy.io.loadmat(path)
    blocks = (variables["b"] > 0)[variables["bi"].astype(int) - 1].transpose(0, 3, 1, 4, 2, 5)
    return np.ascontiguousarray(np.flip(blocks.reshape(256, 256, 256).T, 2))


def read_hdf5(path):
    with h5py.File(path) as file:
        return file["voxels"][:]


FORMATS = {
    "shape.binvox": (
        write_binvox,
        "np.repeat",
        lambda path: np.ascontiguousarray(read_binvox(path)),
    ),
    "hsp.mat": (writers.write_hsp, "scipy.io.loadmat", read_hsp),
    "plain.mat": (
        lambda path, grid: scipy.io.savemat(path, {"v": grid}, do_compression=True),
        "scipy.io.loadmat",
        lambda path: np.ascontiguousarray(scipy.io.loadmat(path)["v"] > 0),
    ),
    "bool.npy": (np.save, "np.load", np.load),
    "float.npy": (
        lambda path, grid: np.save(path, grid.astype("f4")),
        "np.load",
        lambda path: np.load(path) > 0.5,
    ),
    "shape.npz": (np.savez_compressed, "np.load", lambda path: np.load(path)["arr_0"]),
    "shape.h5": (lambda path, grid: writers.write_h5(path, voxels=grid), "h5py", read_hdf5),
    "glyph.png": (
        lambda path, image: Image.fromarray(image).save(path),
        "Pillow",
        lambda path: np.asarray(Image.open(path)),
    ),
}


def time_format(path, grid):
    write, peer_name, peer = FORMATS[path.name]
    write(path, grid)
    assert np.array_equal(jaxvox.read_voxels(path), grid)
    assert np.array_equal(peer(path), grid)
    runs = {"jaxvox": lambda: jaxvox.read_voxels(path), peer_name: lambda: peer(path)}
    compare_runs(
        f"read_voxels, {path.name}, resolution {len(grid)}", runs, peer=peer_name, rounds=5
    )


def run_section(inputs, temp_dir):
    for resolution in (32, 256):
        grid = inputs.create_grids(3, resolution)[2]
        for name in FORMATS:
            if name != "hsp.mat" or resolution == 256:
                time_format(
                    temp_dir / name,
                    np.pad(grid[resolution // 2], 1) if name == "glyph.png" else grid,
                )
