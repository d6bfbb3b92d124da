"""Geomview's OFF: a keyword, three counts, the vertices, then the faces, as text or binary."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxvox.errors import ReadError
from jaxvox.formats import text
from jaxvox.formats.content import Content
from jaxvox.formats.faceless import create_point_cloud_error
from jaxvox.meshes.mesh import EMPTY_MESH, Mesh, check_triangle_count, check_vertex_count
from jaxvox.meshes.polygons import concatenate_ranges, triangulate_polygons

type Offsets = NDArray[np.int64]

# The keyword is optional, and many files of ModelNet lack the newline after it.
_TEXT_HEADER = re.compile(
    rb"\s*+(?:([STCN]*)OFF)?\s*+(\d{1,18})\s+(\d{1,18})( +\d+)?(?=\s|$)", re.IGNORECASE
)
_BINARY_HEADER = re.compile(rb"(?:\s|#[^\r\n]*)*+([STCN]*)OFF[ \t]+BINARY[ \t\r]*(?:#.*)?\n")
_UNSUPPORTED_VARIANT = re.compile(rb"\s*([STCN]*[4n]+OFF)")
_MAX_COLOUR_WIDTH = 4


class _Header(NamedTuple):
    prefix: bytes  # The letters before "OFF", which declare the attributes of each vertex.
    vertex_count: int
    face_count: int
    has_edge_count: bool  # If False, the edge count is omitted or is on a later line.

    def compute_vertex_width(self, colour_width: int) -> int:
        widths = {b"N": 3, b"C": colour_width, b"ST": 2}
        return 3 + sum(width for letters, width in widths.items() if letters in self.prefix)

    def check_counts(self) -> None:
        if not self.vertex_count:
            raise ReadError(f"the header declares {self.face_count:,} faces, but no vertices")
        check_vertex_count(self.vertex_count)
        check_triangle_count(self.face_count)

    def create_truncation_error(self, alternative: str = "") -> ReadError:
        return ReadError(
            f"the file is truncated{alternative}: the header declares "
            f"{self.vertex_count:,} vertices and {self.face_count:,} faces"
        )

    def create_face_count_error(self) -> ReadError:
        return ReadError(f"the file has more faces than the {self.face_count:,} in its header")


class _Polygons(NamedTuple):
    vertices: NDArray[Any]
    corners: Offsets
    sizes: Offsets


def read_off(content: Content) -> Mesh:
    if binary := _BINARY_HEADER.match(content.data):
        return _read_binary(binary[1], memoryview(content.data)[binary.end() :])
    data = text.normalize_lines(content.data.rstrip(text.PADDING))
    if variant := _UNSUPPORTED_VARIANT.match(data):
        raise ReadError(f"only 3D OFF is supported, got {variant[1].decode()}")
    if not (match := _TEXT_HEADER.match(data)):
        raise ReadError("not an OFF file: expected 'OFF' and the vertex and face counts")
    header = _Header((match[1] or b"").upper(), int(match[2]), int(match[3]), bool(match[4]))
    if not header.vertex_count and not header.face_count:
        return EMPTY_MESH
    return triangulate_polygons(*_parse_text(header, data[match.end() :]))


def _parse_text(header: _Header, body: bytes) -> _Polygons:
    """Parse by lines. If the lines are irregular, accept only a unique consistent layout."""
    token_offsets, line_starts = text.index_tokens(body)
    line_widths = np.diff(line_starts)
    if not header.face_count:
        if line_starts[-1] < 3 * header.vertex_count:
            raise header.create_truncation_error()
        if line_widths[header.vertex_count :].max(initial=0) > 3 and line_widths[0] == 3:
            raise header.create_face_count_error()
        raise create_point_cloud_error(header.vertex_count)
    header.check_counts()

    try:
        polygons = _parse_lines(header, body, token_offsets, line_starts)
    except ReadError:
        if not (layouts := list(_iterate_free_layouts(header, body, line_starts))):
            raise
    else:
        has_unread_lines = len(line_widths) > header.vertex_count + header.face_count
        is_uniform = not np.ptp(line_widths[: header.vertex_count])
        if is_uniform and not has_unread_lines and polygons.sizes.min() >= 3:
            return polygons
        layouts = list(_iterate_free_layouts(header, body, line_starts))
        if not layouts or not has_unread_lines:
            layouts.append(polygons)
    for layout in layouts[1:]:
        if not all(np.array_equal(*pair, True) for pair in zip(layout, layouts[0], strict=True)):
            raise ReadError(
                "the layout is ambiguous: the mesh depends on which numbers are colours or the "
                "edge count. Write the three counts on one line, then one vertex or face per line."
            )
    return layouts[0]


def _parse_lines(
    header: _Header, body: bytes, token_offsets: Offsets, line_starts: Offsets
) -> _Polygons:
    """Parse one vertex or face per line, ignoring the values that follow it on that line."""
    _, vertex_count, face_count, _ = header
    if len(line_starts) <= vertex_count + face_count:
        raise header.create_truncation_error(", or has undeclared values on irregular lines")
    if b"\n" not in body[: token_offsets[0]]:
        raise ReadError("values follow the counts on their line, and do not match those counts")
    line_starts = line_starts[vertex_count : vertex_count + face_count + 1]
    start, end = token_offsets[line_starts[[0, -1]]]
    if re.match(rb"\d+ +\d+ +\d+ +\d", body[end:]):
        raise header.create_face_count_error()

    vertices = text.parse_numbers(body[:start], "a vertex", range(3))
    values = _parse_blocks(body[start:end], "a face")
    line_starts = line_starts - line_starts[0]
    sizes = text.validate_integers(values[line_starts[:-1]])
    if ((sizes < 1) | (sizes >= np.diff(line_starts))).any():
        raise ReadError("a face is truncated, or its vertex count does not match its indices")
    corners = text.validate_integers(values[concatenate_ranges(line_starts[:-1] + 1, sizes)])
    return _Polygons(vertices, corners, sizes)


def _parse_blocks(data: bytes, location: str) -> NDArray[Any]:
    parts = text.map_text_blocks(lambda block: text.parse_numbers(block, location), data)
    return np.concatenate(parts)


def _iterate_free_layouts(
    header: _Header, body: bytes, line_starts: Offsets
) -> Iterator[_Polygons]:
    """Yield each interpretation with arbitrary line breaks that consumes exactly all numbers."""
    if line_starts[-1] < 3 * header.vertex_count + 4 * header.face_count:
        return
    try:
        values = _parse_blocks(body, "a line")
    except ReadError:  # The caller reports the result of `_parse_lines`.
        return
    # The format specifies RGBA for vertices, but RGB is common.
    widths = {header.compute_vertex_width(colour_width) for colour_width in (3, 4)}
    for first, width in itertools.product((0,) if header.has_edge_count else (0, 1), widths):
        start = first + width * header.vertex_count
        if start >= len(values):
            continue
        line = line_starts.searchsorted(start, "right") - 1
        line_start, line_end = line_starts[line : line + 2]
        if line_start < start and values[line_start] == line_end - line_start - 1 >= 3:
            continue  # The vertices end inside a line that is one face, so values are missing.
        vertices = values[first:start].reshape(-1, width)[:, :3]
        for has_colours in (False, True) if line_start == start else (False,):
            with contextlib.suppress(ReadError):
                starts = _locate_text_faces(header, values, start, line_starts, has_colours)
                sizes = text.validate_integers(values[starts])
                corners = text.validate_integers(values[concatenate_ranges(starts + 1, sizes)])
                yield _Polygons(vertices, corners, sizes)


def _locate_text_faces(
    header: _Header, values: NDArray[Any], start: int, line_starts: Offsets, has_colours: bool
) -> Offsets:
    """Return each face's offset. If `has_colours`, a colour fills the rest of its last line."""

    def find_face_end(offset: int) -> int:
        if not 3 <= (size := values.item(offset)) < len(values) - offset:
            raise ReadError(f"a face has an invalid vertex count: {size}")
        end = offset + 1 + int(size)
        line_end: int = line_starts.item(line_starts.searchsorted(end)) if has_colours else end
        if line_end - end > _MAX_COLOUR_WIDTH:
            raise ReadError(f"a face has {line_end - end} colour components")
        return line_end

    offsets = _scan_faces(header, find_face_end, start, len(values))
    if offsets[-1] < len(values):
        raise header.create_face_count_error()
    return offsets[:-1]


