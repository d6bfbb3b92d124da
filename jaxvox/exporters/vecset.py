"""The directory layout that VecSetX reads."""

import csv
import io
from pathlib import Path

from jaxvox.exporters.paths import Models, list_models
from jaxvox.exporters.shape import ExportedShape, Files

TRAINERS = "VecSetX"
_SURFACE_COUNT, _VOLUME_COUNT = 125_000, 250_000


def encode_shape(shape: ExportedShape) -> Files:
    normalized = shape.fit_box(0.9)
    surface = normalized.list_surface_rows(_SURFACE_COUNT)
    near, uniform = normalized.append_distances(
        normalized.draw_near_points(surface, {0.005: _SURFACE_COUNT, 0.05: _SURFACE_COUNT}),
        normalized.draw_uniform_points(_VOLUME_COUNT, 1),
        inside_sign=-1,
    )
    content = normalized.encode_npz(
        surface_points=surface[:, :3],
        near_points=near[:, :3],
        near_sdf=near[:, 3],
        vol_points=uniform[:, :3],
        vol_sdf=uniform[:, 3],
    )
    return {f"{shape.path.uid}.npz": content}


def encode_split(output: Path, dataset: str, split: str, models: Models) -> Files:
    """Each row is a directory, a file's stem and a label, which is the directory again."""
    writer = csv.writer(text := io.StringIO())
    for class_name, model in list_models(models):
        # With "./", a spreadsheet does not take the path for a formula.
        cells = class_name, model, class_name
        writer.writerow(cell if cell[0].isalnum() else f"./{cell}" for cell in cells)
    return {f"objaverse_{split}.csv": text.getvalue().encode()}
