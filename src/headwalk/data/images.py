"""An image as a viewer shows it: upright, opaque, and with 8 bits a channel.

A processor's own conversion to RGB clips deep pixels, ignores a camera's rotation and drops transparency, and the
model then sees another picture than the user does. So every image is made plain first, or refused where only the user
can say what it should look like.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from headwalk.errors import InputError

_SUFFIXES = "avif bmp gif heic heif jfif jp2 jpe jpeg jpg pbm pgm png pnm ppm tif tiff webp".split()  # noqa: SIM905
# A processor scales the shorter side to its own size, so a thin strip would become huge.
MAX_ASPECT = 100
_WHITE = 2**16 - 1
# Sensors write 10, 12 or 14 bits into 16-bit files, and the file does not say so.
_SURELY_16_BITS = 2**14


def has_image_suffix(value: Any) -> bool:
    return isinstance(value, PathLike) and Path(value).suffix[1:].lower() in _SUFFIXES


def is_image(value: Any) -> bool:
    """A PIL image, a path, or one image's 8-bit pixels."""
    if isinstance(value, np.ndarray | Tensor):
        is_bytes = value.dtype == (torch.uint8 if isinstance(value, Tensor) else np.uint8)
        return is_bytes and value.ndim == 3 and bool({value.shape[0], value.shape[2]} & {1, 3, 4})
    return isinstance(value, Image.Image | PathLike)


def is_grey_pixels(value: Any) -> bool:
    """Token ids can look the same, so ask only where nothing but an image can stand."""
    return isinstance(value, np.ndarray) and value.ndim == 2 and value.dtype in (np.uint8, np.uint16)


def _opened(source: Any, files: ExitStack) -> Image.Image:
    if isinstance(source, Mapping):
        # A `datasets` cell that was not decoded.
        source = BytesIO(source["bytes"]) if source.get("bytes") else source["path"]
    if is_grey_pixels(source):
        return Image.fromarray(source)
    if isinstance(source, np.ndarray | Tensor):
        pixels = source.cpu().numpy() if isinstance(source, Tensor) else source
        pixels = pixels if pixels.shape[2] in (1, 3, 4) else pixels.transpose(1, 2, 0)
        return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    return source if isinstance(source, Image.Image) else files.enter_context(Image.open(source))


def _read(source: Any, label: str, note: Callable[[str], None]) -> tuple[Image.Image, bool]:
    """The image, and whether Pillow kept only the top 8 of its 16 bits, as it does for colour."""
    if isinstance(source, str) and "://" in source:
        raise InputError(
            f"{label} is a URL, and headwalk downloads no images. Pass a PIL image or a file's path."
        )
    try:
        with ExitStack() as files:
            image = _opened(source, files)
            if max(image.size) > MAX_ASPECT * min(image.size):
                raise InputError(
                    f"{label} is {image.width} x {image.height} pixels, and one side may be at most {MAX_ASPECT} "
                    "times the other. Crop it."
                )
            stored = [str(tile[3]) for tile in getattr(image, "tile", None) or ()]
            is_reduced = any(re.search(r"(RGB[AXa]?|LA);16[BLN]", mode) for mode in stored)
            # A camera's MPO file is a JPEG with a preview.
            if getattr(image, "is_animated", False) and image.format != "MPO":
                note("Some images have several frames or pages, of which only one was used.")
            upright = ImageOps.exif_transpose(image)
            # These formats have at most 16 bits, but Pillow opens them as 32.
            is_16_bits = image.mode == "I" and image.format in ("PPM", "PNG")
            return upright.convert("I;16") if is_16_bits else upright, is_reduced
    except (InputError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise InputError(f"{label} should be an image, but there is no such file.") from error
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{label} has over {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels, too many to decode safely. Scale it down."
        ) from error
    except Exception as error:
        # Each of Pillow's decoders has errors of its own.
        reason = (
            getattr(error, "strerror", None) or f"it is damaged, or in a format that Pillow lacks ({error})"
        )
        raise InputError(f"{label} cannot be read as an image: {reason}.") from error


def _with_8_bits(image: Image.Image, white: Any, label: str) -> Image.Image:
    pixels = np.asarray(image)
    how = "Give it, as in {'image': image, 'white_level': 4095} or --white-level 4095"
    if white is None and not image.mode.startswith("I;16"):
        raise InputError(f"{label} has 32-bit pixels, so nothing says which value is white. {how}.")
    if white is None and 0 < pixels.max() < _SURELY_16_BITS:
        raise InputError(
            f"{label} has 16-bit pixels, but the brightest is {pixels.max()}, so it would be nearly black. Its data "
            f"may have fewer bits, and only you know which value is white. {how} for 12 bits, or {_WHITE} for 16."
        )
    white = _WHITE if white is None else white
    if isinstance(white, str) or not white > 0:
        raise InputError(f"{label} has a white_level of {white!r}, but that must be a number above 0.")
    # Pillow's own conversion clips at 255, which turns the image white.
    return Image.fromarray((pixels * (255 / float(white))).round().clip(0, 255).astype(np.uint8))


def plain_image(
    source: Any, number: int, white: Any, drops_alpha: bool, note: Callable[[str], None]
) -> Image.Image:
    """In RGB. `white` is the value of white in an image of more than 8 bits, if the user gave it."""
    path = source if isinstance(source, str | PathLike) else getattr(source, "filename", "")
    label = f"Input {number} ({str(path)[:200]})" if path else f"Input {number}"
    image, is_reduced = _read(source, label, note)
    if image.mode.startswith("I") or image.mode == "F":
        image = _with_8_bits(image, white, label)
    elif is_reduced and white != _WHITE:
        is_dark = 0 < np.asarray(image.convert("RGB")).max() < _SURELY_16_BITS >> 8
        if is_dark or white is not None:
            raise InputError(
                f"{label} has 16-bit colour that does not fill its range, and Pillow reads only the top 8 bits, so it "
                f"would be nearly black. Scale it to 8 bits, or give a white_level of {_WHITE} if it is just dark."
            )
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if not drops_alpha and np.asarray(image.getchannel("A")).min() < 255:
            note("Some images have transparent parts, which were made white.")
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert("RGB")
