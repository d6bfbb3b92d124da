"""Random histories of updates, interruptions and readers, on a local disk and in a bucket."""

import contextlib
import os
import pickle
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import jaxvox
from examples import shapes
from jaxvox import Dataset, StoreError
from jaxvox.store.storage import Storage
from tests.conftest import assert_same
from tests.store.helpers import RECIPE, create_interrupt_callback, precompute, write_source

CORRUPT = None
NAMES = st.sampled_from("abcde")


def count_bytes(location):
    storage = Storage(location)
    return sum(len(storage.read_value(key)) for key in storage.list_keys(""))


class StoreStateMachine(RuleBasedStateMachine):
    """Models a commit as a seed and a mapping from shape name to generated variant."""

    def __init__(self, bucket):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.source_directory, self.output_path = self.root / "in", self.root / "out"
        if bucket:
            self.output_path = f"{bucket}/{self.root.name}"
        self.sources, self.stored, self.seed, self.readers = {}, {}, 0, []
        for variant, name in enumerate("abcz"):
            self.add_or_modify_source(name, variant)
        self.update_store(False, False, None)

    def teardown(self):
        shutil.rmtree(self.root)

    @rule(name=NAMES, variant=st.integers(0, 5))
    def add_or_modify_source(self, name, variant):
        self.sources[name] = variant
        write_source(self.source_directory, name, variant)

    @rule(name=NAMES)
    def delete_source(self, name):
        self.sources.pop(name, None)
        (self.source_directory / f"{name}.binvox").unlink(missing_ok=True)

    @rule(name=NAMES)
    def corrupt_source(self, name):
        self.sources[name] = CORRUPT
        (self.source_directory / f"{name}.binvox").write_bytes(b"#binvox")

    @rule(
        overwrite=st.booleans(),
        prune=st.booleans(),
        interrupt_at=st.sampled_from([None, None, 1, 3, "manifest.json"]),
    )
    def update_store(self, overwrite, prune, interrupt_at):
        seed = 1 - self.seed if overwrite else self.seed
        corrupt = {name for name in self.stored if self.sources.get(name, 0) is CORRUPT}
        needs_prune = self.stored.keys() - self.sources.keys() or (overwrite and corrupt)
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            write_value = Storage.write_value

            def write_or_interrupt(storage, key, *arguments):
                if key == interrupt_at:
                    raise KeyboardInterrupt
                return write_value(storage, key, *arguments)

            patch.setattr(Storage, "write_value", write_or_interrupt)
            options = {"seed": seed, "overwrite": overwrite, "prune": prune, "shard_size": 2}
            if needs_prune and not prune:
                with pytest.raises(StoreError, match="--prune"):
                    precompute(self.source_directory, self.output_path, **options)
                return
            precompute(
                self.source_directory,
                self.output_path,
                progress=create_interrupt_callback(interrupt_at),
                **options,
            )
            retained = {} if overwrite else {name: self.stored[name] for name in corrupt}
            self.stored = {n: v for n, v in self.sources.items() if v is not CORRUPT} | retained
            self.seed = seed
            if not self.readers:
                self.check_size()

    def check_size(self):
        if isinstance(self.output_path, str):
            jaxvox.collect_garbage(self.output_path, min_age_days=0)
        with tempfile.TemporaryDirectory() as directory:
            for name, variant in self.stored.items():
                write_source(Path(directory, "in"), name, variant)
            precompute(Path(directory, "in"), Path(directory, "out"), seed=self.seed, shard_size=2)
            assert count_bytes(self.output_path) <= 1.5 * count_bytes(Path(directory, "out"))

    @rule()
    def open_reader(self):
        self.readers.append((Dataset(self.output_path), self.seed, self.stored))

    @rule(index=st.integers(0, 9), repickle=st.booleans())
    def close_or_repickle_reader(self, index, repickle):
        if self.readers:
            dataset, *commit = self.readers.pop(index % len(self.readers))
            if repickle:
                self.readers.append((pickle.loads(pickle.dumps(dataset)), *commit))

    @invariant()
    def check_readers_match_their_commits(self):
        for dataset, seed, stored in [
            *self.readers,
            (Dataset(self.output_path), self.seed, self.stored),
        ]:
            assert dataset.names == tuple(sorted(stored))
            for name, variant in stored.items():
                key, grid = jaxvox.shape_key(seed, name), shapes.create_shape(variant, 32)
                assert_same(dataset[name], jaxvox.prepare(key, grid, recipe=RECIPE))


@pytest.mark.slow
@pytest.mark.parametrize("is_remote", [False, True])
def test_readers_match_their_commits_in_random_histories(request, is_remote):
    bucket = request.getfixturevalue("bucket") if is_remote else None
    history_count = int(os.environ.get("JAXVOX_HISTORIES", 2 if is_remote else 6))
    run_state_machine_as_test(
        lambda: StoreStateMachine(bucket),
        settings=settings(max_examples=history_count, stateful_step_count=30),
    )
