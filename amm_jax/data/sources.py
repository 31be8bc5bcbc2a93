"""Any source of labelled images, as one `Dataset`."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from amm_jax import storage
from amm_jax.data import (
    array_files,
    cifar,
    csv_lists,
    decoding,
    idx,
    listing,
    names,
    pixels,
    sides,
    svhn,
    tree,
    unlabelled,
)
from amm_jax.data.dataset import Dataset, Rows, check_size
from amm_jax.data.pixels import Format
from amm_jax.errors import InputError

_FORMS = (
    "a folder of class folders, a CSV list, an .npz file, an .npy pair, Parquet, IDX files, "
    "CIFAR's binary batches or SVHN's .mat"
)
_PATTERN = re.compile(r"(?P<root>.*?)(?P<levels>([/\\]\*)*)[/\\]\{class\}[/\\]?")
_NEEDS_ITS_FOLDER = re.compile(r"(\.(csv|tsv|txt|npy)|-ubyte(\.gz)?)$", re.IGNORECASE)


def _digits() -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.rint(digits.images[..., None] * 255 / 16).astype(np.uint8)
    return Dataset(Rows([images]), digits.target, np.arange(len(images)).astype(str), public=True)


def _fitted(data: Dataset, wanted: Format, source: object) -> Dataset:
    """Arrays, brought to the format."""
    height, width, found = data.input_shape
    size = wanted.size or (height, width)
    channels = wanted.channels or found
    check_size(*size, "data.size" if wanted.size else source)
    if (*size, channels) == data.input_shape and wanted.crop == 1:
        return data
    parts = [
        np.stack(
            [
                pixels.fit(Image.fromarray(x[..., 0] if found == 1 else x), size, channels, wanted)
                for x in part
            ]
        )
        for part in data.images.parts
    ]
    resized = 0 if size == (height, width) else len(data)
    notes = pixels.resize_note(resized, len(data), size, wanted)
    return dataclasses.replace(data, images=Rows(parts), notes=(*data.notes, *notes))


def _decoded(found: listing.Listing, wanted: Format, cache: Path) -> Dataset:
    images, notes, turned = decoding.decode_files(found.files, wanted, cache)
    return Dataset(
        Rows([images]),
        found.labels,
        np.array(found.ids),
        found.is_member,
        notes=(*found.notes, *notes),
        turned=turned,
    )


def _parquet(files: list[Path], source: Path, wanted: Format, cache: Path) -> Dataset:
    from amm_jax.data.parquet import read_parquet

    return read_parquet(files, source, wanted, cache)


def _file(path: Path, wanted: Format, cache: Path) -> Dataset:
    suffix = path.suffix.lower()
    if suffix in csv_lists.SUFFIXES:
        return _decoded(csv_lists.list_csv(path), wanted, cache)
    if suffix == ".parquet":
        return _parquet([path], path, wanted, cache)
    if suffix == ".npz":
        return _fitted(array_files.read_npz(path, wanted.white), wanted, path)
    if suffix == ".npy":
        return _fitted(array_files.read_npy(path, wanted.white), wanted, path)
    if suffix == ".mat":
        return _fitted(svhn.read_svhn([path], path), wanted, path)
    if cifar.batches([path]):
        return _fitted(cifar.read_cifar([path], path), wanted, path)
    cifar.refuse_pickles([path])
    raise InputError(f"Cannot tell what {path} holds. Give {_FORMS}. Unpack an archive first.")


def _folder(path: Path, wanted: Format, cache: Path) -> Dataset:
    found = tree.walk(path)
    if len({image.parent for image in found.images}) < 2:  # no classes; at most a README's figures
        if files := [file for file in found.others if file.suffix.lower() == ".parquet"]:
            return _parquet(files, path, wanted, cache)
        if files := cifar.batches(found.others):
            return _fitted(cifar.read_cifar(files, path), wanted, path)
        if files := svhn.mat_files(found.others):
            return _fitted(svhn.read_svhn(files, path), wanted, path)
        if array_files.npy_files(found.others, path):
            return _fitted(array_files.read_npy(path, wanted.white), wanted, path)
    if not found.images:
        cifar.refuse_pickles(found.others)
    return _decoded(listing.list_folder(found), wanted, cache)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from error


def _read(source: str, wanted: Format, cache: Path) -> Dataset:
    if source == "digits":
        return _fitted(_digits(), wanted, source)
    if source.startswith("tfds:"):
        from amm_jax.data.tfds import read_tfds

        return read_tfds(source.removeprefix("tfds:"), wanted, cache)
    if storage.is_remote(source):
        return _from_bucket(source, wanted, cache)
    if pattern := _PATTERN.fullmatch(source):
        found = tree.walk(Path(pattern["root"]))
        return _decoded(listing.list_folder(found, pattern["levels"].count("*")), wanted, cache)
    path = Path(source)
    if not path.exists():
        raise InputError(f"There is no data at {path}. Give digits, tfds:NAME, or {_FORMS}.")
    with _reading(path):
        if idx.image_files(path):
            return _fitted(idx.read_idx(path), wanted, path)
        return _folder(path, wanted, cache) if path.is_dir() else _file(path, wanted, cache)


def _from_bucket(source: str, wanted: Format, cache: Path) -> Dataset:
    pattern = _PATTERN.fullmatch(source)
    root = pattern["root"] if pattern else source.rstrip("/")
    if _NEEDS_ITS_FOLDER.search(root):
        raise InputError(
            f"{source} needs the files beside it, and from a bucket only what is named is read. "
            "Give its folder, or copy that to a disk."
        )
    with storage.on_disk(root) as copy:
        data = _read(f"{copy}{source.removeprefix(root)}", wanted, cache)
    notes = tuple(note.replace(str(copy), root) for note in data.notes)
    return dataclasses.replace(data, notes=notes)


def load(source: str, wanted: Format, cache: Path) -> Dataset:
    """`digits`, `tfds:NAME`, a path or a bucket. `DIR/*/{class}` gives the level of the classes."""
    wanted.check()
    try:
        data = sides.spelled_alike(_read(source, wanted, cache), source)
    except InputError as error:  # it may quote a file name that cannot be printed
        error.args = (names.valid(str(error)),)
        raise
    return dataclasses.replace(data, notes=tuple(map(names.valid, data.notes)))


def load_unlabelled(path: Path, wanted: Format, cache: Path) -> Dataset | None:
    """None if `path` is not one of the forms without labels."""
    with _reading(path):
        found = unlabelled.find(path, wanted.white)
        if isinstance(found, listing.Listing):
            return _decoded(found, wanted, cache)
    return None if found is None else _fitted(found, wanted, path)


def load_sides(members: str, non_members: str, wanted: Format, cache: Path) -> Dataset:
    """Two sources as one, at the members' size."""
    inside = load(members, wanted, cache)
    height, width, channels = inside.input_shape
    sized = wanted._replace(size=(height, width))
    coloured = sized._replace(channels=3)
    outside = load(non_members, coloured if channels == 3 else sized, cache)
    if outside.input_shape[2] != channels:  # only the non-members have colour
        inside = load(members, coloured, cache)
    return sides.join(inside, outside)
