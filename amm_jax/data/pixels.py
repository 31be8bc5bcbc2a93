"""Brings an image to the depth, size and channels that the model takes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt8
from PIL import Image, ImageOps

from amm_jax.errors import InputError

MAX_PIXELS = 80_000_000
WHITE_16_BIT = 65535
_WHITE_14_BIT = 16383
INTERPOLATIONS = {
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "nearest": Image.Resampling.NEAREST,
    "lanczos": Image.Resampling.LANCZOS,
}


class Format(NamedTuple):
    """How images are read. Without a size or channels, the images decide."""

    size: tuple[int, int] | None = None
    channels: int | None = None
    exif: bool = True  # turn upright by the tag
    white: int | None = None  # the level that is white, in images deeper than 8 bits
    crop: float = 1.0  # timm's crop_pct
    interpolation: str = "bilinear"
    squash: bool = False  # resize without keeping the aspect

    def check(self) -> None:
        if not 0 < self.crop <= 1:
            raise InputError(f"data.crop is a fraction above 0 and up to 1, not {self.crop}.")
        if self.white is not None and self.white < 1:
            raise InputError(f"data.white is a level such as 4095, not {self.white}.")
        if self.interpolation not in INTERPOLATIONS:
            raise InputError(
                f"data.interpolation is one of {', '.join(INTERPOLATIONS)}, not "
                f"{self.interpolation!r}."
            )


def check_levels(low: float, high: float, white: int, source: object) -> None:
    if low < 0 or high > white:
        raise InputError(
            f"{source}: the pixels run from {low:g} to {high:g}, outside [0, {white}]. Black must "
            "be 0. Set data.white to the level that is white."
        )


def unfilled_peak(levels: Int[np.ndarray, "..."]) -> int:
    """The top level of a 16-bit image that would fit in 14 bits, or 0.

    Levels that are all multiples of 257 are 8-bit ones, widened to the whole range.
    """
    peak = int(levels.max())
    return peak if peak <= _WHITE_14_BIT and (levels.astype(np.int32) % 257).any() else 0


def require_filled(peaks: Sequence[int], source: object) -> None:
    """Refuses 16-bit images, given by `unfilled_peak`, of which nine in ten are nearly black."""
    if peaks and np.count_nonzero(peaks) >= 0.9 * len(peaks):
        bits = max(peaks).bit_length()
        raise InputError(
            f"{source}: the 16-bit images reach only {max(peaks)} of {WHITE_16_BIT}, and would be "
            f"read as nearly black. Set data.white to the level that is white: {2**bits - 1} for "
            f"{bits}-bit scans, or {WHITE_16_BIT} if they are that dark."
        )


def _scaled_size(found: tuple[int, int], size: tuple[int, int], wanted: Format) -> tuple[int, int]:
    """The height and width before the crop, rounded as timm's evaluation transform rounds."""
    height, width = (math.floor(side / wanted.crop) for side in size)
    if wanted.squash:
        return height, width
    if height == width:
        return int(height * found[0] / min(found)), int(width * found[1] / min(found))
    ratio = min(found[0] / height, found[1] / width)
    return round(found[0] / ratio), round(found[1] / ratio)


def _resize_and_crop(image: Image.Image, size: tuple[int, int], wanted: Format) -> Image.Image:
    height, width = _scaled_size((image.height, image.width), size, wanted)
    if height * width > MAX_PIXELS:
        raise InputError(
            f"An image of {image.height}x{image.width} would be scaled to {height}x{width}, over "
            f"the limit of {MAX_PIXELS:,} pixels. Raise data.crop, or remove the image."
        )
    top = round((height - size[0]) / 2)
    left = round((width - size[1]) / 2)
    scaled = image.resize((width, height), INTERPOLATIONS[wanted.interpolation])
    return scaled.crop((left, top, left + size[1], top + size[0]))


def fit(
    image: Image.Image, size: tuple[int, int], channels: int, wanted: Format
) -> UInt8[np.ndarray, "h w c"]:
    """Scaled to cover `size`, and cropped to its centre."""
    mode = "L" if channels == 1 else "RGB"
    image = image if image.mode == mode else image.convert(mode)
    if wanted.crop < 1 or wanted.squash or wanted.interpolation != "bilinear":
        image = _resize_and_crop(image, size, wanted)
    elif image.size != size[::-1]:
        image = ImageOps.fit(image, size[::-1], Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(*size, channels)


def resize_note(resized: int, count: int, size: tuple[int, ...], wanted: Format) -> tuple[str, ...]:
    """`resized` of `count` images had another size. A crop changes all."""
    changed = count if wanted.crop < 1 else resized
    how = "scaled" if wanted.squash and wanted.crop == 1 else "scaled and cropped"
    return (f"{changed} of {count} images were {how} to {size[0]}x{size[1]}.",) if changed else ()
