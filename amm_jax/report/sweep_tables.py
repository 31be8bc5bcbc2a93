"""A sweep's tidy rows as Markdown and LaTeX tables and PDF figures, with the spread over seeds."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np

from amm_jax.report import figures
from amm_jax.report.findings import in_levels, title

Row = dict[str, Any]
Table = tuple[str, list[list[str]]]  # a caption, and rows under a header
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


def _grouped(rows: Sequence[Row], key: Callable[[Row], Any]) -> dict[Any, list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def _caption(axes: Sequence[str]) -> Callable[[Row], str]:
    return lambda row: ", ".join(f"{axis} = {row[axis]}" for axis in axes)


def _over_seeds(rows: Sequence[Row], metric: str) -> list[float]:
    """Cells that differ only in ε repeat the honest rows, which count once."""
    return list({row["seed"]: row[metric] for row in rows}.values())


def _spread(rows: Sequence[Row], metric: str) -> str:
    values = _over_seeds(rows, metric)
    return (
        ""
        if not values
        else f"{np.mean(values):.3f}"
        + (f" ± {np.std(values, ddof=1):.3f}" if len(values) > 1 else "")
    )


def tables(rows: Sequence[Row], axes: Sequence[str], metric: str) -> Iterator[Table]:
    """One for each setting of `axes`. A cell has the mean and standard deviation over the seeds."""
    for caption, group in _grouped(rows, _caption(axes)).items():
        scores = list(_grouped(group, lambda row: row["score"]))
        lines = [["against", "ε", *map(title, scores)]]
        for (against, epsilon), line in _grouped(
            group, lambda row: (row["against"], row["epsilon"])
        ).items():
            by_score = _grouped(line, lambda row: row["score"])
            lines.append(
                [
                    against,
                    in_levels(epsilon),
                    *(_spread(by_score.get(score, []), metric) for score in scores),
                ]
            )
        seeds = len({row["seed"] for row in group})
        yield f"{metric}{', ' * bool(caption)}{caption} ({seeds} seed{'s' * (seeds > 1)})", lines


def markdown(found: Sequence[Table]) -> str:
    def plain(text: str) -> str:
        return re.sub(r"([\\|<>*`\[\]])", r"\\\1", text)

    def one(caption: str, lines: list[list[str]]) -> str:
        rows = [
            f"| {' | '.join(map(plain, line))} |"
            for line in (lines[0], ["---"] * len(lines[0]), *lines[1:])
        ]
        return f"## {plain(caption)}\n\n" + "\n".join(rows) + "\n"

    return "\n".join(one(*table) for table in found)


def latex(found: Sequence[Table]) -> str:
    def plain(text: str) -> str:
        return "".join(f"\\{c}" if c in "&%$#_{}" else _LATEX.get(c, c) for c in text)

    def one(caption: str, lines: list[list[str]]) -> str:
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
                r"\end{table}",
                "",
            ]
        )

    return "\n".join(one(*table) for table in found)


def _plot(rows: Sequence[Row], along: str, others: Sequence[str], metric: str) -> bytes:
    """A panel for each setting of the other axes, and a line for each forger."""
    panels = _grouped(rows, _caption(others))
    figure, all_axes = figures.canvas(0.8 + 4 * len(panels), 3.6, len(panels))
    for axes, (caption, panel) in zip(all_axes, panels.items(), strict=True):
        places = list(_grouped(panel, lambda row: row[along]))
        for against, line in _grouped(panel, lambda row: row["against"]).items():
            points = {
                places.index(x): _over_seeds(at, metric)
                for x, at in _grouped(line, lambda row: row[along]).items()
            }
            spreads = [
                float(np.std(values, ddof=1)) if len(values) > 1 else 0.0
                for values in points.values()
            ]
            axes.errorbar(
                list(points),
                [np.mean(values) for values in points.values()],
                spreads,
                marker="o",
                markersize=3,
                label=against,
            )
        axes.set_xticks(
            range(len(places)), [in_levels(x) if along == "epsilon" else str(x) for x in places]
        )
        axes.set(xlabel=along, ylabel=f"{metric} of {title(panel[0]['score'])}", title=caption)
    all_axes[0].legend()
    return figures.encode(figure, "pdf")


def plots(rows: Sequence[Row], axes: Sequence[str], metric: str) -> dict[str, bytes]:
    """One file for each score: over ε, or where there is one ε over the grid's last axis."""
    along = axes[-1] if axes and len({row["epsilon"] for row in rows} - {0}) < 2 else "epsilon"
    others = [axis for axis in axes if axis != along]
    with mpl.rc_context(figures.STYLE):
        return {
            f"{score}.pdf": _plot(group, along, others, metric)
            for score, group in _grouped(rows, lambda row: row["score"]).items()
        }
