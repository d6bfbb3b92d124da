import base64
import contextlib
import json

import DracoPy
import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from scipy.spatial.transform import Rotation

import jaxvox
from tests.conftest import DATA
from tests.reference import compute_area_and_volume
from tests.strategies import draw_corruptions

BOX = trimesh.creation.box(bounds=[[0, 0, 0], [1, 2, 3]])
POINTS = np.asarray(BOX.vertices)
COMPONENTS = {"int8": 5120, "uint8": 5121, "uint16": 5123, "uint32": 5125, "float32": 5126}


class Model(dict):
    """The glTF JSON and buffer of a scene with one box."""

    def __init__(self):
        super().__init__(asset={"version": "2.0"}, accessors=[], bufferViews=[])
        self.data, self.node = b"", {"mesh": 0}
        positions, indices = (
            self.add_accessor(np.float32(POINTS)),
            self.add_accessor(np.uint16(BOX.faces).ravel()),
        )
        self.primitive = {"attributes": {"POSITION": positions}, "indices": indices}
        self.update(meshes=[{"primitives": [self.primitive]}], nodes=[self.node])

    def add_buffer_view(self, data):
        self["bufferViews"].append(
            {"buffer": 0, "byteOffset": len(self.data), "byteLength": len(data)}
        )
        self.data += data + bytes(-len(data) % 4)
        return len(self["bufferViews"]) - 1

    def add_accessor(self, array, **extra):
        accessor_type = {1: "SCALAR", 3: "VEC3", 4: "VEC4", 16: "MAT4"}[array[0].size]
        layout = {
            "componentType": COMPONENTS[array.dtype.name],
            "count": len(array),
            "type": accessor_type,
        }
        self["accessors"].append(
            {"bufferView": self.add_buffer_view(array.tobytes()), **layout, **extra}
        )
        return len(self["accessors"]) - 1

    def write_gltf(self, path, uri=None):
        uri = uri or "data:application/octet-stream;base64," + base64.b64encode(self.data).decode()
        path.write_text(
            json.dumps({**self, "buffers": [{"byteLength": len(self.data), "uri": uri}]})
        )
        return path


@pytest.fixture
def model():
    return Model()


@pytest.fixture
def read_model(model, tmp_path):
    return lambda uri=None: jaxvox.read_mesh(model.write_gltf(tmp_path / "a.gltf", uri))


def assert_boxes(mesh, *corners):
    """Assert that `mesh` consists of boxes with these (8, 3) `corners` and outward normals."""
    expected = np.concatenate(corners)
    assert len(mesh[1]) == 12 * len(corners)
    assert np.abs(mesh[0][mesh[1]].reshape(-1, 1, 3) - expected).max(2).min(0).max() < 1e-3
    volume = sum(abs(compute_area_and_volume(points, BOX.faces)[1]) for points in corners)
    assert np.isclose(compute_area_and_volume(*mesh)[1], volume, rtol=1e-3)


def test_node_transform_applies_scale_rotation_translation_then_parent(model, read_model):
    rotation, shear = (
        Rotation.from_rotvec([0.3, -1, 2]),
        np.array([[1, 0.5, 0], [0, 2, 0], [0, 0, 1]]),
    )
    model.node.update(scale=[1, -2, 3], rotation=rotation.as_quat().tolist(), translation=[4, 5, 6])
    matrix = np.r_[np.c_[shear, [7, 0, 0]], [[0, 0, 0, 1]]]
    model["nodes"].append({"children": [0], "matrix": matrix.T.ravel().tolist()})
    assert_boxes(
        read_model(), (rotation.apply(POINTS * [1, -2, 3]) + np.r_[4, 5, 6]) @ shear.T + [7, 0, 0]
    )


def test_only_visible_triangles_of_default_scene_are_read(model, read_model):
    hidden = {"KHR_node_visibility": {"visible": False}}
    model["nodes"] += [{"mesh": 0, "translation": [x, 0, 0]} for x in (5, 9)]
    model["nodes"].append({"children": [2], "extensions": hidden})
    model.update(scene=1, scenes=[{"nodes": [0]}, {"nodes": [1, 3]}])
    model["meshes"][0]["primitives"].append({**model.primitive, "mode": 1})
    assert_boxes(read_model(), POINTS + np.r_[5, 0, 0])


