"""Images that come without labels. Each gets the label 0, for the caller to replace."""

import dataclasses
from pathlib import Path

import numpy as np

from amm_jax.data import array_files, csv_lists, listing, tree
from amm_jax.data.arrays import as_images, open_npz
from amm_jax.data.dataset import Dataset, numbered
from amm_jax.data.listing import Listing


def _numbered(array: np.ndarray, path: Path, white: int | None) -> Dataset:
    images, notes = as_images(array, path, white)
    return dataclasses.replace(numbered(images, np.zeros(len(images), int), path), notes=notes)


def find(path: Path, white: int | None) -> Dataset | Listing | None:
    """None if `path` has labels, or is none of these: an image, a folder of images with no other
    folder, a list of paths, a lone array.
    """
    suffix = path.suffix.lower()
    if path.is_dir():
        found = tree.walk(path)
        is_flat = {image.parent for image in found.images} == {found.root}
        return listing.list_images(found) if is_flat else None
    if not path.is_file():
        return None
    if tree.is_image(path.name):
        return listing.list_images(tree.Tree(path.parent, [path], [], []))
    if suffix in csv_lists.SUFFIXES:
        return csv_lists.list_paths(path)
    if suffix == ".npy" and not array_files.npy_files(list(path.parent.iterdir()), path.parent):
        return _numbered(array_files.mapped(path), path, white)
    if suffix == ".npz":
        with open_npz(path) as arrays:
            keys = [key for key in arrays if key.lower() != "ids"]
            if len(keys) == 1:
                data = _numbered(arrays[keys[0]], path, white)
                others = [key for key in arrays if key not in keys]
                return array_files.described(data, others, arrays.__getitem__, path)
    return None
