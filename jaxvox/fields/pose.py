"""A rotation, uniform scale and translation, from a surface's geometry to its points."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxvox.errors import UsageError
from jaxvox.runtime.ops import Array
from jaxvox.runtime.platform import contains_tracer

# Enough for a matrix that was computed with an accelerator's reduced precision.
_ORTHOGONALITY_TOLERANCE = 0.01


class Pose(NamedTuple):
    """Maps `p` to `scale * rotation @ p + translation`."""

    rotation: Array  # (3, 3), orthogonal.
    translation: Array  # (3,)
    scale: Array  # ()

    @staticmethod
    def from_arguments(rotation: ArrayLike, translation: ArrayLike, scale: ArrayLike) -> "Pose":
        """Raise for invalid values. If they are traced, every value of the result becomes NaN."""
        pose = Pose(*(jnp.asarray(value, np.float32) for value in (rotation, translation, scale)))
        if (shapes := [value.shape for value in pose]) != [(3, 3), (3,), ()]:
            raise UsageError(
                "rotation, translation and scale must have the shapes (3, 3), (3,) and (), got "
                f"{shapes}. For a batch, use `jax.vmap`."
            )
        checked, is_valid = _orthogonalize_rotation(pose)
        if not contains_tracer(is_valid) and not is_valid:
            raise UsageError(
                "rotation must be orthogonal, translation finite and scale positive, or distances "
                f"would be wrong. Got {', '.join(str(value.tolist()) for value in pose)}."
            )
        return Pose(*checked)

    def rotate_vectors(self, vectors: Array) -> jax.Array:
        return _multiply_rows(vectors, self.rotation.T)

    def transform_points(self, points: Array) -> jax.Array:
        rotated = self.scale * self.rotate_vectors(points)
        return rotated + jnp.broadcast_to(self.translation, rotated.shape)

    def inverse_transform_points(self, points: Array) -> jax.Array:
        """The inverse of `transform_points`."""
        shifted = points - jnp.broadcast_to(self.translation, points.shape)
        return _multiply_rows(shifted, self.rotation) / self.scale

    def compose_pose(self, first: "Pose | None") -> "Pose":
        if first is None:
            return self
        rotation = _multiply_rows(self.rotation, first.rotation)
        return Pose(rotation, self.transform_points(first.translation), self.scale * first.scale)


@jax.jit
def _orthogonalize_rotation(pose: Pose) -> tuple[Pose, jax.Array]:
    def compute_orthogonality_error(matrix: Array) -> jax.Array:
        return _multiply_rows(matrix.T, matrix) - np.eye(3, dtype=np.float32)

    rotation: Any = pose.rotation
    is_valid = abs(compute_orthogonality_error(rotation)).max() <= _ORTHOGONALITY_TOLERANCE
    is_valid &= (pose.scale > 0) & jnp.isfinite(pose.scale) & jnp.isfinite(pose.translation).all()
    for _ in range(2):  # Newton's iteration, which squares the error.
        rotation -= _multiply_rows(rotation, compute_orthogonality_error(rotation)) / 2
    values = rotation, pose.translation, pose.scale
    return Pose(*(jnp.where(is_valid, value, np.nan) for value in values)), is_valid


def _multiply_rows(rows: Array, matrix: Array) -> jax.Array:
    """`rows @ matrix` for (..., 3) rows, in the full precision that an accelerator's lacks."""
    return jnp.matmul(rows, matrix, precision="highest")
