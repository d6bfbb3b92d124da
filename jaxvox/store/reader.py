"""Reading the shapes of one or more stores."""

import dataclasses
import hashlib
from collections.abc import Iterable, Sequence
from typing import cast

import jax
import numpy as np
from numpy.typing import NDArray

from jaxvox.errors import StoreError, UsageError
from jaxvox.fields.exterior import ExteriorMesh
from jaxvox.fields.field import Field, sample_field
from jaxvox.fields.mesh_surface import sample_exterior
from jaxvox.fields.surface import SURFACE_POINTS, Surface
from jaxvox.fields.voxel_surface import sample_surface, triangulate_boundary
from jaxvox.fields.voxel_tree import VoxelGeometry
from jaxvox.grids.voxels import PackedVoxels
from jaxvox.runtime.ops import Array
from jaxvox.runtime.threads import check_not_forked, map_in_parallel
from jaxvox.sampling.batch import sample_batch
from jaxvox.sampling.keys import STREAM_VERSION, derive_key_data
from jaxvox.sampling.recipe import ENCODER_RESOLUTION, resolve_recipe
from jaxvox.sampling.samples import Samples
from jaxvox.store import records
from jaxvox.store.exterior_codec import decode_exterior
from jaxvox.store.merging import merge_snapshots
from jaxvox.store.shards import RowAddress, ShardReader
from jaxvox.store.snapshots import Snapshot
from jaxvox.store.storage import Location, Storage

type SnapshotNumbers = int | tuple[int, ...] | None  # A tuple for several stores.


def format_locations(locations: Sequence[Location]) -> str:
    others = f" and {len(locations) - 1:,} more store(s)" if len(locations) > 1 else ""
    return f"{locations[0]}{others}"


def _take_windows(
    shapes: Iterable[tuple[Array, Array]], starts: Sequence[int], count: int
) -> tuple[Array, Array]:
    """`ShardReader.read_windows`, for the two columns of each of `shapes`, which were derived."""
    windows = [
        [np.take(column, start + np.arange(count), 0, mode="wrap") for column in columns]
        for columns, start in zip(map(jax.device_get, shapes), starts, strict=True)
    ]
    first, second = map(np.stack, zip(*windows, strict=True))
    return first, second


def _sample_geometry(
    key: Array, grid: PackedVoxels, exterior: ExteriorMesh | None, size: int
) -> Surface:
    check_not_forked("JAX")
    surface = sample_exterior(key, exterior, size) if exterior else sample_surface(key, grid, size)
    return cast(Surface, jax.device_get(surface))


