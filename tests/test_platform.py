"""The CPU and accelerator implementations, and the dispatch between them."""

import collections
import contextlib

import jax
import numpy as np
import pytest
import trimesh

import jaxvox
from examples import shapes
from jaxvox.grids import bits
from jaxvox.meshes import rasterize
from jaxvox.meshes.crossings import Crossings
from jaxvox.meshes.mesh import Mesh
from jaxvox.meshes.quantize import quantize_mesh
from jaxvox.pipeline import solidify
from jaxvox.runtime import platform
from jaxvox.runtime.ops import fusion_barrier
from jaxvox.sampling import batch
from tests import reference
from tests.conftest import assert_same, assert_same_datasets, write_shapes
from tests.store.helpers import RECIPE

CPU_CONTEXT = jax.make_user_context(True)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_platform_jit_selects_target_implementation(backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    traced_for_cpu = []

    @platform.platform_jit("step")
    def add_marker(x, step):
        traced_for_cpu.append(platform.is_cpu_target())
        return x + step * (111 if platform.is_cpu_target() else 222)

    assert add_marker(np.int32(0), 2) == (222 if backend == "cpu" else 444)
    assert traced_for_cpu == [backend == "cpu"]
    traced = jax.jit(jax.vmap(lambda x: add_marker(x, 1))).trace(np.arange(3))
    for target in ("cpu", "cuda", "tpu"):
        text = traced.lower(lowering_platforms=(target,)).as_text()
        assert ("<111>" in text, "<222>" in text) == (target == "cpu", target != "cpu")


def test_fusion_barrier_prevents_xla_fusion():
    """If an upgrade of JAX breaks this, results stay correct but sampling is 2.7 times slower."""

    def count_fusions(barrier):
        function = jax.jit(lambda x: barrier(x * 3 + 1) >> 2)
        compiled = function.lower(np.zeros(2**16, np.uint32)).compile()
        return compiled.as_text().count(" fusion(")

    assert count_fusions(lambda x: x) == 1
    assert count_fusions(fusion_barrier) == 2


@pytest.mark.parametrize("method", ["flood", "sealed", "two-level", "carve"])
@pytest.mark.slow
def test_parallel_scan_solidify_matches_reference(as_accelerator, method):
    grid = np.random.default_rng(0).random((9, 35, 70)) < 0.6
    grid[:, :, 3:60] &= np.indices((9, 35, 57))[1] % 5 != 2
    fill = getattr(reference, "solidify_" + method.replace("-", "_"))
    assert np.array_equal(
        jaxvox.solidify(grid, method), fill(grid, 2) if method == "sealed" else fill(grid)
    )


@pytest.fixture
def upload_sizes(monkeypatch):
    """By device function, the bytes that each of its calls uploaded from the host."""
    uploads = collections.defaultdict(list)
    for module, name in (
        (bits, "_stack_on_device"),
        (solidify, "solidify_batch"),
        (batch, "_sample_sharded_batch"),
    ):
        original = getattr(module, name)

        def record_call(*arguments, original=original, name=name):
            leaves = jax.tree.leaves(arguments)
            uploads[name].append(sum(a.nbytes for a in leaves if isinstance(a, np.ndarray)))
            return original(*arguments)

        monkeypatch.setattr(module, name, record_call)
    return uploads


@contextlib.contextmanager
def simulate_gpu_host():
    """Run the host code as for a GPU, but trace the CPU implementation, which compiles quickly."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        patch.setattr(jax, "default_device", contextlib.nullcontext)
        patch.setattr(platform, "_traces_for_cpu", CPU_CONTEXT)
        patch.setattr(solidify, "_VOXELS_PER_ACCELERATOR_CALL", 2**22)
        yield


def write_meshes(source_directory, count):
    """Write ellipsoids that cycle through closed, open, closed, and open with flipped faces."""
    rng = np.random.default_rng(0)
    source_directory.mkdir()
    for index in range(count):
        ball = trimesh.creation.icosphere(index % 3 + (index == 11)).apply_scale(
            rng.uniform(1, 2, 3)
        )
        faces = ball.faces[index % 2 * 3 :, :: -1 if index % 4 == 3 else 1]
        trimesh.Trimesh(ball.vertices, faces).export(source_directory / f"m{index}.off")
    return source_directory


@pytest.mark.slow
def test_accelerator_calls_are_batched(as_accelerator, tmp_path, output_path, upload_sizes):
    jaxvox.precompute(
        write_shapes(tmp_path / "in", 256), output_path, recipe=RECIPE, solidify="sealed"
    )
    assert upload_sizes.keys() == {"solidify_batch", "_stack_on_device", "_sample_sharded_batch"}
    assert len(upload_sizes["solidify_batch"]) + len(upload_sizes["_sample_sharded_batch"]) <= 16
    assert not any(upload_sizes["_stack_on_device"])
    assert max(upload_sizes["_sample_sharded_batch"]) <= 64 * 8  # Only keys.
    solid = reference.solidify_sealed(shapes.create_shape(5, 32), 2)
    expected = jaxvox.prepare(jaxvox.shape_key(0, "s5"), solid, recipe=RECIPE)[32]
    assert np.array_equal(jaxvox.Dataset(output_path)["s5"][32].indices, expected.indices)
    assert np.array_equal(jaxvox.Dataset(output_path)["s5"][32].voxels, solid)


@pytest.mark.slow
def test_workers_build_geometry_and_coordinator_runs_device_stages(
    tmp_path, output_path, upload_sizes, monkeypatch
):
    source_directory = write_meshes(tmp_path / "in", 24)
    options = {"recipe": RECIPE, "mesh_resolution": 64}
    (source_directory / "m5.obj").write_text("v 0 0 0\nv 1 0 0\nv 0 nan 0\nf 1 2 3\n")
    (source_directory / "m5.off").unlink()
    write_shapes(source_directory, 1)
    jaxvox.precompute(source_directory, tmp_path / "expected", workers=0, **options)
    upload_sizes.clear()
    monkeypatch.setattr(rasterize, "_plan_chunks", None)  # Only in this process.
    with simulate_gpu_host():
        report = jaxvox.precompute(source_directory, output_path, workers=2, **options)
    assert [entry.name for entry in report.skipped] == ["m5"]
    assert_same_datasets(jaxvox.Dataset(output_path), jaxvox.Dataset(tmp_path / "expected"))
    assert len(upload_sizes["solidify_batch"]) == 1  # For the voxel file.
    assert 0 < len(upload_sizes["_sample_sharded_batch"]) <= 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"mesh_resolution": 50, "axes": "x,z,-y"},
        {"mesh_resolution": 64, "frame": "binvox", "normalize": "diagonal", "solidify": "sealed"},
    ],
)
def test_accelerator_grid_transforms_match_cpu(tmp_path, output_path, options):
    source_directory = write_meshes(tmp_path / "in", 12)
    jaxvox.precompute(source_directory, tmp_path / "unbatched", recipe=RECIPE, **options)
    with simulate_gpu_host():
        jaxvox.precompute(source_directory, output_path, recipe=RECIPE, **options)
    assert_same_datasets(jaxvox.Dataset(output_path), jaxvox.Dataset(tmp_path / "unbatched"))


@pytest.mark.slow
def test_accelerator_rasterization_in_chunks_matches_cpu(request, monkeypatch):
    """A triangle soup crosses each cell often, with both orientations."""
    rng, resolution = np.random.default_rng(0), 130
    soup = rng.random((3100, 1, 3)) * 4 + rng.random((3100, 3, 3))
    faces = np.arange(soup.size // 3).reshape(-1, 3)
    mesh = quantize_mesh(Mesh(soup.reshape(-1, 3), faces), resolution, "binvox")

    def compute_raster():
        surface, _ = rasterize.rasterize_mesh(mesh, crossings := Crossings(resolution))
        return surface, crossings.sets, crossings.nearest

    expected = compute_raster()
    request.getfixturevalue("as_accelerator")
    monkeypatch.setattr(rasterize, "_TRIANGLES_PER_CHUNK", 1000)
    assert_same(compute_raster(), expected)
