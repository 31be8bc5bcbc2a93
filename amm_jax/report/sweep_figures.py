"""A sweep's figures: accuracy against leakage, and each score along an axis."""

from collections.abc import Sequence

import matplotlib as mpl
from matplotlib.figure import Figure

from amm_jax.config.sweep import Metric, Show
from amm_jax.report import figures
from amm_jax.report.sweep_tables import (
    METRICS,
    Cell,
    Entry,
    columns_of,
    entries,
    grouped,
    over_seeds,
)

_CHANCE: dict[Metric, float] = {"auc": 0.5, "tpr_at_fpr_0.01": 0.01}
_MARKERS = "osD^vPX"
_MOST_NAMED = 36  # settings in a legend


def _along(
    shown: Sequence[Entry], axis: str | None, others: Sequence[str], metric: Metric
) -> Figure:
    """A panel for each setting of the other axes, and a line for each forger."""

    def place(entry: Entry) -> str:
        return str(entry.cell.point[axis]) if axis else entry.cell.results.budget(entry.budget)

    panels = grouped(shown, lambda entry: entry.cell.place(others))
    figure, all_axes = figures.canvas(0.8 + 4 * len(panels), 3.6, len(panels))
    for axes, (caption, panel) in zip(all_axes, panels.items(), strict=True):
        ordered = panel if axis else sorted(panel, key=lambda entry: entry.budget)
        places = list(grouped(ordered, place))
        for against, line in grouped(ordered, lambda entry: entry.row.against).items():
            points = {
                places.index(x): found
                for x, at in grouped(line, place).items()
                if (found := over_seeds(columns_of(entry.row)[metric] for entry in at))
            }
            means = [mean for mean, _ in points.values()]
            spreads = [spread or 0.0 for _, spread in points.values()]
            axes.errorbar(list(points), means, spreads, marker="o", markersize=3, label=against)
        axes.set_xticks(range(len(places)), places)
        title = panel[0].cell.results.title(panel[0].row.score)
        axes.set(xlabel=axis or "pixel budget", ylabel=f"{METRICS[metric]} of {title}")
        axes.set_title(caption)
    all_axes[0].legend()
    return figure


def _trade_off(settings: dict[str, list[Cell]]) -> Figure:
    """The headline attack on honest records. A bar is the standard deviation over the seeds."""
    figure, panels = figures.canvas(7.2, 3.4, len(_CHANCE))
    for axes, (metric, chance) in zip(panels, _CHANCE.items(), strict=True):
        axes.axvline(chance, color="0.5", linestyle=":", linewidth=1, label="chance")
        for i, (name, cells) in enumerate(settings.items()):
            marker = _MARKERS[i % len(_MARKERS)]
            rows = (cell.results.row(cell.results.leakage.score) for cell in cells)
            x = over_seeds(columns_of(row)[metric] for row in rows)
            y = over_seeds(cell.of_target["test_accuracy"] for cell in cells)
            if x and y:
                axes.errorbar(
                    x[0], y[0], y[1], x[1], marker, color=f"C{i}", elinewidth=1, label=name
                )
        axes.set_xlabel(f"leakage: {METRICS[metric]}")
    panels[0].set_ylabel("test accuracy")
    if len(settings) <= _MOST_NAMED:
        handles = panels[0].get_legend_handles_labels()
        figure.legend(*handles, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def draw(cells: Sequence[Cell], axes: Sequence[str], show: Show) -> dict[str, bytes]:
    """A score is drawn over the pixel budget, or where there is one over the grid's last axis."""
    shown = entries(cells, show.scores)
    along = axes[-1] if axes and len({entry.budget for entry in shown}) < 2 else None
    others = [axis for axis in axes if axis != along]
    with mpl.rc_context(figures.STYLE):
        files = {
            f"{score}.pdf": figures.encode(_along(group, along, others, show.metric[0]), "pdf")
            for score, group in grouped(shown, lambda entry: entry.row.score).items()
        }
        if cells and axes:
            figure = _trade_off(grouped(cells, lambda cell: cell.place(axes)))
            with mpl.rc_context({"savefig.bbox": "tight"}):  # the legend lies outside
                files |= {
                    f"trade-off.{kind}": figures.encode(figure, kind) for kind in ("png", "pdf")
                }
    return files
