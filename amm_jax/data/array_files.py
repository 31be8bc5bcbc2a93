"""Named arrays: those of an .npz file, or .npy files that lie together."""

import dataclasses
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np

from amm_jax.data import membership, names
from amm_jax.data.arrays import as_images, as_labels, as_text, open_npz
from amm_jax.data.dataset import Dataset, numbered, pooled
from amm_jax.errors import InputError

Read = Callable[[str], np.ndarray]
Pairs = dict[str, tuple[str, str]]  # the keys of the images and the labels, for each part

_KEY_PAIRS = (
    ("images", "labels"),
    ("x", "y"),
    ("data", "labels"),
    ("data", "targets"),
    ("data", "target"),
    ("image", "label"),
)
_FORMS = (
    ("", "{}"),
    *(
        (part, form)
        for part in ("train", "val", "test")
        for form in (f"{{}}_{part}", f"{part}_{{}}")
    ),
)


def _pairs(keys: Collection[str]) -> Pairs:
    """`images` and `labels` (or `x` and `y`), whole or in parts. Empty if there is any doubt."""
    spelled = {key.lower(): key for key in keys}
    found: Pairs = {}
    for part, form in _FORMS:
        for pair in _KEY_PAIRS:
            images, labels = (spelled.get(form.format(key)) for key in pair)
            if images and labels:
                if part in found:
                    return {}
                found[part] = images, labels
    return found


def described(data: Dataset, keys: Sequence[str], read: Read, source: Path) -> Dataset:
    """`data` with the ids and membership that its further arrays give, and a note on the rest."""
    columns = {key: read(key) for key in keys if membership.concerns(key)}
    is_member, used = membership.find(
        columns, len(data), source, lambda row: f"{source}, record {row}"
    )
    id_keys = [key for key in keys if key.lower() == "ids"]
    unread = [key for key in keys if key not in (*used, *id_keys)]
    return dataclasses.replace(
        data,
        ids=as_text(read(id_keys[0])) if id_keys else data.ids,
        is_member=is_member,
        notes=(*dict.fromkeys(data.notes), *names.unread_note("arrays", unread, source.name)),
    )


def _dataset(
    pairs: Pairs, keys: Collection[str], read: Read, source: Path, white: int | None
) -> Dataset:
    if not pairs or ("" in pairs and len(pairs) > 1):
        raise InputError(
            f"{source} holds {', '.join(keys)}. It needs one pair of arrays named images and "
            "labels."
        )
    parts = {}
    for part, (image_key, label_key) in pairs.items():
        images, notes = as_images(read(image_key), source, white)
        data = numbered(images, as_labels(read(label_key), source), f"{source}: {image_key}")
        parts[part] = dataclasses.replace(data, notes=notes)
    paired = {key for pair in pairs.values() for key in pair}
    data = parts[""] if "" in parts else pooled(parts, source)
    return described(data, [key for key in keys if key not in paired], read, source)


def read_npz(path: Path, white: int | None) -> Dataset:
    with open_npz(path) as arrays:
        return _dataset(_pairs(arrays), arrays, arrays.__getitem__, path, white)


def mapped(file: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(file, "r")
    except Exception as error:  # a damaged header fails in numpy's parser, in many ways
        raise InputError(
            f"Cannot read {file} as an .npy file of a plain array (no Python objects): {error}"
        ) from error


def _beside(images: Path, files: Sequence[Path]) -> dict[str, Path]:
    """The pair of `a_images.npy`, and the other files that are named like it, by their keys."""
    for image_key, label_key in _KEY_PAIRS:
        for word in re.finditer(image_key, images.stem, re.IGNORECASE):
            before, after = images.stem[: word.start()], images.stem[word.end() :]
            form = re.compile(f"{re.escape(before)}(.+){re.escape(after)}")
            found = {match[1]: file for file in files if (match := form.fullmatch(file.stem))}
            for key in found:
                if key.lower() == label_key:
                    others = {k: file for k, file in found.items() if k not in (key, word[0])}
                    return others | {"images": images, "labels": found[key]}
    return {}


def npy_files(files: Sequence[Path], folder: Path) -> list[Path]:
    """The .npy files of `folder`, if there is a pair among them."""
    own = [file for file in files if file.parent == folder and file.suffix.lower() == ".npy"]
    return own if any(_beside(file, own) for file in own) else []


def read_npy(path: Path, white: int | None) -> Dataset:
    """A folder of .npy files named like the arrays of an .npz file, or the images of one pair."""
    folder = path if path.is_dir() else path.parent
    files = npy_files(sorted(file for file in folder.iterdir() if file.name[0] != "."), folder)
    named = {file.stem: file for file in files}
    pairs = _pairs(named) if path.is_dir() else {}
    if not pairs:
        images = [file for file in files if _beside(file, files) and path in (file, folder)]
        if len(images) != 1:
            raise InputError(
                f"{path} is not one pair of images and labels. Give the images' file, with its "
                "labels beside it under a like name: images.npy and labels.npy, or x_train.npy "
                "and y_train.npy."
            )
        own = _beside(images[0], files)
        named = {file.stem: file for file in files if file not in own.values()} | own
        pairs = {"": ("images", "labels")}
    return _dataset(pairs, named, lambda key: mapped(named[key]), path, white)
