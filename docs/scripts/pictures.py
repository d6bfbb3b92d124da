"""Draw overview.png and strategies.png. Run: python docs/scripts/pictures.py"""

from pathlib import Path

import jax
import numpy as np
import trimesh
from matplotlib.figure import Figure

import jaxvox

IMAGE_DIRECTORY = Path(__file__).parent.parent / "images"
KEY = jaxvox.shape_key(0, "picture")
INSIDE_COLOUR, OUTSIDE_COLOUR = "#d55e00", "#56b4e9"


def create_panels(panel_count, height):
    figure = Figure(figsize=(panel_count * 2.6, height), layout="constrained")
    row = figure.subplots(1, panel_count)
    for axes in row:
        axes.set(aspect=1, xticks=[], yticks=[], frame_on=False)
    return figure, row


def draw_overview():
    """Draw a vase without a base, and a slice through each kind of its points."""
    heights = np.linspace(0, 2.4, 25)
    radii = (0.62 + 0.28 * np.sin(4.2 * heights + 0.6)) * np.sqrt(1 - (heights / 2.4) ** 8)
    mesh = trimesh.creation.revolve(np.c_[radii, heights], sections=24)
    vertices, faces = mesh.vertices[:, [1, 2, 0]], mesh.faces
    figure, (source, occupancy, distances, cloud) = create_panels(4, 3.6)

    rotation = trimesh.transformations.rotation_matrix(-0.45, [1, 0, 0])[:3, :3]
    view_vertices = (vertices - mesh.bounds.mean(0)[[1, 2, 0]]) @ rotation.T / mesh.scale
    sorted_faces = faces[np.argsort(view_vertices[faces, 2].mean(1))]
    normals = np.cross(
        *(view_vertices[sorted_faces[:, i]] - view_vertices[sorted_faces[:, 0]] for i in (1, 2))
    )
    shading = normals[:, 2] / np.linalg.norm(normals, axis=1)
    source.tripcolor(
        *view_vertices.T[:2],
        sorted_faces,
        facecolors=np.where(shading > 0, shading, -0.5),
        cmap="bone",
        vmin=-1,
        vmax=1.4,
        edgecolors="#555",
        lw=0.2,
    )

    level = jaxvox.prepare(KEY, jaxvox.voxelize(vertices, faces, solid=True), recipe="adaptive")[64]
    points, values = np.asarray(level.points), np.asarray(level.values)
    rows = np.asarray(level.indices)[:, 2] == 32
    occupancy.scatter(
        *points[rows].T[:2], 5, np.where(values[rows], INSIDE_COLOUR, OUTSIDE_COLOUR), lw=0
    )

    surface = jaxvox.sample_mesh(KEY, vertices, faces)
    field = jax.device_get(jaxvox.sample_field(KEY, surface))
    rows = abs(field.points[:, 2]) < 0.012
    distances.scatter(
        *field.points[rows].T[:2],
        3,
        -field.distances[rows],
        cmap="coolwarm",
        vmin=-0.12,
        vmax=0.12,
        lw=0,
    )

    rows = np.flatnonzero(abs(surface.points[:, 2]) < 0.01)[:160]
    cloud.quiver(*surface.points[rows].T[:2], *surface.normals[rows].T[:2], color="#777", scale=14)
    cloud.scatter(*surface.points[rows].T[:2], 6, "black", lw=0)

    titles = (
        "A mesh, open at its base",
        "Inside or outside",
        "Signed distances",
        "Surface and normals",
    )
    for axes, title in zip((source, occupancy, distances, cloud), titles, strict=True):
        axes.set(title=title, xlim=(-0.4, 0.4), ylim=(-0.45, 0.45))
    figure.savefig(IMAGE_DIRECTORY / "overview.png", dpi=110)


def draw_strategies():
    rows, columns = np.indices((32, 32)) - 15.5
    shape = np.hypot(rows, columns) < 8 + 2 * np.cos(3 * np.arctan2(rows, columns))
    figure, row = create_panels(3, 3.1)
    for axes, budget in zip(row, (500, 320, 160), strict=True):
        samples = jax.device_get(jaxvox.sample_points(KEY, shape, budget))
        colours = np.where(samples.values, INSIDE_COLOUR, OUTSIDE_COLOUR)
        axes.imshow(shape, cmap="Greys", vmax=6)
        structured, random = slice(samples.num_structured), slice(samples.num_structured, None)
        axes.scatter(*samples.indices[structured].T[::-1], 16, colours[structured], lw=0)
        axes.scatter(*samples.indices[random].T[::-1], 12, colours[random], marker="x", lw=1)
        axes.set_title(f"{jaxvox.Strategy(samples.strategy).name}: a budget of {budget}")
    figure.supxlabel(
        "Dots are the strategy's points, and crosses are random. Orange is inside.", fontsize=10
    )
    figure.savefig(IMAGE_DIRECTORY / "strategies.png", dpi=110)


if __name__ == "__main__":
    draw_overview()
    draw_strategies()
