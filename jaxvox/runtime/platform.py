"""Selecting the CPU or the accelerator implementation of traced code. Both give the same bits."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.extend.core
from jax import lax

from jaxvox.runtime.sharding import call_with_replicated_result, find_explicit_mesh

# Whether the trace targets a CPU, or None outside `platform_jit`. It is in `jit`'s cache key.
_traces_for_cpu: Any = jax.make_user_context(None)
# XLA defaults to 256 bits even with AVX-512. Only an outermost `jit` takes compiler options.
_CPU_COMPILER_OPTIONS = {"xla_cpu_prefer_vector_width": 512}


def is_default_device_cpu() -> bool:
    device = get_default_device() or jax.default_backend()
    return bool(getattr(device, "platform", device) == "cpu")


def get_default_device() -> Any:
    """Return the device or the platform's name that the caller has selected, or None."""
    return jax.config.jax_default_device


def is_cpu_target() -> bool:
    """Return whether the current trace targets a CPU. Outside one, use the default device."""
    is_cpu: bool | None = _traces_for_cpu.value
    return is_default_device_cpu() if is_cpu is None else is_cpu


def contains_tracer(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_tracing() -> bool:
    """Return whether a transformation is active. It may trace even a call on concrete arrays."""
    state = jax.extend.core.get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(state != jax.extend.core.get_opaque_trace_state())


def platform_jit[F: Callable[..., Any]](*static_argnames: str) -> Callable[[F], F]:
    """`jax.jit` for a function whose implementation depends on `is_cpu_target`.

    Inside a caller's transformation, `lax.platform_dependent` selects the implementation at
    lowering. A direct call knows its platform already, and skips tracing the other one.
    The function must have no gradient. It never sees explicitly sharded axes.
    """

    def wrap_function(function: F) -> F:
        jitted = jax.jit(function, static_argnames=static_argnames)
        outermost = jax.jit(
            function, static_argnames=static_argnames, compiler_options=_CPU_COMPILER_OPTIONS
        )
        static_indices = [*map([*inspect.signature(function).parameters].index, static_argnames)]

        @functools.partial(jax.jit, static_argnums=static_indices)
        def call_with_explicit_axes(*args: Any) -> Any:
            def call_with_arrays(arrays: dict[int, Any]) -> Any:
                return dispatch_call(*(arrays.get(i, arg) for i, arg in enumerate(args)))

            arrays = {i: arg for i, arg in enumerate(args) if i not in static_indices}
            return call_with_replicated_result(call_with_arrays, arrays)

        @functools.wraps(function)
        def dispatch_call(*args: Any) -> Any:
            def call_for_platform(is_cpu: bool) -> Any:
                with _traces_for_cpu(is_cpu):
                    return (outermost if is_cpu and not is_tracing() else jitted)(*args)

            if _traces_for_cpu.value is None and find_explicit_mesh(args):
                return call_with_explicit_axes(*args)
            if _traces_for_cpu.value is None and contains_tracer(args):
                return lax.platform_dependent(
                    cpu=lambda: call_for_platform(True), default=lambda: call_for_platform(False)
                )
            return call_for_platform(is_cpu_target())

        return cast(F, dispatch_call)

    return wrap_function
