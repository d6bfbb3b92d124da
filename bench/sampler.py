"""Time sampling 256³ shapes at all four levels against the NumPy and Numba peers."""

import collections
import functools

import jax

import jaxvox
from bench.peers import numba_peer, numpy_peer
from bench.timing import compare_runs
from tests import reference

SHAPE_COUNT = 24
WORKLOAD = "paper, a 256³ shape"


def check_levels(grids, levels, recipe):
    for index in (0, 3):
        for samples in levels.values():
            reference.check_level(
                jax.tree.map(lambda leaf, i=index: leaf[i], samples), grids[index], recipe
            )


def check_peers(grids):
    points, values = numba_peer.prepare_batch(grids)
    for index in (0, 3):
        start, levels = 0, numpy_peer.prepare_shape(grids[index], 0)
        for resolution, (indices, numpy_values) in levels.items():
            grid = reference.resample(grids[index], resolution)
            rows = slice(start, start + len(indices))
            reference.check_in_any_order(grid, indices, numpy_values)
            reference.check_in_any_order(grid, points[index, rows], values[index, rows])
            start += len(indices)


def run_section(inputs, temp_dir):
    grids = inputs.create_grids(SHAPE_COUNT, 256)
    keys = jax.random.split(jax.random.key(0), SHAPE_COUNT)
    packed, on_device = jax.device_put((jaxvox.pack(grids), grids))
    vmapped = jax.jit(jax.vmap(jaxvox.prepare))
    runs = {
        "prepare_batch, packed": lambda: jaxvox.prepare_batch(keys, packed),
        "prepare_batch, dense NumPy": lambda: jaxvox.prepare_batch(keys, grids),
        "jit(vmap(prepare)), packed": lambda: vmapped(keys, packed),
        "jit(vmap(prepare)), dense": lambda: vmapped(keys, on_device),
    }
    recipes = {
        name: functools.partial(jaxvox.prepare_batch, keys, packed, recipe=name)
        for name in ("paper", "adaptive", "im-net", "implicit-decoder")
    }
    check_peers(grids)
    for sample in runs.values():
        check_levels(grids, sample(), jaxvox.Recipe())
    for name, sample in recipes.items():
        check_levels(grids, sample(), jaxvox.Recipe.named(name))
    for resolution, samples in recipes["paper"]().items():
        counts = collections.Counter(jaxvox.Strategy(s).name for s in samples.strategy.tolist())
        print(f"strategies at {resolution}: {dict(counts)}")

    peers = {
        "Numba peer": lambda: numba_peer.prepare_batch(grids),
        "NumPy peer": lambda: numpy_peer.prepare_batch(grids),
    }
    compare_runs(WORKLOAD, {**runs, **peers}, item_count=SHAPE_COUNT, peer="Numba peer", rounds=15)
    compare_runs("recipes, a 256³ shape", recipes, item_count=SHAPE_COUNT, peer="paper")
