"""Tells which folders of a tree are the classes, and which are parts or sides above them."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path

from amm_jax.data import names
from amm_jax.errors import InputError

Folder = tuple[str, ...]  # from the root down to a folder that holds images
Depths = dict[Folder, int | None]  # where the class is in each; None in a part without labels

_SIDES = {"members": True, "member": True, "nonmembers": False, "nonmember": False}
_IMAGE_FOLDERS = {"images", "imgs", "img", "jpegimages"}
_WRAPPERS = _IMAGE_FOLDERS | {"image", "photos", "jpg", "png", "data", "files", "raw"}
_NO_CLASS = {"unknown", "unlabeled", "unlabelled", "all", "misc"}
_MOST_PARTS = 6
# A portion of the data, above the classes or below them.
_PORTION = re.compile(
    r"(part|fold|split|set|batch|shard|chunk|session|site)[-_ ]?(\d+|[a-z])"
    r"|(19|20)\d\d([-_]\d\d){0,2}",
    re.IGNORECASE,
)
_SUB_FOLDER = re.compile(rf"{_PORTION.pattern}|(day|run|cam|camera|sub|v)[-_ ]?\d+", re.IGNORECASE)


def side(name: str) -> bool | None:
    """True for `members`, False for `non_members`."""
    return _SIDES.get(names.squeezed(name))


def _named_as_parts(tops: Collection[str]) -> bool:
    """`train` and `Test`, `seg_train` and `seg_test`, or `members` and `non_members`."""
    if all(names.is_part(top) or side(top) is not None for top in tops):
        return True
    rests = {tuple(word for word in names.words(top) if not names.is_part(word)) for top in tops}
    return all(map(names.mentions_part, tops)) and len(rests) == 1


def _candidates(folders: Collection[Folder], level: int) -> set[str]:
    """The names below one folder at `level` that would be its classes, if it were a part."""
    found = set()
    for folder in folders:
        for name in folder[level + 1 :]:
            generic = name.lower() in _WRAPPERS | _NO_CLASS or _SUB_FOLDER.fullmatch(name)
            if not (generic or name == folder[level] or names.mentions_part(name)):
                found.add(names.folded(name))
                break
    return found


def _unclear(root: Path, folder: Folder, level: int, tops: Collection[str]) -> InputError:
    above = root.joinpath(*["*"] * level)
    return InputError(
        f"Cannot tell whether {', '.join(sorted(tops)[:6])} in {root.joinpath(*folder[:level])} "
        f"are classes, or parts that hold classes. Give the source as {above / '{class}'} if they "
        f"are classes, or as {above / '*' / '{class}'} if they are all parts. Or give one part."
    )


def _are_parts(root: Path, tops: dict[str, list[Folder]], level: int) -> bool:
    """Whether several folders hold classes, rather than being them. Doubt is refused."""
    folders = [folder for below in tops.values() for folder in below]
    if _named_as_parts(tops):
        return True
    inner = {top: _candidates(below, level) for top, below in tops.items()}
    counts = Counter(name for found in inner.values() for name in found)
    alike = len(counts) > 1 and any(
        2 * sum(counts[name] > 1 for name in found) > len(found) for found in inner.values()
    )
    named = [top for top in tops if names.mentions_part(top)]
    if alike and (len(named) >= max(2, len(tops) / 2) or all(map(_PORTION.fullmatch, tops))):
        return True
    holds_images = {folder[level] for folder in folders if len(folder) == level + 1}
    # Among many folders, `train_station` is a class. Among few, `seg_train` is a part.
    suspects = named if len(tops) <= _MOST_PARTS else filter(names.is_part, named)
    stray_part = any(len(inner[top]) > 1 for top in suspects)
    stray_side = any(side(top) is not None and inner[top] for top in tops)
    if stray_part or stray_side or (alike and len(holds_images) < len(tops)):
        raise _unclear(root, folders[0], level, tops)
    return False


def _classes(depths: Depths) -> set[str]:
    return {names.folded(folder[at]) for folder, at in depths.items() if at is not None}


def _in_parts(root: Path, tops: dict[str, list[Folder]], level: int) -> Depths:
    """A part may lack classes of the others, but one folder that none of them has is no class."""
    parts = {top: _depths(root, below, level + 1) for top, below in tops.items()}
    classes = {top: _classes(depths) for top, depths in parts.items()}
    counts = Counter(name for found in classes.values() for name in found)
    found: Depths = {}
    for top, depths in parts.items():
        own = classes[top]
        apart = own and len(own) < len(counts) and all(counts[name] == 1 for name in own)
        if apart and own <= _NO_CLASS:
            depths = dict.fromkeys(depths)
        elif apart and len(own) == 1 and len(counts) > 2:
            folder = next(iter(depths))
            raise InputError(
                f"{root.joinpath(*folder)} is the only folder of its part, and no other part has "
                "such a class. Sort its images into class folders, or move it away."
            )
        found |= depths
    return found


def _depths(root: Path, folders: list[Folder], level: int) -> Depths:
    """For folders that agree above `level`."""
    tops = defaultdict(list)
    loose: Depths = {}
    for folder in folders:
        if len(folder) > level:
            tops[folder[level]].append(folder)
        else:
            loose[folder] = None
    if not tops:
        return loose
    if loose:
        raise _no_class(root.joinpath(*min(loose)))
    if len(tops) > 1:
        if _are_parts(root, tops, level):
            return _in_parts(root, tops, level)
        return dict.fromkeys(folders, level)
    (top,) = tops
    deeper = all(len(folder) > level + 1 for folder in folders)
    repeats = level > 0 and top == folders[0][level - 1]
    if top.lower() in _IMAGE_FOLDERS or repeats or side(top) is not None:
        return _depths(root, folders, level + 1)
    wraps = top.lower() in _WRAPPERS or names.mentions_part(top)
    shared = posixpath.commonpath(["/".join(folder) for folder in folders])
    if deeper and (wraps or len(_candidates(folders, shared.count("/"))) > 1):
        return _depths(root, folders, level + 1)
    return dict.fromkeys(folders, level)


def _no_class(place: Path) -> InputError:
    return InputError(
        f"Images lie directly in {place}, in no class folder, so they have no label. Move them "
        "into one, or list the images in a CSV file."
    )


def class_depths(root: Path, folders: Collection[Folder], depth: int | None = None) -> Depths:
    """`depth` is the number of levels above the classes, where the user gave it."""
    if depth is None:
        found = _depths(root, sorted(folders), 0)
    else:
        found = {folder: depth if len(folder) > depth else None for folder in sorted(folders)}
    unlabelled = [folder for folder, at in found.items() if at is None]
    for folder in unlabelled:
        in_a_side = any(side(name) is not None for name in folder)
        in_a_part = any(map(names.mentions_part, folder))
        if in_a_side or not in_a_part or len(unlabelled) == len(found):
            raise _no_class(root.joinpath(*folder))
    return found
