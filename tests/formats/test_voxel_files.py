import contextlib
import io
import re
import sys

import h5py
import numpy as np
import pytest
import scipy.io
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxvox
from examples import shapes
from jaxvox import ReadError, read_voxels
from jaxvox.formats import arrays, binvox
from tests import writers
from tests.conftest import assert_same, run_process
from tests.strategies import draw_corruptions, draw_grids

GRID = np.random.default_rng(0).random((12, 12, 12)) < 0.3
RUNS = shapes.encode_binvox(GRID).partition(b"data\n")[2]


def expect_read_error(*parts):
    return pytest.raises(ReadError, match=".*".join(map(re.escape, parts)))


@pytest.fixture
def write_file(tmp_path):
    def write_content(name, content):
        path = tmp_path / name
        path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
        return path

    return write_content


@pytest.mark.parametrize("name", writers.WRITERS)
def test_all_formats_yield_identical_grid_and_samples(tmp_path, name, monkeypatch):
    monkeypatch.setattr(arrays, "_VOXELS_PER_SLAB", 700)
    path = tmp_path / f"shape.{name.partition('.')[2]}"
    writers.WRITERS[name](path, GRID)
    np.testing.assert_array_equal(read_voxels(path), GRID, strict=True)
    recipe = jaxvox.Recipe({16: 1024})
    jaxvox.precompute(path, tmp_path / "out", recipe=recipe)
    expected = jaxvox.prepare(jaxvox.shape_key(0, "shape"), GRID, recipe=recipe)
    assert_same(jaxvox.Dataset(tmp_path / "out")["shape"], expected)


def test_binvox_run_order_is_y_then_z_then_x(write_file):
    path = write_file("a.binvox", b"#binvox 1\ndim 2 2 2\ndata\n" + bytes([0, 1, 1, 1, 0, 6]))
    assert np.argwhere(read_voxels(path)).tolist() == [[0, 1, 0]]


@pytest.mark.parametrize(
    "content",
    [
        b"#binvox 1\r\ndim 12 12 12\r\ntranslate 0 0 0\r\nscale 1\r\ndata\r\n" + RUNS,
        b"#binvox 1\n\n# data \xe9\n  scale 2 # so\n\tdim\t12 12  12\t\n\ndata \n" + RUNS,
        b"\xef\xbb\xbf#binvox 1\ndim 12 12 12\ndata\n" + RUNS + b"\n",
        b"#binvox 1\ndim 12 12 12\ndata\n\1\0\0\0\1\0" + RUNS + b"\1\0",
        b"#binvox 2\ndim 12 12 12\ndata\n"
        + (np.frombuffer(RUNS, "u1").reshape(-1, 2) * np.uint8([200, 1])).tobytes(),
    ],
    ids=["crlf", "comments", "bom and final newline", "empty runs", "version 2"],
)
def test_binvox_format_variants_decode_identically(write_file, content):
    assert np.array_equal(read_voxels(write_file("a.binvox", content)), GRID)


@given(st.tuples(*[st.integers(1, 70)] * 3), st.data())
def test_binvox_round_trips_for_any_grid_shape(tmp_path_factory, shape, data):
    grid, path = data.draw(draw_grids(shape)), tmp_path_factory.getbasetemp() / "any.binvox"
    shapes.write_binvox(path, grid)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(binvox, "_RUNS_PER_BLOCK", 500)
        assert np.array_equal(read_voxels(path, binvox_dims="xyz"), grid)


@pytest.mark.parametrize("shape", [(3, 1, 33), (2, 16, 5), (2, 17, 64), (3, 50, 40)])
def test_binvox_runs_continue_across_columns(write_file, shape):
    x, y, z = shape
    lengths = np.random.default_rng(0).integers(0, 3 * y + 1, x * y * z)
    values = np.repeat(np.arange(len(lengths)) % 2 == 0, lengths)[: x * y * z]
    grid = values.reshape(x, z, y).transpose(0, 2, 1)
    path = write_file("a.binvox", shapes.encode_binvox(grid))
    assert np.array_equal(read_voxels(path, binvox_dims="xyz"), grid)


