"""Names, labels and splits, on directory trees such as ShapeNet's and ModelNet's."""

import json
import pickle
import sys

import numpy as np
import pytest
from scipy import ndimage

import jaxvox
from examples import shapes
from jaxvox import Dataset, UsageError
from tests.conftest import build_command, run_process
from tests.store.helpers import RECIPE

CHAIR, OTHER_CHAIR, TABLE = (
    f"{m}/models/model_normalized.solid" for m in ("03001627/1a2b", "03001627/1a2b3", "04379243/9f")
)
MODELNET = ("chair/test/chair_0890", "chair/train/chair_0001", "night_stand/train/night_stand_0001")
NAMES = (CHAIR, OTHER_CHAIR, TABLE, *MODELNET, "loose")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("trees")
    for index, name in enumerate(NAMES):
        shapes.write_binvox(root / f"in/{name}.binvox", shapes.create_shape(index, 32))
    jaxvox.precompute(root / "in", root / "out", recipe=RECIPE)
    jaxvox.precompute(root / "in", root / "grids", recipe=RECIPE, grids_only=True)
    return root


@pytest.fixture
def dataset(root):
    return Dataset(root / "out")


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("03001627/1a2b", [CHAIR]),
        ("1a2b", [CHAIR]),
        ("03001627", [CHAIR, OTHER_CHAIR]),
        ("9f/models/model_normalized", [TABLE]),
        (".\\04379243\\9f\\", [TABLE]),
        ("chair_0001", [MODELNET[1]]),
        ("chair/train/chair_0001.off", [MODELNET[1]]),
        ("train", MODELNET[1:]),
        ("1a2", []),
        ("stand", []),
        ("chair/chair_0001", []),
    ],
)
def test_name_pattern_matches_complete_path_components(dataset, line, names):
    assert dataset.subset([line, "loose"], ignore_missing=True).names == (*names, "loose")


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("unix.txt", "04379243/9f\n03001627/1a2b\n03001627/gone\n"),
        ("notepad.txt", "\ufeff04379243\\9f \r\n\r\n03001627\\1a2b\r\n03001627\\gone"),
        ("onet.lst", "9f\n1a2b\ngone"),
        (
            "deepsdf.json",
            "\ufeff"
            + json.dumps({"V2": {"04379243": ["9f"], "03001627": ["1a2b", "gone"]}}, indent=2),
        ),
    ],
)
def test_name_list_formats_select_same_shapes_in_subset_precompute_and_export(
    root, dataset, tmp_path, file, text
):
    (path := tmp_path / file).write_bytes(text.encode())
    assert dataset.subset(str(path), ignore_missing=True).names == (TABLE, CHAIR)
    with pytest.raises(UsageError, match=r"1 name.*gone.*ignore_missing"):
        dataset.subset(path)
    for report in (
        jaxvox.precompute(root / "in", tmp_path / "out", recipe=RECIPE, names=path),
        jaxvox.export(root / "out", tmp_path / "a.h5", recipe="paper", names=path),
    ):
        assert (report.names, [entry.name[-4:] for entry in report.skipped]) == (
            [CHAIR, TABLE],
            ["gone"],
        )


def test_export_command_reports_unmatched_names_and_fails_if_none_match(root, tmp_path):
    export = build_command(
        "export",
        root / "out",
        "-o",
        tmp_path / "a.h5",
        "--recipe",
        "paper",
        "--names",
        tmp_path / "list",
    )
    for text, status in (("9f\ngone\n", 3), ("gone\n", 2)):
        (tmp_path / "list").write_text(text)
        assert "gone" in run_process(export, status=status)


def test_malformed_name_list_is_rejected(dataset, tmp_path):
    for file, content, cause in (
        ("a.json", b'{"a": {"b": "c"}}', "DeepSDF"),
        ("b.txt", "9f".encode("utf-16"), "UTF-8"),
    ):
        (tmp_path / file).write_bytes(content)
        with pytest.raises(UsageError, match=cause):
            dataset.subset(tmp_path / file)


def test_subset_accepts_indices_and_rejects_masks(dataset):
    assert dataset.subset(np.array([2, 0, -2])).subset(range(2)).names == (TABLE, CHAIR)
    with pytest.raises(TypeError, match="flatnonzero"):
        dataset.subset(dataset.labels == 0)


