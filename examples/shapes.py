"""Seeded procedural shapes: thin and solid, from small to spanning the whole grid.

Run as a script, it writes one of each kind to examples/data.
"""

from pathlib import Path

import numpy as np

from jaxvox.formats.binvox import encode_binvox


def _create_axes(resolution):
    return np.ix_(*[((np.arange(resolution) + 0.5) / resolution - 0.5).astype(np.float32)] * 3)


def _create_box(axes, centre, half_extents):
    x, y, z = (abs(axis - c) < h for axis, c, h in zip(axes, centre, half_extents, strict=True))
    return x & y & z


def _create_ellipsoid(axes, centre, radii):
    x, y, z = (((axis - c) / r) ** 2 for axis, c, r in zip(axes, centre, radii, strict=True))
    return x + y < 1 - z


def create_chair(rng, axes):
    width, depth = rng.uniform(0.14, 0.3, 2)
    leg, seat = rng.uniform(0.012, 0.03), rng.uniform(-0.12, 0.05)
    grid = _create_box(axes, (0, seat, 0), (width, leg, depth))
    grid |= _create_box(axes, (0, seat + 0.16, leg - depth), (width, 0.16, leg))
    for x in (leg - width, width - leg):
        for z in (leg - depth, depth - leg):
            grid |= _create_box(axes, (x, seat - 0.15, z), (leg, 0.15, leg))
    return grid


def create_ring(rng, axes):
    x, y, z = (axes[i] for i in rng.permutation(3))
    major, minor = rng.uniform(0.2, 0.36), rng.uniform(0.03, 0.12)
    return (np.hypot(x, y) - major) ** 2 < minor**2 - z**2


def create_blobs(rng, axes):
    ellipsoids = [
        _create_ellipsoid(axes, rng.uniform(-0.2, 0.2, 3), rng.uniform(0.05, 0.2, 3))
        for _ in range(4)
    ]
    return np.logical_or.reduce(ellipsoids)


def create_boulder(rng, axes):
    """A solid that touches the grid boundary, like the output of the binvox program."""
    solid = _create_ellipsoid(axes, (0, 0, 0), rng.uniform(0.38, 0.54, 3))
    return solid & ~_create_ellipsoid(axes, rng.uniform(-0.3, 0.3, 3), rng.uniform(0.1, 0.3, 3))


def create_scaffold(rng, axes):
    period, thickness = rng.uniform(0.12, 0.3), rng.uniform(0.01, 0.03)
    x, y, z = (axis % period < thickness for axis in axes)
    return (x & y | y & z | z & x) & _create_box(axes, (0, 0, 0), rng.uniform(0.3, 0.48, 3))


def create_shell(rng, axes):
    radii = rng.uniform(0.12, 0.42, 3)
    cavity = _create_ellipsoid(axes, (0, 0, 0), radii - 2.5 / axes[0].size)
    return _create_ellipsoid(axes, (0, 0, 0), radii) & ~cavity


GENERATORS = {
    "chair": create_chair,
    "ring": create_ring,
    "blobs": create_blobs,
    "boulder": create_boulder,
    "scaffold": create_scaffold,
    "shell": create_shell,
}
KINDS = tuple(GENERATORS)


def create_shape(index, resolution, seed=0):
    """A bool grid of the kind `KINDS[index % len(KINDS)]`, seeded by `seed` and `index`."""
    generate = GENERATORS[KINDS[index % len(KINDS)]]
    return generate(np.random.default_rng([seed, index]), _create_axes(resolution))


def create_batch(count, resolution, seed=0):
    return np.stack([create_shape(index, resolution, seed) for index in range(count)])


def write_binvox(path, grid):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(encode_binvox(grid))


if __name__ == "__main__":
    for index, kind in enumerate(KINDS):
        write_binvox(Path(__file__).parent / f"data/{kind}.binvox", create_shape(index, 128))
