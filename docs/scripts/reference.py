"""Write docs/reference.md from the docstrings. Run: python docs/scripts/reference.py"""

import dataclasses
import enum
import functools
import inspect
import re
import textwrap
from pathlib import Path

import jaxvox
from jaxvox.options import collect_options

PAGE_PATH = Path(__file__).parent.parent / "reference.md"
GROUPS = {
    "Preparing datasets": "precompute Report export verify collect_garbage",
    "Training": "Dataset batches Batch GridBatch",
    "Occupancy samples": "prepare prepare_batch sample_points sample_pixels subsample "
    "Samples Strategy Recipe shape_key",
    "Surfaces and signed distances": "sample_mesh sample_surface Surface signed_distance "
    "sample_field Field sample_edges compute_sdf_grid stack_surfaces",
    "Grids": "voxelize solidify downsample resample boundary_band pack unpack PackedVoxels",
    "Files": "read_mesh read_voxels ReadOptions",
    "Errors": "UsageError ReadError StoreError",
}
INTRO = """# Reference

This page is generated from the docstrings. Every name is in the `jaxvox` namespace, and the
examples follow `import jax, jaxvox, numpy as np` in the repository's root directory.

Functions of arrays take one shape, and work under `jit`, `vmap`, `scan` and `shard_map`, unless
they are called host functions. Voxels are bool, integer (positive is occupied) or `PackedVoxels`.
Floats raise a `TypeError`: pass `voxels > 0.5` or `sdf < 0`.
"""


def format_signature(name, function):
    """Omit annotations, whose type aliases would print as long unions."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return re.sub(
        r"mappingproxy\((.*?)\)", r"\1", f"{name}{inspect.Signature(parameters)}"
    ).replace("<factory>", "...")


def to_markdown(docstring):
    """Format Google-style sections as lists, and doctests as code blocks."""
    blocks = []
    for block in re.split(r"\n\n(?=\S)", docstring):
        if block.startswith(">>>"):
            block = f"```pycon\n{block}\n```"
        elif section := re.match(r"(\w+):\n", block):
            body = textwrap.dedent(block[section.end() :])
            items = (
                re.sub(r"(?m)^([\w*, ]+): ", r"- `\1`: ", body) if section[1] != "Returns" else body
            )
            block = f"**{section[1]}**\n\n{items}"
        blocks.append(block)
    return "\n\n".join(blocks)


def iterate_member_docs(cls):
    """Yield Markdown for each member that the class's own docstring does not describe."""
    if issubclass(cls, enum.Enum):
        return
    for name, option in collect_options(cls).items() if dataclasses.is_dataclass(cls) else ():
        yield f"- `{name}`: {option.help}"
    for name, member in vars(cls).items():
        if name.startswith("_") or not inspect.getdoc(member):
            continue
        if isinstance(member, property | functools.cached_property):
            yield f"#### `{cls.__name__}.{name}`\n\n{inspect.getdoc(member)}"
        elif callable(member):
            call = format_signature(f"{cls.__name__}.{name}", member)
            yield f"#### `{call}`\n\n{to_markdown(inspect.getdoc(member))}"


def format_entry(name):
    item = getattr(jaxvox, name)
    parts = [f"### `{name}`"]
    if name in ("Dataset", "Recipe") or not inspect.isclass(item):
        call = textwrap.fill(format_signature(f"jaxvox.{name}", item), 96, subsequent_indent="    ")
        parts.append(f"```text\n{call}\n```")
    parts.append(to_markdown(inspect.getdoc(item)))
    return "\n\n".join([*parts, *(iterate_member_docs(item) if inspect.isclass(item) else ())])


def render_page():
    sections = (
        "\n\n".join([f"## {title}", *map(format_entry, names.split())])
        for title, names in GROUPS.items()
    )
    return INTRO + "\n" + "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page())
