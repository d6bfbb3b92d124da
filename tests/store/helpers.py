import numpy as np

import jaxvox
from examples import shapes
from jaxvox import Dataset, Recipe
from jaxvox.store import layout
from jaxvox.store.storage import Storage
from tests.conftest import assert_same

RECIPE = Recipe({16: 1024, 32: 4096})


def precompute(inputs, output, **options):
    return jaxvox.precompute(inputs, output, **{"recipe": RECIPE, "shard_size": 3, **options})


def assert_matches_sources(output_path, source_directory, seed=0):
    dataset = Dataset(output_path)
    assert dataset.names == tuple(sorted(path.stem for path in source_directory.iterdir()))
    for name in dataset.names:
        key = jaxvox.shape_key(seed, name)
        grid = jaxvox.read_voxels(source_directory / f"{name}.binvox")
        assert_same(dataset[name], jaxvox.prepare(key, grid, recipe=dataset.recipe))
        assert_same(dataset[name], jaxvox.prepare(key, dataset.grid(name), recipe=dataset.recipe))
        assert np.array_equal(dataset.voxels(name), jaxvox.resample(grid, 64))


def get_counts(report):
    return report.made, report.unchanged, report.pruned


def create_interrupt_callback(count):
    """A `progress` callback that raises `KeyboardInterrupt` once `count` shapes are complete."""

    def report_progress(completed, total):
        if completed == count:
            raise KeyboardInterrupt

    return report_progress


def read_shape(dataset, name):
    return dataset[name], dataset.grid(name), dataset.voxels(name), dataset.transform(name)


def read_contents(dataset):
    return {name: read_shape(dataset, name) for name in dataset.names}


def get_directory_size(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def get_shard_path(store, name):
    entries = Dataset(store).reader.manifest.entries
    return store / "shards" / next(entry.shard for entry in entries if entry.name == name)


def list_shards(store):
    return layout.list_shards(Storage(store))


def write_source(source_directory, name, variant):
    shapes.write_binvox(source_directory / f"{name}.binvox", shapes.create_shape(variant, 32))
