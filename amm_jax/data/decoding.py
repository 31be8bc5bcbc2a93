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
from PIL import Image, ImageOps

from amm_jax.data.dataset import check_size
from amm_jax.digest import digest
from amm_jax.errors import InputError, RunError

MAX_PIXELS = 80_000_000
_THREADED_PIXELS = 64 * 64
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
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # Pillow's own conversion would clip at 255
        return Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
    if image.mode == "P":
        image = image.convert("RGBA")
    return image.convert("L" if image.mode in _GREY else "RGB")


def fit(image: Image.Image, size: tuple[int, int], channels: int) -> UInt8[np.ndarray, "h w c"]:
    """Scaled to cover `size`, and cropped to its centre."""
    mode = "L" if channels == 1 else "RGB"
    image = image if image.mode == mode else image.convert(mode)
    if image.size != size[::-1]:
        image = ImageOps.fit(image, size[::-1], Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(*size, channels)


class _Seen(NamedTuple):
    size: tuple[int, int]  # upright: height, width
    grey: bool  # the file's mode
    colourless: bool  # its pixels


def _read(encoded: Encoded, i: int, looks_for_colour: bool) -> tuple[Image.Image, _Seen]:
    with _opened(encoded, i) as file:
        image = _eight_bit(file)
    grey = image.mode == "L"
    colourless = grey or (looks_for_colour and len({band.tobytes() for band in image.split()}) == 1)
    return image, _Seen((image.height, image.width), grey, colourless)


def _choose(seen: Sequence[_Seen], wanted: Format) -> tuple[tuple[int, int], int]:
    """The commonest size, and grey if some files are and no other has colour."""
    counts = Counter(image.size for image in seen)
    grey = any(image.grey for image in seen) and all(image.colourless for image in seen)
    return wanted.size or min(counts, key=lambda size: (-counts[size], size)), wanted.channels or (
        1 if grey else 3
    )


def _fill(
    path: Path, encoded: Encoded, size: tuple[int, int], channels: int, looks_for_colour: bool
) -> list[_Seen]:
    check_size(*size, encoded.names[0])
    shape = (len(encoded.names), *size, channels)
    if np.prod(shape) > shutil.disk_usage(path.parent).free:  # under a mapped file, that is a crash
        raise RunError(
            f"The decoded images need {np.prod(shape) / 2**30:.1f} GiB, and {path.parent} has "
            "less free. Make room, or lower data.size."
        )
    mapped = np.lib.format.open_memmap(path, "w+", np.uint8, shape)
    pixels = np.asarray(mapped)

    def one(i: int) -> _Seen:
        image, seen = _read(encoded, i, looks_for_colour)
        pixels[i] = fit(image, size, channels)
        return seen

    # Pillow decodes outside the interpreter lock, but for small images threads only fight over it.
    pool = ThreadPoolExecutor(os.cpu_count() if size[0] * size[1] > _THREADED_PIXELS else 1)
    try:
        blocks = (range(start, min(start + 64, len(pixels))) for start in range(0, len(pixels), 64))
        found = [
            seen for block in pool.map(lambda rows: list(map(one, rows)), blocks) for seen in block
        ]
    finally:
        pool.shutdown(cancel_futures=True)
    mapped.flush()
    return found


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
    cache.mkdir(parents=True, exist_ok=True)
    partial = cache / f".{uuid.uuid4().hex}.partial"
    try:
        # A sample guesses the format, so that as a rule each file is opened once.
        sample = [_read(encoded, i, True)[1] for i in range(0, len(hashes), 1 + len(hashes) // 64)]
        guess = _choose(sample, wanted)
        seen = _fill(
            partial,
            encoded,
            *guess,
            not wanted.channels and all(image.colourless for image in sample),
        )
        size, channels = _choose(seen, wanted)
        if (size, channels) != guess:
            _fill(partial, encoded, size, channels, False)
        note = resize_note(sum(image.size != size for image in seen), len(seen), size)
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
