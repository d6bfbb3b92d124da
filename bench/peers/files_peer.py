"""Convert a directory of 256³ binvox files, or a .npy stack of 32³ shapes, to uncompressed HDF5.

It samples with the NumPy peer, in one process per core.

Run: python -m bench.peers.files_peer INPUT OUT
"""

import multiprocessing
import os
import sys
from pathlib import Path

import h5py
import numpy as np

from bench.peers import numpy_peer


def read_binvox(path):
    runs = np.frombuffer(Path(path).read_bytes().partition(b"data\n")[2], np.uint8)
    flat = np.repeat(runs[::2] > 0, runs[1::2])
    resolution = round(flat.size ** (1 / 3))
    return flat.reshape(resolution, resolution, resolution).transpose(0, 2, 1)


def convert_shapes(source, rows, output):
    if source.is_dir():
        paths, budgets = sorted(source.glob("*.binvox")), numpy_peer.BUDGETS
        grids = (np.ascontiguousarray(read_binvox(paths[row])) for row in rows)
    else:
        stack, budgets = np.load(source, mmap_mode="r"), {32: 8192, 16: 4096}
        grids = (np.asarray(stack[row]) for row in rows)
    with h5py.File(output, "w") as file:
        datasets = {
            resolution: (
                file.create_dataset(f"points_{resolution}", (len(rows), budget, 3), np.uint8),
                file.create_dataset(f"values_{resolution}", (len(rows), budget), np.uint8),
            )
            for resolution, budget in budgets.items()
        }
        for row, grid in enumerate(grids):
            levels = numpy_peer.prepare_shape(grid, row, budgets)
            for resolution, (points, values) in datasets.items():
                points[row] = levels[resolution][0]
                values[row] = levels[resolution][1].view(np.uint8)


if __name__ == "__main__":
    (source, output), core_count = map(Path, sys.argv[1:]), len(os.sched_getaffinity(0))
    shape_count = len(
        list(source.glob("*.binvox")) if source.is_dir() else np.load(source, mmap_mode="r")
    )
    output.mkdir(exist_ok=True)
    # The default, forkserver, would charge the peer for importing NumPy and h5py a second time.
    with multiprocessing.get_context("fork").Pool(core_count) as pool:
        partitions = [
            (source, range(i, shape_count, core_count), output / f"{i}.h5")
            for i in range(core_count)
        ]
        pool.starmap(convert_shapes, partitions)
