"""Sampling signed distances near a surface and uniformly in its cube."""

import dataclasses
import math
import types
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxvox.errors import UsageError
from jaxvox.fields.distance import compute_distances
from jaxvox.fields.sharp_edges import sample_edges
from jaxvox.fields.surface import Surface, check_surface
from jaxvox.grids.bits import U32
from jaxvox.runtime.ops import Array, cast_varying_like, fusion_barrier, gather, loop_vmap_on_cpu
from jaxvox.runtime.platform import platform_jit
from jaxvox.sampling import random
from jaxvox.sampling.keys import Purpose, derive_stream_seed, get_key_data
from jaxvox.validation import validate_int

NEAR = types.MappingProxyType({0.0025: 131_072, 0.025: 131_072})
UNIFORM = 131_072
MAX_FIELD_POINTS = 2**26


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Field:
    """Points with their signed distances, in random order, as a pytree.

    Leaves may have leading batch axes.

    Attributes:
        points: (N, 3) float32, in the coordinates of `Samples.points`.
        distances: (N,) float32, negative inside.

    >>> jaxvox.Field(np.zeros((2, 3)), np.array([-0.1, 0.2])).values.tolist()
    [True, False]
    """

    points: Array
    distances: Array

    @property
    def values(self) -> Array:
        """(N,) bool: whether each point is inside."""
        return self.distances < 0


def sample_field(
    key: Array,
    surface: Surface,
    *,
    near: Mapping[float, int] = NEAR,
    uniform: int = UNIFORM,
    near_edges: Mapping[float, int] = types.MappingProxyType({}),
) -> Field:
    """Sample points around a surface, and compute their signed distances to it.

    Args:
        key: A JAX key, such as `shape_key(seed, name)`.
        surface: One shape's `Surface`.
        near: The number of surface points with Gaussian noise, by standard deviation. Static.
        uniform: The number of points to sample uniformly in the cube. Static.
        near_edges: As `near`, for points from `sample_edges`. Static.

    Returns:
        A `Field` of (N, 3) points, where N is the sum of the counts. It has no gradient.

    >>> cube = jaxvox.sample_surface(jax.random.key(0), np.ones((8, 8, 8), bool), 16384)
    >>> jaxvox.sample_field(jax.random.key(1), cube, near={0.01: 300}, uniform=100).distances.shape
    (400,)
    """
    check_surface(surface)
    groups = [validate_counts(*pair) for pair in (("near", near), ("near_edges", near_edges))]
    uniform = validate_int("uniform", uniform, 0, MAX_FIELD_POINTS)
    near_count, edge_count = (sum(count for _, count in group) for group in groups)
    validate_int("the number of points", near_count + edge_count + uniform, 1, MAX_FIELD_POINTS)
    edges = sample_edges(key, surface, edge_count).points if edge_count else None
    deviations = np.array([deviation for group in groups for deviation, _ in group], np.float32)
    counts = *(count for group in groups for _, count in group), uniform
    cube = np.array([0, 0, 0, 1], np.float32)
    return draw_field(get_key_data(key), surface, deviations, cube, counts, edges)


def validate_counts(name: str, counts: Mapping[float, int]) -> tuple[tuple[float, int], ...]:
    """Return (deviation, count) pairs. They are sorted, so equal mappings give equal samples."""
    if not isinstance(counts, Mapping) or not all(0 <= key < math.inf for key in counts):
        raise UsageError(f"{name} is {counts!r}, but must map deviations to counts: {{0.01: 1000}}")
    return tuple(
        (float(key), validate_int(f"{name}[{key}]", counts[key], 0, MAX_FIELD_POINTS))
        for key in sorted(counts)
    )


def draw_field(
    key: Array,
    surface: Surface,
    deviations: Array,
    cube: Array,
    counts: tuple[int, ...],
    edges: Array | None = None,
) -> Field:
    """Run `sample_field` with `counts[-1]` uniform points in `cube`: (*centre, edge_length).

    The last of the other points are near `edges`, one for each of its rows.
    """
    # Two programs, since only the second depends on the number of triangles.
    points = _draw_points(key, lax.stop_gradient(surface.points), edges, deviations, cube, counts)
    return Field(points, lax.stop_gradient(compute_distances(surface, points)))


@platform_jit("counts")
def _draw_points(
    key: Array,
    points: Array,
    edges: Array | None,
    deviations: Array,
    cube: Array,
    counts: tuple[int, ...],
) -> jax.Array:
    total = sum(counts)

    @loop_vmap_on_cpu
    def draw_points(
        key: Array, points: Array, edges: Array | None, deviations: Array, cube: Array
    ) -> list[jax.Array]:
        seed, rows = derive_stream_seed(key, 0, Purpose.FIELD), lax.iota(U32, total)
        order_seed = derive_stream_seed(key, 0, Purpose.FIELD_ORDER)
        ranks = random.draw_shuffled_ranks(order_seed, jnp.full_like(seed[0], total), total)
        scales = jnp.zeros(total, np.float32)
        for group in range(len(deviations)):
            scales = jnp.where(ranks >= sum(counts[:group]), deviations[group], scales)
        indices = fusion_barrier(random.generate_words(seed, 4 * rows + 3) % len(points))
        if edges is not None:
            first = total - counts[-1] - len(edges)
            edge_rows = jnp.minimum(ranks - first, len(edges) - 1) + len(points)
            indices = jnp.where(ranks >= first, edge_rows, indices)
            points = jnp.concatenate([points, edges])
        columns = []
        for axis in range(3):
            fraction = random.to_unit_interval(random.generate_words(seed, 4 * rows + axis))
            noise = lax.erf_inv(2 * fraction - 1) * math.sqrt(2)
            near = gather(fusion_barrier(jnp.asarray(points)[:, axis]), indices) + scales * noise
            uniform = cube[axis] + cube[3] * (fraction - 0.5)
            columns.append(fusion_barrier(jnp.where(ranks < total - counts[-1], near, uniform)))
        return columns

    arguments = key, points, edges, deviations, cube
    columns = draw_points(*cast_varying_like(arguments, arguments))
    return jnp.stack(columns, 1)