def _scan_faces(
    header: _Header, find_face_end: Callable[[int], int], start: int, value_count: int
) -> Offsets:
    """Return the start offset of each face, followed by the end offset of the last one."""
    offsets = np.full(header.face_count + 1, offset := start)
    for index in range(1, len(offsets)):
        if offset >= value_count or (offset := find_face_end(offset)) > value_count:
            raise header.create_truncation_error()
        offsets[index] = offset
    return offsets


def _read_binary(prefix: bytes, body: memoryview) -> Mesh:
    """Read big-endian 32-bit words. A face is its size, indices, colour width and colour."""
    words = np.frombuffer(body, ">u4", len(body) // 4)
    if len(words) < 3:
        raise ReadError("the file is truncated: it ends before the vertex, face and edge counts")
    header = _Header(prefix, words.item(0), words.item(1), has_edge_count=True)
    width = header.compute_vertex_width(_MAX_COLOUR_WIDTH)
    start = 3 + width * header.vertex_count
    if start + 3 * header.face_count > len(words):
        raise header.create_truncation_error(", or is not big-endian")

    def find_face_end(offset: int) -> int:
        if (end := offset + 1 + words.item(offset)) >= len(words):
            raise header.create_truncation_error()
        if (colour_width := words.item(end)) > _MAX_COLOUR_WIDTH:
            raise ReadError(f"corrupt face: expected 0 to 4 colour components, got {colour_width}")
        return int(end + 1 + colour_width)

    offsets = np.array([start])
    if header.face_count:
        header.check_counts()
        # Most files have fixed-size faces. Otherwise the faces must be scanned sequentially.
        offsets = start + (find_face_end(start) - start) * np.arange(header.face_count + 1)
        columns = (offsets[:-1] + column for column in (0, 1 + words.item(start)))
        if offsets[-1] > len(words) or any(np.ptp(words[column]) for column in columns):
            offsets = _scan_faces(header, find_face_end, start, len(words))
    if bytes(body[4 * offsets[-1] :]).strip(text.PADDING):
        raise header.create_face_count_error()
    if header.vertex_count and not header.face_count:
        raise create_point_cloud_error(header.vertex_count)

    if not (sizes := words[offsets[:-1]].astype(np.int64)).all():
        raise ReadError("corrupt face: its vertex count is 0")
    with np.errstate(invalid="ignore"):  # NaN is rejected later.
        vertices = words[3:start].view(">f4").reshape(-1, width)[:, :3].astype(np.float64)
    return triangulate_polygons(vertices, words[concatenate_ranges(offsets[:-1] + 1, sizes)], sizes)
