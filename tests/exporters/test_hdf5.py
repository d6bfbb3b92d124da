"""HDF5 output in IM-NET's layout: contents, safe replacement and corruption."""

import itertools
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from scipy.spatial import KDTree

import jaxvox
from examples import shapes
from jaxvox import Dataset, Recipe, StoreError, UsageError
from jaxvox.exporters import hdf5
from tests import reference, writers
from tests.conftest import DATA, assert_same


def load_datasets(path):
    with h5py.File(path) as file:
        return {name: file[name][:] for name in file}


def test_chairs_match_published_hdf5(data, tmp_path):
    jaxvox.precompute(data / "chairs", tmp_path / "chairs.hdf5", recipe="implicit-decoder")
    actual, expected = (
        load_datasets(tmp_path / "chairs.hdf5"),
        load_datasets(data / "chairs-published.hdf5"),
    )
    assert {k: (a.shape, a.dtype) for k, a in actual.items()} == {
        k: (a.shape, a.dtype) for k, a in expected.items()
    }
    assert np.array_equal(actual["voxels"], expected["voxels"])
    recipe, overflows = Recipe.named("implicit-decoder"), []
    for chair, resolution in itertools.product(range(3), (16, 32, 64)):
        strategy, rows = reference.select_structured_rows(
            reference.resample(expected["voxels"][chair, ..., 0] > 0, resolution), recipe
        )
        if strategy == jaxvox.Strategy.LATTICE:
            overflows.append((chair, resolution))
        for name in (f"points_{resolution}", f"values_{resolution}"):
            assert np.array_equal(
                actual[name][chair, : len(rows)], expected[name][chair, : len(rows)]
            )
    assert overflows == [(1, 32)]
    assert Dataset(data / "chairs-published.hdf5").recipe == recipe


def test_published_2d_shapes_round_trip(data, tmp_path):
    source = data / "images/complex_elements.hdf5"
    jaxvox.precompute(source, tmp_path / "a.h5", recipe="pixels")
    assert_same(load_datasets(tmp_path / "a.h5"), load_datasets(source))


def test_pixels_recipe_supports_arbitrary_resolutions(tmp_path):
    images = np.pad(
        np.random.default_rng(0).random((5, 26, 26, 1)) < 0.4, [(0, 0), (1, 1), (1, 1), (0, 0)]
    )
    np.save(tmp_path / "glyphs.npy", images)
    jaxvox.precompute(
        tmp_path / "glyphs.npy", tmp_path / "a.h5", recipe="pixels", resolutions=[14, 28]
    )
    assert_same(load_datasets(tmp_path / "a.h5"), {"pixels": images.astype(np.uint8)})
    assert_same(Dataset(tmp_path / "a.h5")[3][28], jaxvox.sample_pixels(images[3, ..., 0]))


@pytest.mark.parametrize("recipe", ["implicit-decoder", "im-net"])
@pytest.mark.slow
def test_direct_exported_and_resampled_files_are_equal(source_directory, tmp_path, recipe):
    options = {"recipe": recipe, "resolutions": [16, 32], "solidify": "flood"}
    jaxvox.precompute(source_directory, tmp_path / "direct.h5", **options)
    jaxvox.precompute(source_directory, tmp_path / "store", **options)
    jaxvox.precompute(
        source_directory, tmp_path / "other", resolutions=[32], solidify="flood", grids_only=True
    )
    jaxvox.export(tmp_path / "store", tmp_path / "exported.h5")
    stored_recipe = Dataset(tmp_path / "store").recipe
    jaxvox.export(tmp_path / "other", tmp_path / "resampled.h5", recipe=stored_recipe)
    direct = load_datasets(tmp_path / "direct.h5")
    assert_same(load_datasets(tmp_path / "exported.h5"), direct)
    assert_same(load_datasets(tmp_path / "resampled.h5"), direct)
    assert direct["voxels"].shape == (7, 64, 64, 64, 1)
    assert (tmp_path / "direct.txt").read_text() == "".join(f"s{i}\n" for i in range(7))
    assert not list(tmp_path.glob(".*"))
    with h5py.File(tmp_path / "direct.h5") as file:
        assert file.attrs["recipe"] == recipe
        assert file.attrs["index_range"] == ("256" if recipe == "im-net" else "level")

    # An upstream file has no attributes, so its index range is inferred.
    writers.write_h5(tmp_path / "upstream.h5", **direct)
    for name in ("direct.h5", "upstream.h5"):
        assert Dataset(tmp_path / name).recipe == stored_recipe
        loaded, stored = Dataset(tmp_path / name)[4][16], Dataset(tmp_path / "store")[4][16]
        assert sorted(np.c_[loaded.points, loaded.values].tolist()) == sorted(
            np.c_[stored.points, stored.values].tolist()
        )
        assert np.array_equal(loaded.points, stored.points) == (recipe == "implicit-decoder")
        assert_same(loaded.voxels, stored.voxels)