@pytest.mark.parametrize("scales", [(1, 1, 0.9), (7, 1, 0.9), (1, -1, 1)], ids=str)
def test_stack_items_are_validated_independently(tmp_path, scales):
    np.save(tmp_path / "a.npy", np.stack([GRID * scale for scale in scales])[..., None])
    recipe = jaxvox.Recipe({12: 100})
    report = jaxvox.precompute(tmp_path / "a.npy", tmp_path / "out", recipe=recipe)
    assert report.names == [f"a#{i}" for i, scale in enumerate(scales) if scale > 0]
    assert all(np.array_equal(shape[12].voxels, GRID) for shape in jaxvox.Dataset(tmp_path / "out"))


def test_non_cubic_binvox_requires_binvox_dims(write_file):
    grid = GRID[:3, :4, :5]
    path = write_file("a.binvox", shapes.encode_binvox(grid).replace(b"dim 3 4 5", b"dim 3 5 4"))
    with expect_read_error("a.binvox", "3×5×4 (--binvox-dims xyz)", "3×4×5 (--binvox-dims xzy)"):
        read_voxels(path)
    assert np.array_equal(read_voxels(path, binvox_dims="xzy"), grid)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.binvox", b"", "empty"),
        ("a.mat", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.binvox", b"<html>Not actual</html>", "not a binvox file"),
        ("a.binvox", b"#binvox 1\ndim 12 12 12\n", "no 'data' line"),
        ("a.binvox", b"#binvox 1\ndim 12 12\ndata\n", "'12 12'"),
        ("a.binvox", shapes.encode_binvox(GRID)[:-20], "truncated"),
        ("a.binvox", shapes.encode_binvox(GRID) + b"\1\1", "more than the 1,728 voxels"),
        ("a.binvox", b"#binvox 1\ndim 1025 1025 1025\ndata\n", "1 to 1024"),
        ("a.npz", b"PK\3\4", "corrupt"),
        ("a.h5", b"\x89HDF\r\n\x1a\n\0", "corrupt"),
        ("a.npy", np.array([{}], object), "pickled"),
        ("a.npy", np.arange(5), "no 3D grid"),
        ("a.txt", b"hello", "suffix"),
        ("a.obj", b"v 0 0 0", "voxelize"),
    ],
)
def test_read_error_includes_filename_and_cause(write_file, name, content, cause):
    with expect_read_error(name, cause):
        read_voxels(write_file(name, content))


def test_truncated_npy_reports_missing_byte_count(write_file):
    with expect_read_error("truncated: 10 bytes"):
        read_voxels(write_file("b.npy", write_file("a.npy", GRID).read_bytes()[:-10]))


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limit on address space")
def test_oversized_binvox_dim_is_rejected_under_memory_limit(write_file):
    path = write_file("huge.binvox", b"#binvox 1\ndim 100000 100000 100000\ndata\n\0\xff")
    script = (
        "import resource, sys; from jaxvox import read_voxels\n"
        "used = int(open('/proc/self/statm').read().split()[0]) * resource.getpagesize()\n"
        "resource.setrlimit(resource.RLIMIT_AS, (used + 2**25,) * 2)\n"
        "read_voxels(sys.argv[1])"
    )
    assert re.search(
        "ReadError.*100000.*1024", run_process([sys.executable, "-c", script, path], status=1)
    )


@pytest.mark.parametrize("version", ["5", "7.3"])
def test_hsp_round_trips_in_matlab_5_and_7_3(tmp_path, version):
    grid, path = shapes.create_shape(0, 256), tmp_path / "a.mat"
    if version == "5":
        writers.write_hsp(path, grid)
    else:
        writers.write_mat73(path, **writers.encode_hsp_variables(grid))
    assert np.array_equal(read_voxels(path), grid)


