"""One split rule for `Dataset.split` and every export."""

import json
import shutil

import numpy as np
import pytest

import jaxvox
from examples import shapes
from jaxvox import Dataset, UsageError
from jaxvox.exporters import deepsdf, onet
from jaxvox.store.reader import StoreReader

SPLITS = ("train", "val", "test")


@pytest.fixture
def create_dataset(tmp_path, monkeypatch):
    """A factory of stores with the given shape names. Exports write split lists, but no points."""
    monkeypatch.setattr(StoreReader, "check_has_field", lambda self: None)
    monkeypatch.setattr(StoreReader, "read_surface", lambda self, row: None)
    for layout in (onet, deepsdf):
        monkeypatch.setattr(layout, "encode_shape", lambda shape: {shape.path.uid: b""})

    def create(names):
        shutil.rmtree(tmp_path / "in", ignore_errors=True)
        for name in names:
            shapes.write_binvox(tmp_path / f"in/{name}.binvox", np.ones((8, 8, 8), bool))
        options = {"recipe": jaxvox.Recipe({8: 8}), "grids_only": True, "seed": 3, "prune": True}
        return Dataset(jaxvox.precompute(tmp_path / "in", tmp_path / "store", **options).output)

    return create


def get_splits(dataset, **fractions):
    return {split: set(part.names) for split, part in dataset.split(**fractions).items()}


def export_splits(dataset, format):
    """The export's lists, as sets of "CLASS/MODEL"."""
    output = jaxvox.export(
        dataset.path, dataset.path.with_name(format), format=format, workers=0
    ).output

    def read_models(split):
        if format == "deepsdf":
            return json.loads((output / f"splits/{split}.json").read_text())["store"].items()
        return [(p.parent.name, p.read_text().split("\n")) for p in output.glob(f"*/{split}.lst")]

    return {
        split: {f"{group}/{model}" for group, models in read_models(split) for model in models}
        for split in SPLITS
    }


@pytest.mark.parametrize("format", ["onet", "deepsdf"])
def test_exports_match_dataset_split_as_store_grows(create_dataset, format):
    previous = dict.fromkeys(SPLITS, frozenset())
    for count in (3, 20, 40):
        dataset = create_dataset([f"{group}/{i}" for group in "ab" for i in range(count)])
        splits = export_splits(dataset, format)
        assert splits == get_splits(dataset)
        assert all(previous[split] <= splits[split] for split in SPLITS)
        previous = splits
    assert all(previous.values())


@pytest.mark.parametrize("format", ["onet", "deepsdf"])
@pytest.mark.parametrize("pattern", ["chair/{}/{}", "{}/chair/{}"])
def test_exports_keep_modelnet_splits(create_dataset, format, pattern):
    names = [pattern.format("test" if i < 6 else "train", i) for i in range(40)]
    splits = export_splits(create_dataset(names), format)
    assert splits["test"] == {f"chair/test_{i}" for i in range(6)}
    assert splits["train"] | splits["val"] == {f"chair/train_{i}" for i in range(6, 40)}
    assert 0 < len(splits["val"]) < 10


def test_dataset_split_keeps_declared_splits(create_dataset):
    directories = {"train": "Training", "val": "validation", "test": "test/train"}
    expected = {split: {f"{d}/{i}" for i in range(20)} for split, d in directories.items()}
    dataset = create_dataset(set.union(*expected.values()))
    assert get_splits(dataset) == expected
    assert get_splits(dataset.subset("Training"))["train"] == expected["train"]
    with pytest.raises(UsageError, match=r"'validation/0' declares the split 'val'"):
        dataset.split(train=0.8, test=0.2)
    assert all(fold & expected["test"] for fold in get_splits(dataset, a=0.5, b=0.5).values())


def test_vehicle_class_named_train_is_split_by_hash(create_dataset):
    dataset = create_dataset([f"{group}/{i}" for group in ("bus", "train") for i in range(40)])
    splits = export_splits(dataset, "onet")
    assert splits == get_splits(dataset)
    assert all(any(name.startswith("train/") for name in names) for names in splits.values())