class StoreReader:
    """One commit of each store, read in batches. Later updates do not change what it returns."""

    def __init__(self, locations: Sequence[Location], snapshot: SnapshotNumbers = None) -> None:
        self.label = format_locations(locations)
        requested = snapshot if isinstance(snapshot, tuple) else [snapshot] * len(locations)
        pairs = zip(map(Storage, locations), requested, strict=True)
        self._locked_snapshots = map_in_parallel(lambda pair: Snapshot(*pair), pairs)
        self.locations = [locked.storage.resolved for locked in self._locked_snapshots]
        numbers = tuple(locked.manifest.snapshot for locked in self._locked_snapshots)
        self.snapshot: SnapshotNumbers = numbers if len(numbers) > 1 else numbers[0]
        self.manifest, self._storages = merge_snapshots(self._locked_snapshots)
        self.settings = self.manifest.settings
        self.recipe, self.samples_on_read = self.settings.recipe, self.settings.grids_only
        self.names: list[str] = self.manifest.entries.get_column("name")
        self._shards = ShardReader(self.manifest.tables)

    def _get_addresses(self, rows: Sequence[int]) -> list[RowAddress]:
        columns = [self._storages, *map(self.manifest.entries.get_column, RowAddress._fields[1:])]
        return [RowAddress._make(column[row] for column in columns) for row in rows]

    def _read_rows(self, array: str, rows: Sequence[int]) -> records.Records:
        return cast(records.Records, self._shards.read_records(array, self._get_addresses(rows)))

    def read_levels(
        self, rows: Sequence[int], resolutions: Sequence[int], encoder: PackedVoxels | None = None
    ) -> dict[int, Samples]:
        """Pass the result of `read_encoder_grids(rows)` as `encoder` to avoid reading it twice."""
        if self.settings.grids_only:
            recipe = resolve_recipe(self.recipe, resolutions)
            keys, grids = self.derive_keys(rows, [0] * len(rows)), self.read_grids(rows)
            return cast(dict[int, Samples], jax.device_get(sample_batch(keys, grids, recipe)))
        levels = {}
        for resolution in resolutions:
            level = self._read_rows(records.get_level_array_name(resolution), rows)
            if resolution != self.settings.grid_resolution:
                grid = PackedVoxels(level["words"], resolution)
            else:
                grid = encoder if encoder and encoder.depth == resolution else self.read_grids(rows)
            levels[resolution] = records.decode_level(level, grid, self.recipe)
        return levels

    def read_grids(self, rows: Sequence[int]) -> PackedVoxels:
        return PackedVoxels(self._read_rows("grid", rows)["words"], self.settings.grid_resolution)

    def read_encoder_grids(self, rows: Sequence[int]) -> PackedVoxels:
        return PackedVoxels(self._read_rows("encoder", rows)["words"], ENCODER_RESOLUTION)

    def read_transforms(self, rows: Sequence[int]) -> NDArray[np.float64]:
        return self._read_rows("encoder", rows)["transform"]

    def read_surface(self, row: int) -> Surface:
        """The stored surface. A mesh of format 2 has no triangles, and so no geometry."""
        grid, exterior = self._read_geometry(row)
        if "surface" not in self.manifest.tables:
            return _sample_geometry(self.derive_keys([row], [0])[0], grid, exterior, SURFACE_POINTS)
        batch = self.read_surface_rows([row], [0], SURFACE_POINTS, grid)
        geometry = exterior.to_geometry() if exterior and len(exterior.faces) else VoxelGeometry()
        has_geometry = self.has_geometry([row])
        return Surface(batch.points[0], batch.normals[0], grid, geometry if has_geometry else None)

    def draw_surface(self, row: int, key: Array, size: int) -> Surface:
        """The shape's geometry, with `size` new points."""
        return _sample_geometry(key, *self._read_geometry(row), size)

    def count_faces(self, row: int) -> int:
        """An upper bound on the triangles that the shape has in a stack of meshes."""
        if count := self.manifest.entries.get_column("face_count")[row]:
            return int(count)
        grid, _ = self._read_geometry(row)
        return int(triangulate_boundary(grid, grid).shape[2])

    def has_geometry(self, rows: Iterable[int]) -> bool:
        kinds = self.manifest.entries.get_column("kind")
        return "exterior" in self.manifest.tables or all(kinds[row] != "mesh" for row in rows)

    def check_has_geometry(self, rows: Iterable[int]) -> None:
        self.check_has_field()
        if not self.has_geometry(rows):
            raise UsageError(
                f"{self.label} was written by an older jaxvox, which kept no triangles, so new "
                "distances would be approximate. Run its `jaxvox prepare` again."
            )

    def _read_geometry(self, row: int) -> tuple[PackedVoxels, ExteriorMesh | None]:
        self.check_has_field()
        (words,) = self._read_rows("solid", [row])["words"]
        grid = PackedVoxels(words, self.settings.raster_resolution)
        if "exterior" not in self.manifest.tables:  # Format 2.
            return grid, None
        return grid, decode_exterior(self._read_rows("exterior", [row])[0], grid)

    def read_surface_rows(
        self, rows: Sequence[int], starts: Sequence[int], count: int, grids: PackedVoxels
    ) -> Surface:
        if "surface" in self.manifest.tables:
            addresses = self._get_addresses(rows)
            columns = self._shards.read_windows("surface", addresses, starts, count, SURFACE_POINTS)
            return Surface(columns["points"], columns["normals"], grids)
        surfaces = ((surface.points, surface.normals) for surface in map(self.read_surface, rows))
        return Surface(*_take_windows(surfaces, starts, count), grids)

    def read_field_rows(self, rows: Sequence[int], starts: Sequence[int], count: int) -> Field:
        self.check_has_field()
        if not self.settings.grids_only:
            addresses, size = self._get_addresses(rows), self.settings.field_size
            return Field(**self._shards.read_windows("field", addresses, starts, count, size))
        fields = map(self._derive_field, rows)
        return Field(*_take_windows(((f.points, f.distances) for f in fields), starts, count))

    def _derive_field(self, row: int) -> Field:
        check_not_forked("JAX")
        surface = self.read_surface(row)
        if not surface.geometry:  # Format 2 stood for these approximate distances.
            points, normals = np.asarray(surface.points), np.asarray(surface.normals)
            geometry = ExteriorMesh.from_points(points, normals, surface.grid).to_geometry()
            surface = dataclasses.replace(surface, geometry=geometry)
        return sample_field(self.derive_keys([row], [0])[0], surface, **self.settings.field_counts)

    def check_has_field(self) -> None:
        if not self.settings.field:
            raise UsageError(
                f"{self.label} has no surface points or signed distances. To add them, run its "
                "`jaxvox prepare` again with --field --overwrite (field=True, overwrite=True)."
            )

    def derive_keys(self, rows: Sequence[int], epochs: Sequence[int]) -> NDArray[np.uint32]:
        """(B, 2) uint32 PRNG key data. The keys of epoch 0 reproduce the stored samples."""
        if self.settings.stream_version != STREAM_VERSION:
            raise StoreError(
                f"{self.label} was sampled with version {self.settings.stream_version} of the "
                f"random stream, and this jaxvox has version {STREAM_VERSION}, so its keys would "
                "give different samples. Use the jaxvox that wrote it, or rebuild with --overwrite."
            )
        pairs = zip(rows, epochs, strict=True)
        return np.stack([derive_key_data(self.settings.seed, self.names[r], e) for r, e in pairs])

    def compute_fingerprint(self, rows: Sequence[int]) -> str:
        """A string that changes whenever the data of these shapes changes."""
        # Format 2's digest of a field does not depend on its content. The source's hash and the
        # code revision identify that instead.
        get_column, has_field = self.manifest.entries.get_column, self.settings.field
        digests = [
            (
                get_column("digests")[row],
                has_field and (get_column("sha256")[row], get_column("revision")[row]),
            )
            for row in rows
        ]
        text = f"({self.settings.format_for_fingerprint()}, {digests!a})"
        return hashlib.sha256(text.encode()).hexdigest()

    def find_corruption(self, row: int) -> str | None:
        return self._shards.find_corruption(*self._get_addresses([row]))
