"""PNG previews of a dataset, for checking that its shapes are solid and correctly oriented."""

from pathlib import Path
from typing import Any

import numpy as np
from font_source_sans_pro import SourceSansPro
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont, ImageOps, PngImagePlugin

from jaxvox.errors import StoreError
from jaxvox.fields.distance import signed_distance
from jaxvox.fields.sharp_edges import sample_edges
from jaxvox.fields.surface import Surface
from jaxvox.fields.triangle_tree import TriangleGeometry
from jaxvox.filesystem import atomic_write
from jaxvox.sampling.samples import Samples, Strategy
from jaxvox.store.reader import StoreReader
from jaxvox.training.dataset import Dataset

type Colour = tuple[int, int, int]

MAX_OVERVIEW_SHAPES = 48

_PANEL_SIZE, _INSET_SIZE, _MARGIN, _LINE_HEIGHT = 256, 88, 30, 18
_SUPERSAMPLED_SIZE = 2 * _PANEL_SIZE  # For antialiasing.
_CONTOUR_STEP, _MAX_NORMALS, _EDGE_POINTS = 0.03, 80, 2**15
_WHITE, _TEXT, _BACKGROUND = (255, 255, 255), (40, 40, 40), (246, 246, 246)
_SOLID, _SECTION_COLOUR = (205, 205, 205), (60, 80, 110)
_POINT_COLOURS = {
    "inside": (213, 94, 0),
    "outside": (86, 180, 233),
    "fill, inside": (110, 30, 130),
    "fill, outside": (0, 158, 115),
}
_AXIS_COLOURS = ((200, 30, 30), (20, 140, 40), (30, 70, 210))
_FONT = ImageFont.truetype(SourceSansPro, 14)

# The rows are the camera's right, up and backward directions. It is above the (+x, +y, +z) corner.
_VIEW_MATRIX = np.array([[0.82, 0, -0.57], [-0.24, 0.91, -0.34], [0.52, 0.42, 0.74]])
_FACE_BRIGHTNESS = (0.62, 1.0, 0.8)
# For each cross-section: its normal axis, then its horizontal and vertical axes.
_SECTIONS = ((2, 0, 1), (0, 2, 1), (1, 0, 2))


def render_shape(dataset: Dataset, key: int | str) -> Image.Image:
    """Render one column per level: the grid, then cross-sections with their sample points."""
    columns = [_render_level(samples) for samples in dataset[key].values()]
    has_field = isinstance(dataset.reader, StoreReader) and dataset.reader.settings.field
    if has_field and (surface := dataset.surface(key)).geometry:
        columns.append(_render_field(surface))
    panels = [panel for row in zip(*columns, strict=True) for panel in row]
    image = _tile_panels(panels, len(columns), top=2 * _LINE_HEIGHT + 8, min_width=480)
    draw = ImageDraw.Draw(image)
    name = key if isinstance(key, str) else dataset.names[key]
    title = f"{_format_name(name, 60)}   (recipe {dataset.recipe.name})"
    draw.text((_MARGIN, 6), title, _TEXT, _FONT)
    left = float(_MARGIN)
    for label, colour in {**_POINT_COLOURS, "not drawn": _SOLID}.items():
        draw.rectangle((left, _LINE_HEIGHT + 11, left + 10, _LINE_HEIGHT + 21), colour)
        draw.text((left + 14, _LINE_HEIGHT + 8), label, _TEXT, _FONT)
        left += draw.textlength(label, _FONT) + 28
    return image


def render_overview(dataset: Dataset) -> Image.Image:
    """Render up to `MAX_OVERVIEW_SHAPES` evenly spaced shapes, each with a cross-section."""
    count, panels = min(len(dataset), MAX_OVERVIEW_SHAPES), []
    for index in np.linspace(0, len(dataset) - 1, count).round().astype(int):
        voxels = dataset.voxels(index)
        image = _render_voxels(voxels)
        if voxels.ndim == 3:
            image.paste(_render_inset(voxels), (_PANEL_SIZE - _INSET_SIZE,) * 2)
        panels.append(_label_panel(image, _format_name(dataset.names[index], 40)))
    return _tile_panels(panels, int(np.ceil(np.sqrt(count))), top=0, min_width=0)


