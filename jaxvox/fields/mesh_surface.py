"""Sampling points on the exterior surface of a mesh's solid."""

import dataclasses
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxvox.fields.distance import signed_distance
from jaxvox.fields.exterior import ExteriorMesh, FaceMeasures
from jaxvox.fields.extraction import extract_exterior
from jaxvox.fields.surface import MAX_SURFACE_POINTS, SURFACE_POINTS, Surface
from jaxvox.fields.voxel_surface import sample_surface
from jaxvox.grids.voxels import MAX_RESOLUTION, PackedVoxels, lookup_voxels, pack
from jaxvox.meshes.mesh import validate_mesh
from jaxvox.meshes.orientation import Topology
from jaxvox.meshes.quantize import quantize_mesh
from jaxvox.meshes.triangles import (
    apportion_by_area,
    compute_normals,
    compute_squared_lengths,
    distribute_points,
)
from jaxvox.meshes.voxelize import solidify_mesh
from jaxvox.options import Frame
from jaxvox.runtime.ops import Array
from jaxvox.runtime.platform import platform_jit
from jaxvox.runtime.threads import map_in_parallel
from jaxvox.sampling import random
from jaxvox.sampling.keys import Purpose, derive_stream_seed, get_key_data
from jaxvox.validation import validate_int

# A point on a thickened sheet is buried in another part if its distance exceeds this, in voxels.
_MAX_SURFACE_DISTANCE = 0.02
_MAX_SAMPLING_ROUNDS = 8
_VOXELS_PER_CELL = 3
_POINTS_PER_CHUNK, _MIN_QUERIES_PER_CHUNK, _MAX_QUERIES_PER_CHUNK = 2**16, 2**13, 2**16


def sample_mesh(
    key: Array,
    vertices: ArrayLike,
    faces: ArrayLike,
    num_points: int = SURFACE_POINTS,
    *,
    resolution: int = 256,
    frame: Frame = "diagonal",
) -> Surface:
    """Sample the exterior surface of a mesh's solid. It runs on the host: do not `jit` it.

    The solid is the union of those of the mesh's components. A watertight one is taken exactly. An
    open one has its holes capped and its cracks sealed, and a sheet is thickened to one voxel.
    Buried faces get no points, and a double-sided face no more than a single one.

    Args:
        key: A JAX key, such as `shape_key(seed, name)`.
        vertices: (V, 3) coordinates.
        faces: (F, 3) indices into `vertices`.
        resolution: The edge length of the solid's grid, in voxels.
        frame: The cube that becomes the one from -0.5 to 0.5; see `voxelize`.

    Returns:
        A `Surface` of NumPy arrays, whose geometry depends on neither `key` nor `num_points`.

    >>> corners, faces = np.eye(4)[:, :3], [[0, 1, 2], [0, 2, 3], [0, 3, 1], [1, 3, 2]]
    >>> jaxvox.sample_mesh(jax.random.key(0), corners, faces, 100, resolution=64).normals.shape
    (100, 3)
    """
    size = validate_int("num_points", num_points, 1, MAX_SURFACE_POINTS)
    words, mesh = get_key_data(key), validate_mesh(vertices, faces)
    resolution = validate_int("resolution", resolution, 1, MAX_RESOLUTION)
    topology = Topology.from_mesh(quantize_mesh(mesh, resolution, frame))
    exterior = extract_exterior(topology, solidify_mesh(topology, lists_overlaps=True))
    return sample_exterior(words, exterior, size)


def sample_exterior(key: Array, mesh: ExteriorMesh, size: int = SURFACE_POINTS) -> Surface:
    """Return the `Surface` of `mesh` with `size` points."""
    if not len(mesh.faces):  # As for a mesh of line segments.
        voxel_surface: Surface = jax.device_get(sample_surface(key, mesh.grid, size))
        return voxel_surface
    seed = np.asarray(_derive_surface_seed(key))
    counters = np.arange(2 * _MAX_SAMPLING_ROUNDS, dtype=np.uint32)
    seeds = random.generate_words(seed, counters).reshape(-1, 2)
    has_sheets = mesh.get_radii().any()
    count = size + size // 8 + 64 if has_sheets else size
    measures = mesh.compute_face_measures()
    geometry = mesh.to_geometry(measures)
    surface = Surface(*_draw_candidates(seeds[0], mesh, measures, count), mesh.grid, geometry)
    if not has_sheets:
        return surface

    # A thickened sheet and its neighbours cover parts of each other, so points there are tested.
    near_sheets = _find_cells_near_sheets(mesh)
    candidates, accepted = (surface.points, surface.normals), np.zeros((2, 0, 3), np.float32)
    for seed in seeds[1:]:
        errors = _compute_errors(surface, np.asarray(candidates[0]), near_sheets)
        is_accepted = errors <= max(_MAX_SURFACE_DISTANCE / mesh.grid.depth, errors.min())
        accepted = np.concatenate([accepted, np.compress(is_accepted, candidates, 1)], 1)
        if accepted.shape[1] >= size:
            break
        candidates = _draw_candidates(seed, mesh, measures, count)
    points, normals = accepted.take(np.arange(size), 1, mode="wrap")
    return dataclasses.replace(surface, points=points, normals=normals)


