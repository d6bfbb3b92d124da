"""The directory layout that SDFusion reads."""

import io
from pathlib import Path

import numpy as np

from jaxvox.exporters.paths import Models
from jaxvox.exporters.shape import ExportedShape, Files
from jaxvox.fields.sdf_grid import compute_sdf_grid

TRAINERS = "SDFusion"
_RESOLUTION, _EXPANSION = 64, 1.3


def encode_shape(shape: ExportedShape) -> Files:
    """Distances are in units of the largest radius about the surface's centroid.

    The lattice starts at the low corner of a cube around the bounding box, and omits its far faces.
    """
    import h5py

    centroid, vertices = np.mean(shape.surface.points, 0, float), shape.list_vertices()
    radius = np.linalg.norm(np.r_[vertices, shape.surface.points] - centroid, axis=1).max()
    centre, extents = shape.compute_box(vertices)
    edge_length = _EXPANSION * extents.max()
    lattice = shape.normalize_frame(centre - edge_length / _RESOLUTION / 2, edge_length)
    distances = np.asarray(compute_sdf_grid(lattice.surface, _RESOLUTION)) * (edge_length / radius)
    normalized, corners = shape.normalize_frame(centroid, radius), np.array([[-0.5], [0.5]])
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        file["pc_sdf_sample"] = distances.T.reshape(-1, 1).astype(np.float32)  # x varies fastest.
        file["norm_params"] = [*normalized.loc, normalized.scale]
        file["sdf_params"] = ((centre + edge_length * corners - centroid) / radius).ravel()
    directory = f"ShapeNet/SDF_v1/resolution_{_RESOLUTION}/{shape.path.uid}"
    return {f"{directory}/ori_sample_grid.h5": buffer.getvalue()}


def encode_split(output: Path, dataset: str, split: str, models: Models) -> Files:
    return {
        f"ShapeNet/filelists/{class_name}_{split}.lst": "\n".join(class_models).encode()
        for class_name, class_models in models.items()
    }
