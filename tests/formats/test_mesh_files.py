import itertools
import re
import struct
import sys

import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxvox
from jaxvox.formats.registry import MESHES
from tests.conftest import DATA, run_process
from tests.reference import compute_area_and_volume
from tests.strategies import draw_corruptions

RECIPE = jaxvox.Recipe({64: 1000})
CUBE = "".join(f"{x} {y} {z}\n" for x, y, z in itertools.product((0, 1), (0, 2), (0, 3)))
QUADS = [(0, 1, 3, 2), (4, 6, 7, 5), (0, 4, 5, 1), (2, 3, 7, 6), (0, 2, 6, 4), (1, 5, 7, 3)]
OBJ = "".join(f"v {line}\n" for line in CUBE.splitlines())
OBJ += "".join("f " + " ".join(str(i + 1) for i in quad) + "\n" for quad in QUADS)
OFF = "8 6 0\n" + CUBE + "".join("4 {} {} {} {}\n".format(*quad) for quad in QUADS)
BOX = trimesh.creation.box(bounds=[[0, 0, 0], [1, 2, 3]])


def encode_ply_header(encoding, faces):
    return (
        f"ply\nformat {encoding} 1.0\nelement vertex 8\nproperty float x\nproperty float y\n"
        f"property double z\nelement face {len(faces)}\nproperty list uchar int vertex_indices\n"
        "end_header\n"
    ).encode()


def encode_ascii_ply():
    return encode_ply_header("ascii", QUADS) + OFF.partition("\n")[2].encode()


def encode_binary_ply(order, faces):
    header = encode_ply_header(f"binary_{'little' if order == '<' else 'big'}_endian", faces)
    vertices = [struct.pack(f"{order}ffd", *map(float, row.split())) for row in CUBE.splitlines()]
    rows = [struct.pack(f"{order}B{len(face)}i", len(face), *face) for face in faces]
    return b"".join([header, *vertices, *rows])


