"""2D shapes from images, indexed [row, column]."""

import io
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from jaxvox.errors import ReadError
from jaxvox.formats.content import Content
from jaxvox.grids.transforms import TransformedGrid
from jaxvox.grids.voxels import check_grid_shape, pack
from jaxvox.options import Ink, ReadOptions

if TYPE_CHECKING:
    from PIL import Image

type Mask = NDArray[np.bool_]

_NETPBM_SUFFIXES = (".pbm", ".pgm", ".ppm")
SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", *_NETPBM_SUFFIXES)
_MIN_BORDER_FRACTION = 0.85
_MIN_CONTRAST = 32  # Out of 255. A smaller difference is not meant to be visible.
_MIN_CONTRAST_ON_WHITE = 192  # A paler colour is paper or a shadow.
_INK_HINT = "so the foreground is ambiguous. Pass --ink dark, light or alpha."


def read_image(content: Content, options: ReadOptions) -> TransformedGrid:
    image, alpha = _decode_image(content.data)
    grey = np.asarray(image.convert("F"))
    visible = np.ones(grey.shape, bool) if alpha is None else alpha > alpha.max() / 2
    if options.above is not None or options.below is not None:
        visible &= grey < options.below if options.above is None else grey > options.above
        return TransformedGrid.from_grid(pack(visible))
    if options.ink == "alpha" and alpha is None:
        raise ReadError("the image has no alpha channel. Pass --ink dark or light.")
    if not np.isfinite(grey[visible]).all():
        raise ReadError("the image has NaN or infinity. Pass a threshold, such as --above 0.5.")
    if image.mode.startswith("I;16") and not visible.all():
        grey = grey / 257  # The contrast thresholds for transparent images assume 8 bits.
    mask = find_foreground(grey, visible, options.ink)
    if image.mode in ("P", "RGB", "RGBA") and options.ink != "dark":
        mask |= _find_other_classes(image, visible & ~mask)
    return TransformedGrid.from_grid(pack(mask))


def _decode_image(data: bytes) -> tuple["Image.Image", NDArray[Any] | None]:
    """Return the image with its EXIF orientation applied, and its (H, W) opacity or None."""
    from PIL import Image, ImageOps

    with Image.open(io.BytesIO(data)) as file:
        check_grid_shape(file.size[::-1])
        # A camera's MPO is a JPEG with previews after it.
        if (frame_count := getattr(file, "n_frames", 1)) > 1 and file.format != "MPO":
            raise ReadError(f"expected 1 frame, got {frame_count}. Save them as a .npy stack.")
        is_16_bit_rgb = any(tile[3] == "RGB;16B" for tile in file.tile)
        image = ImageOps.exif_transpose(file)
    if not image.has_transparency_data:
        return image, None
    # Pillow compares a 16-bit transparent colour with pixels that it has reduced to 8 bits.
    if image.mode.startswith("I"):
        return image, np.asarray(image) != image.info["transparency"]
    if is_16_bit_rgb:
        image.info["transparency"] = tuple(value >> 8 for value in image.info["transparency"])
    rgba = image.convert("RGBA")
    return rgba, np.asarray(rgba.getchannel("A"))


def _find_other_classes(image: "Image.Image", rest: Mask) -> Mask:
    """In a label map on black or white, find the classes that thresholding left in mask `rest`.

    A class fills flat areas, or has a colour that is not a blend of background and foreground. The
    antialiased edge of a glyph does neither, and a photograph has too many colours.
    """
    empty = np.zeros_like(rest)
    if image.getcolors(256) is None:
        return empty
    colours = np.asarray(image.convert("RGB"), float)
    if image.mode != "P" and (colours == colours[..., :1]).all():
        return empty
    min_contrast = _MIN_CONTRAST
    if (colours[rest] == 255).all(1).any():
        colours, min_contrast = 255 - colours, _MIN_CONTRAST_ON_WHITE
    is_background = rest & ~colours.any(2)
    others: Mask = rest & (colours.max(2) >= min_contrast)
    # A tinted or dithered background also appears on the border.
    if not others.any() or _get_border(others).sum() >= _get_border(is_background).sum():
        return empty
    ink = colours.reshape(-1, 3)[np.square(colours).sum(2).argmax()]
    blend_distance = np.linalg.norm(np.cross(colours[others], ink), axis=1) / np.linalg.norm(ink)
    is_flat = (colours[1:, 1:] == colours[1:, :-1]) & (colours[1:, 1:] == colours[:-1, 1:])
    flat_fraction = (is_flat.all(2) & others[1:, 1:]).sum() / others.sum()
    return others if blend_distance.max() >= _MIN_CONTRAST or flat_fraction >= 0.25 else empty


def find_foreground(grey: NDArray[Any], visible: Mask, ink: Ink | None) -> Mask:
    """Return the (H, W) shape mask. Without `ink`, transparent or border pixels are background."""
    if ink == "alpha" or not visible.any():
        return visible
    darkest, lightest = float(grey[visible].min()), float(grey[visible].max())
    if ink is None and not visible.all():
        if lightest - darkest < (128 if is_border_set(~visible) else _MIN_CONTRAST):
            return visible
        raise ReadError(f"the image has transparent, dark and light pixels, {_INK_HINT}")
    # Threshold at mid-range, unless the image is blank or holds labels such as 0, 1 and 7.
    are_labels = darkest == lightest or (darkest == 0 and 1 < lightest < _MIN_CONTRAST)
    light: Mask = grey > (0 if are_labels else (darkest + lightest) / 2)
    if ink is None and not is_border_set(light) and not is_border_set(~light):
        raise ReadError(f"the border is partly dark and partly light, {_INK_HINT}")
    is_dark = ink == "dark" if ink else is_border_set(light)
    return visible & (~light if is_dark else light)


def is_border_set(mask: Mask) -> bool:
    """Whether most border pixels are set. A glyph may touch the edge, so not all need be."""
    return bool(_get_border(mask).mean() >= _MIN_BORDER_FRACTION)


def _get_border(pixels: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
