"""STL: a triangle soup, binary or ASCII."""

import re

import numpy as np

from jaxvox.errors import ReadError
from jaxvox.formats.content import Content
from jaxvox.formats.text import PADDING, normalize_lines, parse_numbers, strip_bom
from jaxvox.meshes.mesh import EMPTY_MESH, Mesh, check_triangle_count
from jaxvox.meshes.polygons import triangulate_polygons

_HEADER_BYTES = 84
_RECORD = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("colour", "<u2")])
# A solid's name may be any text, "vertex" included. It ends with its line or at the next statement.
_SOLID_AND_NAME = re.compile(
    rb"solid(?:(?!facet\s+normal\s+[-+.\d]|outer\s+loop\s+vertex\s|\bend ?solid)[^\r\n])*+"
)


def read_stl(content: Content) -> Mesh:
    """Detect ASCII by size, as binary files may start with "solid" too. Text gives a huge count."""
    data = content.data
    count = int.from_bytes(data[80:_HEADER_BYTES], "little")
    end = _HEADER_BYTES + count * _RECORD.itemsize
    if end > len(data):
        return _read_ascii_stl(strip_bom(data))
    if len(data[end:].strip(PADDING)) >= _RECORD.itemsize:
        raise ReadError(f"the file has more than the {count:,} triangles in its header")
    check_triangle_count(count)
    with np.errstate(invalid="ignore"):  # NaN is rejected later.
        corners = np.frombuffer(data, _RECORD, count, _HEADER_BYTES)["corners"].astype(np.float64)
    return Mesh(corners.reshape(-1, 3), np.arange(3 * count).reshape(-1, 3))


def _read_ascii_stl(data: bytes) -> Mesh:
    text = _SOLID_AND_NAME.sub(b"solid ", data.lower())
    *loops, rest = text.split(b"endloop")
    if not re.search(rb"end ?solid", rest) or b"vertex" in rest or b"normal" in rest:
        raise ReadError("the file is truncated, or is not STL")
    if not loops:
        return EMPTY_MESH
    check_triangle_count(len(loops))
    sizes = np.array([loop.count(b"vertex") for loop in loops])
    corners = re.findall(rb"vertex(\s+\S+\s+\S+\s+\S+)\s+(?=vertex|endloop)", text)
    if len(corners) != sizes.sum() or sizes.min() < 3 or text.count(b"loop") != 2 * len(loops):
        raise ReadError("corrupt facet: a loop must have at least 3 vertices of 3 numbers each")
    vertices = parse_numbers(normalize_lines(b"".join(corners)), "a vertex").reshape(-1, 3)
    return triangulate_polygons(vertices, np.arange(len(vertices)), sizes)
