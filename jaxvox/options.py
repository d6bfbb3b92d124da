"""Every option of `jaxvox prepare`, each declared once, as a field of a dataclass.

The command's flags, the keywords of `precompute` and the stored settings all come from the fields.
Nothing here imports JAX, so that `--help` starts quickly.
"""

import dataclasses
import inspect
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from jaxvox.errors import UsageError
from jaxvox.validation import check_choice, validate_int

type StrPath = str | os.PathLike[str]
Method = Literal["none", "flood", "two-level", "sealed", "carve"]
type Frame = str | Sequence[float]
BinvoxDims = Literal["xyz", "xzy"]
Ink = Literal["dark", "light", "alpha"]
ExportFormat = Literal["hdf5", "onet", "deepsdf", "dora", "step1x", "vecset", "sdfusion", "orbax"]
type Progress = Callable[[int, int], object]

EXPORT_FORMATS: tuple[ExportFormat, ...] = get_args(ExportFormat)
METHODS: tuple[Method, ...] = get_args(Method)
DEFAULT_GAP = 2
DEFAULT_MIN_AGE_DAYS = 30.0


class Option(NamedTuple):
    default: Any
    takes: Any  # The command-line argument: a type, a metavar, choices, or [metavar] to repeat.
    help: str


def declare_option(default: Any, takes: Any, help: str) -> Any:
    """Create a dataclass field that is also a user-facing option."""
    return dataclasses.field(default=default, metadata={Option: Option(default, takes, help)})


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShapeOptions:
    """The options that change what is stored. `Settings` validates them."""

    seed: int = declare_option(0, int, "The same seed gives the same samples.")
    solidify: Method | None = declare_option(
        None,
        METHODS,
        "How to fill the interior. Default: from the faces of a mesh, or the recipe for voxels.",
    )
    gap: int = declare_option(
        DEFAULT_GAP, int, "When sealing, close cracks up to this many voxels wide."
    )
    axes: str | None = declare_option(
        None, "AXES", "The source axis for each of x, y and z; x,z,-y turns z up to y up."
    )
    normalize: str | None = declare_option(
        None, ("diagonal",), "For voxel files: centre each, and scale its diagonal to the cube."
    )
    frame: Frame = declare_option(
        "diagonal",
        ("diagonal", "binvox", "X,Y,Z,SIDE"),
        "The cube around a mesh that its grid covers.",
    )
    mesh_resolution: int | None = declare_option(
        None, int, "Voxelize meshes at this resolution. By default 256, or the finest level."
    )
    grids_only: bool = declare_option(False, bool, "Store just the grids, and sample on reading.")
    field: bool = declare_option(False, bool, "Also store surface points and signed distances.")
    near: Any = declare_option(
        None,
        ["SIGMA=POINTS"],
        "With --field: points near the surface, by standard deviation. Default: 131,072 each at "
        "0.0025 and 0.025.",
    )
    uniform: int | None = declare_option(
        None, int, "With --field: points that are uniform in the cube. Default: 131,072."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Each option resolves one ambiguity. If it is unset, a file with that ambiguity is rejected.

    They are keywords of `read_voxels` and `precompute`.

    >>> np.save("ball.npy", np.linalg.norm(np.indices((8, 8, 8)) - 3.5, axis=0) - 1)
    >>> int(jaxvox.read_voxels("ball.npy", below=0).sum())
    8
    """

    key: str | None = declare_option(None, "NAME", "The array to read from a file of several.")
    layout: str | None = declare_option(
        None,
        "LETTERS",
        "A letter for each axis of an array, as in nxyzc: n counts shapes, and c is a channel.",
    )
    above: float | None = declare_option(None, float, "Greater values are occupied.")
    below: float | None = declare_option(None, float, "Smaller values are occupied.")
    binvox_dims: BinvoxDims | None = declare_option(
        None, get_args(BinvoxDims), "The axes that a non-cubic binvox file's dim line lists."
    )
    ink: Ink | None = declare_option(None, get_args(Ink), "What marks the shape in an image.")

    def __post_init__(self) -> None:
        if self.above is not None and self.below is not None:
            raise UsageError("pass one threshold: `above` or `below`, not both")
        for name in ("above", "below"):
            if (value := getattr(self, name)) is not None:
                if not math.isfinite(value):
                    raise UsageError(f"{name} is {value}, but must be a finite number")
                object.__setattr__(self, name, float(value))
        for name, choices in (("binvox_dims", BinvoxDims), ("ink", Ink)):
            if getattr(self, name) is not None:
                check_choice(name, getattr(self, name), get_args(choices))
        if self.layout is not None:
            letters = set(self.layout)
            if len(letters) < len(self.layout) or not set("xy") <= letters <= set("nxyzc"):
                raise UsageError(
                    f"layout is {self.layout!r}, but must have one letter for each axis, from "
                    "n, x, y, z and c, such as 'nxyzc'"
                )


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The options that select shapes and control writing, but do not change any shape's data."""

    glob: str | Iterable[str] | None = declare_option(
        None, ["PATTERN"], "Take only files whose path matches such a pattern."
    )
    names: StrPath | Iterable[str] | None = declare_option(
        None, Path, "Take only the shapes in this list: one name or partial path per line."
    )
    overwrite: bool = declare_option(
        False, bool, "Replace an output that jaxvox made. It is kept until the new one is complete."
    )
    prune: bool = declare_option(False, bool, "Drop stored shapes that are not among the inputs.")
    repair: bool = declare_option(
        False, bool, "Read every source and stored shape again, and rebuild the corrupt shapes."
    )
    partition: str | tuple[int, int] | None = declare_option(
        None, "I/N", "Take only partition I of N, counted from 0. Shapes are assigned by name."
    )
    workers: int | None = declare_option(
        None, int, "Worker processes, or 0 for none. Default: by the cores, memory and job size."
    )
    shard_size: int | None = declare_option(
        None, int, "Shapes per shard. By default 64 MB of them, before compression."
    )

    def __post_init__(self) -> None:
        if self.shard_size is not None:
            validate_int("shard_size", self.shard_size, 1, 2**16)
        if self.workers is not None:
            validate_int("workers", self.workers, 0, 2**10)
        self.parse_partition()

    def parse_partition(self) -> tuple[int, int]:
        """Return `partition` as (index, count)."""
        value = (0, 1) if self.partition is None else self.partition
        text = "/".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
        if not (match := re.fullmatch(r"(\d+)/(\d+)", text)) or int(match[1]) >= int(match[2]):
            raise UsageError(f"partition is {text!r}, but must be I/N with 0 <= I < N, as in 0/4")
        return int(match[1]), int(match[2])

    @property
    def patterns(self) -> list[str]:
        return [self.glob] if isinstance(self.glob, str) else list(self.glob or ())


def collect_options(*owners: Any) -> dict[str, Option]:
    """Return the options of the dataclasses `owners`, by name."""
    fields = (field for owner in owners for field in dataclasses.fields(owner))
    return {field.name: field.metadata[Option] for field in fields if Option in field.metadata}


OPTIONS = collect_options(ShapeOptions, RunOptions, ReadOptions)


def filter_options(owner: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the items of `values` that are options of the dataclass `owner`."""
    return {name: values[name] for name in collect_options(owner) if name in values}


def expand_signature(function: Callable[..., Any], keywords: Mapping[str, tuple[Any, Any]]) -> None:
    """In `function`'s signature, replace `**options` by keywords with (annotation, default)."""
    signature = inspect.signature(function)
    *parameters, _ = signature.parameters.values()
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=hint, default=default)
        for name, (hint, default) in keywords.items()
    ]
    vars(function)["__signature__"] = signature.replace(parameters=parameters)
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
