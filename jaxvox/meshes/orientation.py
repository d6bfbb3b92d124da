"""The connected components of a mesh, and their outward orientation.

Two faces are connected if no third face shares their common edge. Files often hold components with
inverted or inconsistent winding, which viewers do not reveal.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxvox.meshes.quantize import QuantizedMesh
from jaxvox.meshes.shells import label_shells
from jaxvox.meshes.topology import find_adjacent_faces, find_repeated_faces, hash_faces, merge_sets
from jaxvox.meshes.triangles import split_into_blocks
from jaxvox.meshes.vectors import cross, dot

_MIN_CONVEX_DEPTH = 0.25  # In voxels. An open component with less mean depth counts as flat.
# Relative to the grid's edge. A flatter closed component is two coincident sides of a sheet.
_MIN_CLOSED_DEPTH = 1e-6
# One side needs this many times the other's hits. A bent surface like a backdrop has about 1.
_HIT_RATIO = 1.5


class Components(NamedTuple):
    """A mesh whose C components each have consistent winding: that of most of their faces."""

    mesh: QuantizedMesh
    labels: NDArray[np.intp]  # (F,) the component of each face.
    is_closed: NDArray[np.bool_]  # (C,)
    convexity_sign: NDArray[Any]  # (C,) 1 if convex from the front, -1 if concave, 0 if flat.
    moments: NDArray[np.float64]  # (8, C) from `_sum_moments`.

    @staticmethod
    def from_mesh(mesh: QuantizedMesh, face_hashes: NDArray[np.uint64]) -> "Components":
        first, second, is_opposed = find_adjacent_faces(mesh)
        links = np.arange(0, 2 * len(mesh.faces), 2, dtype=np.int32)
        # Merge consistent pairs first, so that a non-orientable loop never flips only one of them.
        for parity in (False, True):
            mask = is_opposed == parity
            links = merge_sets(links, first[mask], second[mask], parity)
        labels = np.cumsum(links == np.arange(0, 2 * len(links), 2)).take(links >> 1) - 1
        if is_opposed.any():
            majority_parity = np.bincount(labels, 2 * (links & 1) - 1) > 0
            flip_mask = (links & 1) != majority_parity[labels]
            mesh = flip_faces(mesh, flip_mask)
            face_hashes = np.where(flip_mask, -face_hashes, face_hashes)
        boundary_hashes = np.zeros(labels.max() + 1, np.uint64)
        np.add.at(boundary_hashes, labels, face_hashes)
        is_closed, moments = boundary_hashes == 0, _sum_moments(mesh, labels)
        # The area-weighted depth of each component's centroid behind its faces.
        height, *means = moments[1:] / np.maximum(moments[0], 1e-30)
        depths = height - dot(means[3:], means[:3])
        min_depths = np.where(is_closed, _MIN_CLOSED_DEPTH * mesh.resolution, _MIN_CONVEX_DEPTH)
        convexity_sign = np.sign(depths) * (np.abs(depths) > min_depths)
        return Components(mesh, labels, is_closed, convexity_sign, moments)

    def find_enclosed_sides(self, has_area: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return (C, 2): whether each component's front and back bound an enclosed volume.

        A component encloses one alone if it is closed, or together with others that it touches.
        """
        is_enclosed = self.is_closed[:, None] & (self.convexity_sign[:, None] == [-1, 1])
        is_open = ~self.is_closed.take(self.labels) & has_area
        if is_open.any() and np.ptp(labels := self.labels[is_open]):
            open_mesh = self.mesh._replace(faces=self.mesh.faces[is_open])
            shells = label_shells(open_mesh, labels, len(is_enclosed))
            areas = np.bincount(shells.ravel(), self.moments[0].repeat(2))
            volumes = np.bincount(shells.ravel(), np.outer(self.moments[1], [-1, 1]).ravel())
            is_cell = volumes > _MIN_CLOSED_DEPTH * self.mesh.resolution * areas
            # With one shell on both sides, a component merely hangs in that shell's region.
            is_wall = ~self.is_closed & (shells[:, 0] != shells[:, 1])
            is_enclosed |= is_cell[shells] & is_wall[:, None]
        return np.asarray(is_enclosed)

    def find_inverted_faces(self, fronts: NDArray[Any], backs: NDArray[Any]) -> NDArray[np.bool_]:
        """Return the (F,) mask of faces to flip, given the results of `find_visible_faces`.

        A component is oriented on its own if its convexity and visibility agree. Neither suffices:
        a cup's inner wall is concave, and only the back of a shelf may be visible. All other
        components are flipped together or not at all.
        """
        sign = self.convexity_sign
        front = np.bincount(self.labels[fronts], minlength=len(sign))
        back = np.bincount(self.labels[backs], minlength=len(sign))
        is_certain = np.where(sign > 0, front > _HIT_RATIO * back, back > _HIT_RATIO * front)
        is_mesh_inverted = back[~self.is_closed].sum() > _HIT_RATIO * front.sum()
        is_inverted = np.where(is_certain & (sign != 0), sign < 0, is_mesh_inverted)
        return np.asarray(is_inverted.take(self.labels))


