"""Independent jobs, and several stores opened as one."""

import pickle
import shutil

import pytest

import jaxvox
from jaxvox import Dataset, StoreError, UsageError
from tests.conftest import DATA, assert_same, assert_same_datasets, write_shapes
from tests.store.helpers import get_counts, get_shard_path, precompute


def prepare_partitions(source_directory, count):
    stores = [source_directory.parent / f"parts/{index}" for index in range(count)]
    for index, store in enumerate(stores):
        precompute(source_directory, store, partition=f"{index}/{count}")
    return stores


def test_four_partitions_equal_one_store(tmp_path, output_path):
    for group in "ab":
        write_shapes(tmp_path / "in" / group, 11)
    stores = prepare_partitions(tmp_path / "in", 4)
    precompute(tmp_path / "in", output_path)
    merged, whole = pickle.loads(pickle.dumps(Dataset(stores[::-1]))), Dataset(output_path)
    assert min(len(Dataset(store)) for store in stores) > 1
    assert_same_datasets(merged, whole)
    assert (merged.classes, repr(merged)) == (whole.classes, repr(whole))
    for options in {"points": 50}, {"fresh": True}:
        assert_same(*(list(jaxvox.batches(d, 4, epochs=2, **options)) for d in (merged, whole)))
    assert jaxvox.verify(stores) == []
    for name, source in ("a.h5", stores), ("b.h5", output_path):
        jaxvox.export(source, tmp_path / name, recipe="paper")
    assert_same_datasets(Dataset(tmp_path / "a.h5"), Dataset(tmp_path / "b.h5"))


def test_partition_of_shape_is_stable_when_sources_are_added(source_directory):
    stores = prepare_partitions(source_directory, 2)
    assert Dataset(stores[0]).names == ("s1", "s2", "s3", "s5", "s6")
    write_shapes(source_directory, 12)
    assert get_counts(precompute(source_directory, stores[0], partition=(0, 2)))[1:] == (5, 0)


def test_empty_partition_is_valid_store(source_directory):
    stores = prepare_partitions(source_directory, 9)
    empty = next(store for store in stores if not len(Dataset(store)))
    with pytest.raises(UsageError, match="has no shapes"):
        jaxvox.export(empty, empty.with_name("exported"), format="orbax")
    assert len(Dataset(prepare_partitions(source_directory, 9))) == 7


@pytest.mark.parametrize("partition", ["4/4", "1", "-1/2", "a/b", (0, 0), 3])
def test_invalid_partition_is_rejected(source_directory, output_path, partition):
    with pytest.raises(UsageError, match="must be I/N with 0 <= I < N"):
        precompute(source_directory, output_path, partition=partition)


def test_incompatible_stores_are_rejected(source_directory, output_path, tmp_path):
    stores = prepare_partitions(source_directory, 2)
    precompute(source_directory, output_path)
    with pytest.raises(StoreError, match=r"name\(s\) repeat, such as 's\d' in .*parts/0 and"):
        Dataset([stores[0], output_path])
    precompute(source_directory, stores[1], partition="1/2", seed=3, overwrite=True)
    with pytest.raises(StoreError, match=r"parts/1 have different settings \(seed: 0 and 3\)"):
        Dataset(stores)
    with pytest.raises(UsageError, match="only stores can be opened together"):
        Dataset([output_path, DATA / "released-0.1/a.hdf5"])


@pytest.mark.slow
@pytest.mark.parametrize("grids_only", [False, True])
def test_shard_from_another_store_is_detected_on_every_read_path(tmp_path, grids_only):
    options = {"field": True, "mesh_resolution": 32, "grids_only": grids_only}
    for name in "sharp_edge", "room":
        shutil.copy(DATA / f"solids/{name}.obj", tmp_path / "a.obj")
        precompute(tmp_path / "a.obj", tmp_path / name, **options)
    target, source = (get_shard_path(tmp_path / name, "a") for name in ("sharp_edge", "room"))
    shutil.rmtree(target)
    shutil.copytree(source, target)
    dataset = Dataset(tmp_path / "sharp_edge")
    reads = dataset.__getitem__, dataset.grid, dataset.voxels, dataset.transform, dataset.surface
    for read in (
        *reads,
        dataset.field,
        lambda row: dataset.reader.read_field_rows([row], [5000], 100),
        lambda row: dataset.reader.read_surface_rows([row], [5000], 100, None),
        lambda _: list(jaxvox.batches(dataset, 1, fresh=True, epochs=1)),
        lambda _: jaxvox.export(dataset.path, tmp_path / "onet", format="onet"),
    ):
        with pytest.raises(StoreError, match=r"of 'a' in .* is corrupt"):
            read(0)
    assert len(jaxvox.verify(dataset.path)) == 1
