"""Fit an IM-NET autoencoder to letters in PNG files, and draw them at four times the resolution."""

import argparse
import functools
import itertools
import string
from pathlib import Path

import imnet
import jax
import numpy as np
import optax
from PIL import Image, ImageDraw, ImageFont

import jaxvox


def write_letters(directory, letters):
    directory.mkdir(parents=True, exist_ok=True)
    for letter in letters:
        image = Image.new("L", (64, 64), "white")
        ImageDraw.Draw(image).text(
            (32, 32), letter, "black", ImageFont.load_default(52), "mm", stroke_width=1
        )
        image.save(directory / f"{letter}.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="out/letters")
    parser.add_argument("--steps", type=int, default=500)
    options = parser.parse_args()

    write_letters(options.out / "images", string.ascii_uppercase[:8])
    jaxvox.precompute(options.out / "images", options.out / "store", recipe="pixels")
    dataset = jaxvox.Dataset(options.out / "store")

    model = imnet.Autoencoder()
    optimizer = optax.adam(optax.cosine_decay_schedule(2e-3, options.steps))
    params = model.init(jax.random.key(0), dataset.voxels(0)[None], np.zeros((1, 1, 2)))
    opt_state = optimizer.init(params)

    @jax.jit
    def train_step(params, opt_state, batch):
        gradients = jax.grad(
            lambda p: imnet.compute_loss(model.apply(p, batch.voxels, batch.points), batch)
        )(params)
        updates, opt_state = optimizer.update(gradients, opt_state)
        return optax.apply_updates(params, updates), opt_state

    for batch in itertools.islice(jaxvox.batches(dataset, 2), options.steps):
        params, opt_state = train_step(params, opt_state, batch)

    @jax.jit
    def reconstruct_image(image):
        field = functools.partial(model.apply, params, image[None])
        return imnet.evaluate_on_grid(field, 256, 2) > 0

    inputs = [np.asarray(jaxvox.resample(dataset.voxels(name), 256)) for name in dataset.names]
    outputs = [np.asarray(reconstruct_image(dataset.voxels(name))) for name in dataset.names]
    print(f"mean IoU at 256²: {np.mean(list(map(imnet.compute_iou, inputs, outputs))):.3f}")
    Image.fromarray(~np.block([inputs, outputs])).save(options.out / "letters.png")


if __name__ == "__main__":
    main()
