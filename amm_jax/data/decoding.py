"""Decodes images once, in parallel, into a memory-mapped cache."""

import contextlib
import hashlib
import json
import os
import shutil
import uuid
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from amm_jax import storage, waiting
from amm_jax.data import pixels
from amm_jax.data.dataset import check_size
from amm_jax.data.image_files import Encoded, open_image
from amm_jax.data.pixels import Format
from amm_jax.digest import digest
from amm_jax.errors import InputError, RunError

_THREADED_PIXELS = 64 * 64


class Decoded(NamedTuple):
    images: UInt8[np.ndarray, "n h w c"]
    notes: tuple[str, ...]
    turned: int  # files whose EXIF tag asks for a turn


class _Seen(NamedTuple):
    size: tuple[int, int]  # as read: height, width
    grey: bool  # the file's mode
    colourless: bool  # its pixels
    turned: bool
    peak: int | None


def _read(
    encoded: Encoded, i: int, wanted: Format, looks_for_colour: bool
) -> tuple[Image.Image, _Seen]:
    image, turned, peak = open_image(encoded, i, wanted)
    grey = image.mode == "L"
    colourless = grey or (looks_for_colour and len({band.tobytes() for band in image.split()}) == 1)
    return image, _Seen((image.height, image.width), grey, colourless, turned, peak)


def _choose(seen: Sequence[_Seen], wanted: Format) -> tuple[tuple[int, int], int]:
    """The commonest size, and grey if some files are and no other has colour."""
    counts = Counter(image.size for image in seen)
    size = wanted.size or min(counts, key=lambda size: (-counts[size], size))
    grey = any(image.grey for image in seen) and all(image.colourless for image in seen)
    return size, wanted.channels or (1 if grey else 3)


def _fill(
    path: Path,
    encoded: Encoded,
    size: tuple[int, int],
    channels: int,
    wanted: Format,
    looks_for_colour: bool,
) -> list[_Seen]:
    check_size(*size, encoded.names[0])
    shape = (len(encoded.names), *size, channels)
    if np.prod(shape) > shutil.disk_usage(path.parent).free:  # under a mapped file, that is a crash
        raise RunError(
            f"The decoded images need {np.prod(shape) / 2**30:.1f} GiB, and {path.parent} has "
            "less free. Make room, or lower data.size."
        )
    mapped = np.lib.format.open_memmap(path, "w+", np.uint8, shape)
    images = np.asarray(mapped)

    def one(i: int) -> _Seen:
        image, seen = _read(encoded, i, wanted, looks_for_colour)
        images[i] = pixels.fit(image, size, channels, wanted)
        return seen

    # Pillow decodes outside the interpreter lock, but for small images threads only fight over it.
    pool = ThreadPoolExecutor(os.cpu_count() if size[0] * size[1] > _THREADED_PIXELS else 1)
    try:
        blocks = (range(start, min(start + 64, len(images))) for start in range(0, len(images), 64))
        found = [
            seen for block in pool.map(lambda rows: list(map(one, rows)), blocks) for seen in block
        ]
    finally:
        pool.shutdown(cancel_futures=True)
    mapped.flush()
    return found


def _decode_into(path: Path, encoded: Encoded, wanted: Format) -> tuple[tuple[str, ...], int]:
    """Returns the notes, and the count of turned files."""
    count = len(encoded.names)
    # A sample guesses the format, so that as a rule each file is opened once.
    sample = [_read(encoded, i, wanted, True)[1] for i in range(0, count, 1 + count // 64)]
    guess = _choose(sample, wanted)
    looks_for_colour = not wanted.channels and all(image.colourless for image in sample)
    seen = _fill(path, encoded, *guess, wanted, looks_for_colour)
    peaks = {i: image.peak for i, image in enumerate(seen) if image.peak is not None}
    if peaks and wanted.white is None:
        pixels.require_filled(list(peaks.values()), f"{encoded.names[min(peaks)]} and its like")
    size, channels = _choose(seen, wanted)
    if (size, channels) != guess:
        _fill(path, encoded, size, channels, wanted, False)
    notes = pixels.resize_note(sum(image.size != size for image in seen), count, size, wanted)
    return notes, sum(image.turned for image in seen)


def _checksum(path: Path, notes: Sequence[str], turned: int) -> str:
    with path.open("rb") as file:
        return digest(hashlib.file_digest(file, "sha256").hexdigest(), notes, turned)


def _cached(path: Path) -> Decoded | None:
    """None if the pixels or their description are missing or damaged."""
    with (
        storage.reading(path),
        contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError),
    ):
        kept = json.loads(path.with_suffix(".json").read_bytes())
        if kept["checksum"] == _checksum(path, kept["notes"], kept["turned"]):
            return Decoded(np.load(path, mmap_mode="r"), tuple(kept["notes"]), kept["turned"])
    return None


def _publish(partial: Path, path: Path) -> None:
    """Never over another process's file: on NFS, that ends each process that has it mapped."""
    try:
        os.link(partial, path)
    except OSError:  # it is there already, or the file system has no links
        if not path.exists():
            partial.replace(path)


def _decode_anew(path: Path, encoded: Encoded, wanted: Format) -> Decoded:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        notes, turned = _decode_into(partial, encoded, wanted)
        kept = {"checksum": _checksum(partial, notes, turned), "notes": notes, "turned": turned}
        if not path.exists():
            storage.replace(storage.absolute(path.with_suffix(".json")), json.dumps(kept))
            _publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    return Decoded(np.load(path, mmap_mode="r"), notes, turned)


def decode(encoded: Encoded, hashes: list[str], wanted: Format, cache: Path) -> Decoded:
    """`hashes` of the files' bytes key the cache. One process decodes while the others wait."""
    path = cache / f"images-{digest(wanted, hashes)}.npy"
    if found := _cached(path):
        return found
    try:
        cache.mkdir(parents=True, exist_ok=True)
        # The lock only saves work, so one that waits too long goes on without it.
        with waiting.lock(cache / f".{path.stem}.lock", waiting.patience()):
            if path.exists():
                if found := _cached(path):
                    return found
                path.unlink(missing_ok=True)
            return _decode_anew(path, encoded, wanted)
    except OSError as error:
        raise RunError(
            f"Cannot write the decoded images to {cache}: {error.strerror or error}. Make room, "
            "or use a folder that can be written."
        ) from error


def decode_files(files: Sequence[Path], wanted: Format, cache: Path) -> Decoded:
    try:
        hashes = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    except OSError as error:
        raise InputError(f"Cannot read the image {error.filename}: {error.strerror}.") from error
    return decode(Encoded(files, files.__getitem__), hashes, wanted, cache)