@pytest.mark.parametrize(
    ("name", "value"), [("bi", 0), ("bi", 3), ("bi", 1.5), ("b", 2), ("b", np.nan)]
)
def test_out_of_range_hsp_values_are_rejected(tmp_path, name, value):
    variables = {"b": np.ones((2, 16, 16, 16)), "bi": np.ones((16, 16, 16))}
    variables[name].flat[9] = value
    scipy.io.savemat(tmp_path / "a.mat", variables)
    with expect_read_error("corrupt", f"`{name}`"):
        read_voxels(tmp_path / "a.mat")


@settings(max_examples=600)
@given(draw_corruptions(shapes.encode_binvox(GRID)))
def test_fuzzed_binvox_is_parsed_correctly_or_rejected(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "fuzzed.binvox"
    path.write_bytes(content)
    with contextlib.suppress(ReadError):
        grid = read_voxels(path)
        runs = np.frombuffer(re.split(rb"data[^\n]*\n", content, maxsplit=1)[1], np.uint8)
        voxels = np.repeat(runs[:-1:2] > 0, runs[1::2])
        assert np.array_equal(grid.transpose(0, 2, 1).ravel(), voxels)


def create_hsp_file(is_compressed):
    grid = np.zeros((256,) * 3, bool)
    grid[3:9, 20:30, 100:105] = True
    variables = {
        name: array.astype(np.uint8) for name, array in writers.encode_hsp_variables(grid).items()
    }
    scipy.io.savemat(content := io.BytesIO(), variables, do_compression=is_compressed)
    return grid, b"MATLAB 5.0".ljust(116) + content.getvalue()[116:]  # Drop the timestamp.


@pytest.mark.parametrize("is_compressed", [True, False])
def test_fuzzed_hsp_is_parsed_correctly_or_rejected(tmp_path, is_compressed):
    grid, original = create_hsp_file(is_compressed)

    @settings(max_examples=300)
    @given(draw_corruptions(original))
    def check_content(content):
        (tmp_path / "a.mat").write_bytes(content)
        try:
            actual = read_voxels(tmp_path / "a.mat")
        except ReadError as error:
            assert "follow its format" not in str(error)  # noqa: PT017 - not the generic message
        else:
            # Without compression there is no checksum, so other valid values are a valid shape.
            if not is_compressed and not np.array_equal(actual, grid):
                variables = scipy.io.loadmat(tmp_path / "a.mat")
                blocks = variables["b"][variables["bi"].astype(int) - 1].transpose(0, 3, 1, 4, 2, 5)
                assert np.array_equal(actual, np.flip(blocks.reshape(grid.shape).T, 2))
            else:
                assert np.array_equal(actual, grid)

    check_content()


STACK = np.stack([GRID, ~GRID, GRID[::-1]])


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.npy", lambda path: np.save(path, STACK[..., None])),
        ("a.npy", lambda path: np.save(path, np.asfortranarray(STACK[:, None]))),
        ("a.npz", lambda path: np.savez_compressed(path, x=STACK, y=np.arange(3))),
        ("a.npz", lambda path: np.savez(path, x=np.asfortranarray(STACK))),
        ("a.h5", lambda path: writers.write_h5(path, data=STACK * 1.0)),
    ],
)
def test_stack_is_readable_in_full_or_by_item(tmp_path, name, write):
    write(tmp_path / name)
    assert np.array_equal(read_voxels(tmp_path / name), STACK)
    assert np.array_equal(read_voxels(tmp_path / name, item=2), STACK[2])


def test_multiple_grids_require_key(tmp_path):
    np.savez(tmp_path / "a.npz", first=GRID, second=~GRID)
    with expect_read_error("'first' (12, 12, 12), 'second'", "--key"):
        read_voxels(tmp_path / "a.npz")
    with expect_read_error("no numeric array 'third'", "'first'"):
        read_voxels(tmp_path / "a.npz", key="third")
    assert np.array_equal(read_voxels(tmp_path / "a.npz", key="second"), ~GRID)
    writers.write_h5(tmp_path / "a.h5", **{"data/only": GRID})
    assert np.array_equal(read_voxels(tmp_path / "a.h5", key="/data/only"), GRID)
    with expect_read_error("no numeric array 'second'"):
        read_voxels(tmp_path / "a.h5", key="second")