def _render_inset(voxels: NDArray[np.bool_]) -> Image.Image:
    """Render the cross-section through the centroid that is normal to the thinnest axis."""
    if not voxels.any():
        return Image.new("RGB", (_INSET_SIZE, _INSET_SIZE), _BACKGROUND)
    occupied = np.argwhere(voxels)
    low, high, centre = occupied.min(0), occupied.max(0) + 1, occupied.mean(0).round().astype(int)
    axis, right, up = min(_SECTIONS, key=lambda axes: (high - low)[axes[0]])
    box = voxels[tuple(map(slice, low, high))].transpose(axis, up, right)
    mask = np.pad(box[centre[axis] - low[axis], ::-1], 2)
    section = Image.fromarray(_colour_voxels(mask, _SECTION_COLOUR))
    inset = ImageOps.pad(section, (_INSET_SIZE - 2,) * 2, Image.Resampling.NEAREST, _BACKGROUND)
    label = "xyz"[right] + "xyz"[up]
    ImageDraw.Draw(inset).text((2, -2), label, _TEXT, _FONT, stroke_width=2, stroke_fill=_WHITE)
    return ImageOps.expand(inset, 1, _SOLID)


def save_png(image: Image.Image, path: Path) -> None:
    """Write a PNG atomically. An existing file is replaced only if it is a jaxvox preview."""
    if path.exists() and (header := path.read_bytes()[:128]) and b"Software\0jaxvox" not in header:
        raise StoreError(f"{path} exists, and jaxvox did not write it. Choose another output.")
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Software", "jaxvox")
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as temporary_path:
        image.save(temporary_path, "PNG", pnginfo=metadata)


def _format_name(name: str, length: int) -> str:
    """Escape the characters that the font lacks, and keep the last `length` characters."""
    missing_glyph = bytes(_FONT.getmask("\uffff"))
    text = "".join(
        c if c.isprintable() and bytes(_FONT.getmask(c)) != missing_glyph else ascii(c)[1:-1]
        for c in name
    )
    return text if len(text) <= length else "..." + text[3 - length :]


def _render_level(samples: Samples) -> list[Image.Image]:
    voxels, strategy = np.asarray(samples.voxels), Strategy(int(samples.strategy))
    resolution = samples.resolution
    title = f"level {resolution}: {len(samples.values):,} points"
    if strategy is not Strategy.UNKNOWN:
        title += f", {strategy.name}"
    panels = [_label_panel(_render_voxels(voxels), title)]
    nearest = np.arange(resolution) * len(voxels) // resolution
    voxels = voxels[np.ix_(*[nearest] * voxels.ndim)]
    colours = _colour_voxels(voxels, _SOLID)
    cells = np.asarray(samples.indices, int) * resolution // samples.index_side
    is_fill = np.arange(len(cells)) >= samples.num_structured
    categories = 2 * (is_fill & (strategy is not Strategy.UNKNOWN)) + ~np.asarray(samples.values)
    colours[tuple(cells.T)] = np.array(list(_POINT_COLOURS.values()), np.uint8)[categories]
    if voxels.ndim == 2:
        return [*panels, _label_panel(_upscale_pixels(colours), "points", "column", "row")]
    for axis, right, up in _SECTIONS:
        # Cut through the centroid, at an even index so that LATTICE points are visible.
        mass = voxels.sum((right, up))
        index = int(np.average(np.arange(resolution), weights=mass + 1e-9)) // 2 * 2
        section = _upscale_pixels(colours.transpose(axis, up, right, 3)[index, ::-1])
        panels.append(_label_panel(section, f"{'xyz'[axis]} = {index}", "xyz"[right], "xyz"[up]))
    return panels