def _find_cells_near_sheets(mesh: ExteriorMesh) -> PackedVoxels:
    """Return a coarse grid that covers the sheets, with a margin of one cell."""
    size = -(-mesh.grid.depth // _VOXELS_PER_CELL)
    corners = (mesh.gather_corners(mesh.get_radii() > 0) + 0.5) * size
    counts = 4 * (compute_normals(corners)[1] + np.sqrt(compute_squared_lengths(corners).max(0)))
    points = np.concatenate([*corners, distribute_points(corners, counts.astype(int))[0]], 1)
    cells = np.zeros((size,) * 3, bool)
    cells[*points.astype(int).clip(0, size - 1)] = True
    for axis in range(3):
        cells |= np.roll(cells, 1, axis) | np.roll(cells, -1, axis)
    return pack(cells)


def _compute_errors(surface: Surface, points: NDArray[Any], region: PackedVoxels) -> NDArray[Any]:
    """Return the unsigned distances of the `points` in `region`, and zero for the others."""
    cells = ((points.T + 0.5) * region.depth).astype(np.int32).clip(0, region.depth - 1)
    indices, errors = np.flatnonzero(lookup_voxels(region, cells)), np.zeros(len(points))
    # Chunks of one size share a program. Sorting by cell makes each compact, and so faster.
    indices = indices[np.argsort(cells[0].take(indices), stable=True)]

    is_small = len(points) <= _MIN_QUERIES_PER_CHUNK
    chunk_size = _MIN_QUERIES_PER_CHUNK if is_small else _MAX_QUERIES_PER_CHUNK

    def compute_chunk_errors(start: int) -> None:
        rows = indices[start : start + chunk_size]
        queries = np.full((chunk_size, 3), np.nan, np.float32)  # NaN costs no search.
        queries[: len(rows)] = points[rows]
        errors[rows] = abs(np.asarray(signed_distance(surface, queries))[: len(rows)])

    map_in_parallel(compute_chunk_errors, range(0, len(indices), chunk_size))
    return errors


@platform_jit()
def _derive_surface_seed(key: Array) -> jax.Array:
    return derive_stream_seed(key, 0, Purpose.SURFACE)


def _draw_candidates(
    seed: NDArray[np.uint32], mesh: ExteriorMesh, measures: FaceMeasures, count: int
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return (count, 3) points and normals, stratified by area. A sheet counts on both sides."""
    (normals, areas, _), radii = measures, mesh.get_radii()
    faces, offset = np.r_[: len(areas), np.flatnonzero(radii)], random.to_unit_interval(seed)[0]
    counts = apportion_by_area(areas[faces], count, float(offset))
    used = np.flatnonzero(counts)
    faces, counts = faces.take(used), counts.take(used)
    sides = np.where(faces == used, 1, -1)
    corners, normals = mesh.gather_corners(faces), normals[:, faces] * sides
    origins = corners[0] + radii.take(faces) * normals
    table = np.array([origins, *np.diff(corners, axis=0), normals], np.float32)
    owners = np.arange(len(faces)).repeat(counts)
    order = random.draw_row_order(seed[::-1], count)
    points, point_normals = np.empty((2, count, 3), np.float32)

    def draw_chunk(start: int) -> None:
        rows = slice(start, start + _POINTS_PER_CHUNK)
        counters = 2 * np.arange(start, start + len(order[rows]), dtype=np.uint32)
        words = (random.generate_words(seed, counters + i) for i in range(2))
        depth, across = map(random.to_unit_interval, words)
        selected = table.take(owners.take(order[rows]), 2, mode="clip")
        origin, first_edge, second_edge, normal = selected
        np.stack(origin + np.sqrt(depth) * (first_edge + across * second_edge), 1, out=points[rows])
        np.stack(normal, 1, out=point_normals[rows])

    map_in_parallel(draw_chunk, range(0, count, _POINTS_PER_CHUNK))
    return points, point_normals
