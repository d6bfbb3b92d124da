"""The pytrees that `batches` yields to a training step."""

import dataclasses
import functools

import jax
import numpy as np

from jaxvox.errors import UsageError
from jaxvox.fields.field import Field
from jaxvox.fields.surface import Surface
from jaxvox.grids.voxels import PackedVoxels, unpack
from jaxvox.runtime.ops import Array, get_namespace
from jaxvox.sampling.prepare import prepare
from jaxvox.sampling.recipe import Recipe
from jaxvox.sampling.samples import Samples, take_rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """B shapes at one level, as a pytree.

    Its leaves are compact. Pass the batch itself to a jitted step, and read its properties there.

    Attributes:
        ids: (B,) int32 indices into the dataset, or -1 for the padding of a last batch.
        encoder: The shapes at 64³, packed.
        samples: The level's `Samples`, with a leading axis of B. None with `points=0`.
        labels: (B,) int32 indices into `Dataset.classes`, or -1 for padding or no class.
        field: If requested, a `Field` of (B, N) points.
        surface: If requested, a `Surface` of (B, N) points. With `geometry=True` it can be
            queried under `jax.vmap`. Otherwise its `grid` is `encoder`.

    >>> report = jaxvox.precompute("examples/data", "out/store", resolutions=[16])
    >>> dataset = jaxvox.Dataset("out/store")
    >>> batch = next(iter(jaxvox.batches(dataset, 2, points=100)))
    >>> batch.points.shape, batch.values.shape
    ((2, 100, 3), (2, 100))
    """

    ids: Array
    encoder: PackedVoxels
    samples: Samples | None
    labels: Array | None = None
    field: Field | None = None
    surface: Surface | None = None

    @property
    def voxels(self) -> Array:
        """(B, 64, 64, 64) bool: the encoder's input."""
        return unpack(self.encoder)

    @property
    def points(self) -> Array:
        """(B, N, 3) float32, from -0.5 to 0.5."""
        return self._get_samples().points

    @property
    def values(self) -> Array:
        """(B, N) bool."""
        return self._get_samples().values

    @property
    def weights(self) -> Array:
        """(B, N) float32: ones, and zeros for padding. Without `samples`, N is 1."""
        mask = (self.ids >= 0).astype(np.float32)
        shape = self.values.shape if self.samples else (len(mask), 1)
        weights: Array = get_namespace(mask).broadcast_to(mask[:, None], shape)
        return weights

    def _get_samples(self) -> Samples:
        if self.samples is None:
            raise UsageError("the batch has no occupancy points, because `batches` got points=0")
        return self.samples


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class GridBatch:
    """B shapes that are yet to be sampled, as a pytree. Call `sample` inside the jitted step.

    Attributes:
        ids, encoder, labels, field, surface: As in `Batch`.
        keys: (B, 2) uint32 raw keys: each shape's `shape_key` for its current epoch.
        grids: The stored grids, packed.
        recipe: The dataset's recipe, at the chosen level alone. Static.
        rows: (B, N) uint32: the rows that `sample` keeps, if not all.

    >>> report = jaxvox.precompute("examples/data", "out/store", resolutions=[16])
    >>> dataset = jaxvox.Dataset("out/store")
    >>> grids = next(iter(jaxvox.batches(dataset, 2, fresh=True)))
    >>> jax.jit(jaxvox.GridBatch.sample)(grids).points.shape
    (2, 4096, 3)
    """

    ids: Array
    encoder: PackedVoxels
    keys: Array
    grids: PackedVoxels
    recipe: Recipe = dataclasses.field(metadata={"static": True})
    labels: Array | None = None
    field: Field | None = None
    surface: Surface | None = None
    rows: Array | None = None

    def sample(self) -> Batch:
        """`prepare` each shape. In epoch 0 this gives the stored samples."""
        prepare_shapes = jax.vmap(functools.partial(prepare, recipe=self.recipe))
        (samples,) = prepare_shapes(self.keys, self.grids).values()
        if self.rows is not None:
            samples = jax.vmap(take_rows)(samples, self.rows)
        return Batch(self.ids, self.encoder, samples, self.labels, self.field, self.surface)
