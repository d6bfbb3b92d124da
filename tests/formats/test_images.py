import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageDraw

from jaxvox import read_voxels
from tests.formats.test_voxel_files import GRID, expect_read_error

GLYPH = np.pad(GRID[0], ((2, 2), (3, 3)))
LIGHT = GLYPH * np.uint8(255)


@pytest.mark.parametrize(
    "image",
    [
        Image.fromarray(LIGHT),
        Image.fromarray(255 - LIGHT).convert("RGB"),
        Image.fromarray(255 - LIGHT).convert("P"),
        Image.fromarray(GLYPH),
        Image.fromarray(GLYPH.astype(np.uint8)),
        Image.fromarray(np.where(GLYPH, 300, 60000).astype(np.uint16)),
        Image.fromarray(np.dstack([0 * LIGHT] * 3 + [LIGHT])),
        Image.fromarray(np.dstack([255 - LIGHT] * 3 + [LIGHT | 255])),
    ],
    ids=["light", "dark", "palette", "1 bit", "0 and 1", "16 bits", "alpha only", "opaque alpha"],
)
def test_foreground_is_detected_in_each_image_mode(tmp_path, image):
    image.save(tmp_path / "a.png")
    assert np.array_equal(read_voxels(tmp_path / "a.png"), GLYPH)


def test_label_and_alpha_images_are_read_or_require_ink(tmp_path):
    def read_pixels(pixels, **options):
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "a.png")
        return read_voxels(tmp_path / "a.png", **options)

    assert np.array_equal(read_pixels(GLYPH * (1 + np.indices(GLYPH.shape)[0] % 7)), GLYPH)
    assert np.array_equal(read_pixels(np.dstack([0 * LIGHT, LIGHT]), below=128), GLYPH)
    with expect_read_error("no alpha channel"):
        read_pixels(LIGHT, ink="alpha")
    with expect_read_error("transparent", "--ink"):
        read_pixels(np.dstack([255 - LIGHT // 3, 255 * np.indices(GLYPH.shape).any(0)]))


def test_ambiguous_polarity_requires_ink(tmp_path):
    half = np.indices((8, 8))[0] < 4
    Image.fromarray(half).save(tmp_path / "a.png")
    with expect_read_error("border", "--ink"):
        read_voxels(tmp_path / "a.png")
    assert np.array_equal(read_voxels(tmp_path / "a.png", ink="dark"), ~half)
    np.save(stack := tmp_path / "a.npy", np.stack([255 - LIGHT] * 2)[..., None])
    with expect_read_error("--ink dark"):
        read_voxels(stack, ndim=2)
    assert np.array_equal(read_voxels(stack, ndim=2, ink="dark"), [GLYPH] * 2)


@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_tiff_exif_orientation_is_applied(tmp_path, orientation):
    Image.fromarray(LIGHT).save(tmp_path / "a.tif", tiffinfo={274: orientation})
    quarter_turns = {3: 2, 6: -1, 8: 1}[orientation]
    assert np.array_equal(read_voxels(tmp_path / "a.tif"), np.rot90(GLYPH, quarter_turns))


@pytest.mark.parametrize(("transparent", "ink"), [(0, 40_000), (65_535, 300), (1000, 0)])
@pytest.mark.parametrize("channels", [1, 3])
def test_16_bit_png_transparent_colour_is_background(tmp_path, transparent, ink, channels):
    pixels = np.where(GLYPH, ink, transparent).astype(">u2").repeat(channels, 1)
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", *GLYPH.shape[::-1], 16, channels - 1, 0, 0, 0),
        b"tRNS": struct.pack(">H", transparent) * channels,
        b"IDAT": zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels)),
        b"IEND": b"",
    }
    parts = (
        struct.pack(">I", len(data))
        + chunk_type
        + data
        + struct.pack(">I", zlib.crc32(chunk_type + data))
        for chunk_type, data in chunks.items()
    )
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))
    assert np.array_equal(read_voxels(tmp_path / "a.png", ink="alpha"), GLYPH)
    assert np.array_equal(read_voxels(tmp_path / "a.png"), GLYPH)


def test_float_tiff_with_nan_requires_threshold(tmp_path):
    pixels = GLYPH.astype(np.float32)
    pixels[0, 0] = np.nan
    Image.fromarray(pixels).save(tmp_path / "a.tif")
    with expect_read_error("NaN", "--above"):
        read_voxels(tmp_path / "a.tif")
    assert np.array_equal(read_voxels(tmp_path / "a.tif", above=0.5), GLYPH)


@pytest.mark.parametrize(
    ("mode", "palette"),
    [
        ("P", [(0, 0, 0), (128, 0, 0), (0, 0, 128), (224, 224, 192)]),
        ("RGB", [(0, 0, 0), (128, 0, 0), (0, 0, 128), (224, 224, 192)]),
        ("P", [(0, 0, 0), (64, 0, 0), (128, 0, 0), (192, 0, 0)]),
        ("P", [(0, 0, 0), (50, 50, 50), (100, 100, 100), (255, 255, 255)]),
        ("P", [(255, 255, 255), (255, 255, 0), (0, 255, 255), (0, 0, 0)]),
    ],
)
def test_label_map_foreground_includes_all_classes(tmp_path, mode, palette):
    labels = np.pad(np.arange(4, dtype=np.uint8).reshape(2, 2).repeat(6, 0).repeat(6, 1), 2)
    image = Image.fromarray(labels)
    image.putpalette(np.uint8(palette).tobytes())
    image.convert(mode).save(tmp_path / "a.png")
    assert np.array_equal(read_voxels(tmp_path / "a.png"), labels > 0)


def test_antialiased_edge_in_palette_image_is_not_label_class(tmp_path):
    large = Image.new("L", (256, 256), 255)
    ImageDraw.Draw(large).ellipse((40, 60, 210, 200), 0)
    grey = large.resize((32, 32), Image.Resampling.BOX)
    grey.convert("P").save(tmp_path / "a.gif")
    assert np.array_equal(read_voxels(tmp_path / "a.gif"), np.asarray(grey) < 128)


def test_mpo_jpeg_preview_frame_is_ignored(tmp_path):
    photo, preview = Image.fromarray(LIGHT).convert("RGB"), Image.new("RGB", (8, 8))
    photo.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[preview], quality=100)
    assert np.array_equal(read_voxels(tmp_path / "a.jpg"), GLYPH)


@pytest.mark.parametrize("mode", ["RGB", "P"])
@pytest.mark.parametrize("tint", [(250, 235, 200), (200, 220, 255), (215, 215, 220)])
def test_pale_background_tint_is_not_label_class(tmp_path, mode, tint):
    image = Image.new("RGB", (64, 64), "white")
    image.paste(tint, (4, 4, 60, 60))
    image.paste((0, 0, 0), (20, 20, 40, 40))
    image.convert(mode).save(tmp_path / "a.png")
    assert read_voxels(tmp_path / "a.png").sum() == 400
