"""Time a mesh to a `Field` against Open3D's distances at the same points, and report the error."""

import functools
import importlib.util
import statistics

import jax
import numpy as np

import jaxvox
from bench.fresh import create_open3d_scene, read_normalized_mesh
from bench.meshes import write_generated_meshes
from bench.timing import compare_runs
from jaxvox.meshes.mesh import Mesh
from jaxvox.meshes.orientation import Topology
from jaxvox.meshes.quantize import quantize_mesh

VOXEL_SIZE = 1 / 256
KEY = jaxvox.shape_key(0, "bench")


def sample_mesh_field(mesh):
    return jaxvox.sample_field(KEY, jaxvox.sample_mesh(KEY, *mesh))


def describe_error(mesh, field, scene):
    """Open3D measures to buried faces too, so only a single watertight part is compared inside."""
    errors = abs(abs(field.distances) - scene.compute_distance(field.points).numpy())
    topology = Topology.from_mesh(quantize_mesh(mesh, 256, "diagonal"))
    if topology.single_sided_count or len(topology.components.is_closed) > 1:
        fraction = (errors[~field.values] < 0.51 * VOXEL_SIZE).mean()
        return f"open or of several parts: {fraction:.2%} of outside points within half a voxel"
    is_inside = scene.compute_occupancy(field.points, nsamples=3).numpy() > 0
    return (
        f"watertight: {(errors < 2e-6).mean():.3%} within 2e-6, "
        f"signs {(field.values == is_inside).mean():.3%}"
    )


def time_sdf_grid(workload, surface, scene):
    """Return the speed of `compute_sdf_grid` as a multiple of Open3D's."""
    centres = (np.moveaxis(np.indices((128,) * 3), 0, -1) + 0.5) / 128 - 0.5
    runs = {
        "compute_sdf_grid, 128³": functools.partial(jaxvox.compute_sdf_grid, surface, 128),
        "Open3D": functools.partial(scene.compute_signed_distance, centres.astype(np.float32, "C")),
    }
    seconds, peer_seconds = compare_runs(workload, runs, peer="Open3D", rounds=1).values()
    return peer_seconds / seconds


def run_section(inputs, temp_dir):
    if not importlib.util.find_spec("open3d"):
        print("This section needs open3d.")
        return
    ratios, grid_ratios = [], []
    for path in inputs.list_mesh_paths() or write_generated_meshes(temp_dir, inputs.seed)[:5]:
        _, faces = mesh = Mesh(*jaxvox.read_mesh(path))
        scene = create_open3d_scene(*read_normalized_mesh(path))
        field = jax.tree.map(np.array, sample_mesh_field(mesh))
        workload = f"{path.name[:22]}, {len(faces):,} triangles"
        report = describe_error(mesh, field, scene)
        runs = {
            "sample_mesh, sample_field": functools.partial(sample_mesh_field, mesh),
            "Open3D's queries": functools.partial(scene.compute_signed_distance, field.points),
        }
        jaxvox_seconds, peer_seconds = compare_runs(
            workload, runs, peer="Open3D's queries", rounds=3
        ).values()
        ratios.append(peer_seconds / jaxvox_seconds)
        print(f"  {report}")
        if len(ratios) % 4 == 1:  # Open3D takes several seconds for each.
            grid_ratios.append(time_sdf_grid(workload, jaxvox.sample_mesh(KEY, *mesh), scene))
    for name, values in ("fields", ratios), ("128³ grids", grid_ratios):
        print(f"geometric mean over {len(values)} {name}: {statistics.geometric_mean(values):.2f}×")
