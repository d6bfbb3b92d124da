"""Turn a broken mesh into a watertight one, through a grid of signed distances.

A part that is thinner than a voxel can fall between the grid's points. Offsetting the surface by
one voxel keeps every part, at the cost of thickening the shape by that much.
"""

import argparse
from pathlib import Path

import jax
import meshing
import numpy as np

import jaxvox


def write_broken_mesh(path):
    """Write an aeroplane: a body with a hole, and a wing without thickness that crosses it."""
    x, y, z = (np.indices((32,) * 3) + 0.5) / 32 - 0.5
    vertices, faces = meshing.extract_mesh(1 - (x / 0.45) ** 2 - (y / 0.1) ** 2 - (z / 0.1) ** 2)
    faces = faces[vertices[faces, 0].mean(1) > -0.4]
    wing = [[-0.1, 0, -0.4], [0.1, 0, -0.4], [0.1, 0, 0.4], [-0.1, 0, 0.4]]
    wing_faces = len(vertices) + np.array([[0, 1, 2], [0, 2, 3]])
    meshing.write_obj(path, np.r_[vertices, wing], np.r_[faces, wing_faces])
    return path


def make_watertight(vertices, faces, resolution):
    """Return the vertices and faces of a closed surface, in the coordinates of the input."""
    low, high = vertices[faces].min((0, 1)), vertices[faces].max((0, 1))
    edge_length = (high - low).max() * resolution / (resolution - 4)  # Leaves room for the offset.
    centre = (low + high) / 2
    frame = (*centre - edge_length / 2, edge_length)
    surface = jaxvox.sample_mesh(jax.random.key(0), vertices, faces, 1, frame=frame)
    distances = jaxvox.compute_sdf_grid(surface, resolution, offset=1 / resolution)
    vertices, faces = meshing.extract_mesh(-np.asarray(distances))
    return centre + edge_length * vertices, faces


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mesh", type=Path, nargs="?", help="by default a generated one")
    parser.add_argument("--out", type=Path, default="out/watertight/out.obj")
    parser.add_argument("--resolution", type=int, default=64, help="at least 8")
    options = parser.parse_args()

    source = options.mesh or write_broken_mesh(options.out.with_name("in.obj"))
    vertices, faces = make_watertight(*jaxvox.read_mesh(source), options.resolution)
    meshing.write_obj(options.out, vertices, faces)
    print(f"{options.out}: {len(faces):,} triangles")


if __name__ == "__main__":
    main()