@pytest.mark.parametrize(
    ("shape", "ndim"),
    [((60, 80, 3), 2), ((3, 60, 80), 2), ((20, 30, 40, 4), 3), ((10, 1024, 6), 3)],
)
def test_colour_and_point_cloud_arrays_require_layout(write_file, shape, ndim):
    with expect_read_error("--layout"):
        read_voxels(write_file("a.npy", np.full(shape, 255, np.uint8)), ndim=ndim)


def test_threshold_is_ignored_for_bool_arrays(write_file):
    assert np.array_equal(read_voxels(write_file("a.npy", GRID), below=0), GRID)


@pytest.mark.parametrize(
    ("array", "hints", "layout", "expected"),
    [
        (GRID[:7, :, :, None], ["--recipe pixels", "--layout xyzc"], "xyzc", GRID[:7]),
        (np.stack([*STACK, GRID]) * 255, ["--layout nxyz", "RGBA", "--layout cxyz"], "cxyz", GRID),
        (np.moveaxis(STACK, 0, -1), ["--layout nxyz", "--layout xyzn"], "xyzn", STACK),
        (GRID[:, :, :3], ["--layout"], "zxy", GRID[:, :, :3].transpose(1, 2, 0)),
    ],
)
def test_ambiguous_axes_require_layout(write_file, array, hints, layout, expected):
    with expect_read_error(*hints):
        read_voxels(write_file("a.npy", array))
    assert np.array_equal(read_voxels(write_file("a.npy", array), layout=layout), expected)


@pytest.mark.parametrize(
    ("inside", "outside", "options"),
    [
        (-1, 1, {"below": 0}),
        (1.0, np.nan, {"above": 0.5}),
        (2.5, 0, {"above": 1}),
        (np.inf, 0, {"above": 0}),
    ],
)
def test_ambiguous_values_require_threshold(write_file, inside, outside, options):
    path = write_file("a.npy", np.where(GRID, inside, outside))
    with expect_read_error("--below 0", "--above 0.5"):
        read_voxels(path)
    assert np.array_equal(read_voxels(path, **options), GRID)


def test_parser_error_message_omits_exception_repr(write_file):
    for name in ("a.npz", "a.h5", "a.png", "a.npy", "a.glb"):
        read = jaxvox.read_mesh if name == "a.glb" else read_voxels
        with pytest.raises(ReadError, match=r"^[^<>]*: the file is corrupt, [a-z, ]*$"):
            read(write_file(name, b"glTF"))


@pytest.mark.parametrize("item", [None, 0, 1, 2])
@pytest.mark.parametrize("order", ["C", "F"])
def test_corrupt_uncompressed_npz_stack_is_rejected_in_any_read_order(tmp_path, item, order):
    path = tmp_path / "a.npz"
    np.savez(path, x=np.zeros((3, 32, 32, 32), bool, order))
    write_corrupt_bytes(path, offset=80_000)
    with pytest.raises(ReadError, match="CRC-32"):
        read_voxels(path, item=item)
    with pytest.raises(ReadError, match="none of the 3 input"):
        jaxvox.precompute(path, tmp_path / "out", resolutions=[16])


def test_corrupt_uncompressed_npz_grid_is_rejected(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros((32, 32, 32), bool))
    write_corrupt_bytes(tmp_path / "a.npz", offset=20_000)
    with pytest.raises(ReadError, match="CRC-32"):
        read_voxels(tmp_path / "a.npz")


def write_corrupt_bytes(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\1" * 99)


def test_mat73_file_with_dangling_link_is_rejected(tmp_path):
    writers.write_mat73(tmp_path / "a.mat", other=np.ones((8, 8, 8), np.uint8))
    with h5py.File(tmp_path / "a.mat", "a") as file:
        file["voxels"] = h5py.ExternalLink("missing.h5", "voxels")
    with pytest.raises(ReadError, match="link"):
        read_voxels(tmp_path / "a.mat")
