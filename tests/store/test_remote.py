"""Stores in a bucket and on network file systems, where nothing can be locked."""

import contextlib
import pickle
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import jaxvox
from jaxvox import Dataset, StoreError, UsageError, filesystem
from jaxvox.store import layout, snapshots, storage
from tests import s3_server
from tests.conftest import (
    DATA,
    assert_same,
    assert_same_datasets,
    build_command,
    run_process,
    write_shapes,
)
from tests.store.helpers import (
    assert_matches_sources,
    get_counts,
    list_shards,
    precompute,
    read_contents,
    write_source,
)


@pytest.fixture(params=["bucket", "mount"])
def remote_store(request, tmp_path, monkeypatch):
    if request.param == "bucket":
        return f"{request.getfixturevalue('bucket')}/out #1 [é]"
    monkeypatch.setattr(storage, "is_on_local_disk", lambda _: False)
    monkeypatch.setattr(snapshots, "_lock_file", None)
    monkeypatch.setattr("filelock.FileLock", None)
    monkeypatch.setattr(Path, "rename", None)
    return tmp_path / "mounted"


def test_remote_store_equals_local_store(source_directory, output_path, remote_store):
    for expected in (7, 0, 0), (2, 6, 0):
        for store in output_path, remote_store:
            assert get_counts(precompute(source_directory, store)) == expected
        write_source(source_directory, "s2", 9)
        write_source(source_directory, "t", 8)
    local, remote = Dataset(output_path), pickle.loads(pickle.dumps(Dataset(remote_store)))
    assert_same_datasets(remote, local)
    assert_same(*(list(jaxvox.batches(d, 3, points=50, epochs=2)) for d in (remote, local)))
    assert jaxvox.verify(remote_store) == []


def test_superseded_data_is_retained_until_min_age_days(
    source_directory, remote_store, monkeypatch
):
    precompute(source_directory, remote_store)
    old = Dataset(remote_store)
    before, pickled, now = read_contents(old), pickle.dumps(old), time.time()
    for seed, days in (1, 40), (2, 50):
        monkeypatch.setattr(time, "time", lambda days=days: now + days * 86_400)
        precompute(source_directory, remote_store, seed=seed, overwrite=True)
    # The first commit is 50 days old, but it was superseded only 10 days ago.
    assert jaxvox.collect_garbage(remote_store) == 0
    assert_same([read_contents(old), read_contents(pickle.loads(pickled))], [before] * 2)
    assert jaxvox.collect_garbage(remote_store, min_age_days=9) == 3
    assert jaxvox.collect_garbage(remote_store, min_age_days=0) == 3
    assert len(list_shards(remote_store)) == 3
    assert_matches_sources(remote_store, source_directory, seed=2)


def test_garbage_collection_keeps_shards_of_running_update(source_directory, remote_store):
    precompute(source_directory, remote_store)

    def collect_garbage(*_):
        jaxvox.collect_garbage(remote_store, min_age_days=0)

    precompute(source_directory, remote_store, seed=1, overwrite=True, progress=collect_garbage)
    assert_matches_sources(remote_store, source_directory, seed=1)


@pytest.mark.parametrize("is_new", [False, True])
def test_one_of_two_concurrent_writers_fails(source_directory, tmp_path, remote_store, is_new):
    if not is_new:
        precompute(source_directory, remote_store, seed=5)
    options = {"overwrite": True, "prune": True}

    def run_other_writer(done_count, _):
        if done_count == 4:
            precompute(write_shapes(tmp_path / "other", 2), remote_store, seed=1, **options)

    with pytest.raises(StoreError, match="another jaxvox run has written"):
        precompute(source_directory, remote_store, progress=run_other_writer, **options)
    jaxvox.collect_garbage(remote_store, min_age_days=0)
    assert_matches_sources(remote_store, tmp_path / "other", seed=1)
    assert len(list_shards(remote_store)) == 1


@pytest.mark.parametrize("name", ["store-v1", "store-v2"])
@pytest.mark.slow
def test_older_format_opens_and_updates_remotely(tmp_path, remote_store, name):
    for path in filter(Path.is_file, (DATA / name).rglob("*")):
        key = path.relative_to(DATA / name).as_posix()
        storage.Storage(remote_store).write_value(key, path.read_bytes())
    old, before = Dataset(remote_store), read_contents(Dataset(DATA / name))
    source_directory = write_shapes(tmp_path / "in", 4, side=16)
    precompute(source_directory, remote_store, recipe=old.recipe, seed=1)
    assert jaxvox.collect_garbage(remote_store) == 0
    assert_same(read_contents(old), before)
    assert_matches_sources(remote_store, source_directory, seed=1)


