"""Every use of private JAX API.

Each function imports what it needs, so that a change in JAX breaks only that function's callers.
"""

import sys
from typing import Any


def has_jax_started() -> bool:
    """Return whether this process has initialized a JAX back end. Does not import JAX."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bool(bridge and bridge._backends)


def get_distributed_client() -> Any:
    """Return the coordinator's key-value store client, after `jax.distributed.initialize`."""
    from jax._src import distributed

    return distributed.global_state.client


def install_compilation_cache(cache: Any) -> None:
    """Have JAX use `cache`, a `CacheInterface`, for `jax_compilation_cache_dir`."""
    from jax._src import compilation_cache

    vars(compilation_cache)["get_file_cache"] = lambda path: (cache, path)