def test_zero_scale_node_is_omitted(model, read_model):
    model["nodes"].append({"mesh": 0, "scale": [0, 0, 0], "translation": [50, 0, 0]})
    assert_boxes(read_model(), POINTS)


def test_node_morph_weights_override_mesh_weights(model, read_model):
    model.primitive["targets"] = [
        {"POSITION": model.add_accessor(np.float32(POINTS * n))} for n in (1, 4)
    ]
    model["meshes"][0]["weights"], model.node["weights"] = [1, 1], [0, 0.5]
    assert_boxes(read_model(), 3 * POINTS)


def test_sparse_accessor_without_buffer_view_defaults_to_zeros(model, read_model):
    rows = np.flatnonzero(POINTS.any(1))
    indices = {"bufferView": model.add_buffer_view(np.uint8(rows).tobytes()), "componentType": 5121}
    values = {"bufferView": model.add_buffer_view(np.float32(POINTS[rows]).tobytes())}
    del model["accessors"][0]["bufferView"]
    model["accessors"][0]["sparse"] = {"count": 7, "indices": indices, "values": values}
    assert_boxes(read_model(), POINTS)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_skinning_blends_joints_and_ignores_node_transform(model, read_model, is_compressed):
    is_top = POINTS[:, 2:] > 0
    joints, weights = (
        np.uint8([[0, 1, 0, 0]] * 8),
        np.uint8(np.where(is_top, [51, 204, 0, 0], [255, 0, 0, 0])),
    )
    model.primitive["attributes"].update(
        JOINTS_0=model.add_accessor(joints), WEIGHTS_0=model.add_accessor(weights, normalized=True)
    )
    if is_compressed:
        data = DracoPy.encode(
            POINTS, BOX.faces, quantization_bits=20, generic_attributes={5: joints, 6: weights}
        )
        ids = {
            "POSITION": DracoPy.decode(data).get_attribute_by_type(0)["unique_id"],
            "JOINTS_0": 5,
            "WEIGHTS_0": 6,
        }
        model.primitive["extensions"] = {
            "KHR_draco_mesh_compression": {
                "bufferView": model.add_buffer_view(data),
                "attributes": ids,
            }
        }
        for accessor in model["accessors"]:
            del accessor["bufferView"]
    inverses = np.float32([np.eye(4)] * 2)
    inverses[1, 3, 2] = -1
    model.node.update(skin=0, scale=[9, 9, 9])
    model["nodes"] += [{"children": [2], "translation": [1, 0, 0]}, {"translation": [0, 0, 6]}]
    model["skins"] = [{"joints": [1, 2], "inverseBindMatrices": model.add_accessor(inverses)}]
    assert_boxes(read_model(), POINTS + np.where(is_top, [1, 0, 4], [1, 0, 0]))


def test_instance_transforms_apply_before_node_transform(model, read_model):
    attributes = {
        "TRANSLATION": model.add_accessor(np.float32([[0, 0, 0], [10, 0, 0]])),
        "ROTATION": model.add_accessor(np.int8([[0, 0, 0, 127], [0, 0, 127, 0]]), normalized=True),
        "SCALE": model.add_accessor(np.float32([[1, 1, 1], [1, 1, -1]])),
    }
    model.node.update(
        scale=[2, 2, 2], extensions={"EXT_mesh_gpu_instancing": {"attributes": attributes}}
    )
    assert_boxes(read_model(), 2 * POINTS, 2 * (np.r_[10, 0, 0] - POINTS))


@pytest.mark.parametrize(
    ("mode", "indices"),
    [
        (5, [0, 1, 2, 3, 3, 6, 6, 7, 4, 5]),
        (5, [0, 1, 2, 3, 255, 6, 7, 4, 5]),
        (6, [0, 1, 3, 2, 255, 4, 6, 7, 5]),
    ],
)
def test_strips_and_fans_keep_winding_and_add_no_degenerate_faces(model, read_model, mode, indices):
    model.primitive.update(mode=mode, indices=model.add_accessor(np.uint8(indices)))
    vertices, faces = read_model()
    assert len(faces) == 4
    assert np.allclose(compute_area_and_volume(vertices, faces), (12, 2))