def _render_field(surface: Surface) -> list[Image.Image]:
    """Render the surface points, and signed distance slices with the zero contour and normals."""
    points, normals = np.asarray(surface.points), np.asarray(surface.normals)
    size, projected = _SUPERSAMPLED_SIZE, points @ _VIEW_MATRIX.T
    order, cloud = np.argsort(projected[:, 2]), np.full((size, size, 3), _BACKGROUND, np.uint8)
    columns, rows = _to_pixels(projected[order]).clip(0, size - 1).astype(int).T
    cloud[rows, columns] = 127 + 100 * normals[order]
    depths = np.full((size, size), -np.inf)
    depths[rows, columns] = projected[order, 2]
    title = f"surface: {len(points):,} points, by normal"
    if isinstance(surface.geometry, TriangleGeometry):
        _draw_edges(cloud, depths, surface)
        title = "surface by normal; sharp edges in black"
    panels = [_label_panel(_downscale_image(Image.fromarray(cloud)), title)]

    ticks = (np.arange(size) + 0.5) / size - 0.5
    for axis, right, up in _SECTIONS:
        offset, plane = float(np.median(points[:, axis])), np.empty((size, size, 3), np.float32)
        plane[..., axis], plane[..., right], plane[..., up] = offset, ticks[None], -ticks[:, None]
        distances = np.asarray(signed_distance(surface, plane))
        is_inside = distances < 0
        tint = np.where(is_inside[..., None], _POINT_COLOURS["inside"], _POINT_COLOURS["outside"])
        strength = 0.3 + 0.12 * (np.abs(distances) // _CONTOUR_STEP % 2) + 0.25 * is_inside
        colours = (255 + strength[..., None] * (tint - 255)).astype(np.uint8)
        for image_axis in (0, 1):
            colours[is_inside != np.roll(is_inside, 1, image_axis)] = 0
        draw = ImageDraw.Draw(image := Image.fromarray(colours))
        near = np.flatnonzero(np.abs(points[:, axis] - offset) < 1 / size)[:_MAX_NORMALS]
        for point, normal in zip(points[near], normals[near], strict=True):
            ends = np.array([point, point + _CONTOUR_STEP * normal])[:, (right, up)]
            draw.line(((ends * (1, -1) + 0.5) * size).ravel().tolist(), _TEXT, 2)
        title = f"distance at {'xyz'[axis]} = {offset:z.2f}"
        panels.append(_label_panel(_downscale_image(image), title, "xyz"[right], "xyz"[up]))
    return panels


def _draw_edges(image: NDArray[np.uint8], depths: NDArray[Any], surface: Surface) -> None:
    """Draw the edge samples that the surface points at `depths` do not hide."""
    edges = np.asarray(sample_edges(np.zeros(2, np.uint32), surface, _EDGE_POINTS).points)
    if np.isin(edges[:, 0], surface.points[:, 0]).all():
        return  # There is no sharp edge, so these are surface points.
    projected = edges @ _VIEW_MATRIX.T
    columns, rows = _to_pixels(projected).clip(0, len(image) - 2).astype(int).T
    neighborhood = [(rows + i, columns + j) for i in (0, 1) for j in (0, 1)]
    nearest = np.max([depths[pixel] for pixel in neighborhood], 0)
    is_visible = projected[:, 2] > nearest - _CONTOUR_STEP
    image[rows[is_visible], columns[is_visible]] = 0


def _to_pixels(projected: NDArray[Any]) -> Any:
    """Convert (..., 3) camera coordinates to (..., 2) pixels of a supersampled panel."""
    return (projected[..., :2] * (0.66, -0.66) + 0.5) * _SUPERSAMPLED_SIZE


def _downscale_image(image: Image.Image) -> Image.Image:
    return image.resize((_PANEL_SIZE, _PANEL_SIZE), Image.Resampling.LANCZOS)


def _colour_voxels(voxels: NDArray[np.bool_], colour: Colour) -> NDArray[np.uint8]:
    return np.array([_BACKGROUND, colour], np.uint8)[voxels.astype(np.uint8)]


def _upscale_pixels(colours: NDArray[np.uint8]) -> Image.Image:
    return Image.fromarray(colours).resize((_PANEL_SIZE, _PANEL_SIZE), Image.Resampling.NEAREST)


def _render_voxels(voxels: NDArray[np.bool_]) -> Image.Image:
    if voxels.ndim == 2:
        return _upscale_pixels(_colour_voxels(voxels, _TEXT))
    image = Image.new("RGB", (_SUPERSAMPLED_SIZE,) * 2, _BACKGROUND)
    draw = ImageDraw.Draw(image)
    corners, brightness = _find_exposed_faces(voxels)
    projected = (corners / len(voxels) - 0.5) @ _VIEW_MATRIX.T
    depth, pixels = projected[..., 2].mean(1), _to_pixels(projected)
    shades = ((brightness * (0.85 + 0.3 * depth))[:, None] * (170, 190, 215)).astype(int)
    for face in np.argsort(depth):
        draw.polygon(pixels[face].ravel().tolist(), tuple(shades[face]))
    image = _downscale_image(image)
    draw, origin = ImageDraw.Draw(image), np.array([30, _PANEL_SIZE - 24])
    directions = _VIEW_MATRIX[:2].T * (1, -1)
    for name, direction, colour in zip("xyz", directions, _AXIS_COLOURS, strict=True):
        draw.line([*origin, *origin + 22 * direction], colour, 2)
        draw.text(tuple(origin + 32 * direction), name, colour, _FONT, anchor="mm")
    return image


def _find_exposed_faces(voxels: NDArray[np.bool_]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return (F, 4, 3) corners and (F,) brightness of exposed faces with normal +x, +y or +z."""
    corners, brightness = [], []
    for axis, value in enumerate(_FACE_BRIGHTNESS):
        exposed = np.argwhere(np.diff(voxels, axis=axis, append=False) & voxels)
        square = np.roll([[1, 0, 0], [1, 1, 0], [1, 1, 1], [1, 0, 1]], axis, axis=1)
        corners.append(exposed[:, None] + square[None])
        brightness.append(np.full(len(exposed), value))
    return np.concatenate(corners), np.concatenate(brightness)


def _label_panel(image: Image.Image, title: str, right: str = "", up: str = "") -> Image.Image:
    """Add a title, and the labels `right` and `up` of the horizontal and vertical axes."""
    panel = Image.new("RGB", (_PANEL_SIZE + _MARGIN, _PANEL_SIZE + 2 * _LINE_HEIGHT + 4), _WHITE)
    panel.paste(image, (_MARGIN, _LINE_HEIGHT + 2))
    draw = ImageDraw.Draw(panel)
    draw.text((_MARGIN, 2), title, _TEXT, _FONT)
    if right:
        bottom_right = panel.width, _PANEL_SIZE + _LINE_HEIGHT + 2
        draw.text(bottom_right, f"{right} >", _TEXT, _FONT, anchor="ra")
        label, position = f"{up}\nv" if up == "row" else f"^\n{up}", (_MARGIN - 4, _LINE_HEIGHT + 2)
        draw.multiline_text(position, label, _TEXT, _FONT, anchor="ra", spacing=0, align="right")
    return panel


def _tile_panels(panels: list[Image.Image], columns: int, top: int, min_width: int) -> Image.Image:
    width, height = panels[0].size
    size = max(columns * width + _MARGIN, min_width), -(-len(panels) // columns) * height + top
    image = Image.new("RGB", size, _WHITE)
    for index, panel in enumerate(panels):
        image.paste(panel, (index % columns * width, top + index // columns * height))
    return image
