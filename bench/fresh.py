"""Time distances at new points inside a jitted step, against Open3D. Both build their trees."""

import jax
import numpy as np

import jaxvox
from bench.timing import compare_runs
from bench.workers import link_meshes

BATCH_SIZE, SHAPE_COUNT = 8, 24
COUNTS = {"near": {0.0025: 6144, 0.025: 6144}, "uniform": 4096}


@jax.jit
@jax.vmap
def draw_fields(surface):
    return jaxvox.sample_field(jax.random.key(0), surface, **COUNTS)


def create_open3d_scene(vertices, faces):
    import open3d

    scene = open3d.t.geometry.RaycastingScene()
    scene.add_triangles(vertices, faces)
    return scene


def read_normalized_mesh(path):
    """The mesh in the unit cube, with the dtypes that Open3D takes."""
    vertices, faces = jaxvox.read_mesh(path)
    low, high = vertices[faces].min((0, 1)), vertices[faces].max((0, 1))
    normalized = (vertices - (low + high) / 2) / np.linalg.norm(high - low)
    return normalized.astype(np.float32), faces.astype(np.uint32)


def time_fresh_distances(inputs, temp_dir):
    directory, store = link_meshes(inputs, temp_dir / "meshes", SHAPE_COUNT), temp_dir / "geometry"
    jaxvox.precompute(directory, store, field=True, grids_only=True)
    options = {"points": 0, "surface": 4096, "geometry": True, "shuffle": False}
    stream = jaxvox.batches(jaxvox.Dataset(store), BATCH_SIZE, epochs=1, **options)
    surfaces = jax.device_put([batch.surface for batch in stream])
    mesh = jax.make_mesh((np.gcd(jax.device_count(), BATCH_SIZE),), ("data",))
    sharded = jax.device_put(surfaces, jax.NamedSharding(mesh, jax.P("data")))
    fields = jax.device_get([*map(draw_fields, surfaces)])
    meshes = [read_normalized_mesh(path) for path in sorted(directory.iterdir())]
    points = np.concatenate([field.points for field in fields])

    def query_open3d():
        pairs = zip(meshes, points, strict=True)
        return [create_open3d_scene(*m).compute_signed_distance(p).numpy() for m, p in pairs]

    errors = abs(abs(np.concatenate([f.distances for f in fields])) - abs(np.array(query_open3d())))
    assert np.median(errors) < 1e-6
    runs = {
        "one device": lambda: [
            draw_fields(batch).distances.block_until_ready() for batch in surfaces
        ],
        f"{mesh.size} devices": lambda: [*map(draw_fields, sharded)],
        "loading the geometry": lambda: sum(1 for _ in stream),
        "Open3D": query_open3d,
    }
    workload = "16,384 fresh distances, per shape"
    compare_runs(workload, runs, item_count=SHAPE_COUNT, peer="Open3D", rounds=3)
