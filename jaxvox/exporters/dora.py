"""The directory layout that Dora reads."""

import json
from pathlib import Path

import numpy as np

from jaxvox.errors import import_extra
from jaxvox.exporters.paths import Models, list_models
from jaxvox.exporters.shape import ExportedShape, Files, Rows

TRAINERS = "Dora"
_CLOUD_SIZE = 32_768


def encode_shape(shape: ExportedShape) -> Files:
    normalized = shape.fit_box(1)
    surface, edges = normalized.list_surface_rows(200_000), normalized.draw_edge_rows(131_072)
    sharp, near, uniform = normalized.append_distances(
        normalized.draw_near_points(edges, dict.fromkeys((0.001, 0.005, 0.007, 0.01), _CLOUD_SIZE)),
        normalized.draw_near_points(surface, {0.001: 200_000, 0.005: 200_000}),
        normalized.draw_uniform_points(200_000, 1.05),
        inside_sign=1,
    )
    content = normalized.encode_npz(
        fps_coarse_surface=_select_farthest_rows(surface)[:, None],
        fps_sharp_surface=_select_farthest_rows(edges)[:, None],
        sharp_near_surface=sharp,
        rand_points=np.concatenate([near, uniform]),
    )
    return {f"{shape.path.uid}.npz": content}


def encode_split(output: Path, dataset: str, split: str, models: Models) -> Files:
    paths = [f"{output}/{path.uid}.npz" for path in list_models(models)]
    return {f"{split}.json": json.dumps(paths, indent=1).encode()}


def _select_farthest_rows(rows: Rows) -> Rows:
    sample_indices = import_extra("fpsample", "dora").bucket_fps_kdline_sampling
    indices = sample_indices(rows[:, :3], _CLOUD_SIZE, h=9, start_idx=0)
    return rows[np.asarray(indices, np.intp)]