def test_foreign_prefix_is_not_overwritten(source_directory, bucket):
    storage.Storage(f"{bucket}/out").write_value("notes.txt", b"user data")
    with pytest.raises(StoreError, match="is not a jaxvox store"):
        precompute(source_directory, f"{bucket}/out", overwrite=True)
    for call in Dataset, jaxvox.collect_garbage:
        with pytest.raises(StoreError, match="not a finished jaxvox store"):
            call(f"{bucket}/out")
    with pytest.raises(StoreError, match="bucket does not exist"):
        precompute(source_directory, f"{bucket}-missing/out")


@pytest.mark.slow
def test_killed_run_with_workers_resumes_in_bucket(tmp_path, bucket):
    source_directory, store = write_shapes(tmp_path / "in", 40), f"{bucket}/out"
    options = "--resolutions", 16, "--shard-size", 2, "--workers", 2, "--field", "--grids-only"
    command = build_command("prepare", source_directory, "-o", store, *options)
    with subprocess.Popen(command) as process:
        while len(layout.list_finished_shards(storage.Storage(store))) < 2:
            assert process.poll() is None
        process.kill()
    assert " 0 unchanged" not in run_process(command)
    run_process(build_command("prepare", source_directory, "-o", tmp_path / "out", *options))
    assert_same_datasets(Dataset(store), Dataset(tmp_path / "out"))
    for name, expected in ("verify", "valid"), ("info", "40 shape"), ("gc", "shard(s) deleted"):
        assert expected in run_process(build_command(name, store))


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["denied", "unreachable"])
def test_server_failure_is_reported_and_preserves_last_commit(source_directory, monkeypatch, fault):
    monkeypatch.setattr(storage, "_RETRIES", {"max_retries": 1, "initial_delay": "0.01s"})
    with contextlib.closing(s3_server.S3Server()) as server, contextlib.ExitStack() as outage:
        store = f"{server.create_bucket(monkeypatch)}/out"
        proxy = outage.enter_context(s3_server.forward_connections(server.endpoint))
        precompute(source_directory, store)
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", proxy)
        dataset = Dataset(store)

        def start_fault(done_count, _):
            if done_count == 4:
                server.set_access(False) if fault == "denied" else outage.close()

        for call in (
            lambda: precompute(
                source_directory, store, seed=1, overwrite=True, progress=start_fault
            ),
            lambda: dataset[0],
            lambda: Dataset(store),
        ):
            cause = "PERMISSION_DENIED" if fault == "denied" else "CURL error"
            with pytest.raises(StoreError, match=f"cannot (read|write) .*{store}.*{cause}") as info:
                call()
            assert "dummy" not in str(info.value)
        server.set_access(True)
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", server.endpoint)
        assert_matches_sources(store, source_directory)
        stored = storage.Storage(store)
        assert not any(b"dummy" in stored.read_value(key) for key in stored.list_keys(""))


@pytest.mark.parametrize(
    "url", ["s3://key:secret@bucket/x", "s3://bucket/x?secret", "s3://", "https://secret.org/x"]
)
def test_invalid_url_is_rejected_without_quoting_it(url):
    with pytest.raises(UsageError, match="must be s3://BUCKET/PATH") as info:
        storage.parse_location(url)
    assert "secret" not in str(info.value)


def test_inputs_and_hdf5_files_must_be_local(source_directory, output_path, bucket):
    with pytest.raises(UsageError, match=r"s3:// URL where a local path.*mount it"):
        precompute(f"{bucket}/in", output_path)
    with pytest.raises(UsageError, match="HDF5 file must have a local path"):
        precompute(source_directory, f"{bucket}/a.h5")
    assert storage.parse_location(Path(f"{bucket}/a/")) == f"{bucket}/a"


@pytest.mark.parametrize(
    ("path", "expected"), [("/a", True), ("/mnt/a", False), ("/mnt/ssd/a", True), ("/mnt2", True)]
)
def test_innermost_mount_decides_whether_disk_is_local(monkeypatch, path, expected):
    mounts = [("/", "ext4"), ("/mnt", "xfs"), ("/mnt/ssd", "xfs"), ("/mnt", "fuse.gcsfuse")]
    partitions = [SimpleNamespace(mountpoint=point, fstype=kind) for point, kind in mounts]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: partitions)
    assert filesystem.is_on_local_disk(Path(path)) == expected
