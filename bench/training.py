"""Time shuffled batches against h5py, and the cost of sampling inside a training step."""

import importlib.util
import itertools

import h5py
import jax
import numpy as np

import jaxvox
from bench.fresh import time_fresh_distances
from bench.timing import compare_runs
from examples import imnet
from jaxvox.runtime.threads import map_in_parallel

BATCH_SIZE = 16


def iterate_hdf5_batches(file, rng):
    """The arrays of `expand_batches`, from gzip-compressed HDF5 with one chunk per shape."""
    voxels, points, values = (file[name] for name in ("voxels", "points_64", "values_64"))
    while True:
        for rows in rng.permutation(len(voxels)).reshape(-1, BATCH_SIZE):
            indices = np.stack([points[row] for row in rows]).astype(np.float32)
            indices *= 1 / 64
            indices += 0.5 / 64 - 0.5
            inside = np.stack([values[row] for row in rows])[..., 0].view(bool)
            grids = np.stack([voxels[row] for row in rows])[..., 0].view(bool)
            yield rows, grids, indices, inside, np.broadcast_to(np.float32(1), inside.shape)


def expand_batches(batches):
    return ((b.ids, b.voxels, b.points, b.values, b.weights) for b in batches)


def time_loading(store, path):
    with h5py.File(path) as file:
        streams = {
            "store, as NumPy arrays": expand_batches(
                jaxvox.batches(store, BATCH_SIZE, resolution=64)
            ),
            "store, compact": iter(jaxvox.batches(store, BATCH_SIZE, resolution=64)),
            "HDF5, as NumPy arrays": expand_batches(
                jaxvox.batches(jaxvox.Dataset(path), BATCH_SIZE, resolution=64)
            ),
            "h5py": iterate_hdf5_batches(file, np.random.default_rng(0)),
        }
        for name in ("store, as NumPy arrays", "HDF5, as NumPy arrays", "h5py"):
            ids, voxels, points, values, _ = next(streams[name])
            expected = store[ids[3]][64]
            assert np.array_equal(voxels[3], expected.voxels)
            assert np.array_equal(points[3], expected.points)
            assert np.array_equal(values[3], expected.values)
        # Far more batches than are prefetched, so that prefetching between runs is negligible.
        batch_count = 200
        runs = {
            name: lambda s=s: sum(1 for _ in itertools.islice(s, batch_count))
            for name, s in streams.items()
        }
        compare_runs(
            "shuffled batches at 64³, per shape",
            runs,
            item_count=BATCH_SIZE * batch_count,
            peer="h5py",
            rounds=3,
        )
    compare_runs("one shape, all levels", {"dataset[i]": lambda: store[7]})


def time_step(store):
    model = imnet.Autoencoder()
    params = model.init(jax.random.key(0), store.voxels(0)[None], np.zeros((1, 1, 3)))

    def compute_gradients(params, batch):
        return jax.grad(
            lambda p: imnet.compute_loss(model.apply(p, batch.voxels, batch.points), batch)
        )(params)

    stored, fresh = (
        jax.device_put(
            next(
                iter(jaxvox.batches(store, BATCH_SIZE, resolution=64, points=1024, fresh=is_fresh))
            )
        )
        for is_fresh in (False, True)
    )
    step_on_stored, sample = jax.jit(compute_gradients), jax.jit(jaxvox.GridBatch.sample)
    step_on_fresh = jax.jit(lambda params, batch: compute_gradients(params, batch.sample()))
    assert np.array_equal(sample(fresh).points, stored.points)
    runs = {
        "on stored samples": lambda: step_on_stored(params, stored),
        "on fresh samples": lambda: step_on_fresh(params, fresh),
        "the sampling alone": lambda: sample(fresh),
    }
    compare_runs(f"a step of {BATCH_SIZE} shapes × 1,024 points", runs, rounds=15)


def load_deepsdf_samples(path):
    """A NumPy port of DeepSDF's loader: 8,192 random rows of each sign."""
    with np.load(path) as file:
        halves, rng = (file["pos"], file["neg"]), np.random.default_rng(0)
    return np.concatenate([rows.take(rng.integers(0, len(rows), 8192), 0) for rows in halves])


def time_fields(inputs, temp_dir):
    jaxvox.precompute(
        inputs.write_binvox_files(temp_dir / "few", 32, 128), temp_dir / "fields", field=True
    )
    jaxvox.export(temp_dir / "fields", temp_dir / "deepsdf", format="deepsdf")
    batches = iter(
        jaxvox.batches(jaxvox.Dataset(temp_dir / "fields"), BATCH_SIZE, resolution=16, field=16384)
    )
    paths = sorted(temp_dir.glob("deepsdf/SdfSamples/*/*/*")) * (2 * BATCH_SIZE)
    assert next(batches).field.points.shape[1] == len(load_deepsdf_samples(paths[0]))
    runs = {
        "store": lambda: sum(1 for _ in itertools.islice(batches, 64)),
        "np.load": lambda: map_in_parallel(load_deepsdf_samples, paths)[-1],
    }
    compare_runs(
        "16,384 field points, per shape", runs, item_count=64 * BATCH_SIZE, peer="np.load", rounds=2
    )


def run_section(inputs, temp_dir):
    jaxvox.precompute(inputs.write_binvox_files(temp_dir / "in", 480, 128), temp_dir / "store")
    jaxvox.export(temp_dir / "store", temp_dir / "data.h5", recipe="paper")
    time_loading(jaxvox.Dataset(temp_dir / "store"), temp_dir / "data.h5")
    time_step(jaxvox.Dataset(temp_dir / "store"))
    time_fields(inputs, temp_dir)
    if importlib.util.find_spec("open3d"):
        time_fresh_distances(inputs, temp_dir)
