"""The directory layout that Occupancy Networks and Convolutional Occupancy Networks read."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from jaxvox.exporters.paths import Models, compute_bounds, decompose_transform
from jaxvox.exporters.shape import ExportedShape, Files, encode_npz
from jaxvox.fields.distance import signed_distance
from jaxvox.fields.surface import Surface
from jaxvox.formats.binvox import encode_binvox
from jaxvox.sampling import random

TRAINERS = "Occupancy Networks and Convolutional Occupancy Networks"
_POINT_COUNT = 100_000
_VOXEL_RESOLUTION = 32
_QUERY_CUBE_EDGE = 1.1  # Relative to the longest edge of the bounding box.


def encode_shape(shape: ExportedShape) -> Files:
    """Points are at `(original - loc) / scale`: the bounding box's centre and longest edge."""
    _, path, key, surface, transform = shape
    points, normals = np.asarray(surface.points), np.asarray(surface.normals)
    (centre, extents), (size, shift) = compute_bounds(points), decompose_transform(transform)
    edge_length = extents.max()
    loc, scale = size * centre + shift, size * edge_length
    words = random.generate_words(np.asarray(key), np.arange(3 * _POINT_COUNT, dtype=np.uint32))
    uniform = random.to_unit_interval(words).reshape(-1, 3)
    # Round to float16 before labelling, so that each label is correct for the stored point.
    queries = ((uniform - 0.5) * _QUERY_CUBE_EDGE).astype(np.float16)
    labels = np.packbits(np.asarray(signed_distance(surface, queries * edge_length + centre)) < 0)

    cloud = ((points[:_POINT_COUNT] - centre) / edge_length).astype(np.float16)
    normals, frame = normals[:_POINT_COUNT].astype(np.float16), {"loc": loc, "scale": scale}
    voxels = _voxelize_surface(surface, centre, edge_length)
    return {
        f"{path.uid}/points.npz": encode_npz(points=queries, occupancies=labels, **frame),
        f"{path.uid}/pointcloud.npz": encode_npz(points=cloud, normals=normals, **frame),
        f"{path.uid}/model.binvox": encode_binvox(voxels, loc - scale / 2, scale),
    }


def _voxelize_surface(
    surface: Surface, centre: NDArray[np.float64], edge_length: float
) -> NDArray[np.bool_]:
    """(32, 32, 32) occupancy: voxels that contain a surface point, or whose centre is inside."""
    centres = np.moveaxis(np.indices((_VOXEL_RESOLUTION,) * 3) + 0.5, 0, -1) / _VOXEL_RESOLUTION
    voxels = np.asarray(signed_distance(surface, (centres - 0.5) * edge_length + centre)) < 0
    points = ((surface.points - centre) / edge_length + 0.5) * _VOXEL_RESOLUTION
    # Moved inward, so that a face on a voxel boundary does not occupy the voxel outside it.
    indices = np.floor(points - 1e-3 * surface.normals).clip(0, _VOXEL_RESOLUTION - 1)
    voxels[tuple(indices.astype(np.intp).T)] = True
    return voxels


def encode_split(output: Path, dataset: str, split: str, models: Models) -> Files:
    # Their loader reads an empty line as a model, so write no final newline or empty file.
    return {f"{name}/{split}.lst": "\n".join(models[name]).encode() for name in models}
