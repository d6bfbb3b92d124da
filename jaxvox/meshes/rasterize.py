"""Rasterizing a mesh in chunks of a fixed size, so that one program serves every mesh.

XLA tests the candidate voxels. NumPy scatters the few that pass, and all threads write to one grid.
"""

import threading
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jaxvox.errors import UsageError
from jaxvox.grids import bits
from jaxvox.grids.voxels import PackedVoxels, create_empty_grid
from jaxvox.meshes.columns import PACKET_SIZE, ColumnPlan, find_overlapped_voxels, plan_columns
from jaxvox.meshes.crossings import Crossings
from jaxvox.meshes.quantize import QuantizedMesh
from jaxvox.runtime.threads import check_not_forked, count_cores, map_in_parallel

# About 30 s of work. A typical mesh needs a few columns per triangle, plus a million for its area.
MAX_COLUMNS = 2**29
_MAX_LISTED_COLUMNS = 2**24
_TRIANGLES_PER_CHUNK, _PACKETS_PER_CALL = 2**14, 2**13  # So that a call fits in a CPU's cache.

type Overlaps = NDArray[np.int32]  # (2, N) flat voxel indices, and a face that overlaps each.
NO_OVERLAPS = np.zeros((2, 0), np.int32)


class Raster(NamedTuple):
    surface: PackedVoxels  # The voxels that a triangle overlaps, on the host.
    overlaps: Overlaps  # Empty unless requested, or if the columns exceed `_MAX_LISTED_COLUMNS`.


class _Chunk(NamedTuple):
    """Consecutive faces of a mesh."""

    first_face: int
    plan: ColumnPlan  # Padded to `_TRIANGLES_PER_CHUNK`.
    packet_bounds: NDArray[np.int64]  # Each face's first packet, and then the total.


def rasterize_mesh(
    mesh: QuantizedMesh, crossings: Crossings | None = None, *, lists_overlaps: bool = False
) -> Raster:
    """Return the voxels that `mesh` overlaps. Its crossings are added to `crossings`, if given."""
    check_not_forked("JAX")
    voxel_size, resolution, lock = mesh.subvoxel_resolution, mesh.resolution, threading.Lock()
    if not (chunks := _plan_chunks(mesh)):
        return Raster(create_empty_grid(resolution), NO_OVERLAPS)
    column_count = PACKET_SIZE * sum(int(chunk.packet_bounds[-1]) for chunk in chunks)
    if column_count > MAX_COLUMNS:
        raise UsageError(
            f"the mesh's triangles cover {column_count:,} columns of voxels in total; the "
            f"limit is {MAX_COLUMNS:,}. Simplify the mesh, or use a lower resolution."
        )
    # Only the bounding box is initialized. A vertex between two voxels overlaps both.
    low, high = (mesh.vertices[:2].min(1) - 1).clip(0), mesh.vertices[:2].max(1)
    box = (*map(slice, low // voxel_size, high // voxel_size + 1),)
    grid = np.empty([resolution] * 3, bool)
    grid[box] = False

    def scatter_packets(task: tuple[_Chunk, int]) -> Overlaps:
        (first_face, plan, bounds), start = task
        faces = _find_packet_faces(bounds[:-1], start)
        result = find_overlapped_voxels(
            plan, np.int32(start), faces, voxel_size, resolution, bool(crossings)
        )
        (voxels, flags), faces = jax.tree.map(np.asarray, result), faces + first_face
        # Packets are the results' last axis, so the low bits of an index give its packet.
        hits = np.flatnonzero(voxels < resolution**3)
        grid.ravel()[(overlapped := voxels.take(hits)).astype(np.intp)] = True
        if crossings:
            rows = np.flatnonzero(flags != 0)
            with lock:
                crossings.add_faces(voxels[rows], flags[rows], faces[rows & _PACKETS_PER_CALL - 1])
        if not lists_overlaps or column_count > _MAX_LISTED_COLUMNS:
            return NO_OVERLAPS
        return np.array([overlapped, faces.take(hits & _PACKETS_PER_CALL - 1)])

    tasks = [(c, i) for c in chunks for i in range(0, c.packet_bounds[-1], _PACKETS_PER_CALL)]
    overlaps = np.concatenate(map_in_parallel(scatter_packets, tasks), 1)
    surface = create_empty_grid(resolution)
    np.asarray(surface.words)[box] = bits.pack_bools(grid[box])
    return Raster(surface, overlaps)


def _plan_chunks(mesh: QuantizedMesh) -> list[_Chunk]:
    chunk_size = min(_TRIANGLES_PER_CHUNK, -(-len(mesh.faces) // count_cores())) or 1

    def plan_chunk(first_face: int) -> _Chunk:
        faces = mesh.faces[first_face : first_face + chunk_size]
        corners = np.zeros((3, 3, _TRIANGLES_PER_CHUNK), np.int16)
        corners[..., : len(faces)] = mesh.vertices.take(faces.T, 1)
        plan, counts = plan_columns(corners, mesh.subvoxel_resolution, mesh.resolution)
        return _Chunk(first_face, plan, np.r_[0, np.asarray(counts)[: len(faces)].cumsum()])

    return map_in_parallel(plan_chunk, range(0, len(mesh.faces), chunk_size))


def _find_packet_faces(first_packets: NDArray[np.int64], start: int) -> NDArray[np.int32]:
    """Return the face index of each of `_PACKETS_PER_CALL` packets, beginning at `start`."""
    end = start + _PACKETS_PER_CALL
    low, high = first_packets.searchsorted(start, "right"), first_packets.searchsorted(end)
    lengths = np.diff(np.concatenate([[start], first_packets[low:high], [end]]))
    return np.arange(low - 1, high, dtype=np.int32).repeat(lengths)