class Topology(NamedTuple):
    """A mesh without repeated faces, divided by how its components bound a solid.

    Attributes:
        components: All of them.
        watertight: The faces of those that enclose a volume, wound outward, and degenerate faces.
        open: The other components. Reversed copies of their double-sided faces come last.
        single_sided_count: The number of faces in `open` before those copies.
    """

    components: Components
    watertight: QuantizedMesh
    open: Components
    single_sided_count: int

    @staticmethod
    def from_mesh(mesh: QuantizedMesh, *, is_all_open: bool = False) -> "Topology":
        hashes = hash_faces(mesh)
        is_first, is_double_sided = find_repeated_faces(hashes)
        if not is_first.all():
            mesh = mesh._replace(faces=mesh.faces[is_first])
            hashes, is_double_sided = hashes[is_first], is_double_sided[is_first]
        components = Components.from_mesh(mesh, hashes)
        mesh, labels = components.mesh, components.labels
        front, back = components.find_enclosed_sides(hashes != 0).take(labels, 0).T
        is_open = (~front & ~back | is_all_open) & (hashes != 0)
        outward = flip_faces(mesh, front)
        doubled = is_open & is_double_sided
        open_components = components._replace(
            mesh=mesh._replace(faces=np.r_[mesh.faces[is_open], mesh.faces[doubled, ::-1]]),
            labels=np.r_[labels[is_open], labels[doubled]],
        )
        # A wall between two enclosed volumes is in neither part.
        watertight = outward._replace(faces=outward.faces.compress(~is_open & ~(front & back), 0))
        return Topology(components, watertight, open_components, int(is_open.sum()))

    def get_distinct_mesh(self) -> QuantizedMesh:
        """Return the watertight faces, then the open ones without their reversed copies."""
        open_faces = self.open.mesh.faces[: self.single_sided_count]
        return self.watertight._replace(faces=np.r_[self.watertight.faces, open_faces])

    def has_single_sided_face(self) -> bool:
        """Whether an open component has a back, behind which there can be an interior."""
        return len(self.open.labels) < 2 * self.single_sided_count


def flip_faces(mesh: QuantizedMesh, flip_mask: NDArray[np.bool_]) -> QuantizedMesh:
    if not flip_mask.any():
        return mesh
    return mesh._replace(faces=np.where(flip_mask[:, None], mesh.faces[:, ::-1], mesh.faces))


def _sum_moments(mesh: QuantizedMesh, labels: NDArray[np.intp]) -> NDArray[np.float64]:
    """Integrate 1, position · normal, the normal and the position over each component, doubled."""
    sums = np.zeros((8, labels.max() + 1))
    for block in split_into_blocks(len(labels)):
        a, b, c = mesh.gather_corners(block)
        normals, centres = cross(b - a, c - a), (a + b + c) / 3
        areas = np.sqrt(dot(normals, normals))
        terms = areas, dot(centres, normals), *normals, *centres * areas
        for total, term in zip(sums, terms, strict=True):
            total += np.bincount(labels[block], term, len(total))
    return sums
