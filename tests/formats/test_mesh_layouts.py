"""Binary OFF, text with arbitrary line breaks, and files without faces."""

import struct

import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st

import jaxvox
from tests.formats.test_gltf import Model
from tests.formats.test_mesh_files import BOX, CUBE, OBJ, OFF, QUADS

VERTICES = np.array(CUBE.split(), float).reshape(8, 3)
FACES = OFF.partition(CUBE)[2]
TRIANGLES = [triangle for a, b, c, d in QUADS for triangle in ([a, b, c], [a, c, d])]
STL = BOX.export(file_type="stl_ascii")
CLOUD = trimesh.PointCloud(BOX.vertices)


def read_content(directory, suffix, content):
    path = directory / f"a.{suffix}"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return jaxvox.read_mesh(path)


def assert_box(mesh):
    assert (mesh[0].tolist(), mesh[1].tolist()) == (VERTICES.tolist(), TRIANGLES)


def encode_binary_off(faces=QUADS, keyword="OFF", extra_width=0, colours=(0,), order=">"):
    parts = [f"{keyword} BINARY\n".encode(), struct.pack(f"{order}3i", 8, len(faces), 0)]
    parts.append(np.c_[VERTICES, np.full((8, extra_width), 0.5)].astype(f"{order}f4").tobytes())
    for index, face in enumerate(faces):
        width = colours[index % len(colours)]
        layout = f"{order}{len(face) + 2}i{width}f"
        parts.append(struct.pack(layout, len(face), *face, width, *[0.5] * width))
    return b"".join(parts)


@pytest.mark.parametrize(
    "content",
    [
        encode_binary_off(),
        b"# comment\n" + encode_binary_off().replace(b"Y\n", b"Y # comment\r\n") + b"\n",
        encode_binary_off(colours=(4,)),
        encode_binary_off(colours=(0, 1, 3, 4)),
        encode_binary_off([*TRIANGLES[:2], *QUADS[1:]], colours=(1, 1, 0, 0, 0, 0, 0)),
        encode_binary_off(keyword="NOFF", extra_width=3),
        encode_binary_off(keyword="STCNOFF", extra_width=9),
    ],
    ids=["plain", "comments", "colours", "mixed colours", "equal record sizes", "N", "STCN"],
)
def test_binary_off_is_read(tmp_path, content):
    assert_box(read_content(tmp_path, "off", content))


def test_every_truncation_of_binary_off_is_rejected(tmp_path):
    content = encode_binary_off(colours=(0, 3))
    for size in range(len("OFF BINARY\n"), len(content)):
        with pytest.raises(jaxvox.ReadError, match="is truncated"):
            read_content(tmp_path, "off", content[:size])


@pytest.mark.parametrize(
    "content",
    [
        "OFF " + OFF.replace("\n", " "),
        "OFF\n" + OFF.replace(" ", "\n"),
        "OFF\n8\n6\n12\n" + CUBE + FACES,
        "OFF\n8 6\n" + CUBE.replace("\n", " ") + "\n" + FACES,
        "OFF\n8 6 0\n" + CUBE + FACES.replace("\n", " "),
        "OFF\n8 6 0\n" + CUBE.replace(" ", "\n") + FACES.replace("\n", " 3 4 5 6\n"),
        "NOFF\n8 6 0\n" + CUBE.replace("\n", "\n1 0 0\n") + FACES,
        "COFF\n8 6 0\n" + CUBE.replace("\n", "\n3 0 1 2\n") + FACES,
        "COFF\n8 6 0\n" + CUBE.replace("\n", " .5 .5 .5 ") + FACES,
        "OFF\n8 6 0\n" + CUBE.replace("\n", " 1 0 0\n", 3) + FACES + "end\n",
    ],
    ids=range(10),
)
def test_text_off_with_irregular_lines_is_read(tmp_path, content):
    assert_box(read_content(tmp_path, "off", content))


def test_line_breaks_never_change_off_mesh(tmp_path):
    tokens = ["8", "6", "0", *map(str, VERTICES.ravel() + 0.5), *FACES.split()]

    @given(st.lists(st.sampled_from(" \n"), min_size=len(tokens), max_size=len(tokens)))
    def check_separators(separators):
        content = "OFF " + "".join(map("".join, zip(tokens, separators, strict=True)))
        try:
            vertices, faces = read_content(tmp_path, "off", content)
        except jaxvox.ReadError as error:
            assert "ambiguous" in str(error)  # noqa: PT017 - only some layouts are rejected
            assert len(content.strip().splitlines()) >= 8 + 6
        else:
            assert_box((vertices - 0.5, faces))

    check_separators()


