"""Time the sampler at other resolutions, batch sizes and kernels, and in 2D."""

import functools

import jax
import numpy as np

import jaxvox
from bench.timing import compare_runs
from tests import reference


def time_batch(workload, grids, recipe, kernel="auto"):
    keys = jax.random.split(jax.random.key(0), len(grids))
    sample = functools.partial(jaxvox.prepare_batch, keys, recipe=recipe, kernel=kernel)
    packed = jax.device_put(jaxvox.pack(grids))
    runs = {"packed": lambda: sample(packed), "dense NumPy": lambda: sample(grids)}
    compare_runs(workload, runs, item_count=len(grids), rounds=5)
    resolution = min(32, max(recipe.resolutions))
    reference.check_level(
        jax.tree.map(lambda leaf: leaf[-1], sample(grids)[resolution]), grids[-1], recipe
    )


def run_section(inputs, temp_dir):
    paper = jaxvox.Recipe()
    for resolution, counts in (
        (32, (1, 16, 256)),
        (64, (1, 256)),
        (129, (16,)),
        (256, (1, 4, 256)),
        (512, (4,)),
    ):
        recipe = paper.replace(
            budgets={n: paper.budgets[n] for n in paper.budgets if n <= resolution}
        )
        grids = inputs.create_grids(min(max(counts), 32), resolution)
        for count in counts:
            time_batch(
                f"prepare_batch, {count} × {resolution}³",
                grids[np.arange(count) % len(grids)],
                recipe,
            )
    custom = jaxvox.Recipe({32: 8192, 48: 20_000})
    time_batch("prepare_batch, 16 × 200³ to 32 and 48", inputs.create_grids(16, 200), custom)
    time_batch("prepare_batch, 4 × 256³, dense kernel", inputs.create_grids(4, 256), paper, "dense")
    images = inputs.create_grids(4, 64).reshape(256, 64, 64)
    time_batch("prepare_batch, 256 × 64², pixels", images, jaxvox.Recipe.named("pixels"))
