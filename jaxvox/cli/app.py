"""The command line: its subcommands and the exit status.

A subcommand imports JAX only after `_configure_process`, so that `--help` starts quickly.
"""

import gc
import json
import os
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxvox
from jaxvox.cli import arguments
from jaxvox.cli.arguments import add_flags, create_argument, create_flag, require_paths
from jaxvox.cli.text import print_message
from jaxvox.errors import JaxvoxError, UsageError
from jaxvox.filesystem import is_hdf5, to_local_path
from jaxvox.options import DEFAULT_MIN_AGE_DAYS, EXPORT_FORMATS, OPTIONS

EXIT_FAILURE, EXIT_USAGE, EXIT_SKIPPED = 1, 2, 3

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_EXAMPLE = "\b\nExample:\n  jaxvox "
_RECIPES = ("paper", "adaptive", "implicit-decoder", "im-net", "pixels")
DatasetsArgument = Annotated[list[str], create_argument("DATASET")]


def _show_version(is_requested: bool) -> None:
    if is_requested:
        import importlib.metadata

        print(f"jaxvox {importlib.metadata.version('jaxvox')}")
        raise typer.Exit


_VERSION_FLAG = create_flag("Show the version.", bool, "--version", callback=_show_version)


@app.callback(epilog=_EXAMPLE + "prepare meshes/ -o out/store --field")
def _parse_global_options(version: Annotated[bool, _VERSION_FLAG] = False) -> None:
    """Convert shapes to training data for implicit-field networks.

    Exit status: 0 success, 1 failure, 2 usage error, 3 completed with skipped files.
    """


@app.command(
    "prepare",
    short_help="Sample meshes, voxel files or images.",
    epilog=_EXAMPLE + "prepare meshes/ -o out/store --recipe adaptive --field",
)
@add_flags(*OPTIONS)
def prepare_dataset(
    inputs: Annotated[list[str], create_argument("INPUT")],
    output: Annotated[
        str, create_flag("A store's directory or URL, or a .h5 file.", "PATH", "--output", "-o")
    ],
    recipe: Annotated[
        str | None, create_flag("The sampling rules. A store defaults to paper.", _RECIPES)
    ] = None,
    resolutions: Annotated[
        str | None,
        create_flag("Which of the recipe's levels to sample. For paper: 16,32,64,128.", "SIZES"),
    ] = None,
    budget: Annotated[
        list[str] | None, create_flag("Set or add a level, as in 256=262144.", "SIZE=POINTS")
    ] = None,
    radius: Annotated[int | None, create_flag("Surface band radius in voxels.", int)] = None,
    distributed: Annotated[
        bool, create_flag("Run on several processes.", bool, "--distributed")
    ] = False,
    coordinator: Annotated[str | None, create_flag("Process 0's address.", "HOST:PORT")] = None,
    num_processes: Annotated[int | None, create_flag("The number of processes.", int)] = None,
    process_id: Annotated[int | None, create_flag("This process's index, from 0.", int)] = None,
    **options: Any,
) -> None:
    """Sample the meshes, voxel files or images in each INPUT, a file or a directory.

    Run it again to resume or update the output.
    """
    _configure_process()
    from jaxvox.cli import process, summary
    from jaxvox.runtime.distributed import propagate_host_errors

    start_time, cluster = time.monotonic(), (coordinator, num_processes, process_id)
    if distributed or cluster != (None, None, None):
        process.join_cluster(*cluster)
    with (
        propagate_host_errors() as hosts,
        process.exit_on_host_failure(hosts),
        summary.create_progress_bar("Preparing") as bar,
    ):
        levels, budgets = arguments.parse_levels(resolutions, budget or [])
        options["near"] = dict(map(arguments.parse_near_count, options["near"] or ())) or None
        if recipe is not None or not is_hdf5(Path(output)):  # HDF5 output has no default recipe.
            preset = jaxvox.Recipe.named(recipe or "paper")
            radius = preset.radius if radius is None else radius
            options["recipe"] = preset.replace(budgets={**preset.budgets, **budgets}, radius=radius)
        report = jaxvox.precompute(inputs, output, resolutions=levels, progress=bar, **options)
    if hosts.index == 0:
        summary.print_report(report)
        counts = f"{report.made:,} built, {report.unchanged:,} unchanged, {report.pruned:,} pruned"
        print_message(f"{counts}, in {time.monotonic() - start_time:.1f} s")
    raise typer.Exit(EXIT_SKIPPED if report.skipped or report.kept else 0)


