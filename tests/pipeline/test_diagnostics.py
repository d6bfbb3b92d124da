"""A shape whose solid is a guess is named."""

import json
import shutil

import numpy as np
import pytest
import trimesh

import jaxvox
from examples import shapes
from tests.conftest import DATA, build_command, run_process
from tests.meshes.test_interior import BALL, concatenate_meshes, create_bowl, create_cup, flip_mesh


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("diagnostics")
    meshes = {
        "ball": BALL,
        "cup": create_cup(0.3),
        "bowl": create_bowl(rim=0.6),
        "cavity": concatenate_meshes(BALL, flip_mesh(BALL.copy().apply_scale(0.5))),
        "overlap": concatenate_meshes(BALL, BALL.copy().apply_translation([1, 0, 0])),
        "stray": concatenate_meshes(BALL, trimesh.Trimesh(np.eye(3) + 80, [[0, 1, 2]])),
    }
    for name, mesh in meshes.items():
        mesh.export(directory / f"{name}.stl")
    shutil.copy(DATA / "solids/room.obj", directory)
    radii = np.linalg.norm(np.indices((32,) * 3) - 15.5, axis=0)
    shapes.write_binvox(directory / "solid.binvox", radii < 14)
    shapes.write_binvox(directory / "shell.binvox", abs(radii - 13) < 1)
    return jaxvox.precompute(directory, directory / "out", resolutions=[16])


def test_report_lists_enclosing_shrunk_and_hollow_shapes(report):
    assert (report.enclosing, report.shrunk) == (["cavity", "room"], ["stray"])
    assert set(report.hollow) - {"stray"} == {"shell"}


def test_fractions_match_areas(report):
    # A disc of radius 0.8 closes 80% of a unit sphere. Each overlapping sphere loses a quarter.
    assert report.cap_fractions == pytest.approx({"bowl": 0.64 / (0.64 + 3.2)}, abs=0.04)
    assert report.buried_fractions.keys() == {"cavity", "overlap", "room"}
    assert report.buried_fractions["cavity"] == pytest.approx(0.25 / 1.25, abs=0.01)
    assert report.buried_fractions["overlap"] == pytest.approx(0.25, abs=0.03)


def test_info_prints_diagnostics_as_text_and_json(report):
    text = " ".join(run_process(build_command("info", report.output)).split())
    assert "2 enclosing other parts, which add no surface: 'cavity', 'room'" in text
    assert f"'bowl' {report.cap_fractions['bowl']:.1%}" in text
    described = json.loads(run_process(build_command("info", report.output, "--json")))
    for key in ("cap_fractions", "buried_fractions", "enclosing", "shrunk", "hollow"):
        assert described[key] == getattr(report, key)
