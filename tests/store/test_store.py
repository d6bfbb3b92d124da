import json
import pickle
import random
import re
import shutil

import numpy as np
import pytest
import tensorstore

import jaxvox
from examples import shapes
from jaxvox import Dataset, Recipe, StoreError, Strategy
from jaxvox.store import update
from jaxvox.store.storage import Storage
from tests import reference, writers
from tests.conftest import (
    DATA,
    assert_same,
    assert_same_datasets,
    record_compilations,
    write_shapes,
)
from tests.store.helpers import (
    assert_matches_sources,
    create_interrupt_callback,
    get_counts,
    get_directory_size,
    get_shard_path,
    precompute,
    read_shape,
)


def test_stored_samples_equal_prepare_output(source_directory, output_path):
    report = precompute(source_directory, output_path, seed=2**70)
    assert_matches_sources(output_path, source_directory, seed=2**70)
    strategies = [Strategy(int(levels[32].strategy)) for levels in Dataset(output_path)]
    assert report.strategies[32] == {s: strategies.count(s) for s in set(strategies)}
    assert jaxvox.verify(output_path) == []


@pytest.mark.slow
def test_public_voxel_files_are_stored_correctly(data, output_path):
    assert jaxvox.precompute(data / "voxels", output_path, seed=3).made == 5
    assert_matches_sources(output_path, data / "voxels", seed=3)


@pytest.mark.slow
def test_non_nested_levels_are_pooled_from_lcm_grid(tmp_path, output_path):
    source_directory = write_shapes(tmp_path / "in", 2, side=50)
    precompute(source_directory, output_path, recipe=Recipe({12: 500, 16: 500}))
    assert Dataset(output_path).grid(0).shape == (48, 48, 48)
    assert_matches_sources(output_path, source_directory)
    with pytest.raises(jaxvox.UsageError, match="separate stores"):
        precompute(source_directory, output_path, recipe=Recipe({100: 9, 128: 9}))


def test_output_path_accepts_parents_and_symlinks_but_not_backslashes(source_directory, tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "real")
    precompute(source_directory, source_directory / "../link/out")
    assert jaxvox.verify(source_directory / "../real/out") == []
    for name in ("back\\slash", "\udcff"):
        with pytest.raises(jaxvox.UsageError, match="UTF-8 and have no backslash"):
            precompute(source_directory, tmp_path / name)


def test_corrupt_npz_stack_retains_stored_shapes(tmp_path, output_path):
    stack = shapes.create_batch(3, 32)
    np.save(tmp_path / "a.npy", stack)
    precompute(tmp_path / "a.npy", output_path)
    np.savez(tmp_path / "a.npz", stack)
    assert get_counts(precompute(tmp_path / "a.npz", output_path)) == (0, 3, 0)
    content = (tmp_path / "a.npz").read_bytes()
    for corrupted in (content[:1000] + b"\1" * 99 + content[1099:], content[:1000]):
        (tmp_path / "a.npz").write_bytes(corrupted)
        assert len(precompute(tmp_path / "a.npz", output_path).kept) == 3
        assert np.array_equal(Dataset(output_path)[0][32].voxels, stack[0])


def test_corrupt_shape_with_unreadable_source_requires_prune(source_directory, output_path):
    precompute(source_directory, output_path)
    shutil.rmtree(get_shard_path(output_path, "s6"))
    (source_directory / "s6.binvox").write_bytes(b"")
    with pytest.raises(StoreError, match=r"(?s)drop 1 shape.*s6.binvox: the file is empty"):
        precompute(source_directory, output_path)
    assert get_counts(precompute(source_directory, output_path, prune=True)) == (0, 6, 1)


def test_dataset_supports_indexing_subsets_and_pickling(source_directory, output_path):
    precompute(source_directory, output_path)
    dataset = Dataset(output_path)
    subset = pickle.loads(pickle.dumps(dataset.subset(["s5", "s1", "s3"]).subset(["s3", "s5"])))
    assert (subset.names, subset.index("s5"), "s1" in subset) == (("s3", "s5"), 1, False)
    assert_same(subset[-1], dataset[np.int64(5)])
    assert_same(Dataset(output_path, resolutions=[16])[2], {16: dataset[2][16]})
    assert repr(dataset) == repr(Dataset(output_path)) != repr(subset)
    with pytest.raises(IndexError, match="7 shapes"):
        dataset[7]
    with pytest.raises(KeyError, match="'s9'"):
        dataset["s9"]
    with pytest.raises(ValueError, match=r"levels \(16, 32\), got 64"):
        Dataset(output_path, resolutions=[64])


