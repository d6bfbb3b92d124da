"""The vertices and faces of a Wavefront OBJ file. Materials, lines and points are ignored."""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxvox.errors import ReadError
from jaxvox.formats.content import Content
from jaxvox.formats.faceless import create_point_cloud_error, create_wireframe_error
from jaxvox.formats.text import map_text_blocks, parse_numbers, validate_integers
from jaxvox.meshes.mesh import EMPTY_MESH, Mesh, check_triangle_count, check_vertex_count
from jaxvox.meshes.polygons import triangulate_polygons
from jaxvox.runtime.threads import map_in_parallel

type Text = NDArray[np.uint8]


class _Block(NamedTuple):
    """The vertex and face lines in one block of the file."""

    vertices: bytes
    faces: Text
    is_face: NDArray[np.bool_]  # One entry per vertex or face line, in file order.


def read_obj(content: Content) -> Mesh:
    blocks = map_text_blocks(_partition_lines, content.data)
    is_face = np.concatenate([block.is_face for block in blocks])
    check_triangle_count(int(is_face.sum()))
    check_vertex_count(int((~is_face).sum()))
    if not len(is_face):
        return EMPTY_MESH
    if is_face.all():
        raise ReadError(f"the file has {len(is_face):,} faces, but no vertices")
    if not is_face.any():
        raise _diagnose_missing_faces(content.data, blocks, len(is_face))

    vertex_texts = (block.vertices for block in blocks if block.vertices)
    vertex_parts = (parse_numbers(text, "a vertex", range(1, 4)) for text in vertex_texts)
    face_parts = (_parse_vertex_indices(block.faces) for block in blocks)
    # Parsing floats holds the GIL and parsing integers does not, so the two run in parallel.
    vertices, corners = map_in_parallel(
        lambda parts: np.concatenate(list(parts)), [vertex_parts, face_parts]
    )
    del blocks
    face_starts = np.flatnonzero(corners == 0)
    if len(face_starts) != is_face.sum():
        raise ReadError("a face has vertex index 0, but OBJ indices start at 1")
    sizes, corners = np.diff(face_starts, append=len(corners)) - 1, corners[corners != 0]
    if sizes[-1] < 3 and not content.data.endswith((b"\n", b"\r")):
        raise ReadError("the file is truncated in the middle of a face")
    if (corners < 0).any():
        vertices_before = np.repeat(np.cumsum(~is_face)[is_face], sizes)
        corners = np.where(corners < 0, corners + vertices_before + 1, corners)
    return triangulate_polygons(vertices, corners - 1, sizes)


def _diagnose_missing_faces(data: bytes, blocks: list[_Block], vertex_count: int) -> ReadError:
    """OBJ declares no counts, so only a line or point statement shows that no face was lost."""
    last_vertices = next(block.vertices for block in reversed(blocks) if block.vertices)
    if len(last_vertices.rpartition(b"\nv ")[2].split()) < 3:
        return ReadError("the file is truncated in the middle of a vertex")
    keywords = set(re.findall(rb"[\r\n][ \t]*+([lp])[ \t]", data))
    if b"l" in keywords:
        return create_wireframe_error()
    return create_point_cloud_error(vertex_count, may_be_truncated=not keywords)


def _partition_lines(lines: bytes) -> _Block:
    text, bounds = _normalize_statements(lines)
    starts = bounds[:-1] + 1
    keywords = np.where(text[starts + 1] == ord(" "), text[starts], 0)
    is_vertex, is_face = keywords == ord("v"), keywords == ord("f")
    # Indices start at 1, so replacing the keyword by 0 marks the start of each polygon.
    text[starts[is_face]] = ord("0")

    def select_lines(line_mask: NDArray[np.bool_]) -> Text:
        return text[np.repeat(line_mask, np.diff(bounds))] if line_mask.any() else text[:0].copy()

    vertices, faces = select_lines(is_vertex).tobytes(), select_lines(is_face)
    return _Block(vertices, faces, is_face[is_vertex | is_face])


def _normalize_statements(block: bytes) -> tuple[Text, NDArray[np.intp]]:
    """Join continued lines and dedent. Also return the offsets of the newlines and the end."""
    lines = bytearray().join([b"\n", block, b"  "])
    if b"\\" in lines and b"\\\n" in lines:
        # A backslash that ends a name, such as a Windows path, is not a line continuation.
        without_names = re.sub(rb"\n *(o|g|usemtl|mtllib) .*", b"", lines)
        lines = bytearray(without_names.replace(b"\\\n", b" "))
    text, newlines = _find_newlines(lines)
    if (text[newlines + 1] == ord(" ")).any():
        text, newlines = _find_newlines(lines := bytearray(re.sub(rb"\n  *(?=\S)", b"\n", lines)))
    if (text[newlines + 2] == ord("u")).any() and b"\nsurf " in lines:
        raise ReadError("free-form surfaces (`surf`) are unsupported. Export them as polygons.")
    return text, np.append(newlines, len(text))


def _find_newlines(lines: bytearray) -> tuple[Text, NDArray[np.intp]]:
    text = np.frombuffer(lines, np.uint8)
    return text, np.flatnonzero(text[:-2] == ord("\n"))


def _parse_vertex_indices(faces: Text) -> NDArray[np.int64]:
    """Parse the indices in `faces`, dropping texture and normal indices, which follow a slash."""
    if (is_slash := faces == ord("/")).any():
        separators = np.flatnonzero(is_slash | (faces <= ord(" ")))
        faces = faces[np.repeat(~is_slash[separators], np.diff(separators, append=len(faces)))]
    if (text := faces.tobytes()).translate(None, b"0123456789+- \n\v\f"):
        raise ReadError("a face is truncated or has a non-integer index")
    return validate_integers(parse_numbers(text, "a face"))
