"""Finding, naming and selecting the shapes under the inputs."""

import itertools

import numpy as np
import pytest

import jaxvox
from examples import shapes
from jaxvox.names import read_names
from jaxvox.pipeline.sources import find_sources, select_sources

GRID = shapes.create_shape(0, 16)


def write_files(source_directory, *files):
    for file in files:
        shapes.write_binvox(source_directory / file, GRID)


def list_sources(*inputs, globs=(), output=None):
    return find_sources(inputs, 3, jaxvox.ReadOptions(), globs, output or inputs[0] / "out")


def list_names(*inputs, **options):
    listing = list_sources(*inputs, **options)
    assert not listing.listing_errors
    return [source.name for source in listing.sources]


def test_names_are_normalized_and_sorted_and_other_files_ignored(tmp_path):
    write_files(
        tmp_path, "b/cafe\u0301.binvox", "b/a.v2.binvox", "a.binvox", "._a.binvox", ".git/x.binvox"
    )
    write_files(tmp_path, "README.md", "texture.png", ".DS_Store", "__MACOSX/a.binvox", "out.h5")
    np.save(tmp_path / "labels.npy", np.arange(3))
    np.save(tmp_path / "stack.npy", [GRID] * 11)
    (tmp_path / "b/loop").symlink_to(tmp_path)
    names = list_names(tmp_path, output=tmp_path / "out.h5")
    assert names == ["a", "b/a.v2", "b/caf\u00e9", *(f"stack#{i}" for i in range(11))]


def test_names_are_relative_to_common_parent_of_inputs(tmp_path):
    write_files(tmp_path, "x/a/1.binvox", "x/b/1.binvox", "x/c/1.binvox")
    inputs = [tmp_path / path for path in ("x/a", "x/c/../b/1.binvox", "x/a")]
    assert list_names(*inputs) == ["a/1", "b/1"]
    assert list_names(tmp_path / "x/a/1.binvox") == ["1"]


def test_multiple_file_variants_require_glob(tmp_path):
    write_files(tmp_path, "m/model.obj", "m/model.solid.binvox", "m/model.surface.binvox")
    choices = r"'\*.obj' or --glob '\*.solid.binvox' or --glob '\*.surface.binvox'"
    with pytest.raises(jaxvox.UsageError, match=choices):
        list_sources(tmp_path)
    assert list_names(tmp_path, globs=["*.solid.binvox"]) == ["m/model.solid"]
    assert list_names(tmp_path, globs=["**/MODEL.obj"]) == ["m/model"]


def test_duplicate_normalized_names_are_rejected(tmp_path):
    write_files(tmp_path, "caf\u00e9.binvox", "cafe\u0301.binvox")
    with pytest.raises(jaxvox.UsageError, match="Rename"):
        list_sources(tmp_path)


def test_input_without_shapes_raises_read_error(tmp_path):
    write_files(tmp_path, "glyph.png")
    with pytest.raises(jaxvox.ReadError, match=r"no shapes.*--recipe pixels"):
        jaxvox.precompute(tmp_path, tmp_path / "out")


@pytest.mark.parametrize(
    "text", ["d/b\ncafé\n", "\ufeffd/b\r\ncafé", "\n d\\b\t\n\ncafe\u0301 \nd/b\n", "d/b\rcafé\r"]
)
def test_name_lists_accept_bom_whitespace_and_any_newline(tmp_path, text):
    write_files(tmp_path, "a.binvox", "d/b.binvox", "café.binvox")
    (tmp_path / "list.txt").write_bytes(text.encode())
    sources = select_sources(list_sources(tmp_path), read_names(tmp_path / "list.txt")).sources
    assert [source.name for source in sources] == ["café", "d/b"]


def test_unmatched_names_are_reported(tmp_path):
    write_files(tmp_path, "a.binvox")
    listing = select_sources(list_sources(tmp_path), ["a", "b"])
    assert [entry.name for entry in listing.unmatched] == ["b"]
    with pytest.raises(jaxvox.UsageError, match=r"1 name.*'b'.*such as 'a'"):
        select_sources(list_sources(tmp_path), ["b"])


def test_each_resolved_directory_is_visited_once(tmp_path):
    write_files(
        tmp_path, *(f"in/{name}/shape.binvox" for name in "abcdef"), "elsewhere/shape.binvox"
    )
    for parent, target in itertools.permutations("abcdef", 2):
        (tmp_path / "in" / parent / f"0{target}").symlink_to(tmp_path / "in" / target)
    for link in ("x", "y"):
        (tmp_path / "in" / link).symlink_to(tmp_path / "elsewhere")
    assert list_names(tmp_path / "in") == [f"{name}/shape" for name in "abcdefx"]


def test_dangling_directory_links_are_listing_errors(tmp_path):
    write_files(tmp_path, "a.binvox")
    for name, target in {"more": "gone", "loop": "loop", "texture.png": "gone"}.items():
        (tmp_path / name).symlink_to(target)
    assert [entry.name for entry in list_sources(tmp_path).listing_errors] == ["loop", "more"]


def test_ignored_files_are_counted_by_suffix(tmp_path):
    write_files(tmp_path, "a.dae", "b/c.DAE", "d.nrrd", ".hidden.dae")
    with pytest.raises(jaxvox.ReadError, match=r"only 2 \.dae, 1 \.nrrd"):
        jaxvox.precompute(tmp_path, tmp_path / "out")
    write_files(tmp_path, "a.binvox")
    assert list_sources(tmp_path).ignored == {".dae": 2, ".nrrd": 1}


@pytest.mark.parametrize("link", ["more", "scans.org", "scans.zip"])
def test_selecting_class_retains_its_listing_errors(tmp_path, link):
    write_files(tmp_path, "chair/a.binvox")
    (tmp_path / "chair" / link).symlink_to("gone")
    listing = select_sources(list_sources(tmp_path), ["chair"])
    assert [error.file for error in listing.listing_errors] == [f"chair/{link}"]
    assert not select_sources(list_sources(tmp_path), ["chair/a"]).listing_errors
