"""Opens an image file to be marked, and writes a twin as a file of the same kind."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from amm_jax.data.image_files import Encoded, open_image
from amm_jax.data.pixels import MAX_PIXELS, Format
from amm_jax.errors import InputError
from amm_jax.marks.twins import Pixels

_SAVING: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 95, "subsampling": 0},
    "PNG": {"compress_level": 3},
    "WEBP": {"quality": 95, "exact": True, "method": 2},
    "TIFF": {"compression": "tiff_adobe_deflate"},
    "BMP": {},
    "PPM": {},
}
_GREY = ("1", "L", "LA")
_MODES = (*_GREY, "P", "PA", "RGB", "RGBA")
# What undoes each EXIF orientation.
_TURN_BACK = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
# Other metadata may hold a thumbnail of the original, which would give the mark away.
_KEPT_TAGS = (ExifTags.Base.Artist, ExifTags.Base.Copyright)


class Header(NamedTuple):
    kind: str  # Pillow's name for the file format
    size: tuple[int, int]  # height and width, as stored
    channels: int
    has_alpha: bool
    orientation: int | None  # if the EXIF tag asks for a turn
    kept: dict[str, Any]  # the metadata that a twin gets, as arguments of `save`

    def shape(self, upright: bool) -> tuple[int, int, int]:
        height, width = self.size
        if upright and self.orientation in (5, 6, 7, 8):
            height, width = width, height
        return height, width, self.channels


def _refusal(file: Image.Image, kind: str) -> str | None:
    if kind not in _SAVING:
        return f"it is a {kind} file. Save it as PNG"
    if file.format != "MPO" and getattr(file, "n_frames", 1) > 1:
        return "it has several frames. Save one as PNG"
    if file.mode not in _MODES:
        return f"its pixels are {file.mode}. Save it as 8-bit grey or RGB"
    if file.width * file.height > MAX_PIXELS:
        return f"it has more than the limit of {MAX_PIXELS:,} pixels. Scale it down"
    return None


def _header(file: Image.Image) -> Header:
    # Phones write a JPEG with further frames, such as a depth map, after it.
    kind = "JPEG" if file.format == "MPO" else str(file.format)
    if refusal := _refusal(file, kind):
        raise ValueError(refusal)
    tags = file.getexif()
    orientation = tags.get(ExifTags.Base.Orientation)
    if orientation not in _TURN_BACK or kind == "TIFF":  # Pillow always turns a TIFF upright
        orientation = None
    exif = Image.Exif()
    exif.update({tag: tags[tag] for tag in _KEPT_TAGS if isinstance(tags.get(tag), str)})
    if orientation:
        exif[ExifTags.Base.Orientation] = int(orientation)
    kept = {key: file.info[key] for key in ("icc_profile", "dpi") if file.info.get(key)}
    if exif:
        kept["exif"] = exif.tobytes()
    channels = 1 if file.mode in _GREY else 3
    return Header(kind, file.size[::-1], channels, file.has_transparency_data, orientation, kept)


def as_image(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def as_file(pixels: Pixels) -> bytes:
    """Binary PGM or PPM, whose bytes depend on no library."""
    height, width, channels = pixels.shape
    return f"P{5 if channels == 1 else 6}\n{width} {height}\n255\n".encode() + pixels.tobytes()


class Photo:
    def __init__(self, name: str, content: bytes) -> None:
        self.name = name
        self.content = content
        with self._opened() as file:
            self.header = _header(file)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        try:
            with Image.open(io.BytesIO(self.content)) as file:
                yield file
        except Image.UnidentifiedImageError as error:
            raise InputError(f"{self.name} is no image. Mend or remove it.") from error
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(f"Cannot mark {self.name}: {error}, or remove it.") from error

    def pixels(self, enough: int | None = None) -> Pixels:
        """Upright, and without alpha. A JPEG decodes faster if a smaller side is `enough`."""
        if enough and self.header.kind == "JPEG":
            with self._opened() as file:
                file.draft(None, (enough, enough))
                ImageOps.exif_transpose(file, in_place=True)
                return np.atleast_3d(np.asarray(file))
        opened = open_image(Encoded([self.name], lambda _: io.BytesIO(self.content)), 0, Format())
        if opened.peak is not None:
            raise InputError(
                f"Cannot mark {self.name}: it has 16 bits a channel. Save it with 8, or remove it."
            )
        return np.atleast_3d(np.asarray(opened.image))

    def as_stored(self, upright: Pixels) -> Image.Image:
        """As a reader that ignores the EXIF orientation sees it."""
        image = as_image(upright)
        orientation = self.header.orientation
        return image.transpose(_TURN_BACK[orientation]) if orientation else image

    def encoded(self, twin: Pixels) -> bytes:
        """A file like this one, with the twin's pixels. An array, kept as PPM, becomes a PNG."""
        image = self.as_stored(twin)
        if self.header.has_alpha:
            with self._opened() as file:
                image.putalpha(file.convert("RGBA").getchannel("A"))
        kind = self.header.kind
        if kind == "PPM" and self.name.endswith(".png"):
            kind = "PNG"
        lossless = {"lossless": b"VP8L" in self.content} if kind == "WEBP" else {}
        buffer = io.BytesIO()
        image.save(buffer, kind, **_SAVING[kind], **lossless, **self.header.kept)
        return buffer.getvalue()
