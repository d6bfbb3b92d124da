import gc
import inspect
import json
import os
import shutil
import stat
import sys
from pathlib import Path

import numpy as np
import pytest
import typer
from PIL import Image

import jaxvox
from examples import shapes
from jaxvox import cli
from jaxvox.cli import preview, process
from jaxvox.cli.app import app
from tests.conftest import DATA, build_command, run_process
from tests.store.helpers import get_shard_path

LEVELS = ("--resolutions", "16", "--budget", "16=1024", "--budget", "32=4096")


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Run the command in this process, check its exit status, and return its output."""
    monkeypatch.setattr(process, "configure_process", gc.enable)

    def run_command(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["jaxvox", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        output = "".join(capsys.readouterr())
        assert (exit_info.value.code or 0) == status, output
        return output

    return run_command


def test_info_verify_and_export_read_prepared_store(run_cli, source_directory, tmp_path):
    output_path = tmp_path / "out"
    output = run_cli("prepare", source_directory, "-o", output_path, *LEVELS, "--seed", 4)
    details = json.loads(run_cli("info", output_path, "--json"))
    assert (details["shapes"], details["settings"]["seed"]) == (7, 4)
    row = [
        "32",
        "4,096",
        *(str(details["strategies"]["32"].get(s, 0)) for s in ("BAND", "LATTICE")),
    ]
    assert row in [line.split() for line in output.splitlines()]
    assert "seed 4" in run_cli("info", output_path)
    assert f"{output_path}: valid" in run_cli("verify", output_path)

    (tmp_path / "split.txt").write_text("s1\ns5\n")
    export = ("export", output_path, "-o", tmp_path / "a.h5", "--names", tmp_path / "split.txt")
    assert "BSP-NET" in run_cli(*export, status=2)
    assert "compatible with implicit-decoder" in run_cli(*export, "--recipe", "implicit-decoder")
    assert "2 shape(s)" in run_cli("info", tmp_path / "a.h5")

    (get_shard_path(output_path, "s3") / "manifest.ocdbt").unlink()
    assert "'s3'" in run_cli("verify", output_path, status=1)


def test_invalid_files_are_skipped_and_their_names_escaped(run_cli, source_directory, tmp_path):
    for name in ("[red]a[/bold]:smile:", "b\x1b[2J", os.fsdecode(b"c\xff")):
        (source_directory / name).parent.mkdir(exist_ok=True)
        (source_directory / f"{name}.binvox").touch()
    shapes.write_binvox(
        source_directory / os.fsdecode(b"good\xff.binvox"), shapes.create_shape(0, 32)
    )
    output = run_cli("prepare", source_directory, "-o", tmp_path / "out", *LEVELS, status=3)
    for expected in ("[red]a[/bold]:smile:", "b\\x1b[2J", "c\\udcff"):
        assert f"{expected}.binvox: the file is empty" in output
    assert len(jaxvox.Dataset(tmp_path / "out")) == 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--resolutions", "16;32"], "like 16,32,64"),
        (["--resolutions", "256"], "--budget 256=262144"),
        (["--budget", "16"], "like 256=262144"),
        (["--budget", "16=5000"], "4096 or fewer"),
        (["--recipe", "imnet"], "im-net"),
        (["--axes", "x,x,y"], "each of x, y, z once"),
        (["--solidify", "fill"], "flood"),
        (["--frame", "0,0,1"], "lowest corner and edge length"),
        (["--above", "1", "--below", "0"], "not both"),
        (["--num-processes", "2"], "--coordinator"),
        (["gs://bucket/shapes"], "gs:// URL where a local path is required"),
        (["--names", "nowhere"], "no such list of names"),
        (["nowhere"], "no such file or directory: nowhere"),
    ],
)
def test_usage_error_exits_with_status_2_and_writes_nothing(
    run_cli, source_directory, tmp_path, arguments, message
):
    assert message in run_cli(
        "prepare", source_directory, "-o", tmp_path / "out", *arguments, status=2
    )
    assert not (tmp_path / "out").exists()


def test_missing_optional_dependency_error_names_extra(run_cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "DracoPy", None)
    shutil.copy(DATA / "misread/draco_one_box.glb", tmp_path)
    assert "'.[mesh]'" in run_cli("prepare", tmp_path, "-o", tmp_path / "out", status=1)


def test_show_renders_points_and_never_overwrites_other_images(run_cli, source_directory, tmp_path):
    def render_colours(*arguments):
        run_cli("show", *arguments, "-o", tmp_path / "preview.png")
        return set(
            map(
                tuple, np.asarray(Image.open(tmp_path / "preview.png"))[50:].reshape(-1, 3).tolist()
            )
        )

    run_cli("prepare", source_directory, "-o", tmp_path / "out", *LEVELS)
    points = set(preview._POINT_COLOURS.values())
    assert points <= render_colours(tmp_path / "out", "s3")
    assert not points & render_colours(tmp_path / "out")
    assert "match no shape" in run_cli("show", tmp_path / "out", "s9", "-o", "a.png", status=2)

    Image.fromarray(shapes.create_shape(2, 32)[16]).save(source_directory / "glyph.png")
    assert "did not write" in run_cli(
        "show", tmp_path / "out", "-o", source_directory / "glyph.png", status=1
    )
    run_cli("prepare", source_directory, "-o", tmp_path / "flat", "--recipe", "pixels")
    assert len(points & render_colours(tmp_path / "flat")) == 2


def test_info_on_source_directory_suggests_prepare(run_cli, source_directory):
    assert "jaxvox prepare DIRECTORY -o STORE" in run_cli("info", source_directory, status=1)


def test_compilation_cache_directory_is_private(source_directory, tmp_path):
    run_process(build_command("prepare", source_directory, "-o", tmp_path / "out", *LEVELS))
    cache = Path(os.environ["XDG_CACHE_HOME"], "jaxvox")
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700
    assert list(cache.glob("executables/*"))


def test_import_loads_no_heavy_dependency_except_jax():
    script = (
        "import sys, jax; before = set(sys.modules); from jaxvox import *\n"
        "allowed = {'jax', 'numpy', 'isal', 'lazy_loader', '__mp_main__'}\n"
        "loaded = {name.split('.')[0] for name in set(sys.modules) - before}\n"
        "print(loaded - sys.stdlib_module_names - allowed)\n"
        "print(bool(jax._src.xla_bridge._backends))"
    )
    assert run_process([sys.executable, "-c", script]).split() == ["{'jaxvox'}", "False"]


def test_prepare_flags_match_precompute_keywords():
    prepare = typer.main.get_command(app).commands["prepare"]
    flags = {parameter.name: parameter.default for parameter in prepare.params}
    keywords = inspect.signature(jaxvox.precompute).parameters
    assert keywords.keys() - flags.keys() == {"progress"}
    recipe_flags, host_flags = {"budget", "radius"}, {"coordinator", "num_processes", "process_id"}
    assert flags.keys() - keywords.keys() == {"distributed"} | recipe_flags | host_flags
    assert keywords["gap"].default == flags["gap"] == 2
    with pytest.raises(TypeError, match=r"no option 'gaps'.* gap,"):
        jaxvox.precompute("in", "out", gaps=3)


def test_summary_reports_ignored_files_random_sampling_and_outdated_shapes(
    run_cli, source_directory, tmp_path
):
    for name in ("a.dae", "b.dae", "c.nrrd"):
        (source_directory / name).touch()
    output = run_cli(
        "prepare",
        source_directory,
        "-o",
        tmp_path / "out",
        "--resolutions",
        16,
        "--budget",
        "16=100",
    )
    assert "3 file(s) ignored: 2 .dae, 1 .nrrd" in output
    assert "--recipe adaptive keeps them near the surface" in output
    assert "5 built by an older jaxvox" in run_cli("info", DATA / "released-0.1/store")


def test_overview_shows_hollow_interior_and_escapes_missing_glyphs():
    box = np.pad(np.ones((40, 40, 40), bool), 12)
    hollow_box = box & np.asarray(jaxvox.boundary_band(box, 1))
    centre_colours = [
        preview._render_inset(voxels).getpixel((44, 44)) for voxels in (box, hollow_box)
    ]
    assert centre_colours == [preview._SECTION_COLOUR, preview._BACKGROUND]
    assert preview._format_name("bañera стул \x1b椅", 40) == "bañera стул \\x1b\\u6905"


@pytest.mark.parametrize("name", ["", "prepare", "info", "verify", "show", "export"])
def test_help_is_plain_text_ends_with_example_and_imports_no_jax(name):
    output = run_process(
        [sys.executable, "-X", "importtime", *build_command(*name.split(), "--help")[1:]]
    )
    text = output[: output.index("import time:")]
    assert "<" not in text
    assert text.split("Example:")[1].strip().startswith(f"jaxvox {name}")
    assert "| jaxvox.cli" in output
    assert " jaxlib" not in output
    assert name != "prepare" or "[none|flood|two-level|sealed|carve]" in text


def test_newlines_in_file_names_are_escaped(run_cli, source_directory, tmp_path):
    (source_directory / "notes.a\nb").touch()
    (source_directory / "c\nd.binvox").touch()
    output = run_cli("prepare", source_directory, "-o", tmp_path / "e\nf", *LEVELS, status=3)
    assert all(text in output for text in (r"1 .a\nb", r"  c\nd.binvox: ", r"e\nf: 7 shape"))
    output = run_cli("prepare", source_directory / "c\nd.binvox", "-o", tmp_path / "out", status=1)
    assert output.splitlines()[1:] == [r"  c\nd.binvox: the file is empty"]
