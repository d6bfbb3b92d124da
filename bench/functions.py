"""Time each array function, on device input with default settings, against NumPy or SciPy."""

import fill_voids
import jax
import numpy as np
from scipy import ndimage

import jaxvox
from bench.peers import numpy_peer
from bench.timing import compare_runs
from tests import reference

KEY = jax.random.key(0)


def resample_by_reduceat(grid, resolution):
    edges = np.arange(resolution + 1) * len(grid)
    starts, lasts = edges[:-1] // resolution, -(-edges[1:] // resolution) - 1
    for axis in range(3):
        grid = np.logical_or.reduceat(grid, starts, axis) | grid.take(lasts, axis)
    return grid


def compute_band_by_shifts(grid):
    dilated = numpy_peer.reduce_window(grid, np.logical_or)
    return dilated ^ numpy_peer.reduce_window(grid, np.logical_and)


def compare_pair(workload, function, peer_name, peer, *, expect_equal=True, rounds=7):
    compare_runs(workload, {"jaxvox": function, peer_name: peer}, peer=peer_name, rounds=rounds)
    assert not expect_equal or np.array_equal(function(), peer())


def time_grid_functions(grid):
    resolution, on_device, rng = len(grid), jax.device_put(grid), np.random.default_rng(0)
    hollow = grid & compute_band_by_shifts(grid)
    hollow_on_device, packed = jax.device_put((hollow, jaxvox.pack(grid)))
    words = np.asarray(packed.words)
    budget = resolution**3 // 16
    target_resolution = resolution * 3 // 8
    compare_pair(
        f"downsample, {resolution}³ by 2",
        lambda: jaxvox.downsample(on_device, resolution // 2),
        "NumPy strided ORs",
        lambda: numpy_peer.halve_grid(grid),
    )
    compare_pair(
        f"resample, {resolution}³ to {target_resolution}³",
        lambda: jaxvox.resample(on_device, target_resolution),
        "np.logical_or.reduceat",
        lambda: resample_by_reduceat(grid, target_resolution),
    )
    compare_pair(
        f"boundary_band, {resolution}³",
        lambda: jaxvox.boundary_band(on_device),
        "NumPy shifted ORs and ANDs",
        lambda: compute_band_by_shifts(grid),
    )
    compare_pair(
        f"solidify, {resolution}³",
        lambda: jaxvox.solidify(hollow_on_device),
        "ndimage.binary_fill_holes",
        lambda: ndimage.binary_fill_holes(hollow),
        rounds=3,
    )
    compare_pair(
        f"sample_points, {resolution}³",
        lambda: jaxvox.sample_points(KEY, on_device, budget),
        "NumPy peer",
        lambda: numpy_peer.sample_level(grid, budget, rng),
        expect_equal=False,
    )
    compare_pair(
        f"pack, {resolution}³",
        lambda: jaxvox.pack(on_device).words,
        "np.packbits",
        lambda: np.packbits(grid, bitorder="little").view(np.uint32).reshape(words.shape),
    )
    compare_pair(
        f"unpack, {resolution}³",
        lambda: jaxvox.unpack(packed),
        "np.unpackbits",
        lambda: np.unpackbits(words.view(np.uint8), bitorder="little").reshape(grid.shape),
    )
    dense_runs = {
        "downsample": lambda: jaxvox.downsample(on_device, resolution // 2, kernel="dense"),
        "boundary_band": lambda: jaxvox.boundary_band(on_device, kernel="dense"),
    }
    compare_runs(f"dense kernel, {resolution}³", dense_runs, rounds=3)


def time_solidify(grids):
    hollow_grids = [grid & np.asarray(jaxvox.boundary_band(grid, 1)) for grid in grids]
    assert all(
        np.array_equal(jaxvox.solidify(hollow), fill_voids.fill(hollow)) for hollow in hollow_grids
    )
    runs = {
        method: lambda method=method: [jaxvox.solidify(hollow, method) for hollow in hollow_grids]
        for method in ("flood", "sealed", "two-level", "carve")
    }
    runs["fill_voids"] = lambda: [fill_voids.fill(hollow) for hollow in hollow_grids]
    compare_runs(
        "solidify, a hollow 256³ NumPy grid",
        runs,
        item_count=len(hollow_grids),
        peer="fill_voids",
        rounds=3,
    )


def time_sampling_functions(grid):
    on_device, rng = jax.device_put(grid), np.random.default_rng(0)
    samples = jaxvox.prepare(KEY, on_device)[64]
    reference.check_level(samples, grid, jaxvox.Recipe())
    indices, values = np.asarray(samples.indices), np.asarray(samples.values)
    image = grid[128, ::4, ::4]

    def choose_rows():
        rows = np.sort(rng.choice(len(values), 4096, replace=False))
        return indices[rows], values[rows]

    compare_pair(
        "prepare, one 256³ shape",
        lambda: jaxvox.prepare(KEY, on_device),
        "NumPy peer",
        lambda: numpy_peer.prepare_shape(grid, 0),
        expect_equal=False,
    )
    compare_pair(
        "subsample, 4,096 of 32,768",
        lambda: jaxvox.subsample(KEY, samples, 4096),
        "rng.choice",
        choose_rows,
        expect_equal=False,
    )
    compare_pair(
        "sample_pixels, 64²",
        lambda: jaxvox.sample_pixels(image).indices,
        "np.argwhere",
        lambda: np.argwhere(image | True),
    )
    compare_runs("shape_key", {"jaxvox": lambda: jaxvox.shape_key(0, "a")})


def run_section(inputs, temp_dir):
    for resolution in (32, 128, 256):
        time_grid_functions(inputs.create_grids(3, resolution)[2])
    time_solidify(inputs.create_grids(6, 256))
    time_sampling_functions(inputs.create_grids(3, 256)[2])