@pytest.mark.parametrize(
    "content",
    [
        STL.replace("\n", " "),
        STL.replace("\n", " ", 2),
        "solid vertex facet loop " + STL.partition("\n")[2].replace("\n", " "),
        "solid a endsolid a " + STL.replace("\n", "\t"),
    ],
    ids=["one line", "facet after name", "keywords in name", "two solids"],
)
def test_text_stl_without_line_breaks_is_read(tmp_path, content):
    vertices, faces = read_content(tmp_path, "stl", content)
    assert np.array_equal(vertices[faces], BOX.triangles)


INVALID_FILES = {
    "little-endian.off": (encode_binary_off(order="<"), "not big-endian"),
    "excess face.off": (encode_binary_off() + encode_binary_off()[-24:], "more faces than the 6"),
    "colour width.off": (encode_binary_off(colours=(5,)), "colour components, got 5"),
    "negative index.off": (encode_binary_off([(0, 1, -1)]), "face indices must be in"),
    "edge count or colour.off": ("OFF\n8 6\n12 " + CUBE + FACES, "ambiguous"),
    "four counts.off": ("OFF\n8 6 0 3 " + CUBE + FACES, "values follow the counts"),
    "missing coordinate.off": (
        "OFF\n8 6 0\n" + CUBE[2:] + FACES.replace("4 0 1 3 2", "4 3 2 0 1"),
        "a vertex is truncated",
    ),
    "undeclared colours.off": (
        "OFF 8 6 0 " + CUBE.replace("\n", " 1 0 0 ") + FACES,
        "undeclared values on irregular lines",
    ),
    "one line.stl": (STL.replace("\n", " ")[:-200], "is truncated"),
    "second solid.stl": (STL.replace("\n", " ") + " solid b facet normal 0 0", "is truncated"),
    "cloud.off": ("OFF\n8 0 0\n" + CUBE, r"point cloud of 8 points\."),
    "binary cloud.off": (encode_binary_off([]), r"point cloud of 8 points\."),
    "point faces.off": ("OFF\n8 1 0\n" + CUBE + "1 0\n", "8 vertices form only a point cloud"),
    "truncated cloud.off": ("OFF\n9 0 0\n" + CUBE, "is truncated"),
    "undeclared faces.off": ("OFF\n8 0 0\n" + CUBE + FACES, "more faces than the 0"),
    "only faces.off": ("OFF\n0 6 0\n" + FACES, "6 faces, but no vertices"),
    "empty.off": ("OFF\n0 0 0\n", "model is empty"),
    "empty binary.off": (b"OFF BINARY\n" + bytes(12), "model is empty"),
    "cloud.ply": (CLOUD.export(file_type="ply"), r"point cloud of 8 points\."),
    "truncated cloud.ply": (CLOUD.export(file_type="ply")[:-1], "is truncated"),
    "empty.ply": ("ply\nformat ascii 1.0\nelement vertex 0\nend_header\n", "model is empty"),
    "lines.ply": (
        "ply\nformat ascii 1.0\nelement vertex 2\nproperty float x\nelement edge 1\n"
        "property int vertex1\nproperty int vertex2\nend_header\n0\n1\n0 1\n",
        "has lines",
    ),
    "cloud.obj": (OBJ[: OBJ.index("f")], "point cloud of 8 points, or is truncated"),
    "points.obj": (OBJ.replace("f", "p"), r"point cloud of 8 points\."),
    "lines.obj": (OBJ.replace("f", "l"), "has lines"),
    "truncated.obj": (OBJ[: OBJ.index("f") - 3], "truncated in the middle of a vertex"),
    "only faces.obj": (OBJ[OBJ.index("f") :], "6 faces, but no vertices"),
    "empty.obj": ("# comment\n", "model is empty"),
    "empty.stl": ("solid a endsolid a", "model is empty"),
    "cloud.glb": (CLOUD.export(file_type="glb"), r"point cloud of 8 points\."),
    "truncated cloud.glb": (CLOUD.export(file_type="glb")[:-8], "is truncated"),
    "empty.gltf": ('{"asset": {"version": "2.0"}}', "model is empty"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_read_error_message_contains_cause(tmp_path, name):
    content, cause = INVALID_FILES[name]
    with pytest.raises(jaxvox.ReadError, match=cause):
        read_content(tmp_path, name.rpartition(".")[2], content)


@pytest.mark.parametrize(
    ("modify_model", "cause"),
    [
        (lambda model: model.primitive.update(mode=1), "has lines"),
        (lambda model: model.update(scenes=[{"nodes": []}]), "no visible mesh"),
    ],
)
def test_gltf_without_visible_triangles_is_not_reported_as_point_cloud(
    tmp_path, modify_model, cause
):
    modify_model(model := Model())
    with pytest.raises(jaxvox.ReadError, match=cause):
        jaxvox.read_mesh(model.write_gltf(tmp_path / "a.gltf"))
