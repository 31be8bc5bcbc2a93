"""Any source of labelled images, as one `Dataset`."""

import dataclasses
from pathlib import Path

import numpy as np
from PIL import Image

from amm_jax.data import decoding, idx, listing
from amm_jax.data.arrays import read_npz
from amm_jax.data.dataset import Dataset, Rows, check_size
from amm_jax.data.decoding import Format
from amm_jax.errors import InputError


def _digits() -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.rint(digits.images[..., None] * 255 / 16).astype(np.uint8)
    return Dataset(Rows([images]), digits.target, np.arange(len(images)).astype(str), public=True)


def _fitted(data: Dataset, wanted: Format) -> Dataset:
    height, width, found = data.input_shape
    size, channels = wanted.size or (height, width), wanted.channels or found
    if (*size, channels) == data.input_shape:
        return data
    check_size(*size, "data.size")
    parts = [
        np.stack(
            [
                decoding.fit(Image.fromarray(x[..., 0] if found == 1 else x), size, channels)
                for x in part
            ]
        )
        for part in data.images.parts
    ]
    note = decoding.resize_note(len(data) * (size != (height, width)), len(data), size)
    return dataclasses.replace(data, images=Rows(parts), notes=(*data.notes, *note.splitlines()))


def load(source: str, wanted: Format, cache: Path) -> Dataset:
    """`digits`, `tfds:NAME`, an image folder, a CSV list, an .npz file, or IDX files."""
    if source == "digits":
        return _fitted(_digits(), wanted)
    if source.startswith("tfds:"):
        from amm_jax.data.tfds import read_tfds

        return read_tfds(source.removeprefix("tfds:"), wanted, cache)
    path = Path(source)
    if not path.exists():
        raise InputError(
            f"There is no data at {path}. Give digits, tfds:NAME, or the path of an image folder, "
            "a CSV list, an .npz file or IDX files."
        )
    if idx.image_files(path):
        return _fitted(idx.read_idx(path), wanted)
    if path.suffix.lower() == ".npz":
        return _fitted(read_npz(path), wanted)
    if not path.is_dir() and path.suffix.lower() not in (".csv", ".tsv", ".txt"):
        raise InputError(
            f"Cannot tell what {path} holds. Give a folder of class folders, a CSV list, an .npz "
            "file or IDX files. Unpack an archive first."
        )
    found = listing.list_folder(path) if path.is_dir() else listing.list_csv(path)
    images, notes = decoding.decode_files(found.files, wanted, cache)
    return Dataset(
        Rows([images]),
        found.labels,
        np.array(found.ids),
        found.is_member,
        notes=(*found.notes, *notes),
    )


def load_sides(members: str, non_members: str, wanted: Format, cache: Path) -> Dataset:
    """Two sources as one. Where their ids would clash, each gets its side in front."""
    inside = load(members, wanted, cache)
    height, width, channels = inside.input_shape
    outside = load(
        non_members,
        Format((height, width), wanted.channels or (3 if channels == 3 else None)),
        cache,
    )
    if outside.input_shape[2] != channels:  # only the non-members have colour
        inside = load(members, Format((height, width), 3), cache)
    if inside.is_member is not None or outside.is_member is not None:
        raise InputError(
            "A source that says itself who is a member goes in data.source, without data.members "
            "and data.non_members."
        )
    if (inside.labels.dtype.kind == "U") != (outside.labels.dtype.kind == "U"):
        inside, outside = (
            dataclasses.replace(side, labels=side.labels.astype(str)) for side in (inside, outside)
        )
    ids = [inside.ids, outside.ids]
    if set(inside.ids) & set(outside.ids):
        ids = [np.char.add("members/", inside.ids), np.char.add("non_members/", outside.ids)]
    return Dataset(
        Rows([*inside.images.parts, *outside.images.parts]),
        np.concatenate([inside.labels, outside.labels]),
        np.concatenate(ids),
        np.arange(len(inside) + len(outside)) < len(inside),
        notes=(*inside.notes, *outside.notes),
    )
