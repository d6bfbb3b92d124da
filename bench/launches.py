"""Compile every jitted entry point with XLA's GPU compiler, for an H100. No GPU is needed.

It needs the jax-cuda12-plugin of JAX's own version, and nvidia-cuda-nvcc-cu12. Nothing is run, so
this gives no timing. A loop with an unknown trip count counts as one iteration.
"""

import re

import jax
import numpy as np
from jax.experimental import topologies

import jaxvox
from jaxvox.meshes import columns, crossings, interior
from jaxvox.pipeline import solidify

H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 cuda_compute_capability { major: 9 }
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84978434048
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 7 } device_description_str: "H100"
"""


def count_launches(text):
    """The kernel launches in one execution of the compiled module whose HLO is `text`."""
    bodies = dict(re.findall(r"^((?:ENTRY )?%?[\w.\-]+) \(.*?\{\n(.*?)^\}", text, re.S | re.M))

    def count_in_body(body):
        total = len(re.findall(r" (?:fusion|copy|custom-call|sort)\(", body))
        for line in body.splitlines():
            trips = re.search(r'known_trip_count":\{"n":"(\d+)', line)
            if " while(" in line or " call(" in line:
                callee = re.search(r"(?:body|to_apply)=(%?[\w.\-]+)", line)[1]
                total += count_in_body(bodies[callee]) * (int(trips[1]) if trips else 1)
            elif " conditional(" in line:
                branches = re.findall(r"%[\w.\-]+", line.partition("_computation")[2])
                total += max(count_in_body(bodies[branch]) for branch in branches)
        return total

    return count_in_body(next(body for name, body in bodies.items() if name.startswith("ENTRY")))


def create_entry_points():
    """Map each name to (function, abstract arguments, maximum launch count)."""
    array = jax.ShapeDtypeStruct
    keys, words = array((64, 2), np.uint32), array((64, 256, 256, 8), np.uint32)
    grids = jaxvox.PackedVoxels(words, 256)
    surfaces = jax.eval_shape(jax.vmap(jaxvox.sample_surface), keys, grids)
    tetrahedron = np.eye(4)[:, :3], [[0, 1, 2], [0, 2, 3], [0, 3, 1], [1, 3, 2]]
    meshes = jax.tree.map(
        lambda a: array((64, *(2**16 if n == 2**9 else n for n in a.shape)), a.dtype),
        jaxvox.sample_mesh(jax.random.key(0), *tetrahedron),
    )
    queries = array((64, 16384, 3), np.float32)
    level = jax.eval_shape(jax.vmap(jaxvox.prepare), keys, grids)[64]
    config = solidify.SolidifyConfig((256,) * 3, False, (1, 0, 2), "sealed", 2, 128, True, False)
    corners, faces = array((3, 3, 2**14), np.int16), array((2**13,), np.int32)
    crossing_sets = array(crossings.Crossings(256).sets.shape, np.uint32)

    def rasterize_faces(corners, faces):
        plans, _ = columns.plan_columns(corners, 64, 256)
        return columns.find_overlapped_voxels(plans, np.int32(0), faces, 64, 256, True)

    def vmap_call(function, *arguments, **options):
        return jax.vmap(lambda *arrays: function(*arrays, *arguments, **options))

    jobs = {
        "prepare": (vmap_call(jaxvox.prepare), (keys, grids), 120),
        "prepare, dense": (
            vmap_call(jaxvox.prepare),
            (keys, array((64, 256, 256, 256), bool)),
            120,
        ),
        "subsample": (vmap_call(jaxvox.subsample, 2048), (keys, level), 60),
        "downsample": (vmap_call(jaxvox.downsample, 64), (grids,), 20),
        "resample": (vmap_call(jaxvox.resample, 96), (grids,), 60),
        "boundary_band": (vmap_call(jaxvox.boundary_band), (grids,), 20),
        "precompute's batch": (lambda words: solidify.solidify_batch(words, config), (words,), 200),
        "rasterizing an open mesh": (rasterize_faces, (corners, faces), 80),
        "interior of an open mesh": (
            interior.fill_interior,
            (array(words.shape[1:], np.uint32), crossing_sets),
            400,
        ),
        "sample_surface": (vmap_call(jaxvox.sample_surface), (keys, grids), 120),
        "sample_field, voxels": (vmap_call(jaxvox.sample_field), (keys, surfaces), 250),
        "signed_distance, voxels": (vmap_call(jaxvox.signed_distance), (surfaces, queries), 200),
        "sample_field, 2¹⁶ faces": (vmap_call(jaxvox.sample_field), (keys, meshes), 250),
        "signed_distance, 2¹⁶ faces": (vmap_call(jaxvox.signed_distance), (meshes, queries), 200),
        "sample_edges, 2¹⁶ faces": (vmap_call(jaxvox.sample_edges, 16384), (keys, meshes), 600),
        "compute_sdf_grid, 2¹⁶ faces": (vmap_call(jaxvox.compute_sdf_grid, 64), (meshes,), 250),
    }
    for recipe in ("adaptive", "im-net", "implicit-decoder"):
        jobs[f"prepare, {recipe}"] = vmap_call(jaxvox.prepare, recipe=recipe), (keys, grids), 300
    for method in ("flood", "sealed", "two-level", "carve"):
        jobs[f"solidify, {method}"] = vmap_call(jaxvox.solidify, method), (grids,), 100
    return jobs


def main():
    jax.devices()  # Loads the plugin.
    device = topologies.get_topology_desc("h100", "cuda", topology="1x1x1", target_config=H100)
    on_gpu = jax.NamedSharding(jax.sharding.Mesh(device.devices, "gpu"), jax.P())
    exceeded = []
    print("Compiled for an H100, for 64 shapes of 256³ unless stated otherwise:")
    for name, (function, arguments, max_launches) in create_entry_points().items():
        gpu_arguments = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=on_gpu), arguments
        )
        compiled = jax.jit(function).lower(*gpu_arguments).compile()
        count = count_launches(compiled.as_text())
        temporary_mb = compiled.memory_analysis().temp_size_in_bytes >> 20
        print(
            f"{name:28}{count:6,} launches (at most {max_launches}){temporary_mb:8,} MB temporary",
            flush=True,
        )
        if count > max_launches or temporary_mb > 8192:
            exceeded.append(name)
    if exceeded:
        raise SystemExit(
            f"too many launches, or over 8 GiB of temporary memory: {', '.join(exceeded)}"
        )
