"""Extract a mesh from a network's values on a grid, and write it."""

import numpy as np
from skimage.measure import marching_cubes


def extract_mesh(values):
    """The vertices, in [-0.5, 0.5]³, and faces of the surface around the positive `values`."""
    if values.max() <= 0:
        return np.zeros((0, 3)), np.zeros((0, 3), int)
    padded = np.pad(values, 1, constant_values=values.min())
    vertices, faces, *_ = marching_cubes(padded, 0, gradient_direction="ascent")
    return (vertices - 0.5) / len(values) - 0.5, faces


def transform_points(points, transform):
    return points @ transform[:3, :3].T + transform[:3, 3]


def write_obj(path, vertices, faces):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        np.savetxt(file, vertices, "v %f %f %f")
        np.savetxt(file, faces + 1, "f %d %d %d")