@pytest.fixture
def write_output(source_directory, tmp_path):
    def run_precompute(name="a.h5", **options):
        options = {"recipe": "implicit-decoder", "resolutions": [16], **options}
        return jaxvox.precompute(source_directory, tmp_path / name, **options)

    return run_precompute


def test_hdf5_output_requires_explicit_compatible_recipe(write_output, tmp_path):
    with pytest.raises(
        UsageError, match=r"--recipe implicit-decoder for.*BAE-NET.*im-net for.*BSP-NET"
    ):
        write_output(recipe=None)
    write_output("store", recipe="paper")
    with pytest.raises(UsageError, match=r"'paper'.*--recipe im-net for"):
        jaxvox.export(tmp_path / "store", tmp_path / "a.h5")
    with pytest.raises(UsageError, match="grids have resolution 16, and that recipe needs 256"):
        jaxvox.export(tmp_path / "store", tmp_path / "a.h5", recipe="im-net")
    jaxvox.export(tmp_path / "store", tmp_path / "a.h5", recipe="paper", names=["s4", "s2"])
    assert Dataset(tmp_path / "a.h5").names == ("s2", "s4")


def test_replacement_checks_settings_names_and_foreign_files(write_output, tmp_path):
    write_output()
    write_output()
    before = load_datasets(tmp_path / "a.h5")
    with pytest.raises(StoreError, match="seed: stored 0"):
        write_output(seed=1)
    with pytest.raises(StoreError, match="drop 6 shape"):
        write_output(names=["s0"])
    assert_same(load_datasets(tmp_path / "a.h5"), before)
    write_output(names=["s0"], prune=True)
    assert Dataset(tmp_path / "a.h5").names == ("s0",)
    for foreign in ("b.h5", "c.txt"):
        (tmp_path / foreign).write_text("user data")
        with pytest.raises(StoreError, match=f"{foreign} exists.*did not write"):
            write_output(f"{foreign[0]}.h5", overwrite=True)
        assert (tmp_path / foreign).read_text() == "user data"


def test_unreadable_source_is_dropped_only_with_prune(write_output, source_directory):
    write_output()
    (source_directory / "s1.binvox").write_bytes(b"")
    with pytest.raises(StoreError, match=r"(?s)--prune.*s1.binvox: the file is empty"):
        write_output()
    assert write_output(prune=True).pruned == 1


def test_user_added_datasets_prevent_overwrite(write_output, tmp_path):
    write_output()
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file["pixels"] = [1]
    with pytest.raises(StoreError, match=r"contains \['pixels'\]"):
        write_output(overwrite=True)


def test_earlier_output_in_input_directory_is_ignored(write_output):
    assert write_output("in/one.h5").names == write_output("in/two.h5").names


