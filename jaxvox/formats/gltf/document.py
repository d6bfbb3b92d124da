"""A glTF file's JSON, and the arrays in its buffers."""

import base64
import functools
import json
import re
import struct
from typing import Any
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from jaxvox.errors import ReadError, import_extra
from jaxvox.formats.content import Content
from jaxvox.meshes.mesh import check_vertex_count

type Json = dict[str, Any]
type Values = NDArray[Any]

MESHOPT_EXTENSIONS = ("EXT_meshopt_compression", "KHR_meshopt_compression")
MAX_DECOMPRESSED_BYTES = 2**29  # The total over a file's buffer views.
_COMPONENT_DTYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_WIDTHS = {"SCALAR": 1, "VEC3": 3, "VEC4": 4, "MAT4": 16}
_TRUNCATED = "the file is truncated or corrupt: its data is shorter than declared"


def list_linked_files(data: bytes) -> list[str]:
    """List the external buffer files. Images and meshopt fallback buffers are never opened."""
    buffers = _parse_container(data)[0].get("buffers", ())
    uris = (
        item.get("uri", "data:")
        for item in buffers
        if not _get_meshopt_extension(item).get("fallback")
    )
    return [_to_file_name(uri) for uri in uris if not uri.startswith("data:")]


def _get_meshopt_extension(item: Json) -> Json:
    """Return the meshopt extension object of a buffer or a buffer view, or an empty one."""
    extensions = item.get("extensions", {})
    return next((extensions[name] for name in MESHOPT_EXTENSIONS if name in extensions), {})


def _to_file_name(uri: str) -> str:
    if re.match(r"[A-Za-z][\w+.-]*:", uri):
        raise ReadError(f"the model references {uri[:80]!r}, which is outside its directory")
    return unquote(uri).replace("\\", "/")


def _parse_container(data: bytes) -> tuple[Json, memoryview]:
    """Return the JSON, and the binary chunk that follows it in a .glb file."""
    text, binary = data, memoryview(b"")
    if data.startswith(b"glTF"):
        version, size, text_size = struct.unpack_from("<3I", data, 4)
        if version != 2:
            raise ReadError(f"only glTF 2.0 is supported, got glTF {version}")
        if size > len(data):
            raise ReadError(_TRUNCATED)
        if data[size:].strip(b"\0 \r\n"):
            raise ReadError(f"corrupt file: the header declares {size:,} bytes, got {len(data):,}")
        text, binary = data[20 : 20 + text_size].rstrip(b"\0"), memoryview(data)[28 + text_size :]
    try:
        tree: Json = json.loads(text)
    except ValueError as error:
        raise ReadError("invalid JSON: the file is truncated, or is not glTF") from error
    if not (version := str(tree.get("asset", {}).get("version", "1"))).startswith("2"):
        raise ReadError(f"only glTF 2.0 is supported, got glTF {version}")
    return tree, binary


