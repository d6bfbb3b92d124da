"""Batches with geometry, batches without a level, and the options of a stored field."""

import itertools
import sys

import jax
import numpy as np
import pytest
import trimesh

import jaxvox
from examples import shapes
from jaxvox import Dataset, UsageError
from jaxvox.store.reader import StoreReader
from tests.cli.test_faults import build_host_commands, run_concurrently
from tests.conftest import DATA, assert_same, build_command, run_process

OPTIONS = {"resolutions": [16], "field": True, "mesh_resolution": 32}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("geometry")
    shapes.write_binvox(root / "in/d.binvox", shapes.create_shape(0, 32))
    trimesh.creation.box((1, 2, 3)).export(root / "in/a.obj")
    trimesh.creation.cone(1, 2).export(root / "in/b.obj")
    trimesh.creation.icosphere(3).export(root / "in/c.obj")
    return Dataset(jaxvox.precompute(root / "in", root / "out", grids_only=True, **OPTIONS).output)


def create_batches(dataset, **options):
    return jaxvox.batches(dataset, 2, points=0, surface=64, geometry=True, **options)


@pytest.mark.slow
@pytest.mark.parametrize("device_count", [1, 2])
def test_batch_distances_under_jit_match_dataset_surface(dataset, device_count):
    @jax.jit
    @jax.vmap
    def draw_field(surface):
        return jaxvox.sample_field(jax.random.key(0), surface, near={0.001: 400}, uniform=100)

    mesh = jax.make_mesh((device_count,), ("data",), devices=jax.devices()[:device_count])
    sharding = jax.NamedSharding(mesh, jax.P("data")) if device_count > 1 else None
    for batch in create_batches(
        dataset.subset([0, 3, 2, 1]), shuffle=False, epochs=1, sharding=sharding
    ):
        field = jax.device_get(draw_field(batch.surface))
        for row, name in enumerate(np.array(list("adcb"))[np.asarray(batch.ids)]):
            expected = jaxvox.signed_distance(dataset.surface(str(name)), field.points[row])
            assert abs(field.distances[row] - np.asarray(expected)).max() < 1e-6


def test_batch_is_padded_to_its_own_largest_mesh(dataset):
    first, second = create_batches(dataset.subset([0, 1, 2]), shuffle=False, epochs=1)
    assert [batch.surface.geometry.radii.shape for batch in (first, second)] == [
        (2, 512),
        (2, 4096),
    ]


def test_resumed_stream_repeats_points_that_differ_between_epochs(dataset):
    stream = create_batches(dataset.subset([0, 1]), shuffle=False)
    first = next(iterator := iter(stream))
    (resumed := iter(stream)).set_state(iterator.get_state())
    assert_same(second := next(iterator), next(resumed))
    assert not np.array_equal(first.surface.points, second.surface.points)


@pytest.mark.slow
def test_processes_pad_global_batch_equally(dataset):
    script = (
        "import sys, jax, jaxvox\n"
        "jax.distributed.initialize(sys.argv[4], 2, int(sys.argv[-1]),\n"
        "    cluster_detection_method='deactivate', coordinator_bind_address=sys.argv[4])\n"
        "sharding = jax.NamedSharding(jax.make_mesh((2,), ('data',)), jax.P('data'))\n"
        "dataset = jaxvox.Dataset(sys.argv[1]).subset([0, 2, 1, 3])\n"
        "options = dict(points=0, surface=8, geometry=True, shuffle=False, epochs=1)\n"
        "stream = jaxvox.batches(dataset, 1, sharding=sharding, **options)\n"
        "print([batch.surface.geometry.radii.shape for batch in stream])"
    )
    commands = build_host_commands([sys.executable, "-c", script, dataset.path])
    assert all("[(2, 4096), (2, 512)]" in output for output in run_concurrently(commands, 0))


def test_batch_without_level_reads_no_level(dataset, monkeypatch):
    monkeypatch.setattr(StoreReader, "read_levels", None)
    monkeypatch.setattr(StoreReader, "read_grids", None)
    (batch,) = jaxvox.batches(dataset.subset([0]), 2, points=0, epochs=1)
    assert (batch.samples, batch.weights.tolist()) == (None, [[1], [0]])
    with pytest.raises(UsageError, match="points=0"):
        _ = batch.points
    with pytest.raises(UsageError, match="requires surface=N"):
        jaxvox.batches(dataset, 2, geometry=True)


@pytest.mark.slow
@pytest.mark.parametrize("extra", [(), ("--grids-only",)])
def test_stored_field_has_requested_counts(output_path, extra):
    source = DATA / "solids/sharp_edge.obj"
    options = "--resolutions", 16, "--field", "--mesh-resolution", 32, "--uniform", 1, *extra
    near = "--near", "0.1=4000", "--near", "1e-3=1000"
    run_process(build_command("prepare", source, "-o", output_path, *options, *near))
    dataset, counts = Dataset(output_path), {"near": {0.001: 1000, 0.1: 4000}, "uniform": 1}
    expected = jaxvox.sample_field(jaxvox.shape_key(0, source.stem), dataset.surface(0), **counts)
    assert np.allclose(dataset.field(0).points, expected.points, atol=1e-6)
    for batch in itertools.islice(jaxvox.batches(dataset, 1, points=0, field=5001), 3):
        assert_same(np.sort(batch.field.distances[0]), np.sort(dataset.field(0).distances))
    same = OPTIONS | counts | {"grids_only": bool(extra)}
    assert jaxvox.precompute(source, output_path, **same).unchanged == 1
    with pytest.raises(jaxvox.StoreError, match="uniform: stored 1, requested 2"):
        jaxvox.precompute(source, output_path, **same | {"uniform": 2})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"uniform": 5}, "require --field"),
        ({"field": True, "near": {-1: 5}}, "must map deviations to counts"),
        ({"field": True, "near": {}, "uniform": 0}, "number of field points is 0"),
    ],
)
def test_invalid_field_counts_are_rejected(source_directory, output_path, options, message):
    with pytest.raises(UsageError, match=message):
        jaxvox.precompute(source_directory, output_path, **options)
