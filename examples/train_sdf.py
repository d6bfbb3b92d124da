"""Fit a small signed-distance network to meshes, and extract meshes in the source coordinates.

As in DeepSDF, each shape has a latent code that is learned with the decoder. Each step rotates
every shape about the y axis, and draws new points with exact distances. The decoder gets the angle.
"""

import argparse
import itertools
from pathlib import Path

import imnet
import jax
import jax.numpy as jnp
import meshing
import numpy as np
import optax
import shapes
from jax.scipy.spatial.transform import Rotation
from scipy.ndimage import gaussian_filter
from scipy.spatial import KDTree

import jaxvox

DECODER = imnet.Decoder()
CLAMP = 0.05  # Beyond this distance, only the sign matters.
MAX_ANGLE = np.radians(20)


def write_meshes(directory):
    """Write three meshes, each with a hole at its top and a different scale and offset."""
    for index, kind in enumerate(shapes.KINDS[1:4], 1):
        vertices, faces = meshing.extract_mesh(
            gaussian_filter(shapes.create_shape(index, 48) - 0.5, 1)
        )
        heights = vertices[faces, 1].mean(1)
        open_faces = faces[heights < np.quantile(heights, 0.97)]
        meshing.write_obj(directory / f"{kind}.obj", index * (10 * vertices + 3), open_faces)
    return directory


def append_angles(codes, angles):
    return jnp.c_[codes, jnp.cos(angles), jnp.sin(angles)]


def draw_rotated_field(key, surface):
    """Return a random angle, and points with their distances to the shape at that angle."""
    angle_key, field_key = jax.random.split(key)
    angle = jax.random.uniform(angle_key, minval=-MAX_ANGLE, maxval=MAX_ANGLE)
    rotated = surface.transform(Rotation.from_euler("y", angle).as_matrix())
    return angle, jaxvox.sample_field(field_key, rotated, near={0.01: 1024}, uniform=512)


def train_model(dataset, step_count):
    codes = jax.random.normal(jax.random.key(0), (len(dataset), 32))
    inputs = append_angles(codes, np.zeros(len(codes))), np.zeros((len(codes), 1, 3))
    params = {
        "codes": codes,
        "decoder": DECODER.init(jax.random.key(1), *inputs),
    }
    optimizer = optax.adam(
        optax.warmup_cosine_decay_schedule(0, 2e-3, step_count // 50, step_count, 1e-5)
    )
    opt_state = optimizer.init(params)

    def compute_loss(params, ids, angles, field):
        codes = append_angles(params["codes"][ids], angles)
        predicted = DECODER.apply(params["decoder"], codes, field.points)
        return jnp.abs(predicted - (field.distances / CLAMP).clip(-1, 1)).mean()

    @jax.jit
    def train_step(params, opt_state, batch, step):
        keys = jax.random.split(jax.random.key(step), len(batch.ids))
        angles, field = jax.vmap(draw_rotated_field)(keys, batch.surface)
        gradients = jax.grad(compute_loss)(params, batch.ids, angles, field)
        updates, opt_state = optimizer.update(gradients, opt_state)
        return optax.apply_updates(params, updates), opt_state

    stream = jaxvox.batches(dataset, 3, points=0, surface=1024, geometry=True)
    for step, batch in enumerate(itertools.islice(stream, step_count)):
        params, opt_state = train_step(params, opt_state, batch, step)
    return params


@jax.jit
def predict_distances(params, index):
    code = append_angles(params["codes"][index][None], np.zeros(1))
    return imnet.evaluate_on_grid(
        lambda points: DECODER.apply(params["decoder"], code, points), 96, 3
    )


def compute_chamfer_distance(a, b):
    """The mean distance from each set of points to the other."""
    return (KDTree(a).query(b)[0].mean() + KDTree(b).query(a)[0].mean()) / 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--meshes", type=Path, help="a directory; by default generated shapes")
    parser.add_argument("--out", type=Path, default="out/sdf")
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()

    meshes = options.meshes or write_meshes(options.out / "meshes")
    jaxvox.precompute(meshes, options.out / "store", field=True, grids_only=True, resolutions=[16])
    dataset = jaxvox.Dataset(options.out / "store")
    params = train_model(dataset, options.steps)
    for index, name in enumerate(dataset.names):
        vertices, faces = meshing.extract_mesh(-np.asarray(predict_distances(params, index)))
        path = options.out / f"learned/{name}.obj"
        meshing.write_obj(path, meshing.transform_points(vertices, dataset.transform(name)), faces)
        frame = (-0.51, -0.51, -0.51, 1.02)
        learned = 1.02 * jaxvox.sample_mesh(jax.random.key(0), vertices, faces, frame=frame).points
        error = compute_chamfer_distance(learned, dataset.surface(name).points)
        print(f"{path}: Chamfer distance {error:.2%} of the diagonal")


if __name__ == "__main__":
    main()
