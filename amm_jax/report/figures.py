"""The report's figures."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import NullLocator

from amm_jax import metrics
from amm_jax.report.findings import Findings, Trial, in_levels, title

STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "axes.titlesize": 10,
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
CAPTIONS = {
    "worst_case": "Each score's AUC on honest queries, and the lowest that any forger brought it "
    "to. Under 0.5, forgeries outrank true members.",
    "roc": "Members found against non-members accused. The low rates matter most in practice.",
    "tnr_tpr": "Members accepted against forgeries rejected. Above a curve lies its Error Area.",
    "gradient_norms": "The loss's input-gradient norm. MFD calls all under its threshold forged.",
    "collapse": "The margin and the gradient norm as MFA runs: medians over the first forgeries.",
    "trade_off": "The adaptive forger's strength and MFD's success, at each penalty weight.",
    "examples": "Originals, the perturbation stretched to the full range, and the forgeries.",
    "tsne": "t-SNE of the penultimate features.",
    "classes": "The classes that leak most, by the best attack, with 95% intervals.",
}
_MEMBER, _HONEST, _FORGED = "C0", "C7", "C5"
_CLASSES_SHOWN = 20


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


def encode(figure: Figure, suffix: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=suffix, dpi=130)
    return buffer.getvalue()


def _worst_case(findings: Findings, epsilon: float) -> Figure:
    results = findings.results
    rows = sorted(
        (row for row in results["worst_case"] if row["epsilon"] == epsilon),
        key=lambda row: row["auc"],
    )
    honest = {row["score"]: row["auc"] for row in results["metrics"] if row["against"] == "clean"}
    figure, (axes,) = canvas(8, 1.1 + 0.24 * len(rows), left=1.3)
    places, best, worst = (
        range(len(rows)),
        [honest[row["score"]] for row in rows],
        [row["auc"] for row in rows],
    )
    axes.hlines(places, worst, best, color="0.75")
    axes.plot(best, places, "o", color=_MEMBER, label="honest queries")
    axes.plot(worst, places, "o", color=_FORGED, label="worst case")
    axes.axvline(0.5, color="0.3", linestyle=":")
    axes.set_yticks(places, [title(row["score"]) for row in rows])
    axes.set(
        xlim=(0, 1),
        xlabel="AUC (0.5 is a coin toss)",
        title=f"Worst case at ε = {in_levels(epsilon)}",
    )
    axes.legend(loc="lower right")
    return figure


def _roc(clean: Trial, names: Sequence[str]) -> Figure:
    figure, (axes,) = canvas(4.6, 3.8)
    least = 1 / len(clean.negatives[names[0]])
    for name in names:
        axes.plot(
            *metrics.roc(clean.members[name], clean.negatives[name]),
            label=title(name),
            linewidth=1.2,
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


def _tnr_tpr(trial: Trial, attacks: Sequence[str], others: Sequence[str]) -> Figure:
    figure, (axes,) = canvas(4.6, 3.8)
    lines = [(name, f"C{i}", "-") for i, name in enumerate([*attacks, *others])]
    for name, colour, style in [
        *lines,
        *((f"ar_{name}", f"C{i}", "--") for i, name in enumerate(attacks)),
    ]:
        fpr, tpr = metrics.roc(trial.members[name], trial.negatives[name])
        axes.plot(1 - fpr, tpr, style, color=colour, label=title(name), linewidth=1.2)
    axes.plot([0, 1], [1, 0], ":", color="0.3")
    axes.set(
        xlim=(0, 1),
        ylim=(0, 1),
        xlabel="True-negative rate",
        ylabel="True-positive rate",
        title=f"Against {trial.against} at ε = {in_levels(trial.epsilon)}",
    )
    axes.legend(loc="lower left", frameon=True, edgecolor="none")
    return figure


def _gradient_norms(findings: Findings, trial: Trial) -> Figure:
    figure, (axes,) = canvas(4.6, 3.2)
    groups = {
        "members": (trial.members, _MEMBER),
        "non-members": (findings.trials[0].negatives, _HONEST),
        trial.against: (trial.negatives, _FORGED),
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
    if (mfd := findings.results["calibration"]["mfd"]) and mfd["threshold"] > 0:
        axes.axvline(
            np.log10(mfd["threshold"]),
            color="0.2",
            linestyle="--",
            linewidth=1,
            label="MFD threshold",
        )
    axes.set(xlabel="log₁₀ of the gradient norm", ylabel="Share of records", title="Gradient norms")
    axes.legend()
    return figure


def _collapse(trace: dict[str, list[float]]) -> Figure:
    figure, (left, right) = canvas(4.6, 3.2, 2, left=0.5)
    left.plot(trace["step"], trace["margin"], ".-", color=_MEMBER)
    right.plot(trace["step"], np.array(trace["log_norm"]) / np.log(10), ".-", color=_FORGED)
    left.set(xlabel="MFA step", title="Margin")
    right.set(xlabel="MFA step", title="log₁₀ of the gradient norm")
    return figure


def _trade_off(points: dict[str, dict[str, float]]) -> Figure:
    figure, (axes,) = canvas(4.6, 3.2)
    axes.plot([1 - p["loss"] for p in points.values()], [p["mfd"] for p in points.values()], "o-")
    for weight, p in points.items():
        axes.annotate(weight, (1 - p["loss"], p["mfd"]), (4, -10), textcoords="offset points")
    axes.set(
        xlabel="Error Area of the Loss attack",
        ylabel="AUC of MFD",
        title="Strength against detection",
    )
    return figure


def _examples(originals: np.ndarray, forged: np.ndarray) -> Figure:
    change = forged.astype(float) - originals
    rows = {
        "original": originals / 255,
        "perturbation": 0.5 + change / (2 * max(np.abs(change).max(), 1)),
        "forgery": forged / 255,
    }
    figure = Figure((8, 3 * originals.shape[1] / originals.shape[2] * 7 / len(originals) + 0.2))
    figure.subplots_adjust(left=0.12, right=0.995, bottom=0.01, top=0.99, hspace=0.06)
    for axes, (name, images) in zip(figure.subplots(3), rows.items(), strict=True):
        gaps = np.pad(
            images, ((0, 0), (0, 0), (0, max(1, images.shape[2] // 16)), (0, 0)), constant_values=1
        )
        strip = np.concatenate(gaps, 1)
        axes.imshow(np.broadcast_to(strip, (*strip.shape[:2], 3)), interpolation="nearest")
        axes.set_axis_off()
        axes.text(-0.01, 0.5, name, transform=axes.transAxes, ha="right", va="center")
    return figure


def _tsne(embedding: dict[str, np.ndarray]) -> Figure:
    figure, (axes,) = canvas(4.6, 3.8, left=0.2)
    for (name, points), colour in zip(embedding.items(), (_MEMBER, _HONEST, _FORGED), strict=True):
        axes.scatter(points[:, 0], points[:, 1], 6, colour, alpha=0.6, label=name, linewidths=0)
    axes.set(xticks=[], yticks=[], title="Penultimate features")
    axes.legend()
    return figure


def _classes(rows: list[dict[str, Any]], attack: str) -> Figure:
    rows = sorted(rows, key=lambda row: row["auc"])[-_CLASSES_SHOWN:]
    figure, (axes,) = canvas(4.6, max(3.8, 1 + 0.18 * len(rows)), left=1.3)
    axes.hlines(range(len(rows)), *zip(*(row["auc_ci"] for row in rows), strict=True), color="0.7")
    axes.plot([row["auc"] for row in rows], range(len(rows)), "o", color=_MEMBER)
    axes.axvline(0.5, color="0.3", linestyle=":")
    axes.set_yticks(range(len(rows)), [row["class"][:18] for row in rows])
    axes.set(xlabel=f"AUC of {title(attack)}", title="Leakage by class")
    return figure


def _figures(findings: Findings) -> Iterator[tuple[str, Figure]]:
    results = findings.results
    if not findings.trials:
        return
    clean, best = findings.trials[0], results["best_attack"]
    own = [name for name in ("robust",) if name in clean.members]
    yield "roc", _roc(clean, [*results["attacks"], *own])
    if results["by_class"]:
        yield "classes", _classes(results["by_class"], best)
    if "featured" not in results:
        return
    trial = findings.trial(**results["featured"])
    yield "worst_case", _worst_case(findings, trial.epsilon)
    yield "tnr_tpr", _tnr_tpr(trial, list(dict.fromkeys([results["attacks"][0], best])), own)
    yield "gradient_norms", _gradient_norms(findings, trial)
    points: dict[str, dict[str, float]] = {}
    for row in results["variants"]:
        if (
            row["against"].startswith("adaptive@")
            and row["epsilon"] == trial.epsilon
            and "loss" in results["attacks"]
        ):
            points.setdefault(row["against"].partition("@")[2], {})[row["score"]] = row["auc"]
    if len(points) > 2:
        yield "trade_off", _trade_off(points)
    if "collapse" in results:
        yield "collapse", _collapse(results["collapse"])
    if findings.examples:
        yield "examples", _examples(*findings.examples)
    if findings.embedding:
        yield "tsne", _tsne(findings.embedding)


def draw(findings: Findings, formats: Sequence[str]) -> dict[str, bytes]:
    """The files, by name."""
    with mpl.rc_context(STYLE):
        return {
            f"{name}.{suffix}": encode(figure, suffix)
            for name, figure in _figures(findings)
            for suffix in formats
        }
