"""Lists the labelled image files of a folder of classes."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Shaped

from amm_jax.data import layout, names
from amm_jax.data.dataset import check_count
from amm_jax.data.layout import Folder
from amm_jax.data.tree import Tree
from amm_jax.errors import InputError

_UNREADABLE_IMAGES = {".heic", ".heif", ".dcm", ".svg", ".psd", ".dng", ".cr2", ".nef", ".jxl"}
_TINY_IMAGENET_LABELS = "val_annotations.txt"


class Listing(NamedTuple):
    files: list[Path]
    ids: list[str]
    labels: Shaped[np.ndarray, " n"]
    is_member: Bool[np.ndarray, " n"] | None = None
    notes: tuple[str, ...] = ()


def _spelled(tree: Tree) -> list[tuple[tuple[str, ...], Path]]:
    """Each image, after its path from the root as valid text. Sorted."""
    skipped = len(tree.root.parts)
    paths = [tuple(map(names.composed, file.parts[skipped:])) for file in tree.images]
    mended = names.mended(name for path in paths for name in path)
    paths = [tuple(mended.get(name, name) for name in path) for path in paths]
    return sorted(zip(paths, tree.images, strict=True))


def _annotations(tree: Tree) -> dict[Path, str]:
    """The classes of Tiny ImageNet's `val/images/`, which it lists in a file."""
    found = {}
    for file in tree.others:
        if file.name == _TINY_IMAGENET_LABELS:
            for cells in map(str.split, file.read_text("utf-8", "replace").splitlines()):
                if len(cells) > 1:
                    found[file.parent / "images" / cells[0]] = cells[1]
    return found


def _side(above: Folder) -> bool | None:
    return next((side for side in map(layout.side, above) if side is not None), None)


def _class_names(depths: dict[Folder, int], root: Path) -> dict[Folder, str]:
    """Spelled as among the members or in the training part, which is how the model saw them."""
    parts = defaultdict(set)
    for folder, at in depths.items():
        parts[folder[:at]].add(folder[at])
    order = sorted(parts, key=lambda part: (not _side(part), "train" not in "/".join(part).lower()))
    spelling = names.unified([parts[part] for part in order], root)
    return {folder: spelling[folder[at]] for folder, at in depths.items()}


def _notes(tree: Tree, unlabelled: list[str]) -> tuple[str, ...]:
    notes = []
    others = [file.name for file in tree.others if file.name != _TINY_IMAGENET_LABELS]
    if others:
        notes.append(
            f"{len(others)} file(s) in {tree.root.name} are no images and were passed over, such "
            f"as {min(others)}."
        )
    if unlabelled:
        notes.append(
            f"{len(unlabelled)} image(s) are in a part without labels and were passed over, such "
            f"as {unlabelled[0]}."
        )
    runs = sorted(str(run.relative_to(tree.root)) for run in tree.runs)
    return (*notes, *names.unread_note("run folders", runs, tree.root.name))


def _require_readable(tree: Tree) -> None:
    for file in tree.others:
        if file.suffix.lower() in _UNREADABLE_IMAGES:
            raise InputError(
                f"{file}: {file.suffix.lower()} images cannot be read. Convert them to PNG."
            )
    check_count(len(tree.images), tree.root)


def list_images(tree: Tree) -> Listing:
    """Without labels."""
    _require_readable(tree)
    paths, files = zip(*_spelled(tree), strict=True)
    ids = list(map("/".join, paths))
    return Listing(list(files), ids, np.zeros(len(ids), int), notes=_notes(tree, []))


def list_folder(tree: Tree, depth: int | None = None) -> Listing:
    """Class folders: alone, under parts such as `train/`, or under `members/`, `non_members/`."""
    _require_readable(tree)
    annotated = _annotations(tree)
    images = [
        ("/".join(path), file, (*path[:-2], annotated[file]) if file in annotated else path[:-1])
        for path, file in _spelled(tree)
    ]
    found = layout.class_depths(tree.root, {folder for *_, folder in images}, depth)
    depths = {folder: at for folder, at in found.items() if at is not None}
    classes = _class_names(depths, tree.root)
    sides = {folder: _side(folder[:at]) for folder, at in depths.items()}
    sided = [folder for folder in sides if sides[folder] is not None]
    if 0 < len(sided) < len(sides):
        stray = next(folder for folder in sides if sides[folder] is None)
        raise InputError(
            f"{tree.root.joinpath(*stray)} is under neither members/ nor non_members/. Move it "
            "into one, or away."
        )
    ids, files, folders = zip(*(image for image in images if image[2] in depths), strict=True)
    return Listing(
        list(files),
        list(ids),
        np.array([classes[folder] for folder in folders]),
        np.array([sides[folder] for folder in folders]) if sided else None,
        _notes(tree, [name for name, _, folder in images if folder not in depths]),
    )
