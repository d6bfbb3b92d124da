"""Points on a solid's surface, with the geometry that distances are measured to."""

import dataclasses

import jax
from numpy.typing import ArrayLike

from jaxvox.errors import UsageError
from jaxvox.fields.pose import Pose
from jaxvox.fields.triangle_tree import TriangleGeometry
from jaxvox.fields.voxel_tree import VoxelGeometry
from jaxvox.grids.voxels import PackedVoxels
from jaxvox.runtime.ops import Array

type Geometry = TriangleGeometry | VoxelGeometry

SURFACE_POINTS = 262_144
MAX_SURFACE_POINTS = 2**24


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Surface:
    """Points on a solid's surface, uniform by area and in random order, as a pytree.

    Leaves may have leading batch axes. An empty shape has no surface: its rows are all zero.

    Attributes:
        points: (N, 3) float32, in the cube from -0.5 to 0.5 of `Samples.points`.
        normals: (N, 3) float32 unit vectors that point outward.
        grid: The solid, packed. Its extent is that cube, before any `transform`.
        geometry: What `signed_distance` measures to, in an internal form: a mesh's exterior
            triangles, or the faces of `grid`. A surface without it cannot be queried.
        pose: What `transform` has applied to the points, and applies to each query.

    >>> cube = jaxvox.sample_surface(jax.random.key(0), np.ones((8, 8, 8), bool), 16384)
    >>> cube.points.shape, cube.grid.shape
    ((16384, 3), (8, 8, 8))
    """

    points: Array
    normals: Array
    grid: PackedVoxels
    geometry: Geometry | None = None
    pose: Pose | None = None

    def transform(
        self,
        rotation: ArrayLike = ((1, 0, 0), (0, 1, 0), (0, 0, 1)),
        translation: ArrayLike = (0, 0, 0),
        scale: ArrayLike = 1,
    ) -> "Surface":
        """Move the shape, so that its point `p` is at `scale * rotation @ p + translation`.

        Normals, distances and edges follow. It works under `jit` and `vmap`, where invalid values
        cannot raise an error, and make all points and distances NaN instead.

        Args:
            rotation: A (3, 3) orthogonal matrix, which may include a reflection.
            translation: (3,).
            scale: A positive number.
        """
        _check_unbatched(self)
        pose = Pose.from_arguments(rotation, translation, scale)
        points, normals = pose.transform_points(self.points), pose.rotate_vectors(self.normals)
        pose = pose.compose_pose(self.pose)
        return dataclasses.replace(self, points=points, normals=normals, pose=pose)


def check_surface(surface: Surface) -> None:
    """Raise unless `surface` is one shape's, and can be queried."""
    if not isinstance(surface, Surface):
        raise TypeError("surface must be a `Surface`, from `sample_mesh` or `sample_surface`")
    if surface.geometry is None:
        raise UsageError(
            "surface has points but no geometry, so its distances are unknown. For a batch, use "
            "`batches(..., geometry=True)`. For a mesh in a store of an older jaxvox, run its "
            "`jaxvox prepare` again."
        )
    _check_unbatched(surface)


def _check_unbatched(surface: Surface) -> None:
    if surface.points.ndim != 2:
        raise UsageError(
            f"surface must be one shape's, but its points have shape {surface.points.shape}. "
            "For a batch, use `jax.vmap`."
        )
