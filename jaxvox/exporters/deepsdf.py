"""The directory layout that DeepSDF reads."""

import json
from pathlib import Path

import numpy as np

from jaxvox.errors import ReadError
from jaxvox.exporters.paths import Models, compute_bounds, decompose_transform
from jaxvox.exporters.shape import ExportedShape, Files, encode_npz
from jaxvox.fields.field import draw_field

TRAINERS = "DeepSDF"
_DEVIATIONS = np.sqrt(np.array([0.005, 0.0005], np.float32))  # The DeepSDF paper gives variances.
_SAMPLE_COUNTS = (235_000, 235_000, 30_000)  # One count per deviation, then the uniform samples.
_SURFACE_POINT_COUNT = 30_000
_RADIUS_MARGIN = 1.03


def encode_shape(shape: ExportedShape) -> Files:
    """Samples are at `(original + offset) * scale`, which fits the shape into the unit ball."""
    dataset, path, key, surface, transform = shape
    points, (size, shift) = np.asarray(surface.points), decompose_transform(transform)
    centre = compute_bounds(points)[0]
    radius = _RADIUS_MARGIN * np.sqrt(np.square(points - centre).sum(1).max())
    cube = np.array([*centre, 2 * radius], np.float32)
    field = draw_field(key, surface, np.float32(radius) * _DEVIATIONS, cube, _SAMPLE_COUNTS)
    centred = np.asarray(field.points) - np.float32(centre)
    rows = np.c_[centred, field.distances] / np.float32(radius)
    is_inside = rows[:, 3] < 0
    if not is_inside.any():
        raise ReadError("no sample lies inside the shape, but DeepSDF needs negative distances")

    outside, inside = rows.compress(~is_inside, 0), rows.compress(is_inside, 0)
    # Source coordinates stay float64: float32 resolves only 0.5 m at a UTM northing.
    offset, scale = -(size * centre + shift), np.array([1 / (size * radius)])
    header = (
        f"ply\nformat binary_little_endian 1.0\nelement vertex {_SURFACE_POINT_COUNT}\n"
        "property double x\nproperty double y\nproperty double z\nend_header\n"
    )
    original = size * points[:_SURFACE_POINT_COUNT].astype("<f8") + shift
    stem = f"{dataset}/{path.uid}"
    return {
        f"SdfSamples/{stem}.npz": encode_npz(pos=outside, neg=inside),
        f"NormalizationParameters/{stem}.npz": encode_npz(offset=offset, scale=scale),
        f"SurfaceSamples/{stem}.ply": header.encode() + original.tobytes(),
    }


def encode_split(output: Path, dataset: str, split: str, models: Models) -> Files:
    return {f"splits/{split}.json": json.dumps({dataset: models}, indent=1).encode()}
