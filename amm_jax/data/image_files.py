"""Opens one image file as 8-bit grey or RGB."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from jaxtyping import Int
from PIL import ExifTags, Image, ImageOps

from amm_jax.data import pixels
from amm_jax.data.pixels import MAX_PIXELS, WHITE_16_BIT, Format
from amm_jax.errors import InputError

_GREY = {"1", "L", "LA"}
# Pillow keeps the high bytes of 16-bit colour. Read in the other byte order, it gives the low ones.
_LOW_BYTES = {
    f"{mode};16{order}": f"{mode};16{other}"
    for mode in ("RGB", "RGBA", "RGBX")
    for order, other in ("BL", "LB", "NB" if np.little_endian else "NL")
}


class Encoded(NamedTuple):
    """Image files, on disk or in memory, with their names for messages."""

    names: Sequence[object]
    open: Callable[[int], Path | BinaryIO]


class Opened(NamedTuple):
    image: Image.Image
    turned: bool  # whether its EXIF tag asks for a turn
    peak: int | None  # `pixels.unfilled_peak`, if it is deeper than 8 bits


def _raw_mode(file: Image.Image) -> object:
    tiles = getattr(file, "tile", ())
    args = tiles[0].args if tiles else None
    return args[0] if isinstance(args, tuple) and args else args


def _low_bytes(source: Path | BinaryIO, raw_mode: str, exif: bool) -> Int[np.ndarray, "h w 3"]:
    with Image.open(source) as file:
        file.tile = [
            tile._replace(
                args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode
            )
            for tile in file.tile
        ]
        if exif:
            ImageOps.exif_transpose(file, in_place=True)
        return np.asarray(file)[..., :3]


def _deep_levels(
    file: Image.Image, raw_mode: object, source: Callable[[], Path | BinaryIO], exif: bool
) -> Int[np.ndarray, "h w *c"] | None:
    """The levels of an image that is deeper than 8 bits."""
    if file.mode.startswith("I"):
        return np.asarray(file)
    if raw_mode == "LA;16B":  # as RGBA, its four bytes come apart
        return _low_bytes(source(), "RGBA", exif)[..., :2] @ np.array([256, 1])
    if isinstance(raw_mode, str) and raw_mode in _LOW_BYTES:
        high = np.asarray(file, np.uint16)[..., :3]
        return high << 8 | _low_bytes(source(), _LOW_BYTES[raw_mode], exif)
    return None


def _eight_bit(file: Image.Image) -> Image.Image:
    """Alpha is dropped, as torchvision's loader drops it."""
    image = file.convert("RGBA") if file.mode == "P" else file
    return image.convert("L" if image.mode in _GREY else "RGB")


def _open(encoded: Encoded, i: int, wanted: Format) -> Opened:
    with Image.open(encoded.open(i)) as file:
        if file.width * file.height > MAX_PIXELS or file.mode == "F":
            raise ValueError(f"it holds floats, or more than the limit of {MAX_PIXELS:,} pixels")
        raw_mode = _raw_mode(file)
        turned = file.getexif().get(ExifTags.Base.Orientation) in range(2, 9)
        if wanted.exif:
            ImageOps.exif_transpose(file, in_place=True)
        levels = _deep_levels(file, raw_mode, lambda: encoded.open(i), wanted.exif)
        if levels is None:
            return Opened(_eight_bit(file), turned, None)
        white = wanted.white or WHITE_16_BIT
        pixels.check_levels(levels.min(), levels.max(), white, encoded.names[i])
        if white != WHITE_16_BIT or file.mode.startswith("I"):  # Pillow would clip at 255
            image = Image.fromarray(np.rint(levels / (white / 255)).astype(np.uint8))
        else:
            image = _eight_bit(file)
        return Opened(image, turned, pixels.unfilled_peak(levels))


def open_image(encoded: Encoded, i: int, wanted: Format) -> Opened:
    try:
        return _open(encoded, i, wanted)
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"Cannot read the image {encoded.names[i]}: {error}. Mend or remove it."
        ) from error
