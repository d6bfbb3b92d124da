"""IM-NET in Flax, for 2D or 3D, reduced so that it trains on a small CPU.

The paper's encoder has five convolutions of stride 2 and its decoder is up to 2,048 wide. This one
has two of stride 4 and is 128 wide, and compensates with a sinusoidal encoding of the points.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, voxels):
        x = voxels[..., None].astype(jnp.float32)
        for features in (16, 32):
            x = nn.leaky_relu(nn.Dense(features)(_flatten_blocks(x, 4)), 0.02)
        return nn.LayerNorm()(nn.Dense(64)(x.reshape(len(x), -1)))


def _flatten_blocks(x, block_size):
    """Flatten each block into channels. A dense layer on them is a fast strided convolution."""
    batch_size, *resolutions, _ = x.shape
    block_counts = [resolution // block_size for resolution in resolutions]
    x = x.reshape(batch_size, *(n for count in block_counts for n in (count, block_size)), -1)
    x = x.transpose(0, *range(1, x.ndim - 1, 2), *range(2, x.ndim - 1, 2), x.ndim - 1)
    return x.reshape(batch_size, *block_counts, -1)


class Decoder(nn.Module):
    """Map latent codes (B, C) and points (B, N, ndim) to occupancy logits (B, N)."""

    width: int = 128

    @nn.compact
    def __call__(self, codes, points):
        angles = (points[..., None] * np.pi * 2.0 ** np.arange(5)).reshape(*points.shape[:2], -1)
        x = jnp.concatenate([points, jnp.sin(angles), jnp.cos(angles)], -1)
        for _ in range(4):
            # The paper concatenates the code to each layer's input. This sum is equivalent.
            x = nn.leaky_relu(
                nn.Dense(self.width)(x) + nn.Dense(self.width)(codes)[:, None] / 4, 0.02
            )
        return nn.Dense(1)(x)[..., 0]


class Autoencoder(nn.Module):
    @nn.compact
    def __call__(self, voxels, points):
        return Decoder()(Encoder()(voxels), points)


def compute_loss(logits, batch):
    errors = optax.sigmoid_binary_cross_entropy(logits, batch.values)
    return jnp.average(errors, weights=batch.weights)


def evaluate_on_grid(field, resolution, ndim):
    """Evaluate `field`, which maps points (1, N, ndim) to logits, at every voxel centre."""
    indices = np.indices((resolution,) * ndim, np.float32).reshape(ndim, -1).T
    chunks = jnp.asarray((indices + 0.5) / resolution - 0.5).reshape(-1, 1, 4096, ndim)
    return jax.lax.map(field, chunks).reshape((resolution,) * ndim)


def compute_iou(a, b):
    return (a & b).sum() / (a | b).sum()
