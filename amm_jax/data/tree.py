"""The files under a folder, without hidden ones and without those of a run."""

import os
from pathlib import Path
from typing import NamedTuple

from amm_jax.data import dataset
from amm_jax.errors import InputError

_IMAGES = {
    ".png",
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".ppm",
    ".pgm",
    ".avif",
}
_RUN_MARKER = "amm-jax.json"
_RUN_FOLDERS = {"figures", "artifacts", "checkpoints", "cells"}


class Tree(NamedTuple):
    root: Path
    images: list[Path]
    others: list[Path]
    runs: list[Path]  # run folders, which were passed over


def _hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_image(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _IMAGES


def _refuse(error: OSError) -> None:
    raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error


def walk(root: Path) -> Tree:
    tree = Tree(root, [], [], [])
    seen = set()
    for place, folders, files in os.walk(root, followlinks=True, onerror=_refuse):
        folder = Path(place)
        folders[:] = [name for name in folders if not _hidden(name)]
        shown = [name for name in files if not _hidden(name) and name != _RUN_MARKER]
        if _RUN_MARKER in files and folder != root:
            if any(map(is_image, shown)):
                raise InputError(
                    f"{folder} holds both images and a run, so it may be a class or not. Move the "
                    f"images out, or remove its {_RUN_MARKER} and use another --out."
                )
            tree.runs.append(folder)
            folders.clear()
            continue
        if _RUN_MARKER in files:
            folders[:] = [name for name in folders if name not in _RUN_FOLDERS]
        if os.path.realpath(folder) in seen:
            raise InputError(
                f"{folder} is a link to a folder that was read already. Remove the link."
            )
        seen.add(os.path.realpath(folder))
        for name in shown:
            (tree.images if is_image(name) else tree.others).append(folder / name)
        if len(tree.images) > dataset.MAX_RECORDS:
            dataset.check_count(len(tree.images), root)
    tree.others.sort()
    return tree
