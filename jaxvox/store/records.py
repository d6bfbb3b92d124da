"""The byte layout of a shard. Each array has one row of fixed-size records per shape."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from isal.isal_zlib import crc32
from numpy.typing import NDArray

from jaxvox.fields.exterior import ExteriorMesh
from jaxvox.fields.field import Field
from jaxvox.fields.surface import SURFACE_POINTS, Surface
from jaxvox.grids import bits
from jaxvox.grids.transforms import Matrix
from jaxvox.grids.voxels import PackedVoxels
from jaxvox.sampling.recipe import ENCODER_RESOLUTION, Recipe
from jaxvox.sampling.samples import Samples, get_index_dtype
from jaxvox.store.exterior_codec import encode_exterior
from jaxvox.store.settings import Settings

type Records = NDArray[np.void]
type Row = tuple[NDArray[np.uint8], ...]  # One shape's bytes in each table.

POINTS_PER_BLOCK = 2048  # Surfaces and fields are stored in blocks of this many points.


class Table(NamedTuple):
    """One array of a shard. A row has `block_count` records, each stored as one Zarr chunk.

    With a count of 0, rows vary in length, and each is one value in the key-value store.
    """

    record: np.dtype[np.void]
    block_count: int = 1

    @property
    def dtype(self) -> np.dtype[np.void]:
        """The dtype of a row."""
        blocks = [("blocks", self.record, self.block_count)]
        return self.record if self.block_count == 1 else np.dtype(blocks)

    def to_json(self) -> dict[str, Any]:
        fields = {
            name: {"type": dtype.base.str, "shape": dtype.shape, "offset": offset}
            for name, (dtype, offset, *_) in (self.record.fields or {}).items()
        }
        return {"blocks": self.block_count, "bytes": self.record.itemsize, "fields": fields}

    @staticmethod
    def from_json(table: Mapping[str, Any]) -> "Table":
        fields = table["fields"].values()
        record: Any = {
            "names": list(table["fields"]),
            "formats": [(field["type"], tuple(field["shape"])) for field in fields],
            "offsets": [field["offset"] for field in fields],
            "itemsize": table["bytes"],
        }
        return Table(np.dtype(record), table["blocks"])


BLOBS = Table(np.dtype([("bytes", "u1")]), 0)


class ShapeArrays(NamedTuple):
    """The stored arrays of a shape, other than its levels."""

    grid: PackedVoxels
    encoder: PackedVoxels
    transform: Matrix
    solid: PackedVoxels | None = None
    exterior: ExteriorMesh | None = None
    surface: Surface | None = None
    field: Field | None = None


def get_level_array_name(resolution: int) -> str:
    return f"level_{resolution}"


def create_tables(settings: Settings) -> dict[str, Table]:
    """The record layout of each array in a shard with these settings."""
    recipe, ndim = settings.recipe, settings.recipe.ndim

    def describe_grid(resolution: int) -> tuple[str, str, tuple[int, ...]]:
        return "words", "<u4", (*[resolution] * (ndim - 1), bits.count_words(resolution))

    fields: dict[str, list[Any]] = {
        "grid": [describe_grid(settings.grid_resolution)],
        "encoder": [describe_grid(ENCODER_RESOLUTION), ("transform", "<f8", (ndim + 1, ndim + 1))],
    }
    for resolution, budget in {} if settings.grids_only else recipe.budgets.items():
        index_dtype = get_index_dtype(recipe.index_side or resolution).newbyteorder("<")
        fields[get_level_array_name(resolution)] = [
            # A level at `grid_resolution` shares the array "grid".
            *([] if resolution == settings.grid_resolution else [describe_grid(resolution)]),
            ("values", "<u4", (bits.count_words(budget),)),
            ("num_structured", "<i4"),
            ("indices", index_dtype, (budget, ndim)),
            ("strategy", "i1"),
        ]
    tables = {name: Table(np.dtype(record, align=True)) for name, record in fields.items()}
    if settings.field:
        tables["solid"] = Table(np.dtype([describe_grid(settings.raster_resolution)], align=True))
        tables["exterior"] = BLOBS
        if not settings.grids_only:
            tables["surface"] = _create_block_table(SURFACE_POINTS, "normals", 3)
            tables["field"] = _create_block_table(settings.field_size, "distances")
    return tables


def _create_block_table(point_count: int, column: str, *item_shape: int) -> Table:
    """Points and a float32 `column`. Each block has a CRC-32, so that it can be read on its own."""
    points = "points", "<f4", (POINTS_PER_BLOCK, 3)
    record = [points, (column, "<f4", (POINTS_PER_BLOCK, *item_shape)), ("crc32", "<u4")]
    # Zeros pad the points. A table with one block per row would be an ordinary one.
    return Table(np.dtype(record), max(-(-point_count // POINTS_PER_BLOCK), 2))


def compute_block_checksums(blocks: Records, owner: str, first_index: int = 0) -> list[int]:
    """Each CRC-32 is seeded with the block's index and `owner`: the shape's name and row digest.

    So a block that is read alone is still tied to the manifest.
    """
    seed, rows = crc32(ascii(owner).encode()), enumerate(view_as_bytes(blocks), first_index)
    return [crc32(block[:-4].data, seed ^ index) for index, block in rows]


def view_as_bytes(records: Records) -> NDArray[np.uint8]:
    return records.view(np.uint8).reshape(len(records), records.itemsize)


def compute_digest(row: NDArray[np.uint8]) -> str:
    return f"{crc32(row.data):08x}"


def encode_shapes(
    names: Sequence[str],
    shapes: Sequence[ShapeArrays],
    levels: Mapping[int, Samples],
    tables: Mapping[str, Table],
) -> list[tuple[Row, str]]:
    """Encode a batch of shapes and their samples. Return each shape's `Row` and its digests."""
    arrays: dict[str, Any] = {
        name: np.zeros(len(shapes), table.dtype) for name, table in tables.items()
    }
    if finest := levels.get(shapes[0].grid.depth):  # Its grid is already on the host.
        arrays["grid"]["words"] = finest.grid.words
    elif "grid" in arrays:
        words = jax.device_get([shape.grid.words for shape in shapes])
        np.stack(words, out=arrays["grid"]["words"])
    np.stack([shape.encoder.words for shape in shapes], out=arrays["encoder"]["words"])
    arrays["encoder"]["transform"] = [shape.transform for shape in shapes]
    for resolution, samples in levels.items():
        _encode_level(samples, arrays[get_level_array_name(resolution)])
    if "exterior" in arrays:
        arrays["exterior"] = [encode_exterior(shape.exterior) for shape in shapes]
    for index, shape in enumerate(shapes):
        if shape.solid:
            arrays["solid"]["words"][index] = shape.solid.words
        if shape.surface:
            _encode_blocks(shape.surface, arrays["surface"]["blocks"][index])
        if shape.field:
            _encode_blocks(shape.field, arrays["field"]["blocks"][index])
    results = []
    for index, row in enumerate(split_into_rows(arrays.values())):
        digests = [*map(compute_digest, row)]
        # The checksums of blocks are set afterwards: they would cancel the content in a row's CRC.
        for (array, table), digest in zip(tables.items(), digests, strict=True):
            if table.block_count > 1:
                blocks = arrays[array]["blocks"][index]
                blocks["crc32"] = compute_block_checksums(blocks, names[index] + digest)
        results.append((row, "".join(digests)))
    return results


def split_into_rows(arrays: Iterable[Any]) -> list[Row]:
    tables = (array if isinstance(array, list) else view_as_bytes(array) for array in arrays)
    return list(zip(*tables, strict=True))


def _encode_blocks(point_set: Surface | Field, blocks: Records) -> None:
    for column in (blocks.dtype.names or ())[:-1]:
        values = bits.pad_end(getattr(point_set, column), 0, len(blocks) * POINTS_PER_BLOCK)
        blocks[column] = values.reshape(blocks[column].shape)


def _encode_level(samples: Samples, records: Records) -> None:
    if "words" in (records.dtype.names or ()):
        records["words"] = samples.grid.words
    records["values"] = bits.pack_bools(samples.values)
    for name in ("indices", "strategy", "num_structured"):
        records[name] = getattr(samples, name)


def decode_level(records: Records, grid: PackedVoxels, recipe: Recipe) -> Samples:
    return Samples(
        records["indices"],
        bits.unpack_bools(records["values"], recipe.budgets[grid.depth]),
        grid,
        records["strategy"],
        records["num_structured"],
        grid.depth,
        recipe.index_side or grid.depth,
    )