def test_failed_write_preserves_old_file_and_resumes(write_output, tmp_path, monkeypatch):
    write_output(names=["s0"])
    with monkeypatch.context() as patch:
        patch.setattr(hdf5, "encode_datasets", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            write_output()
    assert Dataset(tmp_path / "a.h5").names == ("s0",)
    assert write_output().unchanged == 7


def test_mismatched_names_file_is_rejected(write_output, tmp_path):
    write_output(names=["s0"])
    write_output("b.h5", names=["s1"])
    shutil.copy(tmp_path / "b.txt", tmp_path / "a.txt")
    with pytest.raises(StoreError, match=r"a\.txt does not list"):
        Dataset(tmp_path / "a.h5")


@pytest.mark.slow
def test_every_im_net_training_slice_covers_surface(tmp_path):
    np.save(tmp_path / "a.npy", shapes.create_batch(6, 128))
    jaxvox.precompute(tmp_path / "a.npy", tmp_path / "a.h5", recipe="im-net", resolutions=[64])
    file = load_datasets(tmp_path / "a.h5")
    for voxels, points in zip(file["voxels"][..., 0], file["points_64"] // 4, strict=True):
        band = np.argwhere(jaxvox.boundary_band(voxels, 1))
        for rows in np.split(points, 4):
            assert (KDTree(rows).query(band)[0] <= 3).mean() >= 0.95


def test_upstream_file_with_rendered_views_loads_with_names(write_output, tmp_path):
    write_output(recipe="im-net", names=["s0", "s1"])
    views = np.zeros((2, 24, 137, 137), np.uint8)
    writers.write_h5(tmp_path / "all_img.hdf5", **load_datasets(tmp_path / "a.h5"), pixels=views)
    (tmp_path / "all_img.txt").write_bytes(b"04379243/9f\r\n03001627/1a2b\r\n")
    dataset = Dataset(tmp_path / "all_img.hdf5")
    assert_same(dataset["03001627/1a2b"], Dataset(tmp_path / "a.h5")["s1"])

    jaxvox.precompute(tmp_path / "all_img.hdf5", tmp_path / "store", resolutions=[16])
    assert Dataset(tmp_path / "store").names == ("03001627/1a2b", "04379243/9f")
    assert np.array_equal(Dataset(tmp_path / "store").voxels(0), dataset.voxels(1))
    (tmp_path / "all_img.txt").write_text("just one")
    with pytest.raises(jaxvox.ReadError, match=r"all_img\.txt does not list its 2 shapes"):
        jaxvox.precompute(tmp_path / "all_img.hdf5", tmp_path / "other")


@pytest.mark.parametrize("resolution", [32, 64])
@pytest.mark.parametrize("dtype", ["u1", ">i2", "f4"])
@pytest.mark.parametrize("filters", [{}, {"shuffle": True}, {"fletcher32": True}])
def test_per_shape_chunks_decode_for_each_dtype_and_filter(tmp_path, resolution, dtype, filters):
    rng, path = np.random.default_rng(0), tmp_path / "a.hdf5"
    arrays = {
        "voxels": rng.integers(0, 2, (3, resolution, resolution, resolution, 1)).astype(dtype),
        "points_16": rng.integers(0, 16, (3, 50, 3)).astype("u1"),
        "values_16": rng.integers(0, 2, (3, 50, 1)).astype(dtype),
    }
    arrays["values_16"][1] = 0
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            chunks = (1, *array.shape[1:])
            dataset = file.create_dataset(
                name, array.shape, array.dtype, chunks=chunks, compression="gzip", **filters
            )
            for row in np.flatnonzero(array.reshape(3, -1).any(1)):  # Zeros need no chunk.
                dataset[row] = array[row]
        file["points_16"].id.write_direct_chunk(
            (2, 0, 0), arrays["points_16"][2].tobytes(), filter_mask=3
        )
    (batch,) = jaxvox.batches(jaxvox.Dataset(path), 3, resolution=16, shuffle=False, epochs=1)
    assert np.array_equal(batch.samples.indices, arrays["points_16"])
    assert np.array_equal(batch.values, arrays["values_16"][..., 0])
    for row, grid in enumerate(arrays["voxels"][..., 0] > 0):
        assert np.array_equal(batch.voxels[row], jaxvox.resample(grid, 64))
        assert np.array_equal(batch.samples.voxels[row], jaxvox.downsample(grid, 16))


def test_corrupt_chunk_error_names_dataset_and_row(write_output, tmp_path):
    path = write_output().output
    with h5py.File(path) as file:
        chunk = file["voxels"].id.get_chunk_info(2)
    with path.open("r+b") as file:
        file.seek(chunk.byte_offset + chunk.size - 1)
        last_byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([last_byte ^ 1]))
    dataset = jaxvox.Dataset(path)
    assert dataset.voxels(1).any()
    with pytest.raises(jaxvox.StoreError, match=r"voxels .* is corrupt, in rows \[2\]"):
        dataset.voxels(2)


@pytest.mark.parametrize("stop", ["interrupt", "kill"])
def test_replaced_file_opens_and_resumes_after_interruption_at_any_rename(
    write_output, tmp_path, stop
):
    old_names, new_names = ("s1", "s2"), ("s0", "s1", "s2")
    path, replace = tmp_path / "a.h5", Path.replace
    for rename_index, is_before in itertools.product(range(2), (True, False)):
        write_output(names=old_names, prune=True)
        events = itertools.count()

        def replace_or_stop(
            source, target, stop_index=2 * rename_index + (not is_before), events=events
        ):
            def stop_if_due():
                if target.parent != tmp_path:
                    return
                # After a kill, no cleanup takes effect either.
                if (event := next(events)) == stop_index or (stop == "kill" and event > stop_index):
                    raise KeyboardInterrupt

            stop_if_due()
            replace(source, target)
            stop_if_due()

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Path, "replace", replace_or_stop)
            with pytest.raises(KeyboardInterrupt):
                write_output(names=new_names)
        assert Dataset(path).names in (old_names, new_names)
        assert jaxvox.verify(path) == []
        if stop == "interrupt":
            assert tuple(path.with_suffix(".txt").read_text().split()) == Dataset(path).names
        assert write_output(names=new_names).unchanged == 3
        assert tuple(path.with_suffix(".txt").read_text().split()) == new_names


