"""Tests of the manual's code blocks and links, and of the example scripts."""

import doctest
import importlib.util
import inspect
import os
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import jax
import numpy as np
import pytest
import trimesh
from PIL import Image

import jaxvox
from tests.conftest import ROOT, assert_same, run_process

CODE_BLOCK = re.compile(r"^```(python|py|bash)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture
def project_directory(tmp_path, compile_cache, monkeypatch):
    for name, value in compile_cache.items():
        monkeypatch.setenv(name, value)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if CODE_BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_code_blocks_run(page, project_directory):
    script, has_torch = ["import subprocess"], importlib.util.find_spec("torch")
    for language, code in CODE_BLOCK.findall(page.read_text()):
        if language == "bash":
            script.append(f"subprocess.run(['bash', '-ec', {code!r}], check=True)")
        elif language == "python":
            script.append(code)
        elif has_torch:
            # Spawned workers import their functions, so those go into a separate module.
            functions, _, main = code.rpartition("\n\n\n")
            if functions:
                (project_directory / "helpers.py").write_text(f"import torch\n{functions}\n")
                script.append("from helpers import *")
            script.append(main)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    run_process(
        [sys.executable, "-c", "\n".join(script)], cwd=project_directory, env={"PATH": path}
    )


def test_reference_is_current_and_lists_every_public_name():
    script = runpy.run_path(str(ROOT / "docs/scripts/reference.py"))
    assert sorted(" ".join(script["GROUPS"].values()).split()) == sorted(jaxvox.__all__)
    assert script["render_page"]() == (ROOT / "docs/reference.md").read_text()


@pytest.mark.slow
def test_every_public_name_has_passing_doctest(project_directory, monkeypatch):
    monkeypatch.chdir(project_directory)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for name in jaxvox.__all__:
        namespace = {"jax": jax, "jaxvox": jaxvox, "np": np}
        docstring = inspect.getdoc(getattr(jaxvox, name))
        example = doctest.DocTestParser().get_doctest(docstring, namespace, name, None, 0)
        failed, attempted = runner.run(example)
        assert (failed, attempted > 0) == (0, True), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text()):
        assert (page.parent / file).exists()
        headings = (
            re.findall(r"(?m)^#+ (.*)", (page.parent / file).read_text().lower())
            if anchor
            else [""]
        )
        assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in headings]


@pytest.mark.slow
def test_2d_example_reports_iou_and_writes_image(project_directory):
    stdout = run_process(
        [sys.executable, "examples/train_2d.py", "--steps", "5"], cwd=project_directory
    )
    assert "mean IoU" in stdout
    with Image.open(project_directory / "out/letters/letters.png") as image:
        assert image.size == (8 * 256, 2 * 256)


@pytest.mark.slow
def test_sdf_example_reconstructs_meshes_in_source_coordinates(project_directory):
    stdout = run_process(
        [sys.executable, "examples/train_sdf.py", "--steps", "150"], cwd=project_directory
    )
    assert max(map(float, re.findall(r"Chamfer distance ([\d.]+)%", stdout))) < 5
    source, learned = (
        jaxvox.read_mesh(project_directory / f"out/sdf/{part}/boulder.obj")[0]
        for part in ("meshes", "learned")
    )
    assert np.allclose(source.mean(0), learned.mean(0), atol=1.5)


@pytest.mark.slow
def test_resumed_training_matches_uninterrupted_run(project_directory):
    def build_command(output_path):
        sizes = ["--shapes", "6", "--steps", "24", "--save-every", "2"]
        return [sys.executable, "-u", "examples/train_autoencoder.py", "--out", output_path, *sizes]

    def find_step_lines(stdout):
        return re.findall("step .*", stdout)

    def load_weights(output_path):
        with np.load(project_directory / output_path / "weights.npz") as arrays:
            return dict(arrays)

    uninterrupted = find_step_lines(
        run_process(build_command("uninterrupted"), cwd=project_directory)
    )
    with subprocess.Popen(
        build_command("interrupted"), cwd=project_directory, stdout=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stdout if line.startswith("step 12"))
        process.kill()
    resumed = find_step_lines(run_process(build_command("interrupted"), cwd=project_directory))
    assert 0 < len(resumed) <= 7
    assert resumed == uninterrupted[-len(resumed) :]
    assert_same(load_weights("interrupted"), load_weights("uninterrupted"))
    assert (project_directory / "interrupted/training.obj").exists()
    assert (project_directory / "interrupted/held_out.png").exists()


def test_readme_commands_use_required_python_version():
    version = (ROOT / ".python-version").read_text().strip()
    metadata = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert metadata["requires-python"] == f">={version}"
    assert re.findall(r"python(\S+) -m venv", (ROOT / "README.md").read_text()) == [version] * 2
    assert any(name.startswith("orbax-checkpoint") for name in metadata["dependencies"])


@pytest.mark.slow
def test_watertight_example_closes_holes_and_keeps_thin_parts(project_directory):
    stdout = run_process([sys.executable, "examples/make_watertight.py"], cwd=project_directory)
    source, result = (
        trimesh.load(project_directory / f"out/watertight/{name}.obj") for name in ("in", "out")
    )
    assert (source.is_watertight, result.is_watertight, result.body_count) == (False, True, 1)
    assert abs(result.bounds - source.bounds).max() < 2.1 * source.scale / 64
    assert "out.obj" in stdout
