"""Time a mesh file to a solid 256³ grid against Open3D or, without it, the slower trimesh.

Each peer voxelizes the surface and then fills it with `fill_voids`, a fast flood fill.
"""

import importlib.util
from functools import partial

import numpy as np
import trimesh

import jaxvox
from bench.timing import compare_runs

RESOLUTION = 256


def voxelize_with_jaxvox(path):
    return jaxvox.voxelize(*jaxvox.read_mesh(path), RESOLUTION, solid=True)


def voxelize_with_trimesh(path):
    import fill_voids

    mesh = trimesh.load_mesh(path)
    return fill_voids.fill(
        mesh.voxelized(np.linalg.norm(mesh.extents) / RESOLUTION, max_iter=12).matrix
    )


def voxelize_with_open3d(path):
    import fill_voids
    import open3d

    mesh = open3d.io.read_triangle_mesh(str(path))
    low, high = mesh.get_min_bound(), mesh.get_max_bound()
    edge_length = np.linalg.norm(high - low)
    low = (low + high - edge_length) / 2
    voxels = open3d.geometry.VoxelGrid.create_from_triangle_mesh_within_bounds(
        mesh, edge_length / RESOLUTION, low, low + edge_length
    )
    grid = np.zeros((RESOLUTION,) * 3, bool)
    grid[tuple(np.array([voxel.grid_index for voxel in voxels.get_voxels()]).T)] = True
    return fill_voids.fill(grid)


def write_generated_meshes(directory, seed):
    rng = np.random.default_rng(seed)
    rotation = trimesh.transformations.random_rotation_matrix(rng.random(3))
    meshes = {
        "box.off": trimesh.creation.box(rng.uniform(1, 2, 3)),
        "tube.stl": trimesh.creation.annulus(0.6, 1, rng.uniform(1, 3), sections=256),
        "torus.obj": trimesh.creation.torus(1, rng.uniform(0.2, 0.4), 128, 64),
        "ball.ply": trimesh.creation.icosphere(6),
        "large.stl": trimesh.creation.torus(1, 0.4, 1000, 500),
        "large.obj": trimesh.creation.torus(1, 0.4, 1000, 500),
    }
    for name, mesh in meshes.items():
        mesh.apply_transform(rotation).export(directory / name)
    return [directory / name for name in meshes]


def run_section(inputs, temp_dir):
    name, peer = "trimesh", voxelize_with_trimesh
    if importlib.util.find_spec("open3d"):
        importlib.import_module("open3d")  # Keeps the import out of the timings.
        name, peer = "Open3D", voxelize_with_open3d
    for path in inputs.list_mesh_paths() or write_generated_meshes(temp_dir, inputs.seed):
        workload = f"{path.name}, {len(jaxvox.read_mesh(path)[1]):,} triangles"
        # The user's meshes may have holes, which the peer does not fill.
        assert (
            inputs.directory or abs(peer(path).sum() / voxelize_with_jaxvox(path).sum() - 1) < 0.05
        )
        runs = {"jaxvox": partial(voxelize_with_jaxvox, path), name: partial(peer, path)}
        compare_runs(workload, runs, peer=name, rounds=3)
