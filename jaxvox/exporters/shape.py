"""What a directory layout is given for each shape, and the sampling that layouts share."""

import dataclasses
import io
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from isal.isal_zlib import crc32
from numpy.typing import NDArray

from jaxvox.exporters.paths import ModelPath, compute_bounds, decompose_transform
from jaxvox.fields.distance import signed_distance
from jaxvox.fields.sharp_edges import sample_edges
from jaxvox.fields.surface import Surface
from jaxvox.fields.triangle_tree import TriangleGeometry
from jaxvox.grids.transforms import Matrix
from jaxvox.sampling import random

type Files = dict[str, bytes]  # By path relative to the output.
type Rows = NDArray[np.float32]


class ExportedShape(NamedTuple):
    dataset: str
    path: ModelPath
    key: NDArray[np.uint32]
    surface: Surface
    transform: Matrix  # From the surface's coordinates to the source's.

    def list_vertices(self) -> Rows:
        """The distinct vertices of the exterior triangles or, for a voxel file, surface points."""
        if not isinstance(geometry := self.surface.geometry, TriangleGeometry):
            return np.asarray(self.surface.points)
        corners = np.ascontiguousarray(geometry.corners[: int(geometry.count)]).reshape(-1, 3)
        return np.unique(corners.view("V12")).view(np.float32).reshape(-1, 3)

    def compute_box(self, vertices: Rows) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The (3,) centre and (3,) extents of the bounding box, given `list_vertices()`."""
        return compute_bounds(np.concatenate([vertices, self.surface.points]))

    def fit_box(self, half_edge: float) -> "NormalizedShape":
        """Centre the bounding box, and scale its longest edge to span ±`half_edge`."""
        centre, extents = self.compute_box(self.list_vertices())
        return self.normalize_frame(centre, extents.max() / 2 / half_edge)

    def normalize_frame(self, centre: NDArray[Any], unit: float) -> "NormalizedShape":
        """Move `centre` to the origin, and scale the length `unit` to 1."""
        size, shift = decompose_transform(self.transform)
        surface = self.surface.transform(translation=-centre / unit, scale=1 / unit)
        return NormalizedShape(self.key, surface, size * centre + shift, size * float(unit))


@dataclasses.dataclass(frozen=True)
class NormalizedShape:
    """A shape in a trainer's frame. The point `p` is at `p * scale + loc` in its source."""

    key: NDArray[np.uint32]
    surface: Surface
    loc: NDArray[np.float64]
    scale: float

    def list_surface_rows(self, count: int) -> Rows:
        """(count, 6) points and normals."""
        return _join_normals(self.surface)[:count]

    def draw_edge_rows(self, count: int) -> Rows:
        """(count, 6) points and normals on sharp edges."""
        return _join_normals(sample_edges(self.key, self.surface, count))

    def draw_near_points(self, rows: Rows, counts: Mapping[float, int]) -> Rows:
        """For each standard deviation, that many of the first points of `rows`, with noise."""
        points = np.concatenate([rows[:count, :3] for count in counts.values()])
        deviations = np.array([*counts], np.float32).repeat([*counts.values()])[:, None]
        radii, angles = self._draw_fractions(str(counts), 2, *points.shape)
        noise = np.sqrt(-2 * np.log(radii)) * np.cos(np.float32(2 * np.pi) * angles)  # Box-Muller.
        return np.asarray(points + deviations * noise)

    def draw_uniform_points(self, count: int, bound: float) -> Rows:
        return np.asarray((2 * self._draw_fractions("uniform", count, 3) - 1) * np.float32(bound))

    def append_distances(self, *groups: Rows, inside_sign: int) -> list[Rows]:
        """For each of `groups`, (N, 4) points and distances. One query serves all."""
        points = np.concatenate(groups)
        rows = np.c_[points, -inside_sign * np.asarray(signed_distance(self.surface, points))]
        return np.split(rows, np.cumsum([*map(len, groups)])[:-1])

    def encode_npz(self, **arrays: Any) -> bytes:
        return encode_npz(**arrays, loc=self.loc, scale=self.scale)

    def _draw_fractions(self, purpose: str, *shape: int) -> Rows:
        counters: Any = np.arange(np.prod(shape), dtype=np.uint32)
        seed = random.generate_words(self.key, counters[:2] ^ crc32(purpose.encode()))
        words = random.generate_words(seed, counters)
        return np.asarray(random.to_unit_interval(words).reshape(shape))


def encode_npz(**arrays: Any) -> bytes:
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def _join_normals(surface: Surface) -> Rows:
    return np.concatenate(jax.device_get((surface.points, surface.normals)), 1)
