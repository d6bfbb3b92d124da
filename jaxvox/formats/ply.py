"""PLY: a header that declares elements (tables), then their rows in ASCII or binary."""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxvox.errors import ReadError
from jaxvox.formats import text
from jaxvox.formats.content import Content
from jaxvox.formats.faceless import create_point_cloud_error, create_wireframe_error
from jaxvox.meshes.mesh import EMPTY_MESH, Mesh, check_triangle_count, check_vertex_count
from jaxvox.meshes.polygons import concatenate_ranges, triangulate_polygons, triangulate_strips

type Offsets = NDArray[np.int64]

_END_OF_HEADER = re.compile(rb"[\r\n][ \t]*end_header[ \t]*(\r\n|\r|\n)")
_BYTE_ORDERS = {"ascii": None, "binary_little_endian": "<", "binary_big_endian": ">"}
_DTYPES = {
    **{"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"},
    **{"float": "f4", "double": "f8", "float16": "f2", "float32": "f4", "float64": "f8"},
    **{f"{u}int{bits}": f"{u or 'i'}{bits // 8}" for u in ("", "u") for bits in (8, 16, 32, 64)},
}
_INDEX_PROPERTIES = ("vertex_indices", "vertex_index")
_TRUNCATED = "the file is truncated: it has less data than its header declares"


class _Property(NamedTuple):
    name: str
    dtype: str
    length_dtype: str | None  # None unless the property is a list.


type Column = tuple[_Property, Offsets]
type Tables = dict[str, dict[str, Column]]


class _Element(NamedTuple):
    row_count: int
    properties: list[_Property]


class _Body:
    """The data after the header. Offsets count numbers in ASCII files, and bytes in binary ones."""

    def __init__(self, data: bytes, byte_order: str | None) -> None:
        self._data, self._byte_order = data, byte_order
        self.widths = {dtype: int(dtype[1]) if byte_order else 1 for dtype in _DTYPES.values()}
        self.size, self.line_starts = len(data), np.zeros(0, np.int64)
        if not byte_order:
            values, counts = zip(*text.map_text_blocks(_parse_lines, data), strict=True)
            self._numbers = np.concatenate(values, dtype=float)
            self.size = len(self._numbers)
            self.line_starts = np.concatenate([[0], *counts]).cumsum()

    def view_values(self, dtype: str) -> NDArray[Any]:
        """Return a view whose element `i` is the value of `dtype` that starts at offset `i`."""
        if not self._byte_order:
            return self._numbers
        count = max(0, self.size - self.widths[dtype] + 1)
        return np.ndarray(count, f"{self._byte_order}{dtype}", self._data, strides=(1,))

    def has_data_after(self, end: int) -> bool:
        return bool(self._data[end:].strip(text.PADDING)) if self._byte_order else end < self.size


def _parse_lines(data: bytes) -> tuple[NDArray[Any], Offsets]:
    """Return all numbers in `data`, and their count on each non-blank line."""
    return text.parse_numbers(data, "a row"), np.diff(text.index_tokens(data)[1])


def read_ply(content: Content) -> Mesh:
    elements, body = _parse_header(text.strip_bom(content.data))
    counts = {name: element.row_count for name, element in elements.items()}
    if not counts.get("face") and not counts.get("tristrips"):
        if _compute_min_size(elements, body) > body.size:
            raise ReadError(_TRUNCATED)
        if not counts.get("vertex"):
            return EMPTY_MESH
        if counts.get("edge"):
            raise create_wireframe_error()
        raise create_point_cloud_error(counts["vertex"])
    check_triangle_count(counts.get("face", 0))
    check_vertex_count(max(counts.values()))

    tables = _locate_by_lines(elements, body) or _locate_by_sizes(elements, body)

    def get_column(element: str, *names: str) -> Column:
        if not (found := [name for name in names if name in tables.get(element, ())]):
            raise ReadError(f"the header declares no `{names[0]}` for `{element}`")
        return tables[element][found[0]]

    def read_indices(element: str) -> tuple[Offsets, Offsets]:
        (_, dtype, length_dtype), offsets = get_column(element, *_INDEX_PROPERTIES)
        if not length_dtype:
            raise ReadError(f"the header does not declare the indices of `{element}` as a list")
        sizes = text.validate_integers(body.view_values(length_dtype)[offsets])
        check_triangle_count(int(sizes.sum()) - 2 * len(sizes))
        items = concatenate_ranges(offsets + body.widths[length_dtype], sizes, body.widths[dtype])
        return text.validate_integers(body.view_values(dtype)[items]), sizes

    columns = [get_column("vertex", axis) for axis in "xyz"]
    coordinates = [body.view_values(property.dtype)[offsets] for property, offsets in columns]
    with np.errstate(all="ignore"):  # Non-finite values are rejected later.
        vertices, faces = np.stack(coordinates, 1, dtype=np.float64), []
    if counts.get("face"):
        faces.append(triangulate_polygons(vertices, *read_indices("face")).faces)
    if counts.get("tristrips"):
        strips, sizes = read_indices("tristrips")
        faces.append(triangulate_strips(vertices, np.insert(strips, np.cumsum(sizes), -1)))
    return Mesh(vertices, np.concatenate(faces))