class Document:
    def __init__(self, content: Content) -> None:
        self.tree, self._binary = _parse_container(content.data)
        self._linked = content.linked
        self._get_buffer = functools.cache(self._load_buffer)
        self._decompressed_views: dict[int, memoryview] = {}
        self._decompressed_bytes = 0

    def get_item(self, collection: str, index: int) -> Json:
        items: list[Json] = self.tree.get(collection, [])
        if index not in range(len(items)):
            raise ReadError(f"{collection}[{index}] is out of range for {len(items)} items")
        return items[index]

    def get_count(self, accessor: int) -> int:
        count: int = self.get_item("accessors", accessor)["count"]
        check_vertex_count(count)
        if count < 0:
            raise ReadError(f"accessors[{accessor}] has a negative count: {count}")
        return count

    def read_accessor(self, index: int, type: str, rows: Values | None = None) -> Values:
        """Return an accessor's (count, width) values, or only the given `rows` of them."""
        accessor, count = self.get_item("accessors", index), self.get_count(index)
        if accessor["type"] != type:
            raise ReadError(f"accessors[{index}] is {accessor['type']}, but must be {type}")
        if rows is not None and len(rows) and rows.max() >= count:
            raise ReadError(f"accessors[{index}] has {count} elements, but needs {rows.max() + 1}")
        component, width = accessor["componentType"], _WIDTHS[type]
        if "bufferView" in accessor:
            values = self._view_rows(accessor, component, count, width)
        elif "sparse" in accessor or rows is not None:
            values = np.broadcast_to(np.zeros((), _COMPONENT_DTYPES[component]), (count, width))
        else:
            raise ReadError(f"accessors[{index}] has no data")
        values = values.copy() if rows is None else values[rows]
        if sparse := accessor.get("sparse"):
            indices, sparse_count = sparse["indices"], sparse["count"]
            sparse_rows = self._view_rows(indices, indices["componentType"], sparse_count, 1)[:, 0]
            rows = np.arange(count) if rows is None else rows
            _, target, source = np.intersect1d(rows, sparse_rows, return_indices=True)
            overrides = self._view_rows(sparse["values"], component, sparse_count, width)
            values[target] = overrides[source]
        return self.normalize_values(index, values)

    def normalize_values(self, index: int, values: Values) -> Values:
        """Scale integer `values` to [-1, 1] or [0, 1] if accessor `index` is `normalized`."""
        accessor = self.get_item("accessors", index)
        if not accessor.get("normalized") or values.dtype.kind == "f":
            return values
        max_value = np.iinfo(_COMPONENT_DTYPES[accessor["componentType"]]).max
        return np.asarray(np.maximum(values / max_value, -1))

    def get_buffer_view(self, index: int) -> memoryview:
        view = self.get_item("bufferViews", index)
        if not (source := _get_meshopt_extension(view)):
            return self._slice_buffer(view)
        if index not in self._decompressed_views:
            self._decompressed_views[index] = self._decompress_view(index, source)
        return self._decompressed_views[index]

    def _decompress_view(self, index: int, source: Json) -> memoryview:
        """Decode buffer view `index`, whose meshopt extension object is `source`."""
        count, stride = source["count"], source["byteStride"]
        size = self.get_item("bufferViews", index)["byteLength"]
        prefix = f"the meshopt data of bufferViews[{index}] is corrupt"
        if count < 1 or stride < 1 or count * stride != size:
            raise ReadError(f"{prefix}: count={count}, byteStride={stride}, byteLength={size}")
        # The decoder allocates its output before it validates its input.
        self._decompressed_bytes += size
        if self._decompressed_bytes > MAX_DECOMPRESSED_BYTES:
            raise ReadError(
                f"the meshopt data decompresses to at least {self._decompressed_bytes:,} bytes; "
                f"the limit is {MAX_DECOMPRESSED_BYTES:,}"
            )
        meshopt, data = import_extra("meshopt", "mesh"), self._slice_buffer(source)
        try:
            values = meshopt.decode_gltf_buffer(
                data, count, stride, source["mode"], source.get("filter")
            )
        except ValueError as error:
            raise ReadError(f"{prefix}: {error}") from error
        return memoryview(values).cast("B")

    def _slice_buffer(self, view: Json) -> memoryview:
        buffer, start = self._get_buffer(view["buffer"]), view.get("byteOffset", 0)
        if not 0 <= start <= start + view["byteLength"] <= len(buffer):
            raise ReadError(_TRUNCATED)
        return buffer[start : start + view["byteLength"]]

    def _view_rows(self, source: Json, component: int, count: int, width: int) -> Values:
        dtype, data = (
            np.dtype(_COMPONENT_DTYPES[component]),
            self.get_buffer_view(source["bufferView"]),
        )
        start, size = source.get("byteOffset", 0), width * dtype.itemsize
        stride = self.get_item("bufferViews", source["bufferView"]).get("byteStride") or size
        if start < 0 or stride < size or start + (count - 1) * stride + size > len(data):
            raise ReadError(_TRUNCATED)
        return np.ndarray((count, width), dtype, data, start, (stride, dtype.itemsize))

    def _load_buffer(self, index: int) -> memoryview:
        if (uri := self.get_item("buffers", index).get("uri")) is None:
            return self._binary if index == 0 else memoryview(b"")
        if uri.startswith("data:"):
            return memoryview(base64.b64decode(unquote(uri.partition(",")[2]), validate=True))
        return memoryview(self._linked[_to_file_name(uri)])
