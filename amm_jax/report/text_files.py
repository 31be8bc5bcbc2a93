"""CSV and JSON, in which users' text stays text."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np


def _cell(value: object) -> object:
    if isinstance(value, str):  # a spreadsheet would run it as a formula
        return (
            f"'{value}"
            if re.match(r"\s*[=+\-@]|[\t\r]", value) and not re.fullmatch(r"-\d+", value)
            else value
        )
    return int(value) if isinstance(value, bool | np.bool_) else value


def _cells(column: Any) -> Iterable[object]:
    if isinstance(column, np.ndarray) and column.dtype.kind in "iuf":
        return column.astype(str).tolist()
    return map(_cell, column)


def to_csv(columns: Mapping[str, Any]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(zip(*map(_cells, columns.values()), strict=True))
    return text.getvalue()


def to_json(content: object) -> str:
    return json.dumps(content, indent=1, allow_nan=False) + "\n"
