"""Images, labels and flags from arrays, in the forms that people keep them in."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Shaped, UInt8

from amm_jax.data import names
from amm_jax.data.dataset import check_count
from amm_jax.data.pixels import WHITE_16_BIT, check_levels, require_filled, unfilled_peak
from amm_jax.errors import InputError

MAX_NPZ_BYTES = 8 * 2**30
_CHANNELS = (1, 3, 4)


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[Mapping[str, np.ndarray]]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_NPZ_BYTES:
                raise InputError(
                    f"{path} unpacks to more than the limit of {MAX_NPZ_BYTES >> 30} GiB."
                )
        with np.load(path, allow_pickle=False) as arrays:
            yield arrays
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"Cannot read {path} as an .npz file of plain arrays (no Python objects): {error}"
        ) from error


def _white(array: Shaped[np.ndarray, "n h w c"], given: int | None, source: Path) -> int:
    """The level that is white."""
    if array.dtype.kind == "b":
        return 1
    low, high = array.min(), array.max()
    if array.dtype.kind == "f":
        if np.isnan(high):
            raise InputError(
                f"{source}: image {np.isnan(array).any((1, 2, 3)).argmax()} holds NaN."
            )
        if low < -1e-6 or high > 1 + 1e-6:
            raise InputError(
                f"{source}: {array.dtype} pixels run from {low:g} to {high:g}, outside [0, 1]. "
                "Give uint8, or floats in [0, 1] before any normalisation."
            )
        return 1
    if given is None and array.dtype.name == "uint16" and high > 255:
        require_filled([unfilled_peak(image) for image in array], source)
        return WHITE_16_BIT
    check_levels(low, high, given or 255, source)
    return given or 255


def as_images(
    array: np.ndarray, source: Path, white: int | None = None
) -> tuple[UInt8[np.ndarray, "n h w c"], tuple[str, ...]]:
    """8-bit, channels last, without alpha; and a note if that changed any pixel."""
    shape = array.shape
    array = array[..., None] if array.ndim == 3 else array
    if array.ndim != 4 or (
        (array.shape[1] in _CHANNELS) == (array.shape[3] in _CHANNELS) and len(shape) == 4
    ):
        raise InputError(
            f"{source}: cannot tell the axes of images of shape {shape}. Give [n, h, w], [n, h, "
            "w, c] or [n, c, h, w], with 1, 3 or 4 channels."
        )
    check_count(len(array), source)
    array = (array if array.shape[3] in _CHANNELS else array.transpose(0, 2, 3, 1))[..., :3]
    if array.dtype.kind not in "buif":
        raise InputError(
            f"{source}: images of type {array.dtype} are no pixels. Give uint8, or floats in [0, "
            "1]."
        )
    if array.dtype == np.uint8:
        return array, ()
    top = _white(array, white, source)
    levels = array.astype(np.float32) * np.float32(255 / top)
    pixels = np.rint(levels).astype(np.uint8)
    exact = np.abs(levels - pixels).max() < 0.07  # float16 holds a level no better
    return pixels, () if exact else (f"The pixels of {source.name} were rounded to 8 bits.",)


def as_labels(array: np.ndarray, source: object) -> np.ndarray:
    """Class numbers or names, from a vector, a column or one-hot rows."""
    if array.ndim == 2 and array.shape[1] > 1:
        if array.dtype.kind not in "buif" or not (
            np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all()
        ):
            raise InputError(
                f"{source}: labels of shape {array.shape} are not one-hot. Give one class for "
                "each image."
            )
        return array.argmax(1)
    if array.ndim not in (1, 2):
        raise InputError(f"{source}: labels of shape {array.shape} are not one for each image.")
    array = array.reshape(-1)
    if array.dtype.kind in "US":
        return as_text(array)
    bad = ~np.isfinite(array) | (array < 0) | (array != np.floor(array))
    if bad.any():
        raise InputError(
            f"{source}: the label {array[bad.argmax()]} of record {bad.argmax()} is no class "
            "number (0, 1, 2, ...)."
        )
    return array.astype(np.int64)


def as_text(array: np.ndarray) -> np.ndarray:
    """Valid text, also of bytes that are not UTF-8. Entries that differ stay apart."""
    if array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8", "surrogateescape")
    texts = array.astype(str).reshape(-1)
    mended = names.mended(texts.tolist())
    return np.array([mended.get(text, text) for text in texts.tolist()]) if mended else texts


def as_flags(array: np.ndarray, source: object) -> Bool[np.ndarray, "..."]:
    if array.dtype.kind not in "buif" or not ((array == 0) | (array == 1)).all():
        raise InputError(f"{source} must hold only true and false, or 1 and 0.")
    return array.astype(bool)
