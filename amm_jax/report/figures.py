"""The report's figures. Each is a function of the findings, and None where they lack its part."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import NullLocator

from amm_jax import metrics
from amm_jax.forgery.catalogue import ADAPTIVE
from amm_jax.report import tables
from amm_jax.report.findings import Findings, Trial

STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "axes.titlesize": 10,
    "axes.titley": 1.0,  # or each title is placed by measuring all the ticks
    "text.parse_math": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "axes.axisbelow": True,
    "axes.prop_cycle": cycler(
        color=[
            "#0072b2",
            "#e69f00",
            "#009e73",
            "#cc79a7",
            "#56b4e9",
            "#d55e00",
            "#000000",
            "#888888",
            "#7b3294",
        ]
    ),
}
_MEMBER, _HONEST, _FORGED = "C0", "C7", "C5"
_CLASSES_SHOWN = 20
_WIDTH = 4.6  # inches


def canvas(
    width: float, height: float, columns: int = 1, left: float = 0.65
) -> tuple[Figure, list[Axes]]:
    """Margins are in inches and fixed, since an automatic layout draws everything twice."""
    figure = Figure((width, height))
    figure.subplots_adjust(
        left=left / width,
        right=1 - 0.15 / width,
        bottom=0.5 / height,
        top=1 - 0.35 / height,
        wspace=0.25,
    )
    return figure, list(figure.subplots(1, columns, squeeze=False)[0])


def _panel(height: float = 3.5, columns: int = 1, left: float = 0.65) -> tuple[Figure, list[Axes]]:
    """For the report: as wide as a phone can show, and with few ticks, which cost most to draw."""
    figure, panels = canvas(_WIDTH, height, columns, left)
    for axes in panels:
        axes.locator_params(nbins=5, steps=[1, 2, 5, 10])
        box = axes.get_position()  # a label with no place of its own measures all the ticks
        axes.xaxis.set_label_coords(0.5, -0.28 / (box.height * height))
        axes.yaxis.set_label_coords(-0.45 / (box.width * _WIDTH), 0.5)
    return figure, panels


def encode(figure: Figure, suffix: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=suffix, dpi=130)
    return buffer.getvalue()


def _featured(findings: Findings) -> Trial | None:
    featured = findings.results.featured
    return None if featured is None else findings.trial(featured.against, featured.epsilon)


def _worst_case(findings: Findings) -> Figure | None:
    results = findings.results
    if results.featured is None:
        return None
    rows = sorted(tables.worst_cases(results).values(), key=lambda row: row.auc)
    figure, (axes,) = _panel(max(2.0, 1 + 0.175 * len(rows)), left=1.3)
    places = range(len(rows))
    best = [results.row(row.score).auc for row in rows]
    worst = [row.auc for row in rows]
    axes.hlines(places, worst, best, color="0.75")
    axes.plot(best, places, "o", color=_MEMBER, label="honest queries")
    axes.plot(worst, places, "o", color=_FORGED, label="worst case")
    axes.axvline(0.5, color="0.3", linestyle=":")
    for place, row in enumerate(rows):
        at = axes.get_yaxis_transform()
        axes.text(-0.02, place, results.title(row.score), transform=at, ha="right", va="center")
    axes.set(
        xlabel="AUC (0.5 is a coin toss)",
        yticks=[],
        ylim=(-0.6, len(rows) + 0.7),  # with a row for the legend
        title=f"Worst case, pixel budget {results.budget(results.featured.epsilon)}",
    )
    axes.legend(loc="upper center", ncols=2, borderaxespad=0, frameon=True, edgecolor="none")
    return figure


def _roc(findings: Findings) -> Figure | None:
    if not findings.trials:
        return None
    clean = findings.trials[0]
    names = [row.score for row in tables.attack_rows(findings.results)]
    figure, (axes,) = _panel()
    least = 1 / len(clean.negatives[names[0]])
    for name in names:
        axes.plot(
            *metrics.roc(clean.members[name], clean.negatives[name]),
            label=findings.results.title(name),
            linewidth=2 if name == names[0] else 1,
        )
    axes.plot([least, 1], [least, 1], ":", color="0.3")
    ticks = [10.0**-i for i in range(int(-np.log10(least)) + 1)]
    axes.set(
        xscale="log",
        yscale="log",
        xlim=(least, 1),
        ylim=(least, 1),
        xlabel="False-positive rate",
        ylabel="True-positive rate",
        title="Honest queries",
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(ticks, [f"{100 * tick:g}%" for tick in ticks])
        axis.set_minor_locator(NullLocator())
    axes.legend(loc="lower right")
    return figure


def _tnr_tpr(findings: Findings) -> Figure | None:
    results = findings.results
    if (trial := _featured(findings)) is None:
        return None
    figure, (axes,) = _panel()
    condition = trial.condition
    best_defence = [trade.defended.worst.score for trade in tables.trades(results)[:1]]
    first_pair = next(iter(results.hardened.items()), ())
    shown = dict.fromkeys([results.leakage.score, *first_pair, *best_defence])
    for name in shown:
        fpr, tpr = metrics.roc(trial.members[name], trial.negatives[name])
        style = "-" if name in results.attacks else "--"
        axes.plot(1 - fpr, tpr, style, label=results.title(name), linewidth=1.2)
    axes.plot([0, 1], [1, 0], ":", color="0.3")
    axes.set(
        xlim=(0, 1),
        ylim=(0, 1),
        xlabel="True-negative rate",
        ylabel="True-positive rate",
        title=f"Against {condition.label}, pixel budget {results.budget(condition.epsilon)}",
    )
    axes.legend(loc="lower left", frameon=True, edgecolor="none")
    return figure


def _gradient_norms(findings: Findings) -> Figure | None:
    if (trial := _featured(findings)) is None or "mfd" not in trial.members:
        return None
    figure, (axes,) = _panel(3.2)
    groups = {
        "members": (trial.members, _MEMBER),
        "non-members": (findings.trials[0].negatives, _HONEST),
        trial.condition.label: (trial.negatives, _FORGED),
    }
    values = {name: scores["mfd"] / np.log(10) for name, (scores, _) in groups.items()}
    edges = np.histogram_bin_edges(np.concatenate(list(values.values())), 40)
    for name, (_, colour) in groups.items():
        axes.stairs(
            np.histogram(values[name], edges)[0] / len(values[name]),
            edges,
            fill=True,
            alpha=0.45,
            color=colour,
            label=name,
        )
    if (mfd := findings.results.calibration.mfd) and mfd.threshold > 0:
        axes.axvline(
            np.log10(mfd.threshold),
            color="0.2",
            linestyle="--",
            linewidth=1,
            label="MFD threshold",
        )
    axes.set(xlabel="log₁₀ of the gradient norm", ylabel="Share of records", title="Gradient norms")
    axes.legend()
    return figure


def _collapse(findings: Findings) -> Figure | None:
    if (trace := findings.results.collapse) is None:
        return None
    figure, (left, right) = _panel(3.2, 2, left=0.5)
    left.plot(trace.step, trace.margin, ".-", color=_MEMBER)
    right.plot(trace.step, np.array(trace.log_norm) / np.log(10), ".-", color=_FORGED)
    left.set(xlabel="MFA step", title="Margin")
    right.set(xlabel="MFA step", title="log₁₀ of the gradient norm")
    return figure


def _trade_off(findings: Findings) -> Figure | None:
    results = findings.results
    if results.featured is None or "loss" not in results.attacks:
        return None
    points: dict[str, dict[str, float]] = {}
    for row in results.variants:
        if row.condition.forger == ADAPTIVE.name and row.epsilon == results.featured.epsilon:
            points.setdefault(row.condition.variant, {})[row.score] = row.auc
    if len(points) <= 2:
        return None
    figure, (axes,) = _panel(3.2)
    axes.plot([1 - p["loss"] for p in points.values()], [p["mfd"] for p in points.values()], "o-")
    for weight, p in points.items():
        axes.annotate(weight, (1 - p["loss"], p["mfd"]), (4, -10), textcoords="offset points")
    axes.set(
        xlabel="Error Area of the Loss attack",
        ylabel="AUC of MFD",
        title="Strength against detection",
    )
    return figure


def _examples(findings: Findings) -> Figure | None:
    originals, forged, _ = findings.pictures
    if originals is None or forged is None:
        return None
    change = forged.astype(float) - originals
    rows = {
        "original": originals / 255,
        "perturbation": 0.5 + change / (2 * max(np.abs(change).max(), 1)),
        "forgery": forged / 255,
    }
    gap = (0, max(1, originals.shape[2] // 16))
    tiles = np.pad(list(rows.values()), ((0, 0), (0, 0), gap, gap, (0, 0)), constant_values=1)
    sheet = np.vstack([np.hstack(row) for row in tiles])
    height, width, _ = sheet.shape
    figure = Figure((6, 5.1 * height / width))
    axes = figure.add_axes((0.15, 0, 0.85, 1))
    axes.imshow(np.broadcast_to(sheet, (height, width, 3)), interpolation="nearest")
    axes.set_axis_off()
    for place, name in enumerate(rows):
        axes.text(-0.01, (2.5 - place) / 3, name, transform=axes.transAxes, ha="right", va="center")
    return figure


def _tsne(findings: Findings) -> Figure | None:
    if not (embedding := findings.pictures.embedding):
        return None
    figure, (axes,) = _panel(left=0.2)
    for (name, points), colour in zip(embedding.items(), (_MEMBER, _HONEST, _FORGED), strict=True):
        axes.scatter(points[:, 0], points[:, 1], 6, colour, alpha=0.6, label=name, linewidths=0)
    axes.set(xticks=[], yticks=[], title="Penultimate features")
    axes.legend()
    return figure


def _classes(findings: Findings) -> Figure | None:
    """A name that the font cannot draw goes by its rank, as in the report's table."""
    results = findings.results
    if not results.by_class:
        return None
    rows = sorted(results.by_class, key=lambda row: -row.auc)[:_CLASSES_SHOWN]
    glyphs = font_manager.get_font(
        font_manager.findfont(font_manager.FontProperties())
    ).get_charmap()
    names = [
        row.name[:18] if all(ord(c) in glyphs for c in row.name) else f"no. {rank}"
        for rank, row in enumerate(rows, 1)
    ]
    places = range(len(rows), 0, -1)
    figure, (axes,) = _panel(max(3.5, 1 + 0.18 * len(rows)), left=1.3)
    axes.hlines(places, *zip(*(row.auc_ci for row in rows), strict=True), color="0.7")
    axes.plot([row.auc for row in rows], places, "o", color=_MEMBER)
    axes.axvline(0.5, color="0.3", linestyle=":")
    axes.set_yticks(places, names)
    axes.set(xlabel=f"AUC of {results.title(results.leakage.score)}", title="Leakage by class")
    return figure


FIGURES: dict[str, Callable[[Findings], Figure | None]] = {
    "roc": _roc,
    "classes": _classes,
    "worst_case": _worst_case,
    "tnr_tpr": _tnr_tpr,
    "gradient_norms": _gradient_norms,
    "trade_off": _trade_off,
    "collapse": _collapse,
    "examples": _examples,
    "tsne": _tsne,
}


def figure_of(findings: Findings, name: str) -> Figure | None:
    with mpl.rc_context(STYLE):
        return FIGURES[name](findings)


def draw(findings: Findings, formats: Sequence[str]) -> dict[str, bytes]:
    """The files, by name."""
    with mpl.rc_context(STYLE):
        drawn = {name: drawing(findings) for name, drawing in FIGURES.items()}
        return {
            f"{name}.{suffix}": encode(figure, suffix)
            for name, figure in drawn.items()
            if figure is not None
            for suffix in formats
        }
