import contextlib
import json
import sys

import meshopt
import numpy as np
import pytest
from hypothesis import given, settings

import jaxvox
from tests.formats.test_gltf import BOX, POINTS, Model, assert_boxes
from tests.strategies import draw_corruptions

EXT, KHR = "EXT_meshopt_compression", "KHR_meshopt_compression"


def compress_accessor(model, index, rows, mode="ATTRIBUTES", extension=EXT, **extra):
    """Point accessor `index` at the compressed `rows`, and return the extension object."""
    view_index = model.add_buffer_view(
        meshopt.encode_gltf_buffer(rows, mode, int(extension == KHR))
    )
    stride = rows[0].nbytes
    source = model["bufferViews"][view_index]
    source.update(count=len(rows), byteStride=stride, mode=mode, **extra)
    view = {"buffer": 1, "byteLength": rows.nbytes, "extensions": {extension: source}}
    model["bufferViews"][view_index] = view | ({"byteStride": stride} if rows.ndim > 1 else {})
    model["accessors"][index]["bufferView"] = view_index
    model["extensionsRequired"] = [extension]
    return source


def read_model(model, directory, **fallback):
    path = model.write_gltf(directory / "a.gltf")
    tree = json.loads(path.read_text())
    tree["buffers"].append({"byteLength": 4096, **fallback})
    path.write_text(json.dumps(tree))
    return jaxvox.read_mesh(path)


@pytest.mark.parametrize("extension", [EXT, KHR])
@pytest.mark.parametrize("mode", ["TRIANGLES", "INDICES"])
@pytest.mark.parametrize(("dtype", "component"), [(np.uint16, 5123), (np.uint32, 5125)])
def test_compressed_positions_and_indices_are_decoded(tmp_path, extension, mode, dtype, component):
    model = Model()
    compress_accessor(model, 0, np.float32(2 * POINTS), extension=extension)
    compress_accessor(model, 1, dtype(BOX.faces).ravel(), mode, extension)
    model["accessors"][1]["componentType"] = component
    assert_boxes(read_model(model, tmp_path), 2 * POINTS)


def test_quantized_positions_skip_row_padding(tmp_path):
    model = Model()
    compress_accessor(model, 0, np.uint16(np.c_[POINTS * 13107, np.full(8, 9999)]))
    model["accessors"][0].update(componentType=5123, normalized=True)
    assert_boxes(read_model(model, tmp_path), POINTS / 5)


def test_exponential_and_quaternion_filters_are_applied(tmp_path):
    model = Model()
    compress_accessor(model, 0, meshopt.encode_filter_exp(POINTS / 4, 16), filter="EXPONENTIAL")
    rotation = model.add_accessor(np.float32([[0, 0, 0, 1]]), componentType=5122, normalized=True)
    rows = meshopt.encode_filter_quat(np.float32([[0, 0, 1, 0]]), 8, 16)
    compress_accessor(model, rotation, rows, filter="QUATERNION")
    model.node["extensions"] = {"EXT_mesh_gpu_instancing": {"attributes": {"ROTATION": rotation}}}
    assert_boxes(read_model(model, tmp_path), POINTS / [-4, -4, 4])


@pytest.mark.parametrize("extension", [EXT, KHR])
def test_missing_fallback_file_is_not_opened(tmp_path, extension):
    model = Model()
    compress_accessor(model, 0, np.float32(2 * POINTS), extension=extension)
    del model["extensionsRequired"]
    mesh = read_model(model, tmp_path, uri="a.bin", extensions={extension: {"fallback": True}})
    assert_boxes(mesh, 2 * POINTS)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"count": 2**40}, "is corrupt: count=1099511627776"),
        ({"count": -8, "byteStride": -12}, "is corrupt: count=-8"),
        ({"count": 16, "byteStride": 6}, "is corrupt"),
        ({"byteLength": 20}, r"bufferViews\[2\] is corrupt"),
        ({"byteOffset": 10**6}, "truncated"),
        ({"mode": "QUADS"}, "is corrupt: mode"),
        ({"filter": "QUATERNION"}, "is corrupt"),
        ({"filter": "UNKNOWN"}, "is corrupt: filter"),
    ],
)
def test_invalid_extension_object_raises_read_error(tmp_path, changes, cause):
    model = Model()
    compress_accessor(model, 0, np.float32(POINTS)).update(changes)
    with pytest.raises(jaxvox.ReadError, match=cause):
        read_model(model, tmp_path)


def test_decompressed_size_limit_counts_each_view_once(tmp_path, monkeypatch):
    model = Model()
    compress_accessor(model, 0, np.float32(POINTS))
    compress_accessor(model, 1, np.uint16(BOX.faces).ravel(), "TRIANGLES")
    model["nodes"].append({"mesh": 0, "translation": [5, 5, 5]})
    monkeypatch.setattr("jaxvox.formats.gltf.document.MAX_DECOMPRESSED_BYTES", 96 + 72)
    assert_boxes(read_model(model, tmp_path), POINTS, POINTS + 5)
    monkeypatch.setattr("jaxvox.formats.gltf.document.MAX_DECOMPRESSED_BYTES", 167)
    with pytest.raises(jaxvox.ReadError, match="168 bytes; the limit is 167"):
        read_model(model, tmp_path)


def test_missing_decoder_names_the_extra(tmp_path, monkeypatch):
    model = Model()
    compress_accessor(model, 0, np.float32(POINTS))
    monkeypatch.setitem(sys.modules, "meshopt", None)
    with pytest.raises(ModuleNotFoundError, match="`mesh` extra"):
        read_model(model, tmp_path)


@pytest.mark.parametrize("extension", [EXT, KHR])
def test_fuzzed_stream_keeps_face_count_or_is_rejected(tmp_path, extension):
    model = Model()
    model.data = b""
    compress_accessor(model, 0, np.float32(POINTS), extension=extension)
    compress_accessor(model, 1, np.uint16(BOX.faces).ravel(), "TRIANGLES", extension)

    @settings(max_examples=200)
    @given(draw_corruptions(model.data))
    def check_content(content):
        model.data = content
        with contextlib.suppress(jaxvox.ReadError):
            assert len(read_model(model, tmp_path)[1]) == 12

    check_content()
