import itertools
import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import grain
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from scipy import stats

import jaxvox
from tests.conftest import assert_same, run_process, write_shapes

RECIPE = jaxvox.Recipe({16: 1024, 32: 4096})


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("loader")
    jaxvox.precompute(
        write_shapes(root / "in", 7), root / "out", recipe=RECIPE, seed=5, shard_size=3
    )
    return jaxvox.Dataset(root / "out")


def collect_ids(batches, count=None):
    return np.concatenate([batch.ids for batch in itertools.islice(batches, count)]).tolist()


def test_batch_rows_equal_dataset_items(dataset):
    subset = dataset.subset(["s6", "s2", "s4"])
    batch = next(iter(jaxvox.batches(subset, 3, resolution=16)))
    expanded = jax.jit(lambda b: (b.voxels, b.points, b.values, b.weights))(batch)
    assert_same(expanded, (batch.voxels, batch.points, batch.values, batch.weights))
    for row, index in enumerate(batch.ids):
        samples = dataset[subset.names[index]][16]
        expected = subset.voxels(index), samples.points, samples.values, samples.weights
        assert_same(tuple(array[row] for array in expanded), expected)


def test_epochs_are_shuffled_separately(dataset):
    stream = collect_ids(jaxvox.batches(dataset, 2), 7)
    assert sorted(stream[:7]) == sorted(stream[7:]) == list(range(7))
    assert stream[:7] != stream[7:]
    assert (
        stream
        == collect_ids(jaxvox.batches(dataset, 7), 2)
        != collect_ids(jaxvox.batches(dataset, 7, seed=1), 2)
    )


def test_single_epoch_pads_last_batch_with_zero_weights(dataset):
    batches = list(jaxvox.batches(dataset, 3, shuffle=False, epochs=1))
    assert collect_ids(batches) == [*range(7), -1, -1]
    assert batches[-1].weights.mean(1).tolist() == [1, 0, 0]


def test_two_processes_partition_epoch(dataset):
    first, second = (
        collect_ids(jaxvox.batches(dataset, 3, epochs=1, process=(i, 2))) for i in range(2)
    )
    assert len(first) == len(second)
    assert sorted(index for index in first + second if index >= 0) == list(range(7))


def test_iterator_state_restores_through_orbax(dataset, tmp_path):
    iterator = iter(jaxvox.batches(dataset, 2, fresh=True, seed=3, points=50))
    collect_ids(iterator, 3)
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(0, args=grain.checkpoint.CheckpointSave(iterator))
        manager.wait_until_finished()
        resumed = iter(
            jaxvox.batches(jaxvox.Dataset(dataset.path), 2, fresh=True, seed=3, points=50)
        )
        manager.restore(0, args=grain.checkpoint.CheckpointRestore(resumed))
    assert_same([next(resumed) for _ in range(3)], [next(iterator) for _ in range(3)])


def test_fresh_samples_equal_stored_samples_only_in_epoch_0(dataset):
    sample = jax.jit(jaxvox.GridBatch.sample)
    first, second = map(sample, jaxvox.batches(dataset, 7, shuffle=False, epochs=2, fresh=True))
    assert_same(first, next(iter(jaxvox.batches(dataset, 7, shuffle=False))))
    key = jaxvox.shape_key(5, "s0", epoch=1)
    expected = jaxvox.prepare(key, dataset.grid(0), recipe=RECIPE)[32]
    assert np.array_equal(second.samples.indices[0], expected.indices)
    assert not np.array_equal(second.samples.indices, first.samples.indices)


def test_dataset_works_as_grain_source(dataset):
    batch = grain.MapDataset.source(dataset).batch(2)[1]
    assert np.array_equal(batch[16].points, [dataset[2][16].points, dataset[3][16].points])


def test_hdf5_file_and_store_give_equal_batches(dataset, tmp_path):
    jaxvox.export(dataset.path, tmp_path / "a.h5", recipe="paper")
    sources = (dataset, jaxvox.Dataset(tmp_path / "a.h5"))
    batches = [next(iter(jaxvox.batches(source, 4))) for source in sources]
    assert_same(*[(b.ids, b.voxels, b.points, b.values) for b in batches])
    with pytest.raises(jaxvox.UsageError, match="create a store"):
        jaxvox.batches(sources[1], 4, fresh=True)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_sharded_sampling_on_four_devices_matches_single_device(dataset, platform):
    script = """
import sys, jax, numpy as np, jaxvox.runtime.platform
from tests.conftest import assert_same
if sys.argv[2] == "gpu":
    jax.default_backend = lambda: "gpu"
    jaxvox.runtime.platform._traces_for_cpu = jax.make_user_context(False)
dataset = jaxvox.Dataset(sys.argv[1])
stored = next(iter(jaxvox.batches(dataset, 4, points=99)))
for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(kind,))
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    batch = next(iter(jaxvox.batches(dataset, 4, fresh=True, sharding=sharding, points=99)))
    assert len(batch.grids.words.devices()) == 4
    split = jax.shard_map(mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    assert_same(jax.jit(split(jaxvox.GridBatch.sample))(batch), stored)
    sampled = jax.jit(jaxvox.GridBatch.sample)(batch)
    assert_same(sampled, stored)
    expand_batch = lambda b: (b.voxels, b.points, b.weights)
    assert_same(jax.jit(expand_batch)(sampled), expand_batch(stored))

keys, grids = jax.tree.map(lambda leaf: np.asarray(leaf)[:3], (batch.keys, batch.grids))
levels = jaxvox.prepare_batch(keys, grids, recipe=batch.recipe)
assert_same(levels[32].grid.words, stored.samples.grid.words[:3])

def apply_grid_operations(key, grid):
    solids = [jaxvox.solidify(grid, method) for method in ("sealed", "two-level", "carve")]
    recipe = jaxvox.Recipe.named("im-net").replace(budgets={8: 50}, index_side=32)
    level = jaxvox.prepare(key, grid, recipe=recipe)[8]
    return solids, jaxvox.subsample(key, level, 9), jaxvox.resample(grid, 9)

expected = jax.vmap(apply_grid_operations)(*jax.device_get((batch.keys, batch.grids)))
assert_same(jax.jit(split(jax.vmap(apply_grid_operations)))(batch.keys, batch.grids), expected)

def sample_distances(key, grid):
    surface = jaxvox.sample_surface(key, grid, 999)
    return surface.points, jaxvox.sample_field(key, surface, near={0.1: 50}, uniform=50).distances

expected = jax.vmap(sample_distances)(*jax.device_get((batch.keys, batch.grids)))
actual = jax.jit(split(jax.vmap(sample_distances)))(batch.keys, batch.grids)
assert all(np.allclose(a, b, atol=1e-6) for a, b in zip(actual, expected))
print("equal")
"""
    assert "equal" in run_process(
        [sys.executable, "-c", script, dataset.path, platform], env={"JAX_NUM_CPU_DEVICES": "4"}
    )