def test_file_without_name_list_is_replaced_only_with_prune(write_output, tmp_path):
    write_output()
    (tmp_path / "a.txt").unlink()
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file.attrs.pop("jaxvox_names", None)  # Version 0.2 did not embed them.
    with pytest.raises(StoreError, match=r"without its list of names.*--prune"):
        write_output(names=["s0"], overwrite=True)
    assert write_output(names=["s0"], prune=True).names == ["s0"]


@pytest.mark.parametrize("signature", [b"TREE", b"SNOD", b"HEAP", b"GCOL", b'"seed"', b"voxels"])
def test_verify_reports_corrupt_metadata(tmp_path, signature):
    path = shutil.copytree(DATA / "released-0.1", tmp_path / "released") / "a.hdf5"
    content = path.read_bytes()
    for offset in (content.index(signature), content.rindex(signature)):
        path.write_bytes(content[:offset] + b"\xff" * 4 + content[offset + 4 :])
        try:
            problems = jaxvox.verify(path)
        except StoreError as error:
            problems = [str(error)]
        assert problems
        assert str(path) in problems[0]


def test_chunks_missing_from_index_are_not_read_as_zeros(write_output):
    path = write_output().output
    content = bytearray(path.read_bytes())
    content[content.rindex(b"TREE\1") + 6] -= 1  # The node's entry count.
    path.write_bytes(content)
    with pytest.raises(StoreError, match="has 6 chunks, expected 7"):
        Dataset(path)