@pytest.mark.parametrize("fresh", [False, True])
def test_subset_preserves_labels(dataset, fresh):
    subset = pickle.loads(pickle.dumps(dataset.subset(["night_stand", "loose", "9f"])))
    assert subset.classes == dataset.classes == ("03001627", "04379243", "chair", "night_stand")
    (batch,) = jaxvox.batches(subset, 4, shuffle=False, epochs=1, fresh=fresh)
    assert (batch.sample() if fresh else batch).labels.tolist() == [3, -1, 1, -1]


def test_split_assignment_is_stable_across_subsets(tmp_path, output_path):
    np.save(tmp_path / "a.npy", np.ones((1000, 8, 8, 8), bool))
    jaxvox.precompute(
        tmp_path / "a.npy", output_path, recipe=jaxvox.Recipe({8: 8}), grids_only=True
    )
    dataset = Dataset(output_path)
    splits = dataset.split(train=0.8, val=0.1, test=0.1)
    assert sorted(name for split in splits.values() for name in split.names) == sorted(
        dataset.names
    )
    assert np.allclose([len(split) for split in splits.values()], [800, 100, 100], atol=30)
    assert splits["test"].names[:3] == ("a#10", "a#20", "a#25")
    subset_splits = dataset.subset(range(0, 1000, 3)).split(test=0.1, train=0.8, val=0.1)
    assert all(set(subset_splits[split].names) < set(splits[split].names) for split in splits)
    assert len(set(dataset.split(seed=1)["test"].names) & set(splits["test"].names)) < 25
    with pytest.raises(UsageError, match="add up to 1"):
        dataset.split(train=80, test=20)
    with pytest.raises(UsageError, match="no shapes"):
        jaxvox.batches(dataset.split(train=1, test=0)["test"], 1)


WORKER_SCRIPT = """
import multiprocessing, sys, jax, numpy as np, jaxvox

def run_task(dataset, task):
    try:
        if task == "read":
            dataset[0]
        else:
            keys, grids = np.zeros((2, 2), np.uint32), np.ones((2, 16, 16, 16), bool)
            jaxvox.prepare_batch(keys, grids, resolutions=[16])
        return f"{task} works on {jax.config.jax_platforms};"
    except RuntimeError as error:
        return f"{task} needs {'spawn' if 'spawn' in str(error) else error};"

def run_in_worker(method, *arguments):
    with multiprocessing.get_context(method).Pool(1) as pool:
        print(pool.apply_async(run_task, arguments).get(100))

if __name__ == "__main__":
    store, grids = map(jaxvox.Dataset, sys.argv[1:])
    run_in_worker("fork", store, "read")
    print(run_task(grids, "read"))
    run_in_worker("fork", store, "read")
    run_in_worker("fork", None, "sample")
    run_in_worker("spawn", grids, "read")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="requires fork")
@pytest.mark.slow
def test_worker_processes_use_cpu_or_raise_after_fork(root, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    (tmp_path / "workers.py").write_text(WORKER_SCRIPT)
    output = run_process([sys.executable, tmp_path / "workers.py", root / "out", root / "grids"])
    assert [line for line in output.splitlines() if line.endswith(";")] == [
        "read works on None;",
        "read works on None;",
        "read needs spawn;",
        "sample needs spawn;",
        "read works on cpu;",
    ]


def test_packed_voxels_convert_to_bool_arrays_in_numpy_and_scipy(dataset):
    assert np.array_equal(np.asarray(dataset.grid(1)), shapes.create_shape(1, 32))
    assert ndimage.label(dataset.grid(1))[0].shape == (32, 32, 32)


def test_subset_preserves_subclass_and_deduplicates_names(dataset):
    class ScaledDataset(Dataset):
        def __init__(self, path):
            super().__init__(path)
            self.scale = 2

    first = dataset.names[0]
    subset = ScaledDataset(dataset.path).subset(names=[first.split("/")[0], first])
    assert (subset.scale, subset.names.count(first)) == (2, 1)
    assert len(dataset.subset(np.flatnonzero([False]))) == 0