def _parse_header(data: bytes) -> tuple[dict[str, _Element], _Body]:
    if not data[:256].lstrip().lower().startswith(b"ply"):
        raise ReadError("not a PLY file: the first line must be 'ply'")
    if not (end := _END_OF_HEADER.search(data)):
        raise ReadError("the header has no 'end_header' line: the file is truncated or corrupt")
    elements: dict[str, _Element] = {}
    properties: list[_Property] = []
    encoding = None
    for line in data[: end.start()].splitlines():
        match line.decode("latin-1").split():
            case ["format", name, *_] if name in _BYTE_ORDERS:
                encoding = name
            case ["element", name, count] if count.isdecimal() and name not in elements:
                elements[name] = _Element(int(count), properties := [])
            case ["property", "list", length, dtype, name] if {length, dtype} <= _DTYPES.keys():
                properties.append(_Property(name, _DTYPES[dtype], _DTYPES[length]))
            case ["property", dtype, name] if dtype in _DTYPES:
                properties.append(_Property(name, _DTYPES[dtype], None))
            case ["format" | "element" | "property", *_] as tokens:
                raise ReadError(f"the header has an invalid line: {' '.join(tokens)!r}")
    if not encoding:
        raise ReadError("the header has no 'format' line")
    return elements, _Body(data[end.end() :], _BYTE_ORDERS[encoding])


def _compute_min_size(elements: dict[str, _Element], body: _Body) -> int:
    """Return the size that `body` must have if every list is empty."""
    return sum(
        element.row_count * body.widths[property.length_dtype or property.dtype]
        for element in elements.values()
        for property in element.properties
    )


def _locate_by_lines(elements: dict[str, _Element], body: _Body) -> Tables | None:
    """Locate the columns if each row is one line, to which writers may add undeclared values."""
    if len(body.line_starts) - 1 != sum(element.row_count for element in elements.values()):
        return None
    tables, lines = {}, body.line_starts
    for name, element in elements.items():
        starts, lines = lines[: element.row_count + 1], lines[element.row_count :]
        tables[name], ends = _locate_columns(element, body, starts[:-1])
        if (ends > starts[1:]).any():
            raise ReadError(f"a row of `{name}` is truncated: it lacks declared values")
    return tables


def _locate_by_sizes(elements: dict[str, _Element], body: _Body) -> Tables:
    """Locate the columns if each row starts where the declared values of the previous one end."""
    tables, offset = {}, 0
    for name, element in elements.items():
        if not element.row_count or not element.properties:
            continue
        if offset + element.row_count * len(element.properties) > body.size:
            raise ReadError(_TRUNCATED)
        # Most files have fixed-size rows. Otherwise the rows must be scanned sequentially.
        row_size = _scan_rows(element, body, offset, 1)[1] - offset
        starts = offset + row_size * np.arange(element.row_count + 1)
        tables[name], ends = _locate_columns(element, body, starts[:-1])
        if starts[-1] > body.size or (ends != starts[1:]).any():
            starts = _scan_rows(element, body, offset, element.row_count)
            tables[name], ends = _locate_columns(element, body, starts[:-1])
        offset = int(ends[-1])
    if body.has_data_after(offset):
        raise ReadError("the file has more data than its header declares")
    return tables


def _locate_columns(
    element: _Element, body: _Body, offsets: Offsets
) -> tuple[dict[str, Column], Offsets]:
    """For the rows at `offsets`, return the position and index columns, and the end offsets."""
    columns = {}
    for property in element.properties:
        name, dtype, length_dtype = property
        if name in ("x", "y", "z", *_INDEX_PROPERTIES):
            columns[name] = property, offsets
        if length_dtype:
            # An invalid length moves the end of its row past the end of the file.
            lengths = body.view_values(length_dtype)
            lengths = lengths[np.minimum(offsets, len(lengths) - 1)]
            is_valid = (lengths >= 0) & (lengths < body.size)
            lengths = np.where(is_valid, lengths, np.int64(body.size)).astype(np.int64)
            offsets = offsets + body.widths[length_dtype] + body.widths[dtype] * lengths
        else:
            offsets = offsets + body.widths[dtype]
    return columns, offsets


def _scan_rows(element: _Element, body: _Body, start: int, count: int) -> Offsets:
    """Return the start offsets of `count` rows, followed by the end offset of the last one."""
    steps = [
        (body.widths[dtype], body.widths[length], body.view_values(length))
        if length
        else (0, body.widths[dtype], None)
        for _, dtype, length in element.properties
    ]
    starts = [offset := start]
    for _ in range(count):
        for item_width, width, lengths in steps:
            if lengths is not None:
                if offset >= len(lengths) or not 0 <= (length := lengths.item(offset)) < body.size:
                    raise ReadError(_TRUNCATED)
                offset += item_width * int(length)
            offset += width
        starts.append(offset)
    if offset > body.size:
        raise ReadError(_TRUNCATED)
    return np.array(starts)
