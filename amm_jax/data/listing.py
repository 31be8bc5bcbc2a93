"""Lists labelled image files, from a folder of classes or from a CSV file."""

import csv
import io
import os
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import numpy as np

from amm_jax.data.dataset import MAX_RECORDS, check_count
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
_UNREADABLE_IMAGES = {".heic", ".heif", ".dcm", ".svg", ".psd", ".dng", ".cr2", ".nef", ".jxl"}
_PARTS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_SIDES = {"members": True, "non_members": False, "non-members": False, "nonmembers": False}
_COLUMNS = {
    "path": {"path", "file", "filename", "filepath", "image", "imagepath"},
    "label": {"label", "class", "target", "category"},
    "member": {"member", "ismember", "membership"},
    "id": {"id"},
}
_MEMBERSHIP = dict.fromkeys(
    ("1", "true", "yes", "y", "member", "in", "train"), True
) | dict.fromkeys(("0", "false", "no", "n", "nonmember", "out", "test"), False)
_MAX_CSV_BYTES = 2**29


class Listing(NamedTuple):
    files: list[Path]
    ids: list[str]
    labels: np.ndarray
    is_member: np.ndarray | None = None
    notes: tuple[str, ...] = ()


def _composed(text: str) -> str:
    """macOS spells accents in file names apart from their letters."""
    return unicodedata.normalize("NFC", text)


def _hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def list_folder(root: Path) -> Listing:
    """Class folders: alone, under parts such as `train/`, or under `members/`, `non_members/`."""
    found, others, seen = [], [], set()
    for folder, folders, names in os.walk(root, followlinks=True, onerror=_refuse):
        if os.path.realpath(folder) in seen:
            raise InputError(
                f"{folder} is a link to a folder that was read already. Remove the link."
            )
        seen.add(os.path.realpath(folder))
        folders[:] = [name for name in folders if not _hidden(name)]
        within = Path(folder).relative_to(root).parts
        for name in (name for name in names if not _hidden(name)):
            suffix = os.path.splitext(name)[1].lower()
            if suffix in _UNREADABLE_IMAGES:
                raise InputError(
                    f"{Path(folder, name)}: {suffix} images cannot be read. Convert them to PNG."
                )
            if suffix in _IMAGES:
                found.append(
                    (tuple(_composed(part) for part in (*within, name)), Path(folder, name))
                )
            else:
                others.append(name)
        if len(found) > MAX_RECORDS:
            break
    check_count(len(found), root)
    found.sort()
    tops = {parts[0].lower() for parts, _ in found}
    sided = tops <= set(_SIDES)
    depth = int(sided or (tops <= _PARTS and any(len(parts) > 2 for parts, _ in found)))
    if not depth and any(
        parts[0].lower() in _PARTS | set(_SIDES) and len(parts) > 2 for parts, _ in found
    ):
        raise InputError(
            f"{root} mixes parts such as train/ with other folders ({', '.join(sorted(tops))}). "
            "Give one part, or move the others away."
        )
    for parts, file in found:
        if len(parts) < depth + 2:
            raise InputError(
                f"{file} lies in no class folder, so it has no label. Move it into one, or list "
                "the images in a CSV file."
            )
    is_member = np.array([_SIDES[parts[0].lower()] for parts, _ in found]) if sided else None
    notes = (
        (
            f"{len(others)} file(s) in {root.name} are no images and were passed over, such as "
            f"{min(others)}.",
        )
        if others
        else ()
    )
    return Listing(
        [file for _, file in found],
        ["/".join(parts) for parts, _ in found],
        np.array([parts[depth] for parts, _ in found]),
        is_member,
        notes,
    )


def _refuse(error: OSError) -> None:
    raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error


def _word(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def _whole(cell: str) -> str:
    """A spreadsheet's 3.0, 3,00 or 3E+00 as 3."""
    if re.fullmatch(r"\d(\.\d+)?[eE]\+0\d", cell):
        cell = repr(float(cell))
    return re.sub(r"^(\d+)[.,]0{1,2}$", r"\1", cell)


def _table(path: Path) -> list[tuple[int, dict[str, str]]]:
    """The rows under the header, with their line numbers. Empty rows are passed over."""
    if path.stat().st_size > _MAX_CSV_BYTES:
        raise InputError(f"{path} is over the limit of {_MAX_CSV_BYTES >> 20} MiB.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        for delimiter in ",;\t|":
            reader = csv.reader(
                io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t"
            )
            for _, header in zip(range(20), reader, strict=False):
                columns = {
                    role: [i for i, cell in enumerate(header) if _word(cell) in names]
                    for role, names in _COLUMNS.items()
                }
                if not (columns["path"] and columns["label"]):
                    continue
                for role, places in columns.items():
                    if len(places) > 1:
                        raise InputError(
                            f"{path}: the columns {' and '.join(header[i] for i in places)} could "
                            f"each be the {role}. Keep one."
                        )
                rows = []
                for row in reader:
                    if any(cell.strip() for cell in row[len(header) :]):
                        raise InputError(
                            f"{path}, line {reader.line_num}: more cells than the header has. "
                            f"Quote cells that hold {delimiter!r}."
                        )
                    if any(cell.strip() for cell in row):
                        rows.append(
                            (
                                reader.line_num,
                                {
                                    role: "".join(row[at[0] : at[0] + 1]).strip()
                                    for role, at in columns.items()
                                    if at
                                },
                            )
                        )
                return rows
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"Cannot read {path}: {error}. Save it as CSV UTF-8.") from error
    raise InputError(
        f"{path} has no header row with the columns path and label (and, if it is known, member)."
    )


def list_csv(path: Path) -> Listing:
    """Paths are relative to the CSV file."""
    rows = _table(path)
    check_count(len(rows), path)
    files, ids, labels, is_member = [], [], [], []
    for line, row in rows:
        name = row["path"].replace("\\", "/")
        spellings = (path.parent / unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
        file = next((file for file in spellings if os.path.isfile(file)), None)
        if file is None:
            raise InputError(
                f"{path}, line {line}: there is no file {name!r}. Paths are relative to "
                f"{path.parent}."
            )
        if _word(row["label"]) in ("", "na", "nan", "null") or re.fullmatch(
            r"-\d+|-?\d*[.,]\d+|#.*[!?]", _whole(row["label"])
        ):
            raise InputError(
                f"{path}, line {line}: the label {row['label']!r} is no class name or number."
            )
        if "member" in row:
            flag = _MEMBERSHIP.get(re.sub(r"(?<=non)[-_ ]", "", _whole(row["member"]).lower()))
            if flag is None:
                raise InputError(
                    f"{path}, line {line}: the membership {row['member']!r} is neither true nor "
                    "false. Write 1 or 0."
                )
            is_member.append(flag)
        files.append(file)
        ids.append(row.get("id") or _composed(name))
        labels.append(_composed(_whole(row["label"])))
    numbers = [label.isdecimal() and len(label) < 10 for label in labels]
    numbered = all(numbers)
    if not numbered and 2 * sum(numbers) > len(numbers):
        line, row = rows[numbers.index(False)]
        raise InputError(
            f"{path}, line {line}: the label {row['label']!r} is no number, as most others are. "
            "Use all numbers or all names."
        )
    return Listing(
        files,
        ids,
        np.array(labels).astype(int if numbered else str),
        np.array(is_member) if is_member else None,
    )
