"""Platform dispatch, threads, memory limits and `jax.distributed`."""
