"""The directory layout that Step1X-3D reads."""

import json
from pathlib import Path

import numpy as np

from jaxvox.exporters.paths import Models, list_models
from jaxvox.exporters.shape import ExportedShape, Files

TRAINERS = "Step1X-3D"
_COUNT, _BOUND = 100_000, 1.05


def encode_shape(shape: ExportedShape) -> Files:
    vertices = shape.list_vertices()
    centre, (box_centre, extents) = vertices.mean(0, float), shape.compute_box(vertices)
    normalized = shape.normalize_frame(centre, (abs(box_centre - centre) + extents / 2).max())
    surface = normalized.list_surface_rows(_COUNT)
    near, uniform = normalized.append_distances(
        normalized.draw_near_points(surface, {0.001: _COUNT, 0.01: _COUNT}),
        normalized.draw_uniform_points(_COUNT, _BOUND),
        inside_sign=1,
    )
    content = normalized.encode_npz(
        surface=surface,
        sharp_surface=normalized.draw_edge_rows(_COUNT),
        near_surface_points=near,
        volume_rand_points=uniform,
        bounds=np.array([-_BOUND, _BOUND]),
    )
    return {f"surfaces/{shape.path.uid}.npz": content}


def encode_split(output: Path, dataset: str, split: str, models: Models) -> Files:
    uids = [path.uid for path in list_models(models)]
    return {f"{split}.json": json.dumps(uids, indent=1).encode()}
