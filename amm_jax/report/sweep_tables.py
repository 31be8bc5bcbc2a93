"""A sweep's tidy rows as Markdown and LaTeX tables and PDF figures, with the spread over seeds."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import matplotlib as mpl
import numpy as np

from amm_jax.forgery.catalogue import ADAPTIVE
from amm_jax.report import figures
from amm_jax.results import Results, Row

Key = TypeVar("Key")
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


class Cell(NamedTuple):
    name: str
    point: dict[str, Any]  # its value on each axis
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

    def tidy(self) -> list[dict[str, Any]]:
        axes = {a: v if isinstance(v, str | int | float) else str(v) for a, v in self.point.items()}
        remarks = {
            "calibrated_at": self.calibrated_at,
            "leak_shown": self.results.leakage.shown,
            "warnings": " ".join(self.warnings),
        }
        return [
            {"cell": self.name, **axes, "seed": self.results.setting.seed}
            | {key: getattr(row, key) for key in _COLUMNS}
            | {"auc_low": row.auc_ci[0], "auc_high": row.auc_ci[1]}
            | {f"tpr_at_fpr_{rate}": value for rate, value in row.tpr_at_fpr.items()}
            | remarks
            for row in self.rows
        ]


class _Entry(NamedTuple):
    cell: Cell
    row: Row

    @property
    def budget(self) -> float:
        """An honest row depends on epsilon too, through the defences' calibration."""
        return self.row.epsilon or self.cell.calibrated_at


class Table(NamedTuple):
    caption: str
    lines: list[list[str]]  # under a header
    warnings: list[str]


def _entries(cells: Sequence[Cell], scores: Sequence[str] | None) -> list[_Entry]:
    found = (_Entry(cell, row) for cell in cells for row in cell.rows)
    return [entry for entry in found if scores is None or entry.row.score in scores]


def _grouped(entries: Sequence[_Entry], key: Callable[[_Entry], Key]) -> dict[Key, list[_Entry]]:
    groups: dict[Key, list[_Entry]] = {}
    for entry in entries:
        groups.setdefault(key(entry), []).append(entry)
    return groups


def _caption(axes: Sequence[str]) -> Callable[[_Entry], str]:
    return lambda entry: ", ".join(f"{axis} = {entry.cell.point[axis]}" for axis in axes)


def _over_seeds(entries: Sequence[_Entry], metric: str) -> list[float]:
    return [getattr(entry.row, metric) for entry in entries]


def _spread(entries: Sequence[_Entry], metric: str) -> str:
    values = _over_seeds(entries, metric)
    if len(values) > 1:
        return f"{np.mean(values):.3f} ± {np.std(values, ddof=1):.3f}"
    return f"{values[0]:.3f}" if values else ""


def _line_label(entry: _Entry, several: bool) -> tuple[str, str]:
    """Where cells were calibrated at `several` epsilons, each has lines of its own."""
    budget = entry.cell.results.budget
    label = budget(entry.row.epsilon)
    if several and entry.row.epsilon != entry.cell.calibrated_at:
        label += f", calibrated at {budget(entry.cell.calibrated_at)}"
    return entry.row.against, label


def tables(
    cells: Sequence[Cell], axes: Sequence[str], metric: str, scores: Sequence[str] | None
) -> Iterator[Table]:
    """One for each setting of `axes`. A cell has the mean and standard deviation over the seeds."""
    for caption, group in _grouped(_entries(cells, scores), _caption(axes)).items():
        titles = {entry.row.score: entry.cell.results.title(entry.row.score) for entry in group}
        several = len({entry.cell.calibrated_at for entry in group}) > 1
        lines = [["against", "ε", *titles.values()]]
        for label, line in _grouped(group, functools.partial(_line_label, several=several)).items():
            by_score = _grouped(line, lambda entry: entry.row.score)
            lines.append([*label, *(_spread(by_score.get(name, []), metric) for name in titles)])
        members = {entry.cell.name: entry.cell for entry in group}.values()
        seeds = len({cell.results.setting.seed for cell in members})
        heading = ", ".join(filter(None, [metric, caption]))
        warnings = [f"Warning, {c.name}: {warning}" for c in members for warning in c.warnings]
        yield Table(f"{heading} ({seeds} seed{'s' if seeds > 1 else ''})", lines, warnings)


