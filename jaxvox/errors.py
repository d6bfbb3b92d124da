"""The errors that jaxvox raises."""

import importlib
from types import ModuleType


class JaxvoxError(Exception):
    """Base class. The arguments are a message, then optional detail lines."""

    def __str__(self) -> str:
        return "\n  ".join(map(str, self.args))


class UsageError(JaxvoxError, ValueError):
    """An argument or option has an invalid value. Nothing has been changed.

    >>> jaxvox.resample(np.ones((8, 8), bool), 0)
    Traceback (most recent call last):
    jaxvox.errors.UsageError: resolution is 0, but must be from 1 to 1024
    """


class ReadError(JaxvoxError, ValueError):
    """An input is not a usable shape.

    >>> open("a.obj", "w").close()
    >>> jaxvox.read_mesh("a.obj")
    Traceback (most recent call last):
    jaxvox.errors.ReadError: a.obj: the file is empty
    """


class StoreError(JaxvoxError, RuntimeError):
    """A store or an HDF5 dataset is corrupt, incomplete or locked, or the output path is taken.

    >>> jaxvox.precompute("examples/data/chair.binvox", "examples")
    Traceback (most recent call last):
    jaxvox.errors.StoreError: ...examples exists and is not a jaxvox store...
    """


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is required, from jaxvox's `{extra}` extra. "
            f"In jaxvox's source directory, run: pip install '.[{extra}]'"
        ) from error
