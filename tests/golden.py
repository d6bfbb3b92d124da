"""Digests that pin the samples. If one changes, so does every user's data.

`python -m tests.golden` checks them on the default back end, under the current JAX flags.
"""

import dataclasses
import hashlib

import jax
import numpy as np

import jaxvox
from jaxvox import Recipe

RECIPES = {
    "paper": Recipe.named("paper"),
    "adaptive": Recipe.named("adaptive"),
    "im-net": Recipe.named("im-net"),
    "implicit-decoder": Recipe.named("implicit-decoder"),
    "odd sides": Recipe({5: 100, 48: 20_000}, radius=2),
}
DIGESTS = {
    "paper": "435f635251e13981",
    "adaptive": "97152c918fc8bead",
    "im-net": "2619595ddfbbbc07",
    "implicit-decoder": "ca4cd42fb9e59c57",
    "odd sides": "c9a5719f2ec4dd56",
    "subsample": "068000e09980ef57",
    "mesh": "8710f0a807ff4cb1",
    "inside": "0d71b16ab39739bb",
    "mesh surface": "e860e8a600907878",
}
# Floats, which may differ by rounding: a surface point, then three points and distances.
FIELD = np.fromstring(
    "0.211879 0.193423 -0.1875 0.161568 0.119082 0.394616 0.089911 0.103913 "
    "-0.340757 0.245408 0.239393 0.38746 0.090413 0.012632 0.163764 ",
    sep=" ",
)


def create_shapes():
    """Create a thin plate, a ball and a lattice that fills the grid, by integer arithmetic."""
    x, y, z = np.ix_(*[np.arange(256, dtype=np.int32)] * 3)
    thin = (abs(x - 100) < 40) & (abs(2 * y - x - 150) < 5) & (abs(z - 130) < 60)
    ball = (x - 120) ** 2 + (y - 130) ** 2 < 90**2 - (z - 125) ** 2
    lattice = (x % 23 < 9) ^ (y % 29 < 11) ^ ((z + x) % 37 < 20)
    return np.stack([thin, ball, lattice])


def create_open_pyramid():
    """Return the vertices and faces of an oblique pyramid with an open base."""
    vertices = [[3, 11, 2], [0, 0, 0], [9, 1, 1], [8, 3, 7], [-1, 2, 6]]
    return vertices, [[0, 2, 1], [0, 3, 2], [0, 4, 3], [0, 1, 4]]


def create_keys():
    return jax.numpy.stack([jaxvox.shape_key(2027, name) for name in ("thin", "ball", "lattice")])


def compute_digest(*trees):
    hasher = hashlib.sha256()
    for leaf in map(np.asarray, jax.tree.leaves(trees)):
        hasher.update(f"{leaf.dtype}{leaf.shape}".encode() + leaf.tobytes())
    return hasher.hexdigest()[:16]


def compute_levels_digest(levels):
    return compute_digest(levels, [samples.points for samples in levels.values()])


def compute_golden_digest(name):
    if name in RECIPES:
        return compute_levels_digest(
            jaxvox.prepare_batch(create_keys(), create_shapes(), recipe=RECIPES[name])
        )
    if name == "subsample":
        return compute_digest(
            jaxvox.subsample(create_keys()[0], jaxvox.sample_pixels(create_shapes()[1, 100]), 1000)
        )
    if name == "inside":
        return compute_digest(jaxvox.voxelize(*create_open_pyramid(), solid=True))
    if name == "mesh surface":
        surface = jaxvox.sample_mesh(
            create_keys()[0], *create_open_pyramid(), 10_000, resolution=64
        )
        geometry = dataclasses.replace(surface.geometry, neighbors=None, is_cap=None)
        return compute_digest(dataclasses.replace(surface, geometry=geometry))
    vertices = np.arange(90).reshape(30, 3) ** 3 % 101
    surface = jaxvox.voxelize(vertices, np.arange(30).reshape(10, 3))
    return compute_digest(surface, jaxvox.solidify(surface, "sealed"))


def compute_field_values():
    surface = jaxvox.sample_surface(create_keys()[1], create_shapes()[1, ::4, ::4, ::4], 16_384)
    field = jax.device_get(
        jaxvox.sample_field(create_keys()[1], surface, near={0.02: 500}, uniform=500)
    )
    return np.r_[surface.points[0], field.points[:3].ravel(), field.distances[:3]]


def check_digests(names=DIGESTS):
    digests = {name: compute_golden_digest(name) for name in names}
    if mismatches := {name: actual for name, actual in digests.items() if actual != DIGESTS[name]}:
        raise AssertionError(f"digests differ from DIGESTS: {mismatches}")
    np.testing.assert_allclose(compute_field_values(), FIELD, atol=1e-5)
    device = jax.devices()[0].device_kind
    print(f"{len(names)} golden digests match on {device}, JAX {jax.__version__}")


if __name__ == "__main__":
    check_digests()
