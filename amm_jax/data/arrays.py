"""Images, labels and flags from arrays, in the forms that people keep them in."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from jaxtyping import Bool, UInt8

from amm_jax.data.dataset import Dataset, Rows, check_count, check_size
from amm_jax.errors import InputError

MAX_NPZ_BYTES = 8 * 2**30
_KEY_PAIRS = (
    ("images", "labels"),
    ("x", "y"),
    ("data", "labels"),
    ("data", "targets"),
    ("data", "target"),
    ("image", "label"),
)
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


def as_images(
    array: np.ndarray, source: Path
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
    check_size(array.shape[1], array.shape[2], source)
    if array.dtype.kind not in "uif":
        raise InputError(
            f"{source}: images of type {array.dtype} are no pixels. Give uint8, or floats in [0, "
            "1]."
        )
    if array.dtype == np.uint8:
        return array, ()
    low, high = array.min(), array.max()
    if np.isnan(high):
        raise InputError(f"{source}: image {np.isnan(array).any((1, 2, 3)).argmax()} holds NaN.")
    top = (
        1 if array.dtype.kind == "f" else 65535 if array.dtype == np.uint16 and high > 255 else 255
    )
    if low < -1e-6 or high > top + 1e-6:
        raise InputError(
            f"{source}: {array.dtype} pixels run from {low:g} to {high:g}, outside [0, {top}]. "
            "Give uint8, or floats in [0, 1] before any normalisation."
        )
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
    return (
        np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array.astype(str)
    ).reshape(-1)


def as_flags(array: np.ndarray, source: object) -> Bool[np.ndarray, "..."]:
    if array.dtype.kind not in "buif" or not ((array == 0) | (array == 1)).all():
        raise InputError(f"{source} must hold only true and false, or 1 and 0.")
    return array.astype(bool)


def read_npz(path: Path) -> Dataset:
    """`images` and `labels` (or `x` and `y`), whole or in parts such as `x_train` and `x_test`."""
    with open_npz(path) as arrays:
        keys = {key.lower(): key for key in arrays}
        forms = [
            ("", "{}"),
            *(
                (f"{part}/", form)
                for part in ("train", "val", "test")
                for form in (f"{{}}_{part}", f"{part}_{{}}")
            ),
        ]
        found = [
            (prefix, *names)
            for prefix, form in forms
            for pair in _KEY_PAIRS
            if all(names := [keys.get(form.format(k), "") for k in pair])
        ]
        if not found or len({prefix for prefix, *_ in found}) < len(found):
            raise InputError(
                f"{path} holds {', '.join(arrays)}. It needs one pair of arrays named images and "
                "labels."
            )
        images, labels = [], []
        ids: list[str] = []
        notes: list[str] = []
        for prefix, image_key, label_key in found:
            pixels, changed = as_images(arrays[image_key], path)
            images.append(pixels)
            notes.extend(changed)
            labels.append(as_labels(arrays[label_key], path))
            ids.extend(f"{prefix}{i}" for i in range(len(pixels)))
            if len(pixels) != len(labels[-1]) or pixels.shape[1:] != images[0].shape[1:]:
                raise InputError(
                    f"{path}: {image_key} of shape {pixels.shape} does not match its "
                    f"{len(labels[-1])} labels or the other images."
                )
        is_member = (
            as_flags(arrays[keys["is_member"]], f"is_member in {path}").reshape(-1)
            if "is_member" in keys
            else None
        )
        if is_member is not None and len(is_member) != len(ids):
            raise InputError(
                f"{path}: is_member has {len(is_member)} entries for {len(ids)} images."
            )
        given_ids = as_text(arrays[keys["ids"]]) if "ids" in keys else np.array(ids)
        return Dataset(
            Rows(images),
            np.concatenate(labels),
            given_ids,
            is_member,
            notes=tuple(dict.fromkeys(notes)),
        )
