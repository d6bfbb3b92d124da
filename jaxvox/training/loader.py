"""A Grain pipeline from a `Dataset` to training batches."""

import collections
import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding
from numpy.typing import NDArray

from jaxvox.errors import UsageError, import_extra
from jaxvox.fields.stacking import stack_and_pad_surfaces
from jaxvox.fields.surface import SURFACE_POINTS, Surface
from jaxvox.runtime.threads import count_cores
from jaxvox.sampling.keys import derive_key_data
from jaxvox.sampling.random import draw_sorted_rows
from jaxvox.sampling.recipe import Recipe, resolve_recipe
from jaxvox.sampling.samples import take_rows
from jaxvox.training.batch import Batch, GridBatch
from jaxvox.training.dataset import Dataset, summarize_names
from jaxvox.validation import validate_int

_UNBOUNDED_LENGTH = 2**40
_GOLDEN_RATIO_HASH = 0x9E3779B1
_PREFETCHED_BATCHES = 4


def batches(
    dataset: Dataset,
    batch_size: int,
    *,
    resolution: int | None = None,
    seed: int = 0,
    shuffle: bool = True,
    epochs: int | None = None,
    points: int | None = None,
    field: int | None = None,
    surface: int | None = None,
    geometry: bool = False,
    fresh: bool = False,
    sharding: Sharding | None = None,
    process: tuple[int, int] | None = None,
) -> Any:
    """Shuffled, prefetched batches of one level, as a `grain.IterDataset`.

    Epochs are shuffled separately and concatenated into one stream, which the processes read
    round-robin. Every batch has the same shape: if the stream ends, the last is padded with
    shapes of id -1 and weight 0. So `epochs=1` gives every shape exactly once.

    An iterator over the result saves its state through `grain.checkpoint.CheckpointSave`.
    Restoring it into a stream with other shapes, or another seed or batch size, is an error.

    Args:
        batch_size: Shapes in a batch, for each process.
        resolution: The level. By default, the dataset's finest.
        seed: Determines the order, and the rows that are drawn.
        epochs: The number of passes over the dataset. By default, unlimited.
        points: Draw this many of the level's rows, uniformly, and independently in each epoch.
            With 0, the level is not read.
        field: Likewise draw this many points with signed distances, as `batch.field`.
        surface: Likewise draw this many points with normals, as `batch.surface`.
        geometry: Give `batch.surface` each shape's geometry, for `sample_field` and the other
            queries under `jax.vmap`. Its points are then new in each epoch. Requires `surface`.
        fresh: Yield a `GridBatch`, whose samples are new in each epoch, instead of a `Batch`.
        sharding: Put batches on devices, split along their first axis. Otherwise they are NumPy.
            Processes that it makes replicas of each other get the same shapes.
        process: (index, count), instead of JAX's own process index and count.

    Returns:
        A stream of `Batch`, each with a leading axis of `batch_size`.

    >>> report = jaxvox.precompute("examples/data", "out/store", resolutions=[16])
    >>> dataset = jaxvox.Dataset("out/store")
    >>> [batch.ids.tolist() for batch in jaxvox.batches(dataset, 4, shuffle=False, epochs=1)]
    [[0, 1, 2, 3], [4, 5, -1, -1]]
    """
    import_extra("grain", "train")
    from jaxvox.training.iterator_state import CheckedIterDataset

    if not isinstance(dataset, Dataset):
        raise TypeError(f"dataset must be a `jaxvox.Dataset(path)`, got {dataset!r}")
    if not len(dataset):
        raise UsageError("the dataset has no shapes. A split of a few shapes can be empty.")
    batch_size = validate_int("batch_size", batch_size, 1, 2**20)
    seed = validate_int("seed", seed, 0, 2**32 - 1)
    if resolution is None:
        resolution = max(dataset.recipe.resolutions)
    recipe = resolve_recipe(dataset.recipe, [dataset.validate_level(resolution)])
    dataset.restrict_worker_to_cpu()
    index, count = _find_partition(sharding, process)
    index = validate_int("the process index", index, 0, count - 1)
    length = _UNBOUNDED_LENGTH
    if epochs is not None:
        length = len(dataset) * validate_int("epochs", epochs, 1, 2**30)
    # Raise for missing data here, not later in a prefetch thread.
    draw_sizes = {}
    if points is not None:
        min_size = 1 if fresh else 0
        draw_sizes["points"] = validate_int("points", points, min_size, recipe.budgets[resolution])
    if field is not None or surface is not None:
        (store := dataset.get_store_reader("fields")).check_has_field()
    if field is not None:
        draw_sizes["field"] = validate_int("field", field, 1, store.settings.field_size)
    if surface is not None:
        draw_sizes["surface"] = validate_int("surface", surface, 1, SURFACE_POINTS)
    if geometry and surface is None:
        raise UsageError("geometry=True requires surface=N, the number of surface points")
    if geometry:
        store.check_has_geometry(dataset.rows.tolist())
    if fresh:
        dataset.get_store_reader("fresh samples").derive_keys([0], [0])

    stream = _Stream(
        *(dataset, recipe, batch_size, seed, length, fresh, geometry),
        *(draw_sizes, sharding, index, count),
    )
    identity = {
        "dataset": summarize_names(dataset.names),
        "seed": seed,
        "shuffle": bool(shuffle),
        "batch_size": batch_size,
        "processes": count,
    }
    # Grain shuffles epoch e with `seed + e`. Hashing keeps adjacent seeds from sharing epochs.
    shuffle_seed = seed * _GOLDEN_RATIO_HASH % 2**32
    return CheckedIterDataset(stream.to_iter_dataset(shuffle, shuffle_seed), shuffle_seed, identity)


