"""Every public array function, on a batch that is sharded over two devices."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxvox
from examples import shapes
from tests import golden

RECIPE = jaxvox.Recipe({8: 100, 16: 500})
ROTATION = np.array([[0, 0.6, 0.8], [0, -0.8, 0.6], [1, 0, 0]], np.float32)
# Each takes one shape's key, voxels and mesh surface.
FUNCTIONS = {
    "pack, unpack": lambda k, v, s: (jaxvox.pack(v), jaxvox.unpack(jaxvox.pack(v))),
    "downsample": lambda k, v, s: [jaxvox.downsample(v, 8, kernel=x) for x in ("dense", "packed")],
    "resample": lambda k, v, s: jaxvox.resample(v, 12),
    "boundary_band": lambda k, v, s: jaxvox.boundary_band(v),
    "solidify": lambda k, v, s: [jaxvox.solidify(v, m) for m in ("sealed", "two-level", "carve")],
    "prepare": lambda k, v, s: jaxvox.prepare(k, v, recipe=RECIPE),
    "sample_points": lambda k, v, s: jaxvox.sample_points(k, v, 200),
    "sample_pixels, subsample": lambda k, v, s: jaxvox.subsample(k, jaxvox.sample_pixels(v[8]), 9),
    "sample_surface, signed_distance": lambda k, v, s: jaxvox.signed_distance(
        jaxvox.sample_surface(k, v, 50), s.points
    ),
    "transform, sample_field": lambda k, v, s: jaxvox.sample_field(
        k, s.transform(ROTATION, scale=0.9), near={0.01: 40}, uniform=10
    ),
    "sample_edges": lambda k, v, s: jaxvox.sample_edges(k, s, 50).points,
    "compute_sdf_grid": lambda k, v, s: jaxvox.compute_sdf_grid(s, 4),
}
HAS_SEARCH = {*list(FUNCTIONS)[-4:]}


@functools.cache
def create_batch():
    vertices, faces = map(np.array, golden.create_open_pyramid())
    keys = np.stack([jax.random.key_data(jaxvox.shape_key(0, name)) for name in "abcd"])
    surfaces = [
        jaxvox.sample_mesh(key, vertices * [1, 1, 1 + index / 4], faces, 50, resolution=16)
        for index, key in enumerate(keys)
    ]
    return keys, shapes.create_batch(4, 16), jaxvox.stack_surfaces(surfaces)


@functools.cache
def compute_expected(name):
    items = (jax.tree.map(lambda leaf, i=i: leaf[i], create_batch()) for i in range(4))
    results = [jax.device_get(FUNCTIONS[name](*item)) for item in items]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *results)


def assert_close(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.asarray(a), b, rtol=0, atol=1e-6, strict=True)


def create_mesh(axis_type):
    return jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices("cpu")[:2])


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_sharded_result_equals_direct_calls(name, axis_type):
    function, mesh, expected = FUNCTIONS[name], create_mesh(axis_type), compute_expected(name)

    def scan_shapes(*batch):
        return jax.lax.scan(lambda _, item: (None, function(*item)), None, batch)[1]

    with jax.set_mesh(mesh):
        sharded = jax.device_put(create_batch(), jax.P("data"))
        assert_close(jax.jit(jax.vmap(function))(*sharded), expected)
        # Inside `shard_map`, the type of an axis makes no difference.
        if axis_type == AxisType.Explicit or name not in HAS_SEARCH:
            per_device = jax.shard_map(scan_shapes, in_specs=jax.P("data"), out_specs=jax.P("data"))
            assert_close(jax.jit(per_device)(*sharded), expected)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=str)
def test_distances_of_sharded_points_keep_their_sharding(axis_type):
    surface = jax.tree.map(lambda leaf: leaf[0], create_batch()[2])
    points = np.random.default_rng(0).uniform(-0.5, 0.5, (6, 10, 3)).astype(np.float32)
    expected = np.asarray(jaxvox.signed_distance(surface, points))
    sharding = jax.NamedSharding(create_mesh(axis_type), jax.P(None, "data"))
    for function in jaxvox.signed_distance, jax.jit(jaxvox.signed_distance):
        actual = function(surface, jax.device_put(points, sharding))
        assert_close(actual, expected)
        assert axis_type == AxisType.Auto or actual.sharding.is_equivalent_to(sharding, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["pack, unpack", "solidify", "sample_points", "transform, sample_field"]
)
def test_explicit_axes_work_without_current_mesh(name):
    sharding = jax.NamedSharding(create_mesh(AxisType.Explicit), jax.P("data"))
    actual = jax.vmap(FUNCTIONS[name])(*jax.device_put(create_batch(), sharding))
    assert_close(actual, compute_expected(name))
