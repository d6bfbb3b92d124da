"""Argument validation, with errors that name the parameter, its value and its valid range."""

import operator
import sys
from typing import Any

from jaxvox.errors import UsageError


def validate_int(name: str, value: Any, low: int, high: int) -> int:
    """Return `value` as a Python int if it is an integer in [`low`, `high`]."""
    # JAX is not imported here, so that the CLI can start without it.
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} must be static: add it to `static_argnames`, or close over it")
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not low <= value <= high:
        raise UsageError(f"{name} is {value}, but must be from {low} to {high}")
    return operator.index(value)


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{name} is {value!r}, but must be one of: {', '.join(choices)}")
