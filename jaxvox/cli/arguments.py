"""Declaring the command's flags, and parsing their values. Nothing here imports JAX."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxvox.errors import UsageError
from jaxvox.options import OPTIONS, expand_signature
from jaxvox.store.storage import parse_location

_METAVARS: dict[Any, str] = {int: "N", float: "NUMBER", Path: "FILE"}


def create_flag(help: str, kind: Any = None, *names: str, **settings: Any) -> Any:
    """Create an option whose `kind` is a type, a tuple of choices, or a metavar."""
    metavar = f"[{'|'.join(kind)}]" if isinstance(kind, tuple) else _METAVARS.get(kind, kind)
    return typer.Option(*names, help=help, metavar=None if kind is bool else metavar, **settings)


def create_argument(name: str) -> Any:
    """Create an argument that is hidden from the help, where Typer would print its Python type."""
    return typer.Argument(metavar=name, hidden=True)


def add_flags(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Replace a command's `**options` by one flag for each of these `OPTIONS`."""

    def create_parameter(name: str) -> tuple[Any, Any]:
        default, kind, help = OPTIONS[name]
        value_type: Any = str if isinstance(kind, str | tuple) else kind
        if isinstance(kind, list):
            value_type, kind = list[str], kind[0]
        flag = create_flag(help, kind, f"--{name.replace('_', '-')}")
        return Annotated[value_type if default is not None else value_type | None, flag], default

    def decorate_command(command: Callable[..., None]) -> Callable[..., None]:
        expand_signature(command, {name: create_parameter(name) for name in names})
        return command

    return decorate_command


def parse_levels(
    resolutions: str | None, budget: list[str]
) -> tuple[list[int] | None, dict[int, int]]:
    """Return the levels to sample, or None for all of them, and the budgets to set."""
    budgets = dict(_parse_integers("--budget", text, "=", "256=262144") for text in budget)
    if resolutions is None:
        return None, budgets
    return [*_parse_integers("--resolutions", resolutions, ",", "16,32,64"), *budgets], budgets


def _parse_integers(option: str, text: str, separator: str, example: str) -> list[Any]:
    try:
        numbers = [int(part) for part in text.split(separator)]
    except ValueError:
        numbers = []
    if not numbers or (separator == "=" and len(numbers) != 2):
        raise UsageError(f"{option} is {text!r}, but must be integers like {example}")
    return numbers


def parse_near_count(text: str) -> tuple[float, int]:
    try:
        deviation, count = text.split("=")
        return float(deviation), int(count)
    except ValueError:
        raise UsageError(f"--near is {text!r}, but must be like 0.01=100000") from None


def require_paths(paths: list[str]) -> list[str]:
    for path in paths:
        if isinstance(location := parse_location(path), Path) and not location.exists():
            raise UsageError(f"no such file or directory: {path}")
    return paths
