"""The images that an owner gives, with their names and any labels."""

import os
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np

from amm_jax.data import array_files, arrays, csv_lists, tree
from amm_jax.data.dataset import check_count
from amm_jax.errors import InputError, require_utf_8
from amm_jax.marks.collection import Original
from amm_jax.marks.folder import MANIFEST, PRIVATE
from amm_jax.marks.photos import as_file

_ON_THE_GRID = 0.07  # of a level: float16 holds one no better


class Given(NamedTuple):
    originals: list[Original]
    notes: tuple[str, ...] = ()
    rounded: bool = False  # whether rounding to 8 bits has moved some pixels


def _require_images(images: np.ndarray) -> None:
    if images.ndim != 4 or images.shape[3] not in (1, 3) or 0 in images.shape[1:]:
        raise InputError(
            f"Give images [n, height, width, channels] with 1 or 3 channels, not {images.shape}."
        )
    check_count(len(images), "The array")
    in_range = images.dtype.kind == "f" and images.min() >= -1e-6 and images.max() <= 1 + 1e-6
    if images.dtype != np.uint8 and not in_range:
        raise InputError(
            "Pixels must be uint8, or floats in [0, 1] before any normalisation. These are "
            f"{images.dtype}. Give files of mixed sizes to mark_images."
        )


def _label_names(labels: Any, count: int) -> list[str | None]:
    if labels is None:
        return [None] * count
    labels = np.asarray(labels)
    if labels.shape != (count,) or labels.dtype.kind not in "iubUO":
        raise InputError(
            f"Give {count} labels, as integers or names, or none. These are {labels.dtype} "
            f"{labels.shape}."
        )
    return [None if label is None else str(label) for label in labels.tolist()]


def of_arrays(images: np.ndarray, labels: Any, ids: np.ndarray | None = None) -> Given:
    """Each is named `LABEL/ID.png`."""
    _require_images(images)
    digits = len(str(len(images) - 1))
    originals = []
    rounded = False
    for i, label in enumerate(_label_names(labels, len(images))):
        pixels = images[i]
        if pixels.dtype != np.uint8:
            levels = pixels.astype(np.float32) * 255
            pixels = np.rint(levels).astype(np.uint8)
            rounded |= bool(np.abs(levels - pixels).max() > _ON_THE_GRID)
        stem = f"{i:0{digits}d}" if ids is None else ids[i].removesuffix(".png")
        above = f"{quote(label, safe=' ').replace('.', '%2E')}/" if label else ""
        originals.append(Original(f"{above}{stem}.png", label, as_file(pixels)))
    return Given(originals, rounded=rounded)


def _of_npz(path: Path) -> Given:
    with arrays.open_npz(path) as found:
        if len(found) == 1:
            images, notes = arrays.as_images(found[next(iter(found))], path)
            return of_arrays(images, None)._replace(notes=notes)
    data = array_files.read_npz(path, None)
    return of_arrays(data.images[:], data.labels, data.ids)._replace(notes=data.notes)


def _name(file: Path, root: Path) -> str:
    name = Path(os.path.relpath(file, root)).as_posix()
    require_utf_8(name)
    return name


def _of_csv(path: Path) -> Given:
    listed = csv_lists.list_csv(path)
    files = [Path(os.path.abspath(file)) for file in listed.files]
    root = Path(os.path.commonpath([os.path.abspath(path.parent), *files]))
    pairs = zip(files, listed.labels, strict=True)
    originals = [Original(_name(file, root), str(label), file) for file, label in pairs]
    return Given(originals, listed.notes)


def _of_folder(path: Path) -> Given:
    """An image's folder is its label."""
    found = tree.walk(path)
    for file in found.others:
        if file.parts[-2:] == (PRIVATE, MANIFEST):
            raise InputError(f"{file.parents[1]} holds marks already. Move it out of {path}.")
    check_count(len(found.images), path)
    originals = []
    for name, file in sorted((_name(file, path), file) for file in found.images):
        above = PurePosixPath(name).parent
        originals.append(Original(name, str(above) if above.parts else None, file))
    if not found.others:
        return Given(originals)
    kinds = ", ".join(sorted({file.suffix.lower() or file.name for file in found.others})[:8])
    note = f"{len(found.others)} file(s) are no images that can be marked, and were left out: "
    return Given(originals, (f"{note}{kinds}.",))


def read(source: str | os.PathLike[str]) -> Given:
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if path.is_dir():
        return _of_folder(path)
    if path.is_file() and suffix == ".npz":
        return _of_npz(path)
    if path.is_file() and suffix in (".csv", ".tsv", ".txt"):
        return _of_csv(path)
    raise InputError(f"{path} is no folder of images, CSV list or .npz file.")