def _find_partition(sharding: Sharding | None, process: tuple[int, int] | None) -> tuple[int, int]:
    """The (index, count) of this process's partition of the stream.

    Processes whose devices hold the same rows of a batch are replicas, and share a partition.
    """
    if sharding is None or sharding.is_fully_addressable:
        return process or (jax.process_index(), jax.process_count())
    rows_by_process: dict[int, set[int]] = collections.defaultdict(set)
    indices: Any = sharding.devices_indices_map((sharding.num_devices,))
    for device, (rows,) in indices.items():
        rows_by_process[device.process_index].update(range(sharding.num_devices)[rows])
    partitions = list(dict.fromkeys(frozenset(rows) for _, rows in sorted(rows_by_process.items())))
    if any(len(rows) * len(partitions) != sharding.num_devices for rows in partitions):
        raise UsageError(
            "sharding must give any two processes the same rows of a batch or disjoint rows, and "
            f"equally many, got {sharding}"
        )
    partition = partitions.index(frozenset(rows_by_process[jax.process_index()])), len(partitions)
    if process and len(partitions) < len(rows_by_process) and tuple(process) != partition:
        raise UsageError(
            f"sharding replicates rows across processes, so process must be {partition} or None, "
            f"got {process}"
        )
    return process or partition


@dataclasses.dataclass(frozen=True)
class _Stream:
    """All epochs as one sequence of `length` positions, which the partitions read round-robin."""

    dataset: Dataset
    recipe: Recipe
    batch_size: int
    seed: int
    length: int
    fresh: bool
    geometry: bool
    draw_sizes: dict[str, int]
    sharding: Sharding | None
    partition_index: int
    partition_count: int

    def to_iter_dataset(self, shuffle: bool, shuffle_seed: int) -> Any:
        import grain

        order = grain.MapDataset.range(len(self.dataset))
        order = (order.shuffle(shuffle_seed) if shuffle else order).repeat()
        starts = grain.MapDataset.range(0, self.length, self.batch_size * self.partition_count)
        options = grain.ReadOptions(min(count_cores(), _PREFETCHED_BATCHES), _PREFETCHED_BATCHES)
        return starts.map(functools.partial(self._load_batch, order)).to_iter_dataset(options)

    def _load_batch(self, order: Any, start: int) -> Any:
        stop = start + self.batch_size * self.partition_count
        positions = range(start + self.partition_index, stop, self.partition_count)
        ids = np.array([order[i] if i < self.length else -1 for i in positions], np.int32)
        batch = self._read_batch(ids, positions)
        if self.geometry:
            # Every process must give its part of a global array the same shape.
            is_global = self.sharding is not None and not self.sharding.is_fully_addressable
            peers = range(start, stop) if is_global else ()
            peer_ids = [order[i] if i < self.length else -1 for i in peers]
            surface = self._draw_surfaces(ids, positions, peer_ids)
            batch = dataclasses.replace(batch, surface=surface)
        if self.sharding is None:
            return batch
        shard_array = functools.partial(jax.make_array_from_process_local_data, self.sharding)
        return jax.tree.map(shard_array, batch)

    def _draw_surfaces(
        self, ids: NDArray[np.int32], positions: range, peer_ids: list[int]
    ) -> Surface:
        """Surfaces with geometry, padded to fit the shapes `ids` and `peer_ids`."""
        store, rows = self.dataset.get_store_reader("surfaces"), self.dataset.rows
        keys = (derive_key_data(self.seed, "geometry", position) for position in positions)
        pairs = zip(rows[ids].tolist(), keys, strict=True)
        surfaces = [store.draw_surface(*pair, self.draw_sizes["surface"]) for pair in pairs]
        peer_rows, face_counts = rows[peer_ids], store.manifest.entries.get_column("face_count")
        if not any(face_counts[row] for row in peer_rows):
            return stack_and_pad_surfaces(surfaces)
        return stack_and_pad_surfaces(surfaces, max(map(store.count_faces, peer_rows)))

    def _read_batch(self, ids: NDArray[np.int32], positions: range) -> Batch | GridBatch:
        dataset = self.dataset
        dataset.restrict_worker_to_cpu()
        rows, reader = dataset.rows[ids].tolist(), dataset.reader
        encoder = reader.read_encoder_grids(rows)

        def derive_seeds(purpose: str) -> list[NDArray[np.uint32]]:
            return [derive_key_data(self.seed, purpose, position) for position in positions]

        def draw_start_indices(purpose: str, point_count: int) -> list[int]:
            """Points are stored in random order, so any contiguous window is a uniform sample."""
            return [int(seed.view("<u8")[0]) % point_count for seed in derive_seeds(purpose)]

        extras: dict[str, Any] = {"labels": np.where(ids < 0, np.int32(-1), dataset.labels[ids])}
        if size := self.draw_sizes.get("field"):
            store = dataset.get_store_reader("fields")
            starts = draw_start_indices("field", store.settings.field_size)
            extras["field"] = store.read_field_rows(rows, starts, size)
        if (size := self.draw_sizes.get("surface")) and not self.geometry:
            store = dataset.get_store_reader("surfaces")
            starts = draw_start_indices("surface", SURFACE_POINTS)
            extras["surface"] = store.read_surface_rows(rows, starts, size, encoder)
        drawn = None
        if size := self.draw_sizes.get("points"):
            (budget,) = self.recipe.budgets.values()
            drawn = np.stack([draw_sorted_rows(s, budget, size) for s in derive_seeds("points")])

        if self.fresh:
            epochs = [position // len(dataset) for position in positions]
            keys = dataset.get_store_reader("fresh samples").derive_keys(rows, epochs)
            grids = reader.read_grids(rows)
            return GridBatch(ids, encoder, keys, grids, self.recipe, rows=drawn, **extras)
        if size == 0:
            return Batch(ids, encoder, None, **extras)
        (samples,) = reader.read_levels(rows, self.recipe.resolutions, encoder).values()
        if drawn is not None:
            samples = take_rows(samples, drawn)
        return Batch(ids, encoder, samples, **extras)