def test_grids_only_store_returns_same_samples(source_directory, output_path, tmp_path):
    precompute(source_directory, output_path)
    precompute(source_directory, tmp_path / "grids", grids_only=True)
    assert_same_datasets(Dataset(output_path), Dataset(tmp_path / "grids"))


@pytest.mark.parametrize("method", ["flood", "two-level", "carve", "sealed"])
@pytest.mark.slow
def test_axes_and_solidify_apply_before_pooling(tmp_path, output_path, method):
    grid = shapes.create_shape(5, 40)[:37, :, 3:]
    np.save(tmp_path / "a.npy", grid)
    precompute(tmp_path / "a.npy", output_path, axes="x,z,-y", solidify=method)
    solid = np.asarray(jaxvox.solidify(grid.transpose(0, 2, 1)[:, :, ::-1], method))
    assert np.array_equal(
        jaxvox.unpack(Dataset(output_path).grid(0)), reference.resample(solid, 32)
    )


def test_transform_maps_points_to_model_coordinates(tmp_path, output_path):
    grid = np.zeros((32, 32, 32), bool)
    grid[2:6, 8:16, 20:28] = True
    content = shapes.encode_binvox(grid).replace(b"0 0 0\nscale 1", b"10 20 30\nscale 64")
    (tmp_path / "a.binvox").write_bytes(content)
    precompute(tmp_path / "a.binvox", output_path, axes="-z,x,y", normalize="diagonal")
    assert np.allclose(Dataset(output_path).transform(0) @ [0, 0, 0, 1], [18, 44, 78, 1])
    assert np.allclose(Dataset(output_path).transform(0) @ [0.5, 0, 0, 0], [0, 0, -12, 0])


def test_implicit_decoder_recipe_does_not_solidify_hsp_files(tmp_path, output_path):
    hollow = shapes.create_shape(5, 256)
    writers.write_hsp(tmp_path / "a.mat", hollow)
    shapes.write_binvox(tmp_path / "b.binvox", hollow)
    jaxvox.precompute(tmp_path, output_path, recipe="implicit-decoder", grids_only=True)
    assert [Dataset(output_path).voxels(name)[32, 32, 32] for name in "ab"] == [False, True]


def test_new_source_sizes_and_partial_batch_do_not_recompile(tmp_path, output_path):
    precompute(write_shapes(tmp_path / "a", 3, side=33), output_path, solidify="flood")
    for side in (34, 41, 57, 63):
        shapes.write_binvox(tmp_path / f"b/{side}.binvox", shapes.create_shape(1, side))
    with record_compilations() as compilations:
        precompute(tmp_path / "b", tmp_path / "second", solidify="flood")
    assert not compilations


def test_rerun_processes_only_new_changed_or_repaired_sources(source_directory, output_path):
    (source_directory / "s2.binvox").write_bytes(b"#binvox")
    shapes.write_binvox(source_directory / "s3.binvox", np.zeros((8, 8, 8), bool))
    report = precompute(source_directory, output_path)
    assert [(entry.name, entry.file) for entry in report.skipped] == [("s2", "s2.binvox")]
    assert report.empty == report.coarse == ["s3"]
    assert "data" in json.loads((output_path / "manifest.json").read_text())["skipped"][0]["cause"]
    assert get_counts(precompute(source_directory, output_path)) == (0, 6, 0)
    write_shapes(source_directory, 8)
    report = precompute(source_directory, output_path)
    assert (get_counts(report), report.skipped) == ((3, 5, 0), [])
    assert_matches_sources(output_path, source_directory)