def test_interleaved_buffer_yields_only_referenced_vertices(model, read_model):
    rows = np.float32(np.r_[np.full((100, 6), np.nan), np.c_[-POINTS, POINTS]])
    view = model.add_buffer_view(rows.tobytes())
    model["bufferViews"][view]["byteStride"] = 24
    model["accessors"][0].update(bufferView=view, byteOffset=12, count=108)
    model.primitive["indices"] = model.add_accessor(np.uint32(BOX.faces).ravel() + 100)
    assert_boxes(mesh := read_model(), POINTS)
    assert len(mesh[0]) == 8


def test_unsupported_required_extension_is_named_in_error(model, read_model):
    model["extensionsRequired"] = ["KHR_texture_basisu", "KHR_materials_unlit"]
    assert_boxes(read_model(), POINTS)
    model["extensionsRequired"].append("EXT_unknown_compression")
    with pytest.raises(
        jaxvox.ReadError, match=r"unsupported extensions: EXT_unknown_compression\."
    ):
        read_model()


@pytest.mark.parametrize(
    ("corrupt_model", "cause"),
    [
        (lambda model: model.node.update(children=[0]), "cycle"),
        (lambda model: model["nodes"].extend([{"children": [0]}] * 2), "two parents"),
        (lambda model: model.node.update(mesh=-1), r"meshes\[-1\]"),
        (lambda model: model["accessors"][0].update(count=7), "face indices must be in"),
        (lambda model: model["accessors"][0].update(count=9), "truncated"),
        (lambda model: model["accessors"][0].pop("bufferView"), "no data"),
        (lambda model: model["asset"].update(version="1.0"), "glTF 1.0"),
    ],
)
def test_invalid_scene_raises_read_error(model, read_model, corrupt_model, cause):
    corrupt_model(model)
    with pytest.raises(jaxvox.ReadError, match=cause):
        read_model()


def test_buffer_outside_model_directory_is_rejected(model, tmp_path):
    (tmp_path / "in/sub dir").mkdir(parents=True)
    for path in ("in/sub dir/é.bin", "secret.bin"):
        (tmp_path / path).write_bytes(model.data)
    (tmp_path / "in/link.bin").symlink_to(tmp_path / "secret.bin")

    def read_model(uri):
        return jaxvox.read_mesh(model.write_gltf(tmp_path / "in/a.gltf", uri))

    for uri in ("sub%20dir/%C3%A9.bin", "./sub dir/é.bin", "sub dir\\é.bin"):
        assert_boxes(read_model(uri), POINTS)
    for uri in (
        "../secret.bin",
        "%2E%2E/secret.bin",
        str(tmp_path / "secret.bin"),
        "link.bin",
        "file:///a.bin",
    ):
        with pytest.raises(jaxvox.ReadError, match="outside its directory"):
            read_model(uri)
    with pytest.raises(jaxvox.ReadError, match=r"'gone\.bin', which is missing"):
        read_model("gone.bin")


def test_modified_external_buffer_triggers_rebuild(model, tmp_path):
    def run_precompute():
        return jaxvox.precompute(
            tmp_path / "a.gltf",
            tmp_path / "out",
            recipe=jaxvox.Recipe({64: 1000}),
            mesh_resolution=64,
        )

    model.write_gltf(tmp_path / "a.gltf", "a.bin")
    (tmp_path / "a.bin").write_bytes(model.data)
    assert (run_precompute().made, run_precompute().made) == (1, 0)
    (tmp_path / "a.bin").write_bytes(np.float32(2 * POINTS).tobytes() + model.data[96:])
    assert run_precompute().made == 1
    (tmp_path / "a.bin").unlink()
    assert "missing" in run_precompute().kept[0].cause


@pytest.mark.parametrize("name", ["triangle_fans", "skinned_beside_rigid", "sparse_positions"])
def test_fuzzed_glb_is_parsed_correctly_or_rejected(tmp_path, name):
    original = (DATA / f"misread/{name}.glb").read_bytes()
    count = len(jaxvox.read_mesh(DATA / f"misread/{name}.glb")[1])

    @settings(max_examples=300)
    @given(draw_corruptions(original))
    def check_content(content):
        (tmp_path / "a.glb").write_bytes(content)
        with contextlib.suppress(jaxvox.ReadError):
            faces = jaxvox.read_mesh(tmp_path / "a.glb")[1]
            # GLB has no checksum, so changed values in the same layout are a valid shape.
            text = slice(20, 20 + int.from_bytes(original[12:16], "little"))
            assert len(content) >= len(original)
            assert content[text] != original[text] or len(faces) == count

    check_content()
