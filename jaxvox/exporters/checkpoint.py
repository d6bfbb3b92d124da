"""Exporting a store as one Orbax checkpoint of typed arrays, with a leading shape axis.

Orbax writes the checkpoint, through a type handler that fills the arrays a few shapes at a time.
"""

import asyncio
import contextlib
import dataclasses
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore

from jaxvox.fields.surface import SURFACE_POINTS
from jaxvox.grids.voxels import unpack
from jaxvox.names import compute_labels, list_classes
from jaxvox.store.reader import StoreReader
from jaxvox.training.splits import DEFAULT_FRACTIONS, assign_splits

_BATCH_BYTES = 2**25


@dataclasses.dataclass(frozen=True)
class _PendingArray:
    """Stands for an array in the checkpoint's tree."""

    leaf_index: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class _StreamingHandler(ocp.type_handlers.NumpyHandler):  # type: ignore[misc]
    """Writes what `NumpyHandler` reads: one Zarr array per leaf, here with a chunk per batch."""

    def __init__(self, read_batch: Callable[[slice], list[Any]], batch_size: int) -> None:
        super().__init__()
        self._read_batch, self._batch_size = read_batch, batch_size

    async def serialize(self, values: Sequence[_PendingArray], infos: Any, args: Any = None) -> Any:
        targets = []
        for value, info in zip(values, infos, strict=True):
            await info.await_path_creation()
            chunks = [self._batch_size, *value.shape[1:]]
            compressor = {"id": "zstd", "level": 1}
            spec = {
                "driver": "zarr",
                "kvstore": {"driver": "file", "path": f"{info.parent_dir}/{info.name}/"},
                "metadata": {"chunks": chunks, "compressor": compressor},
                "store_data_equal_to_fill_value": True,
            }
            options: Any = {"create": True, "shape": value.shape, "dtype": value.dtype}
            targets.append(await tensorstore.open(spec, **options))
        count = values[0].shape[0]
        for start in range(0, count, self._batch_size):
            leaves = self._read_batch(rows := slice(start, min(start + self._batch_size, count)))
            pairs = zip(targets, values, strict=True)
            await asyncio.gather(*(t[rows].write(leaves[v.leaf_index]).commit for t, v in pairs))
        return []


@contextlib.contextmanager
def _suppress_expected_warnings() -> Iterator[None]:
    """Orbax warns that a checkpoint has no OCDBT database, and that a registry lacks a handler."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return not re.search("Skipping merge of OCDBT|No jax.Array in", str(record.msg))

    (logger := logging.getLogger("absl")).addFilter(is_relevant)
    try:
        yield
    finally:
        logger.removeFilter(is_relevant)


@_suppress_expected_warnings()
def write_checkpoint(
    reader: StoreReader, rows: Sequence[int], directory: Path, on_progress: Callable[[int], object]
) -> None:
    """Write the shapes in `rows` into the empty `directory`."""
    names = [reader.names[row] for row in rows]
    classes = list_classes(reader.names)
    labels = np.array(compute_labels(names, classes), np.int32)
    splits = np.array([*map([*DEFAULT_FRACTIONS].index, assign_splits(names, reader.names))], "i1")

    def read_tree(indices: slice) -> dict[str, Any]:
        return _read_shapes(reader, rows[indices]) | {
            "labels": labels[indices],
            "splits": splits[indices],
        }

    def read_batch(indices: slice) -> list[Any]:
        leaves = jax.tree.leaves(read_tree(indices))
        on_progress(indices.stop)
        return leaves

    first, structure = jax.tree.flatten(read_tree(slice(1)))
    arrays = [_PendingArray(i, (len(rows), *a.shape[1:]), a.dtype) for i, a in enumerate(first)]
    batch_size = min(max(_BATCH_BYTES // sum(leaf.nbytes for leaf in first), 1), len(rows))
    handlers = (_PendingArray, _StreamingHandler(read_batch, batch_size))
    # Under `jax.distributed`, Orbax would otherwise wait for the other processes.
    process = jax.process_index()
    options = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=False,
        type_handler_registry=ocp.type_handlers.create_type_handler_registry(handlers),
        multiprocessing_options=options,
    )
    with ocp.Checkpointer(handler, multiprocessing_options=options) as checkpointer:
        metadata = {"names": names, "classes": [*classes], "splits": [*DEFAULT_FRACTIONS]}
        tree = ocp.args.PyTreeSave(jax.tree.unflatten(structure, arrays))
        checkpointer.save(checkpoint := directory / "checkpoint", tree, custom_metadata=metadata)
    for path in list(checkpoint.iterdir()):
        path.rename(directory / path.name)
    checkpoint.rmdir()


def _read_shapes(reader: StoreReader, rows: Sequence[int]) -> dict[str, Any]:
    encoder = reader.read_encoder_grids(rows)
    tree: dict[str, Any] = {"voxels": unpack(encoder), "transforms": reader.read_transforms(rows)}
    for level, samples in reader.read_levels(rows, reader.recipe.resolutions, encoder).items():
        tree[f"level_{level}"] = {"points": samples.points, "values": samples.values}
    if reader.settings.field:
        field = reader.read_field_rows(rows, starts := [0] * len(rows), reader.settings.field_size)
        surface = reader.read_surface_rows(rows, starts, SURFACE_POINTS, encoder)
        tree["field"] = {"points": field.points, "distances": field.distances}
        tree["surface"] = {"points": surface.points, "normals": surface.normals}
    return tree