def test_appending_to_stack_reuses_stored_shapes(tmp_path, output_path):
    stack = shapes.create_batch(5, 32) * 1.0
    stack[1, 0, 0, 0] = -1
    np.savez_compressed(tmp_path / "a.npz", stack[:3])
    report = precompute(tmp_path / "a.npz", output_path)
    assert [entry.label for entry in report.skipped] == ["a.npz#1"]
    np.savez_compressed(tmp_path / "a.npz", stack)
    assert get_counts(precompute(tmp_path / "a.npz", output_path)) == (2, 2, 0)
    assert np.array_equal(Dataset(output_path)["a#4"][32].voxels, stack[4])


def test_dropping_shapes_requires_prune(source_directory, output_path):
    precompute(source_directory, output_path)
    first_shard = get_shard_path(output_path, "s0")
    for index in range(3):
        (source_directory / f"s{index}.binvox").unlink()
    with pytest.raises(StoreError, match=r"drop 3 shape.*--prune"):
        precompute(source_directory, output_path)
    assert len(Dataset(output_path)) == 7
    assert get_counts(precompute(source_directory, output_path, prune=True)) == (0, 4, 3)
    assert not first_shard.exists()
    assert_matches_sources(output_path, source_directory)


def test_shape_with_unreadable_source_is_retained(source_directory, output_path):
    np.save(source_directory / "stack.npy", shapes.create_batch(2, 32))
    precompute(source_directory, output_path)
    before = list(Dataset(output_path))
    for file in ("s1.binvox", "stack.npy"):
        (source_directory / file).write_bytes(b"")
    report = precompute(source_directory, output_path, prune=True)
    assert [entry.name for entry in report.kept] == ["s1", "stack#0", "stack#1"]
    assert_same(list(Dataset(output_path)), before)


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        ({"seed": 1}, "seed: stored 0, requested 1"),
        ({"recipe": "adaptive"}, "recipe: stored paper, requested adaptive"),
        ({"resolutions": [16]}, "budgets: stored {16: 1024, 32: 4096}, requested {16: 1024}"),
        ({"below": 0}, "below: stored None, requested 0.0"),
    ],
)
def test_different_settings_are_rejected(source_directory, output_path, options, difference):
    precompute(source_directory, output_path)
    with pytest.raises(StoreError, match=difference):
        precompute(source_directory, output_path, **options)


def test_interrupted_first_run_is_unreadable_until_resumed(source_directory, output_path):
    with pytest.raises(KeyboardInterrupt):
        precompute(source_directory, output_path, progress=create_interrupt_callback(4))
    with pytest.raises(StoreError, match="unfinished"):
        Dataset(output_path)
    assert get_counts(precompute(source_directory, output_path)) == (4, 3, 0)
    assert_matches_sources(output_path, source_directory)


def test_overwrite_retains_old_data_until_commit(source_directory, output_path):
    precompute(source_directory, output_path)
    user_files = ("notes.txt", "shards/notes.txt", "shards/20240101.json")
    user_files += "indexes/000000.zip", "snapshots/000000.json", "snapshots/20240101.json"
    for file in user_files:
        (output_path / file).write_text("mine")
    with pytest.raises(KeyboardInterrupt):
        precompute(
            source_directory,
            output_path,
            seed=1,
            overwrite=True,
            progress=create_interrupt_callback(4),
        )
    assert_matches_sources(output_path, source_directory, seed=0)
    report = precompute(source_directory, output_path, seed=1, overwrite=True)
    assert get_counts(report) == (4, 3, 0)
    assert_matches_sources(output_path, source_directory, seed=1)
    assert all((output_path / file).exists() for file in user_files)
    assert len(list(output_path.glob("shards/*/"))) == 3


@pytest.mark.parametrize("file", ["", "manifest.json", "shards/000000.json"])
def test_output_that_is_not_store_is_not_overwritten(source_directory, output_path, file):
    (output_path / file).parent.mkdir(parents=True, exist_ok=True)
    (output_path / file).write_text("{}")
    with pytest.raises(StoreError, match="not a jaxvox store"):
        precompute(source_directory, output_path, overwrite=True)
    assert (output_path / file).read_text() == "{}"


def test_solidify_false_is_rejected(source_directory, output_path):
    with pytest.raises(jaxvox.UsageError, match=r"False.*none"):
        precompute(source_directory, output_path, solidify=False)


def test_run_without_readable_inputs_creates_no_output(tmp_path, output_path):
    (tmp_path / "a.binvox").touch()
    with pytest.raises(jaxvox.ReadError, match=r"a\.binvox: the file is empty"):
        precompute(tmp_path, output_path)
    assert not output_path.exists()


