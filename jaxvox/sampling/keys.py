"""PRNG keys, the source of all random numbers.

Only `fold_in` on a threefry key is used, since the rest of `jax.random` changes with JAX's
version and flags.
"""

import enum
import hashlib
import json
import unicodedata
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxvox.errors import UsageError
from jaxvox.grids.bits import U32
from jaxvox.runtime.ops import Array, fusion_barrier
from jaxvox.validation import validate_int

# Increase it whenever a key would give other samples. Stores record it.
STREAM_VERSION = 1
MAX_SEED = 2**128 - 1


class Purpose(enum.IntEnum):
    """The ID of a random stream. Each use of randomness at a level has its own."""

    FILL = 0
    BAND_SUBSET = 1
    WITHIN_CELL = 2
    SUBSAMPLE = 3
    SURFACE = 4
    FIELD = 5
    FIELD_ORDER = 6
    EDGES = 7


def shape_key(seed: int, name: str, *, epoch: int = 0) -> jax.Array:
    """Derive the key of the shape called `name`, as `precompute` and the loader use it.

    It is a hash of the three arguments, so neighbouring seeds, names and epochs are independent,
    and no JAX setting changes it.

    Returns:
        A typed JAX key of shape ().

    >>> jax.random.key_data(jaxvox.shape_key(0, "chair")).shape
    (2,)
    """
    return _wrap_key(derive_key_data(seed, name, epoch))


def derive_key_data(seed: int, name: str, epoch: int = 0) -> NDArray[np.uint32]:
    """Compute the (2,) key data of `shape_key` on the host."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, not {name!r}. Pass `str(name)`.")
    numbers = validate_int("seed", seed, 0, MAX_SEED), validate_int("epoch", epoch, 0, MAX_SEED)
    message = json.dumps([*numbers, unicodedata.normalize("NFC", name)]).encode()
    return np.frombuffer(hashlib.sha256(message).digest(), "<u4", 2)


def _wrap_key(key_data: Array) -> jax.Array:
    return jax.random.wrap_key_data(jnp.asarray(key_data), impl="threefry2x32")


def get_key_data(key: Any, batch_shape: tuple[int, ...] = ()) -> Array:
    """Return the uint32 data (*batch_shape, 2 or 4) of typed or raw keys."""
    is_typed = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    key_data: Array = jax.random.key_data(key) if is_typed else key
    if getattr(key_data, "dtype", None) != U32 or key_data.shape[-1:] not in ((2,), (4,)):
        raise TypeError(
            f"key must be a JAX key, not {type(key).__name__} of shape {np.shape(key)}. "
            "Create one with `jaxvox.shape_key(seed, name)` or `jax.random.key(seed)`."
        )
    if (shape := key_data.shape[:-1]) != batch_shape:
        hint = "`jax.vmap` or `prepare_batch`"
        if batch_shape:
            hint = f"`jax.random.split(key, {batch_shape[0]})`"
        raise UsageError(f"key has shape {shape}, but must have shape {batch_shape}. Use {hint}.")
    return key_data


def derive_stream_seed(key_data: Array, resolution: int, purpose: Purpose) -> jax.Array:
    """Derive the (2,) uint32 seed for `purpose` at a level. `resolution=0` means no level."""
    key = _wrap_key(key_data[:2])
    for word in (*key_data[2:], U32(resolution << 8 | purpose)):
        key = jax.random.fold_in(key, word)
    return fusion_barrier(jnp.asarray(jax.random.key_data(key)))
