import os
import shutil

import pytest

from jaxvox import Dataset
from tests.conftest import assert_same_datasets, build_command, run_process, write_shapes


@pytest.fixture(scope="module")
def warm_directory(tmp_path_factory):
    """A directory with one source, its store, and the populated compilation cache."""
    directory = tmp_path_factory.mktemp("warm")
    write_shapes(directory / "in", 1, side=16)
    run_prepare(directory, "expected")
    return directory


def run_prepare(directory, output):
    arguments = build_command(
        "prepare", directory / "in", "-o", directory / output, "--resolutions", 16
    )
    return run_process(arguments, env={"XDG_CACHE_HOME": str(directory / "cache")})


def find_entries(directory):
    paths = (directory / "cache").rglob("jit_*")
    return [path for path in paths if path.stat().st_size > 100]


@pytest.fixture
def directory(warm_directory, tmp_path):
    shutil.copytree(warm_directory / "cache", tmp_path / "backup")
    yield warm_directory
    shutil.rmtree(warm_directory / "cache")
    shutil.move(tmp_path / "backup", warm_directory / "cache")


@pytest.mark.parametrize("corruption", ["truncated", "bit flip"])
def test_corrupt_entries_are_replaced_silently(directory, corruption):
    corrupt = {}
    for path in find_entries(directory):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        corrupt[path] = content[:50] if corruption == "truncated" else content
        path.write_bytes(corrupt[path])
    assert corrupt
    assert "Warning" not in run_prepare(directory, corruption)
    assert_same_datasets(Dataset(directory / corruption), Dataset(directory / "expected"))
    assert all(path.read_bytes() != content for path, content in corrupt.items())


def test_unwritable_cache_prints_no_warning(directory):
    # Permissions do not stop root, but a directory in place of each file does.
    for path in [path for path in (directory / "cache").rglob("*") if path.is_file()]:
        path.unlink()
        path.mkdir()
    assert "Warning" not in run_prepare(directory, "unwritable")


def test_least_recently_used_entries_are_evicted(tmp_path, monkeypatch):
    from jaxvox.runtime import compilation_cache

    monkeypatch.setattr(compilation_cache, "MAX_CACHE_BYTES", 250)
    cache = compilation_cache.CompilationCache(tmp_path)
    for seconds, key in enumerate("ab"):
        cache.put(key, bytes(100))
        os.utime(tmp_path / key, (seconds, seconds))
    cache.get("a")
    cache.put("c", bytes(100))
    assert [cache.get(key) for key in "abc"] == [bytes(100), None, bytes(100)]