def test_concurrent_writer_is_rejected(source_directory, output_path):
    with (
        update.lock_store(Storage(output_path)),
        pytest.raises(StoreError, match="another jaxvox run"),
    ):
        precompute(source_directory, output_path)


def corrupt_file(path, rng):
    content = bytearray(path.read_bytes())
    offset = rng.randrange(len(content))
    kind = rng.choice(["flip", "flip", "truncate", "delete"])
    content[offset] ^= 1 << rng.randrange(8)
    if kind == "delete":
        path.unlink()
    else:
        path.write_bytes(content[:offset] if kind == "truncate" else content)


def test_corruption_is_detected_on_read_and_repaired(source_directory, output_path, tmp_path):
    def read_names_and_shape(dataset, index):
        return dataset.names, *read_shape(dataset, index)

    original, rng, detected_count = tmp_path / "original", random.Random(0), 0
    precompute(source_directory, original)
    expected = [read_names_and_shape(Dataset(original), index) for index in range(7)]
    # TensorStore's file names are random, so sorting by size makes the trials deterministic.
    files = sorted(
        (path.stat().st_size, path.relative_to(original))
        for path in original.rglob("*")
        if path.is_file()
    )
    files = [(size, file) for size, file in files if size]
    for trial in range(100):
        shutil.rmtree(output_path, ignore_errors=True)
        shutil.copytree(original, output_path)
        corrupt_file(output_path / rng.choices(files, [size**0.5 for size, _ in files])[0][1], rng)
        messages = []
        for index in range(7):
            try:
                assert_same(read_names_and_shape(Dataset(output_path), index), expected[index])
            except StoreError as error:
                messages.append(str(error))
                assert re.search(f"'s{index}' in|manifest.json|indexes/", messages[-1])
        if messages and "'s" in messages[0]:
            assert len(jaxvox.verify(output_path)) == len(messages)
        detected_count += bool(messages)
        if messages and trial % 4 == 0 and "format version" not in messages[0]:
            assert precompute(source_directory, output_path, repair=True).made <= 3
            assert_same_datasets(Dataset(output_path), Dataset(original))
    assert detected_count > 30


def test_missing_manifest_is_rebuilt_from_shards(source_directory, output_path):
    precompute(source_directory, output_path)
    (output_path / "manifest.json").unlink()
    assert get_counts(precompute(source_directory, output_path)) == (0, 7, 0)
    (output_path / "manifest.json").unlink()
    shutil.rmtree(output_path / "snapshots")
    with pytest.raises(StoreError, match="seed: stored 0"):
        precompute(source_directory, output_path, seed=1)
    assert get_counts(precompute(source_directory, output_path)) == (0, 7, 0)


@pytest.mark.slow
def test_grids_only_store_derives_stored_field_from_verified_triangles(tmp_path):
    shutil.copy(DATA / "solids/sharp_edge.obj", sources := write_shapes(tmp_path / "in", 1))
    options = {"recipe": jaxvox.Recipe({16: 100}), "field": True, "mesh_resolution": 32}
    full, compact = (
        Dataset(jaxvox.precompute(sources, tmp_path / name, grids_only=flag, **options).output)
        for name, flag in (("full", False), ("compact", True))
    )
    for name in full.names:
        assert_same(*((dataset.surface(name), dataset.field(name)) for dataset in (full, compact)))
    assert get_directory_size(compact.path) < 20_000

    entry = compact.reader.manifest.entries[compact.names.index("sharp_edge")]
    base = f"file://{compact.path}/shards/{entry.shard}/"
    shard = tensorstore.KvStore.open({"driver": "ocdbt", "base": base}).result()
    shard[f"exterior/{entry.row}"] = shard[f"exterior/{entry.row}"][:-1]
    with pytest.raises(StoreError, match="exterior of 'sharp_edge'"):
        Dataset(compact.path).field("sharp_edge")
    assert (
        jaxvox.precompute(sources, compact.path, grids_only=True, repair=True, **options).made == 1
    )
    assert_same(Dataset(compact.path).field("sharp_edge"), full.field("sharp_edge"))
