"""Train an IM-NET autoencoder on generated shapes, at level 16, then 32, then 64.

It writes meshes and images. After an interruption, the same command resumes from the last
checkpoint, and ends with the same weights as an uninterrupted run.
"""

import argparse
import itertools
from pathlib import Path

import grain
import imnet
import jax
import meshing
import numpy as np
import optax
import orbax.checkpoint as ocp
import shapes
from matplotlib.figure import Figure

import jaxvox

# For each level, the fraction of all steps at which its training ends.
SCHEDULE = {16: 0.1, 32: 0.25, 64: 1.0}
BATCH_SIZE, POINT_COUNT = 6, 1024
MODEL = imnet.Autoencoder()


def create_dataset(directory, shape_count):
    for index in range(shape_count):
        kind = index % 3  # Thin-legged chairs, rings and blobs.
        path = directory / f"shapes/{shapes.KINDS[kind]}/{index:03d}.binvox"
        shapes.write_binvox(path, shapes.create_shape(kind, 128, seed=index))
    jaxvox.precompute(directory / "shapes", directory / "store", resolutions=SCHEDULE)
    return jaxvox.Dataset(directory / "store")


def create_train_step(optimizer):
    @jax.jit
    def train_step(state, batch):
        loss, gradients = jax.value_and_grad(
            lambda params: imnet.compute_loss(
                MODEL.apply(params, batch.voxels, batch.points), batch
            )
        )(state["params"])
        updates, opt_state = optimizer.update(gradients, state["moments"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "moments": opt_state}, loss

    return train_step


def train_model(dataset, directory, step_count, save_interval):
    optimizer = optax.adam(
        optax.warmup_cosine_decay_schedule(0, 2e-3, step_count // 50, step_count, 2e-5)
    )
    params = MODEL.init(jax.random.key(0), dataset.voxels(0)[None], np.zeros((1, 1, 3)))
    state = {"params": params, "moments": optimizer.init(params)}
    train_step = create_train_step(optimizer)
    options = ocp.CheckpointManagerOptions(
        save_interval, max_to_keep=1, cleanup_tmp_directories=True
    )

    with ocp.CheckpointManager(directory / "checkpoints", options=options) as checkpoints:
        step = saved_step = checkpoints.latest_step() or 0
        ends = [round(fraction * step_count) for fraction in SCHEDULE.values()]
        for level, (start, end) in zip(SCHEDULE, itertools.pairwise([0, *ends]), strict=True):
            batches = iter(
                jaxvox.batches(
                    dataset, BATCH_SIZE, resolution=level, seed=level, points=POINT_COUNT
                )
            )
            if start < saved_step <= end:
                restore_args = ocp.args.Composite(
                    state=ocp.args.StandardRestore(state),
                    batches=grain.checkpoint.CheckpointRestore(batches),
                )
                state = checkpoints.restore(saved_step, args=restore_args).state
            while step < end:
                batch, step = next(batches), step + 1
                state, loss = train_step(state, batch)
                if step % save_interval == 0 or step == step_count:
                    print(
                        f"step {step}: level {level}, shapes {batch.ids.tolist()}, loss {loss:.6f}"
                    )
                    save_args = ocp.args.Composite(
                        state=ocp.args.StandardSave(state),
                        batches=grain.checkpoint.CheckpointSave(batches),
                    )
                    checkpoints.save(step, args=save_args, force=True)
                    checkpoints.wait_until_finished()
    return state["params"]


@jax.jit
def reconstruct_shape(params, voxels):
    code = imnet.Encoder().apply({"params": params["params"]["Encoder_0"]}, voxels[None])
    decoder = imnet.Decoder().bind({"params": params["params"]["Decoder_0"]})
    return imnet.evaluate_on_grid(lambda points: decoder(code, points), 64, 3)


def write_figure(path, targets, fields):
    figure = Figure(figsize=(2 * len(fields), 4), layout="constrained")
    panels = figure.subplots(2, len(fields), squeeze=False, subplot_kw={"projection": "3d"})
    for row, title, grids in zip(
        panels, ("input", "output"), ([target - 0.5 for target in targets], fields), strict=True
    ):
        for panel, grid in zip(row, grids, strict=True):
            vertices, faces = meshing.extract_mesh(grid)
            if len(faces):
                panel.plot_trisurf(*vertices[:, [0, 2, 1]].T, triangles=faces, antialiased=False)
            limits = {f"{axis}lim": (-0.35, 0.35) for axis in "xyz"}
            panel.set(title=title, box_aspect=(1, 1, 1), **limits)
            panel.set_axis_off()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="out/autoencoder")
    parser.add_argument("--shapes", type=int, default=60)
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--save-every", type=int, default=250)
    options = parser.parse_args()
    directory = options.out.absolute()

    splits = create_dataset(directory, options.shapes).split(training=0.8, held_out=0.2)
    params = train_model(splits["training"], directory, options.steps, options.save_every)
    np.savez(directory / "weights.npz", *jax.tree.leaves(params))
    for split_name, split in splits.items():
        targets = [split.voxels(name) for name in split.names]
        fields = [np.asarray(reconstruct_shape(params, target)) for target in targets]
        scores = [
            imnet.compute_iou(field > 0, target)
            for field, target in zip(fields, targets, strict=True)
        ]
        print(f"mean IoU at 64³ of {len(split)} {split_name} shapes: {np.mean(scores):.3f}")
        stride = -(-len(split) // 6)
        write_figure(directory / f"{split_name}.png", targets[::stride], fields[::stride])
        vertices, faces = meshing.extract_mesh(fields[0])
        meshing.write_obj(
            directory / f"{split_name}.obj",
            meshing.transform_points(vertices, split.transform(0)),
            faces,
        )


if __name__ == "__main__":
    main()