@app.command("info", epilog=_EXAMPLE + "info out/store")
def print_info(
    datasets: DatasetsArgument,
    as_json: Annotated[bool, create_flag("Print all details as JSON.", bool, "--json")] = False,
) -> None:
    """Describe the contents of an HDF5 file, or of one or more stores."""
    _configure_process()
    from jaxvox.cli import summary

    report, details = summary.describe_dataset(require_paths(datasets))
    if as_json:
        print(json.dumps(details, indent=1))
        return
    summary.print_report(report)
    if settings := details.get("settings"):
        values = {**settings, **settings["read"], "recipe": None, "read": None}
        pairs = (f"{name} {value}" for name, value in values.items() if value is not None)
        print_message(", ".join(pairs))


@app.command("verify", epilog=_EXAMPLE + "verify out/store")
def verify_dataset(datasets: DatasetsArgument) -> None:
    """Read a whole dataset, and list its corrupt shapes."""
    _configure_process()
    from jaxvox.store.reader import format_locations

    problems = jaxvox.verify(require_paths(datasets))
    for problem in problems:
        print_message(problem)
    result = f"{len(problems):,} corrupt shape(s)" if problems else "valid"
    print_message(f"{format_locations(datasets)}: {result}")
    raise typer.Exit(EXIT_FAILURE if problems else 0)


@app.command(
    "show",
    short_help="Render shapes to PNG.",
    epilog=_EXAMPLE + "show out/store chair -o chair.png",
)
def write_preview(
    dataset: Annotated[str, create_argument("DATASET")],
    output: Annotated[Path, create_flag("The PNG file to write.", Path, "--output", "-o")],
    name: Annotated[str | None, create_argument("NAME")] = None,
) -> None:
    """Render the shape NAME with its points or, without a NAME, an overview of the dataset."""
    if to_local_path(output).suffix.lower() != ".png":
        raise UsageError(f"--output is {output}, but must end in .png")
    _configure_process()
    from jaxvox.cli import preview

    shapes = jaxvox.Dataset(require_paths([dataset]))
    shapes = shapes if name is None else shapes.subset([name])
    image = preview.render_shape(shapes, 0) if len(shapes) == 1 else preview.render_overview(shapes)
    preview.save_png(image, output)
    rendered_count = min(len(shapes), preview.MAX_OVERVIEW_SHAPES)
    print_message(f"{output}: {rendered_count} of {len(shapes):,} shape(s)")


@app.command(
    "export",
    short_help="Write a store in another trainer's layout.",
    epilog=_EXAMPLE + "export out/store -o out/onet --format onet",
)
@add_flags("names", "overwrite", "prune", "workers")
def export_store(
    stores: Annotated[list[str], create_argument("STORE")],
    output: Annotated[
        Path, create_flag("A .h5 or .hdf5 file, or a directory.", "PATH", "--output", "-o")
    ],
    format: Annotated[str | None, create_flag("Directory layout.", EXPORT_FORMATS[1:])] = None,
    recipe: Annotated[str | None, create_flag("The recipe of an HDF5 file.", _RECIPES)] = None,
    **options: Any,
) -> None:
    """Write one or more stores in another trainer's layout, or as an Orbax checkpoint."""
    _configure_process()
    from jaxvox.cli import summary

    with summary.create_progress_bar("Exporting") as bar:
        options |= {"format": format, "recipe": recipe}
        report = jaxvox.export(require_paths(stores), output, progress=bar, **options)
    summary.print_report(report, format)
    raise typer.Exit(EXIT_SKIPPED if report.skipped else 0)


@app.command(
    "gc",
    short_help="Delete a remote store's superseded data.",
    epilog=_EXAMPLE + "gc s3://bucket/store --min-age 7",
)
def collect_garbage(
    store: Annotated[str, create_argument("STORE")],
    min_age: Annotated[
        float, create_flag("Delete only data that was superseded this long ago.", "DAYS")
    ] = DEFAULT_MIN_AGE_DAYS,
) -> None:
    """Delete the superseded data of a store in a bucket, or on a network or FUSE file system.

    A `Dataset` that has been open for longer than --min-age may then fail to read.
    """
    _configure_process()
    shard_count = jaxvox.collect_garbage(*require_paths([store]), min_age_days=min_age)
    print_message(f"{store}: {shard_count:,} shard(s) deleted")


def _configure_process() -> None:
    gc.disable()  # Imports allocate many objects but no garbage, so collections are wasted.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads would busy-wait.
    from jaxvox.cli import process

    process.configure_process()


def main() -> None:
    try:
        app(prog_name="jaxvox")
    except (JaxvoxError, OSError, ModuleNotFoundError) as error:
        message, *details = error.args if isinstance(error, JaxvoxError) else [error]
        for line in (f"error: {message}", *(f"  {detail}" for detail in details)):
            print_message(line, stderr=True)
        sys.exit(EXIT_USAGE if isinstance(error, UsageError) else EXIT_FAILURE)
