"""Compare three recipes at 128³ by fitting the same decoder, for the same steps, to each.

Run: python -m bench.recipes
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import ndimage

import jaxvox
from examples import imnet, shapes

RESOLUTION, SHAPE_COUNT, POINT_COUNT = 128, 3, 1024
RECIPES = {
    "paper": jaxvox.Recipe.named("paper"),
    "adaptive": jaxvox.Recipe.named("adaptive"),
    "random": jaxvox.Recipe(radius=0),  # The band is empty, so all points are random.
}
GROUPS = {"thin (chairs)": shapes.create_chair, "solid (boulders)": shapes.create_boulder}
DECODER = imnet.Decoder()


@functools.partial(jax.jit, static_argnames="step_count")
def fit_decoder(key, samples, step_count):
    """Return the decoder's trained weights, and each shape's fixed latent code."""
    codes_key, weights_key, steps_key = jax.random.split(key, 3)
    codes = jax.random.normal(codes_key, (SHAPE_COUNT, 64))
    weights = DECODER.init(weights_key, codes, samples.points[:, :1])
    optimizer = optax.adam(
        optax.warmup_cosine_decay_schedule(0, 3e-3, step_count // 50, step_count, 3e-5)
    )

    def train_step(state, key):
        weights, opt_state = state
        batch = jax.vmap(functools.partial(jaxvox.subsample, num_points=POINT_COUNT))(
            jax.random.split(key, SHAPE_COUNT), samples
        )
        gradients = jax.grad(
            lambda w: imnet.compute_loss(DECODER.apply(w, codes, batch.points), batch)
        )(weights)
        updates, opt_state = optimizer.update(gradients, opt_state)
        return (optax.apply_updates(weights, updates), opt_state), None

    initial_state = weights, optimizer.init(weights)
    step_keys = jax.random.split(steps_key, step_count)
    (weights, _), _ = jax.lax.scan(train_step, initial_state, step_keys)
    return weights, codes


@jax.jit
def predict_occupancy(weights, code):
    field = functools.partial(DECODER.apply, weights, code[None])
    return imnet.evaluate_on_grid(field, RESOLUTION, 3) > 0


def compute_surface_error(a, b):
    """The mean distance, in voxels, from each surface to the other."""
    a, b = (grid & ~ndimage.binary_erosion(grid) for grid in (a, b))
    return (
        ndimage.distance_transform_edt(~a)[b].mean() + ndimage.distance_transform_edt(~b)[a].mean()
    ) / 2


def run_trial(grids, recipe, seed, step_count):
    keys = jnp.stack([jaxvox.shape_key(seed, str(index)) for index in range(SHAPE_COUNT)])
    samples = jaxvox.prepare_batch(keys, grids, recipe=recipe, resolutions=[RESOLUTION])[RESOLUTION]
    weights, codes = fit_decoder(jax.random.key(seed), samples, step_count)
    pairs = [
        (np.asarray(predict_occupancy(weights, code)), expected)
        for code, expected in zip(codes, np.asarray(samples.voxels), strict=True)
    ]
    scores = np.mean(
        [(imnet.compute_iou(*pair), compute_surface_error(*pair)) for pair in pairs], 0
    )
    return scores, {jaxvox.Strategy(s).name for s in samples.strategy.tolist()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    step_count = parser.parse_args().steps
    print("| Shapes | Samples | Strategy | IoU | Surface error, voxels |\n" + "| --- " * 5 + "|")
    for group, kind in GROUPS.items():
        grids = np.stack(
            [
                shapes.create_shape(shapes.KINDS.index(kind), 256, seed)
                for seed in range(SHAPE_COUNT)
            ]
        )
        for name, recipe in RECIPES.items():
            scores, strategies = zip(
                *(run_trial(grids, recipe, seed, step_count) for seed in range(3)), strict=True
            )
            columns = [f"{c.mean():.3f} ± {c.std(ddof=1):.3f}" for c in np.transpose(scores)]
            strategy = "RANDOM" if name == "random" else ", ".join(sorted(strategies[0]))
            print(f"| {group} | {name} | {strategy} | {' | '.join(columns)} |", flush=True)


if __name__ == "__main__":
    main()
