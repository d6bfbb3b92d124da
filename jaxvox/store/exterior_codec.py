"""The bytes of a stored `ExteriorMesh`.

They are one zlib stream of: the vertex and face counts (int32), the vertices (float32, by axis),
the differences of consecutive face indices (int32), the flags, and the words of the interior grid.
Vertices and faces are stored by byte plane, which compresses better. A voxel file has no bytes.
"""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxvox.fields.exterior import ExteriorMesh
from jaxvox.grids.voxels import PackedVoxels


def encode_exterior(mesh: ExteriorMesh | None) -> NDArray[np.uint8]:
    if mesh is None:
        return np.zeros(0, np.uint8)
    counts = np.array([len(mesh.vertices), len(mesh.faces)], "<i4")
    steps = np.diff(mesh.faces.ravel(), prepend=0)
    planes = [_to_byte_planes(mesh.vertices.T.astype("<f4")), _to_byte_planes(steps.astype("<i4"))]
    arrays = counts, *planes, mesh.flags, np.asarray(mesh.interior.words, "<u4")
    return np.frombuffer(zlib.compress(b"".join(array.tobytes() for array in arrays), 1), np.uint8)


def decode_exterior(blob: NDArray[np.uint8], grid: PackedVoxels) -> ExteriorMesh | None:
    """Decode `blob`, given the shape's stored solid `grid`."""
    if not len(blob):
        return None
    data = np.frombuffer(zlib.decompress(blob.data), np.uint8)
    vertex_count, face_count = data[:8].view("<i4").tolist()
    bounds = np.cumsum([12 * vertex_count, 12 * face_count, face_count])
    vertices, steps, flags, words = np.split(data[8:], bounds)
    return ExteriorMesh(
        np.ascontiguousarray(_from_byte_planes(vertices, "<f4").reshape(3, -1).T),
        _from_byte_planes(steps, "<i4").cumsum(dtype=np.int32).reshape(-1, 3),
        flags,
        grid,
        PackedVoxels(words.copy().view("<u4").reshape(grid.words.shape), grid.depth),
    )


def _to_byte_planes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.ravel().view(np.uint8).reshape(-1, 4).T


def _from_byte_planes(data: NDArray[np.uint8], dtype: str) -> NDArray[Any]:
    return data.reshape(4, -1).T.ravel().view(dtype)