def test_adjacent_seeds_share_no_epoch_order(dataset):
    streams = [
        np.reshape(collect_ids(jaxvox.batches(dataset, 7, seed=seed, epochs=4)), (4, 7))
        for seed in range(4)
    ]
    assert len(np.unique(np.concatenate(streams), axis=0)) == 16


def test_iterator_state_of_different_stream_is_rejected(dataset):
    state = iter(jaxvox.batches(dataset, 2)).get_state()
    for other, difference in (
        (jaxvox.batches(dataset.subset(range(6)), 2), "dataset: saved 7 shapes"),
        (jaxvox.batches(dataset, 2, seed=1), "seed: saved 0, requested 1"),
        (jaxvox.batches(dataset, 3), "batch_size: saved 2, requested 3"),
        (jaxvox.batches(dataset, 2, process=(0, 2)), "processes: saved 1"),
    ):
        with pytest.raises(jaxvox.UsageError, match=difference):
            iter(other).set_state(state)


def test_state_of_version_0_2_restores_and_state_of_0_1_is_rejected(dataset):
    stream = {"dataset": "7 shapes, names 072a73653598", "seed": 5, "shuffle": True}
    state = {
        "next_index": 3,
        "order": 387276917,
        "stream": {**stream, "batch_size": 2, "processes": 1},
    }
    iterator = iter(jaxvox.batches(dataset, 2, seed=5))
    iterator.set_state(state)
    assert collect_ids(iterator, 2) == collect_ids(jaxvox.batches(dataset, 2, seed=5), 5)[6:]
    for old_state in ({"next_index": 3}, {**state, "order": 5}):
        with pytest.raises(jaxvox.UsageError, match="another stream"):
            iterator.set_state(old_state)


def test_points_are_drawn_uniformly_and_independently_per_epoch(dataset):
    subset = dataset.subset(["s0"])
    level, counts = subset[0][16], np.zeros(1024)
    row_by_index = {tuple(index): row for row, index in enumerate(level.indices.tolist())}
    for batch in jaxvox.batches(subset, 50, resolution=16, epochs=500, points=100):
        for indices, values, structured_count in zip(
            batch.samples.indices, batch.values, batch.samples.num_structured, strict=True
        ):
            rows = np.array([row_by_index[tuple(index)] for index in indices.tolist()])
            assert (np.diff(rows) > 0).all()
            assert np.array_equal(values, level.values[rows])
            assert structured_count == (rows < level.num_structured).sum()
            counts[rows] += 1
    assert stats.chisquare(counts).pvalue > 1e-3
    with pytest.raises(jaxvox.UsageError, match="points is 1025, but must be from 0 to 1024"):
        jaxvox.batches(subset, 1, resolution=16, points=1025)


def test_processes_read_rows_assigned_by_sharding(dataset):
    script = """
import json, sys, jax, jaxvox, numpy as np
address, index = sys.argv[2], int(sys.argv[3])
options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
jax.distributed.initialize(address, 2, index, **options)
devices, results = np.reshape(jax.devices(), (2, 2)), {}
meshes = {"split": devices, "replicated": devices.reshape(1, 4), "interleaved": devices.T}
for name, devices in meshes.items():
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, ("data", "model")), jax.P("data"))
    results[name] = []
    for batch in jaxvox.batches(jaxvox.Dataset(sys.argv[1]), 2, epochs=1, sharding=sharding):
        assert len(batch.samples.indices) == (4 if name == "split" else 2)
        shards = {str(s.index): s.data.tolist() for s in batch.ids.addressable_shards}
        results[name] += sum(shards.values(), [])
try:
    jaxvox.batches(jaxvox.Dataset(sys.argv[1]), 2, sharding=sharding, process=(index, 2))
except jaxvox.UsageError as error:
    results["error"] = str(error)
print("results", json.dumps(results))
"""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"

    def run_host(index):
        arguments = [sys.executable, "-c", script, dataset.path, address, index]
        output = run_process(arguments, env={"JAX_NUM_CPU_DEVICES": "2"})
        return json.loads(output.partition("results ")[2].splitlines()[0])

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(run_host, "01"))
    stream = collect_ids(jaxvox.batches(dataset, 4, epochs=1))
    for index, result in enumerate(results):
        assert result["split"] == stream[index::2]
        assert result["replicated"] == result["interleaved"] == stream
        assert "process must be (0, 1) or None" in result["error"]
