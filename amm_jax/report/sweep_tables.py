"""A sweep's tidy rows, and its table in Markdown and LaTeX, with the spread over seeds."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from amm_jax.config.sweep import CASE, Metric, Show
from amm_jax.forgery.catalogue import ADAPTIVE
from amm_jax.results import HONEST, Results, Row

Key = TypeVar("Key")
Item = TypeVar("Item")
METRICS: dict[Metric, str] = {
    "auc": "AUC",
    "error_area": "error area",
    "eer": "EER",
    "tpr_at_fpr_0.01": "TPR at 1% FPR",
    "tpr_at_fpr_0.001": "TPR at 0.1% FPR",
}
_OF_CELLS = {
    "train_accuracy": "training accuracy",
    "test_accuracy": "test accuracy",
    "privacy_epsilon_lower_bound": "privacy ε, at least",
}
_COLUMNS = ("score", "against", "epsilon", "auc", "error_area", "eer", "positives", "negatives")
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "ε": r"$\epsilon$",
    "<": "$<$",
    ">": "$>$",
    "|": "$|$",
    "[": "{[}",
    "]": "{]}",
}


def columns_of(row: Row) -> dict[str, Any]:
    return (
        {key: getattr(row, key) for key in _COLUMNS}
        | {"auc_low": row.auc_ci[0], "auc_high": row.auc_ci[1]}
        | {f"tpr_at_fpr_{rate}": value for rate, value in row.tpr_at_fpr.items()}
    )


class Cell(NamedTuple):
    name: str
    point: dict[str, Any]  # its value on each axis
    changes: dict[str, Any]  # that its case made
    calibrated_at: float  # the epsilon that its defences were fitted for
    results: Results

    @property
    def rows(self) -> list[Row]:
        weights = (row for row in self.results.variants if row.condition.forger == ADAPTIVE.name)
        return [*self.results.metrics, *weights]

    @property
    def warnings(self) -> list[str]:
        leakage = self.results.leakage
        undecided = [f"{leakage.verdict}. {leakage.reason}"] if leakage.shown is None else []
        return [*self.results.warnings, *undecided]

    @property
    def of_target(self) -> dict[str, float | None]:
        target, privacy = self.results.models[0], self.results.privacy
        return {
            "train_accuracy": target.train_accuracy,
            "test_accuracy": target.test_accuracy,
            "privacy_epsilon_lower_bound": privacy.epsilon_lower_bound if privacy else None,
        }

    @property
    def changed(self) -> str:
        return ", ".join(f"{key} = {value}" for key, value in self.changes.items())

    def place(self, axes: Sequence[str]) -> str:
        return ", ".join(
            str(self.point[axis]) if axis == CASE else f"{axis} = {self.point[axis]}"
            for axis in axes
        )

    def tidy(self) -> list[dict[str, Any]]:
        axes = {a: v if isinstance(v, str | int | float) else str(v) for a, v in self.point.items()}
        if CASE in axes:
            axes["changes"] = self.changed
        remarks = {
            "calibrated_at": self.calibrated_at,
            "leak_shown": self.results.leakage.shown,
            "warnings": " ".join(self.warnings),
        }
        first = {"cell": self.name, **axes, "seed": self.results.setting.seed}
        return [first | columns_of(row) | self.of_target | remarks for row in self.rows]


class Entry(NamedTuple):
    cell: Cell
    row: Row

    @property
    def budget(self) -> float:
        """An honest row depends on epsilon too, through the defences' calibration."""
        return self.row.epsilon or self.cell.calibrated_at


class Table(NamedTuple):
    caption: str
    labels: int  # the first so many columns say what a line is
    lines: list[list[str]]  # under a header
    warnings: list[str]


