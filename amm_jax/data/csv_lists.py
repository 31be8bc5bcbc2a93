"""Lists labelled image files from a CSV file."""

import csv
import io
import math
import os
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import charset_normalizer
import numpy as np
from jaxtyping import Bool, Shaped

from amm_jax.data import membership, names
from amm_jax.data.dataset import check_count
from amm_jax.data.listing import Listing
from amm_jax.errors import InputError

_ROLES = {
    "path": {"path", "file", "filename", "filepath", "image", "imagepath"},
    "label": {"label", "class", "target", "category"},
    "id": {"id"},
}
SUFFIXES = (".csv", ".tsv", ".txt")
_MAX_BYTES = 2**29
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_ESCAPED = re.compile(r"'(?=\s*[=+\-@]|[\t\r])")  # so that no spreadsheet runs it as a formula
_NO_LABEL = re.compile(r"-\d+|-?\d*[.,]\d+|#.*[!?]|[?.\u2013\u2014]*|--+")
_OPERATOR = re.compile(r"[+=*/<>@].*")


class _Table(NamedTuple):
    lines: list[int]
    roles: dict[str, list[str]]  # the cells of the path, label and id columns
    others: dict[str, list[str]]  # those of the other columns, by their names


def _text(path: Path) -> str:
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is over the limit of {_MAX_BYTES >> 20} MiB.")
    readings = charset_normalizer.from_bytes(
        path.read_bytes(), cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    if not readings:
        raise InputError(f"{path} is not UTF-8, UTF-16 or Windows-1252. Save it as CSV UTF-8.")
    # The library ranks by likeness to prose, which a list of paths is not.
    return str(min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding)))


def _places(header: list[str], role: str) -> list[int]:
    return [i for i, cell in enumerate(header) if names.squeezed(cell) in _ROLES[role]]


def _columns(path: Path, header: list[str], rows: dict[int, list[str]]) -> _Table:
    cells = [["".join(row[i : i + 1]).strip() for row in rows.values()] for i in range(len(header))]
    table = _Table(list(rows), {}, {})
    taken = []
    for role in _ROLES:
        places = _places(header, role)
        if len(places) > 1:
            raise InputError(
                f"{path}: the columns {' and '.join(header[i] for i in places)} could each be the "
                f"{role}. Keep one."
            )
        if places:
            table.roles[role] = cells[places[0]]
            taken.append(places[0])
    for i, name in enumerate(map(str.strip, header)):
        if i not in taken and (name or any(cells[i])):
            if name in table.others and membership.concerns(name):
                raise InputError(f"{path} has two columns named {name}. Keep one.")
            table.others[name or f"column {i + 1}"] = cells[i]
    return table


def _find_table(path: Path, roles: tuple[str, ...]) -> _Table | None:
    """The rows under the header that has `roles`. Empty rows are passed over."""
    text = _text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(
            io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=delimiter != "\t"
        )
        for _, header in zip(range(20), reader, strict=False):
            if not all(_places(header, role) for role in roles):
                continue
            rows = {}
            for row in reader:
                if any(map(str.strip, row[len(header) :])):
                    raise InputError(
                        f"{path}, line {reader.line_num}: more cells than the header has. Quote "
                        f"cells that hold {delimiter!r}."
                    )
                if any(map(str.strip, row)):
                    rows[reader.line_num] = row
            return _columns(path, header, rows)
    return None


def _table(path: Path, *roles: str) -> _Table | None:
    try:
        return _find_table(path, roles)
    except csv.Error as error:
        raise InputError(f"Cannot read {path}: {error}. Save it as CSV UTF-8.") from error


def unescaped(cell: str) -> str:
    return cell[1:] if _ESCAPED.match(cell) else cell


def _whole(cell: str) -> str:
    """A spreadsheet's 3.0, 3,00 or 3E+00 as 3."""
    if re.fullmatch(r"\d(\.\d+)?[eE]\+0\d", cell):
        cell = repr(float(cell))
    return re.sub(r"^(\d+)[.,]0{1,2}$", r"\1", cell)


