"""Decodes images once, in parallel, into a memory-mapped cache."""

import contextlib
import hashlib
import os
import shutil
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from jaxtyping import UInt8
from PIL import ExifTags, Image, ImageOps

from amm_jax.data.dataset import check_size
from amm_jax.digest import digest
from amm_jax.errors import InputError, RunError

MAX_PIXELS = 80_000_000
_GREY = {"1", "L", "LA", "I", "I;16", "I;16B", "I;16L"}


class Format(NamedTuple):
    """The size and channels that images are brought to. None leaves the choice to the images."""

    size: tuple[int, int] | None = None
    channels: int | None = None


class Encoded(NamedTuple):
    """Image files, on disk or in memory, with their names for messages."""

    names: Sequence[object]
    open: Callable[[int], Path | BinaryIO]


@contextlib.contextmanager
def _opened(encoded: Encoded, i: int) -> Iterator[Image.Image]:
    try:
        with Image.open(encoded.open(i)) as image:
            if image.width * image.height > MAX_PIXELS or image.mode == "F":
                raise ValueError(
                    f"it holds floats, or more than the limit of {MAX_PIXELS:,} pixels"
                )
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"Cannot read the image {encoded.names[i]}: {error}. Mend or remove it."
        ) from error


def _eight_bit(image: Image.Image) -> Image.Image:
    """Upright, grey or RGB. Alpha is dropped, as torchvision's loader drops it."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow's own conversion would clip at 255
        return Image.fromarray(np.rint(np.clip(image, 0, 65535) / 257).astype(np.uint8))
    if image.mode == "P":
        image = image.convert("RGBA")
    return image.convert("L" if image.mode in _GREY else "RGB")


def fit(image: Image.Image, size: tuple[int, int], channels: int) -> UInt8[np.ndarray, "h w c"]:
    """Scaled to cover `size`, and cropped to its centre."""
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size != size[::-1]:
        image = ImageOps.fit(image, size[::-1], Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(*size, channels)


def _in_parallel(function: Callable[[int], None], count: int) -> None:
    """Pillow releases the interpreter lock, so threads use every core."""
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        list(
            pool.map(
                lambda start: [function(i) for i in range(start, min(start + 64, count))],
                range(0, count, 64),
            )
        )
    finally:
        pool.shutdown(cancel_futures=True)


def _header(encoded: Encoded, i: int) -> tuple[tuple[int, int], bool]:
    """The upright (height, width), and whether the file is grey."""
    with _opened(encoded, i) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return image.size if turned else image.size[::-1], image.mode in _GREY


def _has_colour(encoded: Encoded, i: int) -> bool:
    with _opened(encoded, i) as image:
        return bool(np.ptp(np.asarray(_eight_bit(image).convert("RGB")), axis=-1).any())


def _choose(encoded: Encoded, wanted: Format) -> tuple[tuple[int, int], int, str]:
    """The commonest size, and grey if some files are and no other has colour; with a note."""
    sizes, grey = zip(*(_header(encoded, i) for i in range(len(encoded.names))), strict=True)
    size = wanted.size or min(Counter(sizes).items(), key=lambda item: (-item[1], item[0]))[0]
    coloured = (_has_colour(encoded, i) for i, is_grey in enumerate(grey) if not is_grey)
    channels = wanted.channels or (3 if not any(grey) or any(coloured) else 1)
    return size, channels, resize_note(sum(other != size for other in sizes), len(sizes), size)


def resize_note(resized: int, count: int, size: tuple[int, ...]) -> str:
    return (
        f"{resized} of {count} images were scaled and cropped to {size[0]}x{size[1]}."
        if resized
        else ""
    )


def decode(
    encoded: Encoded, hashes: list[str], wanted: Format, cache: Path
) -> tuple[UInt8[np.ndarray, "n h w c"], tuple[str, ...]]:
    """The pixels, and a note on any resizing. `hashes` of the files' bytes key the cache."""
    path = cache / f"images-{digest(wanted, hashes)}.npy"
    with contextlib.suppress(OSError, ValueError):
        return np.load(path, mmap_mode="r"), tuple(
            path.with_suffix(".txt").read_text().splitlines()
        )
    size, channels, note = _choose(encoded, wanted)
    check_size(*size, encoded.names[0])
    cache.mkdir(parents=True, exist_ok=True)
    shape = (len(hashes), *size, channels)
    if np.prod(shape) > shutil.disk_usage(cache).free:  # a full disk under a mapped file is a crash
        raise RunError(
            f"The decoded images need {np.prod(shape) / 2**30:.1f} GiB, and {cache} has less "
            "free. Make room, or lower data.size."
        )
    partial = cache / f".{uuid.uuid4().hex}.partial"
    try:
        pixels = np.lib.format.open_memmap(partial, "w+", np.uint8, shape)

        def fill(i: int) -> None:
            with _opened(encoded, i) as image:
                pixels[i] = fit(_eight_bit(image), size, channels)

        _in_parallel(fill, len(hashes))
        pixels.flush()
        path.with_suffix(".txt").write_text(note)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return np.load(path, mmap_mode="r"), tuple(note.splitlines())


def decode_files(
    files: Sequence[Path], wanted: Format, cache: Path
) -> tuple[UInt8[np.ndarray, "n h w c"], tuple[str, ...]]:
    try:
        hashes = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    except OSError as error:
        raise InputError(f"Cannot read the image {error.filename}: {error.strerror}.") from error
    return decode(Encoded(files, files.__getitem__), hashes, wanted, cache)
