"""The files that a job leaves in its folder."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

import amm_jax
from amm_jax.pipeline import results
from amm_jax.report import figures, html
from amm_jax.report.findings import Findings, Records, Trial
from amm_jax.runtime.folder import FORMAT, RunFolder


def short_name(source: str) -> str:
    """Reports get passed around, so they name a file and not the folders above it."""
    return PurePath(source).name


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


def summary(
    records: Records, trials: Sequence[Trial], attacks: list[str], detectors: list[str]
) -> dict[str, Any]:
    """The part of results.json that every job has. Without trials there are no metrics."""
    found: dict[str, Any] = {
        "format": FORMAT,
        "version": amm_jax.__version__,
        "attacks": attacks,
        "detectors": detectors,
    }
    if not trials or records.is_member is None:
        return found | {"metrics": [], "variants": [], "worst_case": []}
    found |= results.tabulate(trials, detectors)
    found["best_attack"] = best = results.best_attack(found["metrics"], attacks)
    found["by_class"] = (
        []
        if records.labels is None
        else results.by_class(records.scores[best], records.is_member, records.labels)
    )
    return found


def publish(folder: RunFolder, findings: Findings) -> None:
    """results.json goes last: where it is new, all the others are."""
    formats = ("png", "pdf") if folder.shared != folder.path else ("png",)  # a sweep is for a paper
    drawn, records = figures.draw(findings, formats), findings.records
    for file in (f"{name}.{suffix}" for name in figures.CAPTIONS for suffix in formats):
        if file in drawn:
            folder.write(f"figures/{file}", drawn[file])
        else:  # an earlier run's, which may show pixels that are no longer asked for
            folder.remove(f"figures/{file}")
    described = {"id": records.ids, "label": records.labels, "is_member": records.is_member}
    folder.write(
        "records.csv",
        to_csv(
            {name: column for name, column in described.items() if column is not None}
            | records.scores
        ),
    )
    folder.write("report.html", html.render(findings, drawn))
    folder.write("results.json", to_json(findings.results))