def _file(path: Path, line: int, name: str) -> tuple[Path, str]:
    """The file of a row, and its id."""
    name = name.replace("\\", "/")
    for spelled in (name, unescaped(name)):
        for form in ("NFC", "NFD"):
            file = path.parent / unicodedata.normalize(form, spelled)
            if os.path.isfile(file):
                return file, names.composed(spelled)
    raise InputError(
        f"{path}, line {line}: there is no file {name!r}. Paths are relative to {path.parent}."
    )


def _labels(path: Path, table: _Table, files: list[Path]) -> Shaped[np.ndarray, " n"]:
    cells = table.roles["label"]
    labels = [names.composed(_whole(unescaped(cell))) for cell in cells]
    is_number = [label.isdecimal() and len(label) < 10 for label in labels]
    if all(is_number):
        return np.array(labels).astype(int)
    # However odd a name is, it is meant if it is an operator, or escaped, or its image's folder.
    meant = {label for label in set(labels) if _OPERATOR.fullmatch(label)}
    if meant:
        meant.add("-")
    for row, (cell, file) in enumerate(zip(cells, files, strict=True)):
        if _ESCAPED.match(cell) or (cell and cell == names.composed(file.parent.name)):
            labels[row] = names.composed(unescaped(cell))
            meant.add(labels[row])
    mostly_numbers = 2 * sum(is_number) > len(labels)
    for line, cell, label, number in zip(table.lines, cells, labels, is_number, strict=True):
        if number or label in meant:
            continue
        missing = label == "-" or names.squeezed(label) in ("na", "nan", "null")
        if missing or _NO_LABEL.fullmatch(label):
            raise InputError(f"{path}, line {line}: the label {cell!r} is no class name or number.")
        if mostly_numbers:
            raise InputError(
                f"{path}, line {line}: the label {cell!r} is no number, as most others are. Use "
                "all numbers or all names."
            )
    return np.array(labels)


def _require_one_spelling(
    path: Path,
    labels: Shaped[np.ndarray, " n"],
    is_member: Bool[np.ndarray, " n"] | None,
    files: list[Path],
) -> None:
    """In a typed list, `Cat` among `cat` may be a slip. Letters and folders' names are not."""
    typed = np.array([file.parent.name for file in files]) != labels
    doubtful = set(labels[typed].tolist())
    for side in [labels] if is_member is None else [labels[is_member], labels[~is_member]]:
        for key, alike in names.spellings(side.tolist()).items():
            if len(alike) > 1 and len(key) > 1 and doubtful.intersection(alike):
                raise InputError(
                    f"{path}: the labels {' and '.join(map(repr, alike))} may be one class or "
                    "several. Spell them alike, or name them apart."
                )


def _files(path: Path, table: _Table) -> tuple[list[Path], list[str]]:
    """And their ids."""
    check_count(len(table.lines), path)
    found = [_file(path, *row) for row in zip(table.lines, table.roles["path"], strict=True)]
    given = table.roles.get("id", [""] * len(found))
    ids = [unescaped(own) or name for own, (_, name) in zip(given, found, strict=True)]
    return [file for file, _ in found], ids


def list_paths(path: Path) -> Listing | None:
    """None unless the list has paths and no labels."""
    table = _table(path, "path", "label") or _table(path, "path")
    if table is None or any(table.roles.get("label", ())):
        return None
    files, ids = _files(path, table)
    notes = names.unread_note("columns", list(table.others), path.name)
    return Listing(files, ids, np.zeros(len(files), int), notes=notes)


def list_csv(path: Path) -> Listing:
    """Paths are relative to the CSV file."""
    table = _table(path, "path", "label")
    if table is None:
        raise InputError(
            f"{path} has no header row with the columns path and label (and, if it is known, "
            "member)."
        )
    files, ids = _files(path, table)
    labels = _labels(path, table, files)
    is_member, read = membership.find(
        {
            name: np.array(cells)
            for name, cells in table.others.items()
            if membership.concerns(name)
        },
        len(files),
        path,
        lambda row: f"{path}, line {table.lines[row]}",
    )
    if labels.dtype.kind == "U":
        _require_one_spelling(path, labels, is_member, files)
    unread = [name for name in table.others if name not in read]
    return Listing(files, ids, labels, is_member, names.unread_note("columns", unread, path.name))