def encode_glb_scene():
    halves = trimesh.Scene()
    for half in (BOX.faces[:6], BOX.faces[6:]):
        transform = trimesh.transformations.scale_and_translate(2, [half[0, 0], 5, 0])
        part = trimesh.Trimesh(BOX.vertices, half).apply_transform(np.linalg.inv(transform))
        halves.add_geometry(part, transform=transform)
    return halves.export(file_type="glb")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("quads.obj", OBJ.encode()),
        ("missing material.obj", b"mtllib gone.mtl\nusemtl red\n" + OBJ.encode()),
        ("windows.OBJ", b"# caf\xe9\r\n" + OBJ.replace("\n", "\r\n").encode()),
        ("bom.obj", b"\xef\xbb\xbf" + OBJ.encode()),
        ("tabs.obj", OBJ.replace(" ", "\t").encode()),
        ("indented.obj", OBJ.replace("\n", "\n  ").encode()),
        ("continued.obj", OBJ.replace("f 1 2", "f 1/1/1 \\\r\n 2//3").encode()),
        ("relative.obj", (OBJ.replace("f 1 2 4 3", "f -8 -7 -5 -6") + "v 9 9 9 1 0 0\n").encode()),
        ("comments.off", f"OFF\n# made by hand\n\n{OFF}\n".encode()),
        ("text.ply", BOX.export(file_type="ply", encoding="ascii")),
        ("doubled.obj", (OBJ + OBJ + "v 90 90 90\n" + OBJ[OBJ.index("f") :]).encode()),
        ("plain.off", f"OFF\n{OFF}".encode()),
        ("fused.off", f"OFF{OFF}".encode()),
        ("binary.STL", BOX.export(file_type="stl")),
        ("text.stl", BOX.export(file_type="stl_ascii").encode()),
        ("padded.stl", BOX.export(file_type="stl") + b"\r\n"),
        ("box.ply", BOX.export(file_type="ply")),
        ("scene.glb", encode_glb_scene()),
        (
            "colours.off",
            (
                "COFF 8 6\n"
                + CUBE.replace("\n", " 1 0 0 1\n")
                + OFF.partition(CUBE)[2].replace("\n", " .5 .5 1\n")
            ).encode(),
        ),
        ("no keyword.off", OFF.encode() + b"\x1a"),
        ("big-endian.ply", encode_binary_ply(">", QUADS)),
        ("mixed.ply", encode_binary_ply("<", [*QUADS[:5], (1, 5, 7), (1, 7, 3)])),
        ("windows.ply", b"\xef\xbb\xbf" + encode_ascii_ply().replace(b"\n", b"\r\n")),
        ("undeclared colours.ply", re.sub(rb"(\n4 .*)", rb"\1 9 9 9", encode_ascii_ply())),
        ("wrapped.ply", encode_ascii_ply().replace(b"\n4 ", b"\n4\n")),
        ("capitals.stl", BOX.export(file_type="stl_ascii").upper().encode()),
        ("begins with solid.stl", b"solid" + BOX.export(file_type="stl")[5:]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mesh_format_variants_voxelize_identically(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    surface = jaxvox.voxelize(*jaxvox.read_mesh(tmp_path / name), 64)
    assert np.array_equal(surface, jaxvox.voxelize(BOX.vertices, BOX.faces, 64))


def test_invalid_meshes_are_skipped_with_cause(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxvox.meshes.mesh.MAX_TRIANGLES", 50)
    text = BOX.export(file_type="ply", encoding="ascii")
    files = {
        "cloud.ply": (trimesh.PointCloud(BOX.vertices).export(file_type="ply"), "no faces"),
        "truncated binary.stl": (BOX.export(file_type="stl")[:-30], "truncated"),
        "truncated.off": (f"OFF\n{OFF}"[:-20].encode(), "truncated"),
        "truncated text.ply": (text[: text.rindex(b"\n3 ") + 1], "truncated"),
        "ascii.stl": ((2 * BOX.export(file_type="stl_ascii")).encode()[:-300], "truncated"),
        "truncated line.obj": (OBJ[:-5].encode(), "truncated"),
        "before.obj": (OBJ.replace("f 1 2", "f -9 2").encode(), "face indices must be in"),
        "overflow.obj": (OBJ.replace("v 0 0 0", "v 1e308 -1e308 0").encode(), "infinite"),
        "dot.obj": (b"v 1 1 1\nv 1 1 1\nv 1 1 1\nf 1 2 3\n", "no extent"),
        "large.stl": (
            trimesh.creation.icosphere(1).export(file_type="stl"),
            "80 triangles; the limit is 50",
        ),
        "nan.obj": (OBJ.replace("v 0 0 0", "v nan 0 0").encode(), "NaN"),
        "outside.obj": (OBJ.replace("v 0 0 0", "v -9 0 0").encode(), "not within the frame"),
        "comma.obj": (OBJ.replace("v 0 0 0", "v 0,5 0 0").encode(), "decimal comma"),
        "nurbs.obj": (OBJ.encode() + b"surf 0 1 0 1 1 2 3 4\n", "free-form"),
        "more.off": (OFF.replace("8 6", "8 5").encode(), "more faces"),
        "more binary.ply": (encode_binary_ply("<", QUADS) + b"\4\1\0\0", "more data"),
        "more records.stl": (BOX.export(file_type="stl") + b"\1" * 50, "more than the 12"),
        "4d.off": (f"4OFF\n{OFF}".encode(), "4OFF"),
        "out of range.obj": (OBJ.replace("f 1 2", "f 1 99").encode(), "face indices must be in"),
    }
    for name, (content, _) in {**files, "good.obj": (OBJ.encode(), "")}.items():
        (tmp_path / name).write_bytes(content)
    report = jaxvox.precompute(
        tmp_path, tmp_path / "out", recipe=RECIPE, mesh_resolution=64, frame=(-4, -4, -4, 8)
    )
    assert report.names == ["good"]
    assert [
        entry.cause for entry in report.skipped if files[entry.file][1] not in entry.cause
    ] == []


def test_file_over_size_limit_is_rejected_before_parsing(tmp_path):
    with (tmp_path / "a.stl").open("wb") as file:
        file.truncate(MESHES[".stl"].max_bytes + 1)
    with pytest.raises(jaxvox.ReadError, match="the limit for its format"):
        jaxvox.read_mesh(tmp_path / "a.stl")


@pytest.mark.parametrize(
    ("names", "area", "volume", "max_corner"),
    [
        ("concave_u.obj concave_u.ply concave_u.off", 30, 7, (3, 3, 1)),
        ("concave_frame.obj", 32, 28 / 3, (3, 3, 1)),  # Its inner faces have reversed winding.
        ("hexprism.off", 6 + 3 * 3**0.5, 1.5 * 3**0.5, (1, 0.75**0.5, 1)),
        ("mixed_binary.ply binary_trailing_newline.ply latin1_comment.ply", 22, 6, (1, 2, 3)),
        ("blank_line.ply tristrips.ply name_vertex.stl", 22, 6, (1, 2, 3)),
        ("box_embedded.gltf triangle_fans.glb draco_one_box.glb", 22, 6, (1, 2, 3)),
        ("draco_two_boxes.glb", 44, 12, (3, 3, 4)),
        ("skinned_beside_rigid.glb quantized_two_boxes.glb", 44, 12, (3, 2, 3)),
        ("mesh_under_camera.glb gpu_instancing.glb", 44, 12, (3, 2, 3)),
        ("sparse_positions.glb morph_default_weight.glb", 40, 12, (1, 2, 6)),
        ("cr.off cr.ply cr.stl", 49.5, 20.25, (1.5, 3, 4.5)),
    ],
)
def test_regression_files_have_expected_area_volume_and_bounds(names, area, volume, max_corner):
    for name in names.split():
        vertices, faces = jaxvox.read_mesh(DATA / "misread" / name)
        actual = compute_area_and_volume(vertices, faces)
        assert np.allclose(actual, (area, volume), rtol=1e-3), name
        assert np.allclose(vertices[faces].max((0, 1)), max_corner, atol=1e-3), name


def test_utf16_file_is_rejected_with_encoding_error():
    with pytest.raises(jaxvox.ReadError, match="UTF-16"):
        jaxvox.read_mesh(DATA / "misread/utf16.obj")


def parse_reference_polygons(suffix, content):
    """Naively parse a corrupted box file into a list of (N, 3) polygon vertex arrays."""
    if suffix == "stl" and b"endloop" not in content:
        (count,) = struct.unpack_from("<I", content, 80)
        return [
            np.reshape(struct.unpack_from("<9f", content, 96 + 50 * i), (3, 3))
            for i in range(count)
        ]
    if b"binary" in content[:40]:
        body = (
            content.partition(b"end_header")[2]
            .lstrip(b" \t")
            .removeprefix(b"\r")
            .removeprefix(b"\n")
        )
        vertices, offset, faces = (
            np.array([struct.unpack_from("<ffd", body, 16 * i) for i in range(8)]),
            128,
            [],
        )
        while body[offset:].strip(b" \t\r\n\0\x1a"):
            faces.append(struct.unpack_from(f"<{body[offset]}i", body, offset + 1))
            offset += 1 + 4 * body[offset]
        return [vertices[list(face)] for face in faces]
    text = content.rstrip(b"\0\x1a").replace(b"\\\n", b" ")
    if suffix == "stl":
        loops = [
            re.findall(rb"vertex(\s+\S+\s+\S+\s+\S+)", loop)
            for loop in text.lower().split(b"endloop")[:-1]
        ]
        return [np.array([row.split() for row in loop], float) for loop in loops]
    rows = [row for line in text.splitlines() if (row := line.partition(b"#")[0].split())]
    if suffix == "obj":
        vertices = np.array([row[1:4] for row in rows if row[0] == b"v"], float)
        faces = [
            [int(token.partition(b"/")[0]) for token in row[1:] if token[:1] != b"/"]
            for row in rows
            if row[0] == b"f"
        ]
        return [vertices[[i - (i > 0) for i in face]] for face in faces]
    first = rows.index([b"end_header"]) + 1 if suffix == "ply" else 1
    tokens = [token for row in rows[first:] for token in row]
    is_wrapped = len(rows) != first + 14  # Rows need not be lines.
    if suffix == "off":
        is_wrapped |= min(map(len, rows[1:]), default=0) < 3
        is_wrapped &= len(rows[0] + tokens) in (56, 57)  # The edge count is optional.
        tokens = (rows[0] + tokens)[-54:]
    if is_wrapped:
        rows[first:] = [
            tokens[offset : offset + (3 if offset < 24 else 5)]
            for offset in (*range(0, 24, 3), *range(24, 54, 5))
        ]
    vertices = np.array([row[:3] for row in rows[first : first + 8]], float)
    faces = [
        [int(float(token)) for token in row[1 : 1 + int(float(row[0]))]]
        for row in rows[first + 8 : first + 14]
    ]
    return [vertices[face] for face in faces]


@pytest.mark.parametrize(
    ("suffix", "original"),
    [
        ("obj", OBJ.encode()),
        ("off", OFF.encode()),
        ("ply", encode_ascii_ply()),
        ("ply", encode_binary_ply("<", [*QUADS[:5], (1, 5, 7), (1, 7, 3)])),
        ("stl", BOX.export(file_type="stl")),
        ("stl", BOX.export(file_type="stl_ascii").encode()),
    ],
    ids=["obj", "off", "text ply", "binary ply", "binary stl", "text stl"],
)
def test_fuzzed_mesh_is_parsed_correctly_or_rejected(tmp_path, suffix, original):
    path = tmp_path / f"a.{suffix}"

    def to_vertex_set(triangles):
        return {tuple(np.float32(point).tolist()) for corners in triangles for point in corners}

    @settings(max_examples=400)
    @given(
        draw_corruptions(original)
        | draw_corruptions(original, st.text("0123456789-. \n", max_size=2).map(str.encode))
    )
    def check_content(content):
        path.write_bytes(content)
        try:
            vertices, faces = jaxvox.read_mesh(path)
        except jaxvox.ReadError as error:
            assert "follow its format" not in str(error)  # noqa: PT017 - not the generic message
            return
        if (np.abs(vertices) < 1e30).all() and not np.isclose(
            compute_area_and_volume(vertices, faces)[0], 22
        ):
            polygons = [
                polygon for polygon in parse_reference_polygons(suffix, content) if len(polygon) > 2
            ]
            # Ear clipping drops degenerate vertices and triangles.
            assert to_vertex_set(vertices[faces]) <= to_vertex_set(polygons)
            assert len(polygons) <= len(faces) <= sum(len(polygon) - 2 for polygon in polygons)

    check_content()


def test_obj_relative_indices_resolve_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxvox.formats.text._BLOCK_BYTES", 40)
    triangles = BOX.vertices[BOX.faces]
    part = "v {} {} {}\n" * 3 + "vt 0 0\n" * 6 + "f -3/1/1 -2//1 -1/2\n"
    (tmp_path / "a.obj").write_text(
        "".join(part.format(*triangle.ravel()) for triangle in triangles)
    )
    vertices, faces = jaxvox.read_mesh(tmp_path / "a.obj")
    assert np.array_equal(vertices[faces], triangles)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        (
            "obj",
            "# a\nv 0 0 0\n v 2 0 \\\n\\\n0.5 # b\n\nv 0 1e20 0\nf 1 \\\n2/1 -1\nf 3 2 1\n\0\0",
        ),
        ("off", "OFF\n3 2 0\n0 0 0\n2 0 0.5\n0 1e20 0\n3 0 1 2 0.5 0.5 0.5\n\n3 2 1 0\n"),
        (
            "ply",
            "ply\nformat ascii 1.0\nelement vertex 3\nproperty float x\nproperty float y\n"
            "property float z\nelement face 2\nproperty list uchar int vertex_indices\nend_header\n"
            f"0 0 0\n2 0 0.5 7\n\n0 {10**20} 0\n3 0 1 2\n3 2 1 0\n\x1a",
        ),
    ],
    ids=["obj", "off", "ply"],
)
def test_text_parsing_is_independent_of_block_size(tmp_path, monkeypatch, suffix, text, newline):
    path = tmp_path / f"a.{suffix}"
    path.write_text(text, newline=newline)
    for size in range(1, len(text)):
        monkeypatch.setattr("jaxvox.formats.text._BLOCK_BYTES", size)
        vertices, faces = jaxvox.read_mesh(path)
        assert vertices.tolist() == [[0, 0, 0], [2, 0, 0.5], [0, 1e20, 0]]
        assert faces.tolist() == [[0, 1, 2], [2, 1, 0]]


def test_read_mesh_works_in_atexit_handler(tmp_path):
    (tmp_path / "a.obj").write_text(OBJ)
    script = (
        "import atexit, sys; from jaxvox import read_mesh\n"
        "atexit.register(lambda: print(len(read_mesh(sys.argv[1])[1])))"
    )
    assert run_process([sys.executable, "-c", script, tmp_path / "a.obj"]).split() == ["12"]


def test_obj_backslash_after_name_is_not_line_continuation(tmp_path):
    (tmp_path / "a.obj").write_text(
        "o C:\\parts\\\nv 0 0 0\nv 1 0 \\\n0\nv 0 1 0\nv 9 9 9\nf 1 2 3"
    )
    vertices, faces = jaxvox.read_mesh(tmp_path / "a.obj")
    assert vertices[faces].tolist() == [[[0, 0, 0], [1, 0, 0], [0, 1, 0]]]


def test_msvc_infinity_is_not_parsed_as_comment(tmp_path):
    (tmp_path / "a.obj").write_text("v 0 0 0\nv 1 0 0\nv 0 1 1.#INF00\nf 1 2 3")
    with pytest.raises(ValueError, match=r"finite|NaN"):
        jaxvox.voxelize(*jaxvox.read_mesh(tmp_path / "a.obj"), 8)


def test_ascii_ply_keeps_float64_precision_and_ignores_nan_normals(tmp_path):
    properties = "".join(f"property float {name}\n" for name in ("x", "y", "z", "nx"))
    (tmp_path / "a.ply").write_text(
        f"ply\nformat ascii 1.0\nelement vertex 3\n{properties}element face 1\n"
        "property list uchar int vertex_indices\nend_header\n"
        "0 4500000.1 0 -1.#IND\n1 4500000.2 0 0\n0 4500000.3 1 0\n3 0 1 2\n"
    )
    vertices, _ = jaxvox.read_mesh(tmp_path / "a.ply")
    assert vertices[:, 1].tolist() == [4500000.1, 4500000.2, 4500000.3]