def markdown(found: Sequence[Table]) -> str:
    def plain(text: str) -> str:
        return re.sub(r"([\\|<>*`\[\]])", r"\\\1", text)

    def one(caption: str, lines: list[list[str]], warnings: list[str]) -> str:
        rows = [
            f"| {' | '.join(map(plain, line))} |"
            for line in (lines[0], ["---"] * len(lines[0]), *lines[1:])
        ]
        return "\n\n".join([f"## {plain(caption)}", "\n".join(rows), *map(plain, warnings)]) + "\n"

    return "\n".join(one(*table) for table in found)


def latex(found: Sequence[Table]) -> str:
    def plain(text: str) -> str:
        return "".join(f"\\{c}" if c in "&%$#_{}" else _LATEX.get(c, c) for c in text)

    def one(caption: str, lines: list[list[str]], warnings: list[str]) -> str:
        head, *body = (" & ".join(map(plain, line)) + r" \\" for line in lines)
        opening = [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{plain(caption)}}}",
            rf"\begin{{tabular}}{{ll{'r' * (len(lines[0]) - 2)}}}",
        ]
        return "\n".join(
            [
                *opening,
                r"\hline",
                head,
                r"\hline",
                *body,
                r"\hline",
                r"\end{tabular}",
                *(rf"\par {plain(warning)}" for warning in warnings),
                r"\end{table}",
                "",
            ]
        )

    return "\n".join(one(*table) for table in found)


def _plot(
    entries: Sequence[_Entry], along: str | None, others: Sequence[str], metric: str
) -> bytes:
    """A panel for each setting of the other axes, and a line for each forger."""

    def place(entry: _Entry) -> str:
        return str(entry.cell.point[along]) if along else entry.cell.results.budget(entry.budget)

    panels = _grouped(entries, _caption(others))
    figure, all_axes = figures.canvas(0.8 + 4 * len(panels), 3.6, len(panels))
    for axes, (caption, panel) in zip(all_axes, panels.items(), strict=True):
        ordered = panel if along else sorted(panel, key=lambda entry: entry.budget)
        places = list(_grouped(ordered, place))
        for against, line in _grouped(ordered, lambda entry: entry.row.against).items():
            points = {
                places.index(x): _over_seeds(at, metric) for x, at in _grouped(line, place).items()
            }
            means = [np.mean(values) for values in points.values()]
            spreads = [float(np.std(v, ddof=1)) if len(v) > 1 else 0.0 for v in points.values()]
            axes.errorbar(list(points), means, spreads, marker="o", markersize=3, label=against)
        axes.set_xticks(range(len(places)), places)
        title = panel[0].cell.results.title(panel[0].row.score)
        axes.set(xlabel=along or "epsilon", ylabel=f"{metric} of {title}", title=caption)
    all_axes[0].legend()
    return figures.encode(figure, "pdf")


def plots(
    cells: Sequence[Cell], axes: Sequence[str], metric: str, scores: Sequence[str] | None
) -> dict[str, bytes]:
    """One file for each score: over ε, or where there is one ε over the grid's last axis."""
    entries = _entries(cells, scores)
    along = axes[-1] if axes and len({entry.budget for entry in entries}) < 2 else None
    others = [axis for axis in axes if axis != along]
    with mpl.rc_context(figures.STYLE):
        return {
            f"{score}.pdf": _plot(group, along, others, metric)
            for score, group in _grouped(entries, lambda entry: entry.row.score).items()
        }