def entries(cells: Sequence[Cell], scores: Sequence[str] | None) -> list[Entry]:
    found = (Entry(cell, row) for cell in cells for row in cell.rows)
    return [entry for entry in found if scores is None or entry.row.score in scores]


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def over_seeds(values: Iterable[float | None]) -> tuple[float, float | None] | None:
    """The mean of those that could be measured, and their standard deviation."""
    known = [value for value in values if value is not None]
    if not known:
        return None
    return float(np.mean(known)), float(np.std(known, ddof=1)) if len(known) > 1 else None


def _text(values: Iterable[float | None]) -> str:
    return " ± ".join(f"{value:.3f}" for value in over_seeds(values) or () if value is not None)


def _labels(entry: Entry, axes: Sequence[str], several: bool, forged: bool) -> dict[str, str]:
    """Where cells were calibrated at `several` budgets, each has lines of its own."""
    cell = entry.cell
    labels = {axis: str(cell.point[axis]) for axis in axes}
    if CASE in axes:
        labels["changes"] = cell.changed
    if forged or several:
        budget = cell.results.budget(entry.row.epsilon)
        if several and entry.row.epsilon != cell.calibrated_at:
            budget += f", calibrated at {cell.results.budget(cell.calibrated_at)}"
        labels |= {"against": entry.row.against, "pixel budget": budget}
    return labels


def table(cells: Sequence[Cell], axes: Sequence[str], show: Show) -> Table:
    """A line for each setting of `axes` and each forgery, and a column for each score."""
    shown = entries(cells, show.scores)
    several = len({cell.calibrated_at for cell in cells}) > 1
    forged = any(entry.row.against != HONEST for entry in shown)
    labels = list(_labels(shown[0], axes, several, forged)) if shown else []
    titles = {entry.row.score: entry.cell.results.title(entry.row.score) for entry in shown}
    columns = {
        (score, metric): title if len(show.metric) == 1 else f"{title}: {METRICS[metric]}"
        for score, title in titles.items()
        for metric in show.metric
    }
    known = [key for key in _OF_CELLS if any(cell.of_target[key] is not None for cell in cells)]
    lines = [[*labels, *columns.values(), *(_OF_CELLS[key] for key in known)]]
    by_label = grouped(shown, lambda entry: tuple(_labels(entry, axes, several, forged).values()))
    for label, line in by_label.items():
        of_scores = (
            _text(columns_of(entry.row)[metric] for entry in line if entry.row.score == score)
            for score, metric in columns
        )
        own = {entry.cell.name: entry.cell for entry in line}.values()
        of_cells = (_text(cell.of_target[key] for cell in own) for key in known)
        lines.append([*label, *of_scores, *of_cells])
    seeds = len({cell.results.setting.seed for cell in cells})
    heading = ", ".join(METRICS[metric] for metric in show.metric)
    caption = f"{heading} and accuracy ({seeds} seed{'' if seeds == 1 else 's'})"
    warnings = [f"Warning, {cell.name}: {warning}" for cell in cells for warning in cell.warnings]
    return Table(caption, len(labels), lines, warnings)


def markdown(found: Table) -> str:
    def plain(text: str) -> str:
        return re.sub(r"([\\|<>*`\[\]])", r"\\\1", text)

    head, *body = found.lines
    rows = [f"| {' | '.join(map(plain, line))} |" for line in (head, ["---"] * len(head), *body)]
    parts = [f"## {plain(found.caption)}", "\n".join(rows), *map(plain, found.warnings)]
    return "\n\n".join(parts) + "\n"


def latex(found: Table) -> str:
    def plain(text: str) -> str:
        return "".join(f"\\{c}" if c in "&%$#_{}" else _LATEX.get(c, c) for c in text)

    head, *body = (" & ".join(map(plain, line)) + r" \\" for line in found.lines)
    alignment = ("l" * found.labels).ljust(len(found.lines[0]), "r")
    return "\n".join(
        [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{plain(found.caption)}}}",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\hline",
            head,
            r"\hline",
            *body,
            r"\hline",
            r"\end{tabular}",
            *(rf"\par {plain(warning)}" for warning in found.warnings),
            r"\end{table}",
            "",
        ]
    )
