"""A grid of audits that share their models, gathered into one table."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import pydantic

from amm_jax.config import Config, reading
from amm_jax.config.schema import Section
from amm_jax.digest import digest
from amm_jax.errors import InputError
from amm_jax.pipeline import outputs
from amm_jax.pipeline.audit import audit_cell, claimed
from amm_jax.progress import Progress
from amm_jax.report import sweep_tables
from amm_jax.runtime import devices
from amm_jax.runtime.folder import Location, RunFolder

MAX_CELLS = 10_000
_METRICS = ("auc", "error_area", "eer", "positives", "negatives")


class Show(Section):
    metric: Literal["auc", "error_area", "eer"] = "auc"
    scores: list[str] | None = None


class Sweep(Section):
    base: str | None = None
    set: dict[str, Any] = {}
    grid: dict[str, Any] = {}
    show: Show = Show()


def _read(source: Location) -> tuple[Sweep, Path]:
    table, folder = reading.read_toml(source, reading.PRESETS / "sweeps")
    try:
        return Sweep.model_validate(table), folder
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise InputError(
            f"{source}: {where}: {problem['msg']}. A sweep has base, [set], [grid] and [show]; "
            "settings go under [set]."
        ) from None


def _cell_config(
    sweep: Sweep, folder: Path, point: dict[str, Any], overrides: reading.Table
) -> Config:
    table = {"base": sweep.base, **reading.flatten(sweep.set), **point}
    base = {"base": overrides["base"]} if "base" in overrides else {}
    flat = reading.settings(table | base, folder)
    return reading.validate(
        reading.merged(flat, {key: value for key, value in overrides.items() if key != "base"})
    )


def _rows(
    name: str, point: dict[str, Any], config: Config, results: dict[str, Any]
) -> list[dict[str, Any]]:
    shown = {
        axis: value if isinstance(value, str | int | float) else str(value)
        for axis, value in point.items()
    }
    return [
        {"cell": name, **shown, "seed": config.seed}
        | {key: row[key] for key in ("score", "against", "epsilon", *_METRICS)}
        | {"auc_low": row["auc_ci"][0], "auc_high": row["auc_ci"][1]}
        | {f"tpr_at_fpr_{rate}": value for rate, value in row["tpr_at_fpr"].items()}
        for row in (
            *results["metrics"],
            *(row for row in results["variants"] if row["against"].startswith("adaptive")),
        )
    ]


def _publish(folder: RunFolder, rows: list[dict[str, Any]], axes: list[str], show: Show) -> None:
    folder.write(
        "sweep.csv",
        outputs.to_csv({key: [row[key] for row in rows] for key in (rows[0] if rows else ())}),
    )
    shown = [row for row in rows if show.scores is None or row["score"] in show.scores]
    tables = list(sweep_tables.tables(shown, axes, show.metric))
    folder.write("tables.md", sweep_tables.markdown(tables))
    folder.write("tables.tex", sweep_tables.latex(tables))
    for name, content in sweep_tables.plots(shown, axes, show.metric).items():
        folder.write(f"figures/{name}", content)


def run_sweep(
    sweep: Location,
    out: Location,
    overrides: Sequence[str] | Mapping[str, Any] = (),
    *,
    progress: bool = True,
) -> dict[str, Any]:
    """Returns the tidy `rows`, and the `failed` cells' errors. An override fixes an axis."""
    plan, home = _read(sweep)
    fixed, log = reading.parse_overrides(overrides), Progress(progress)
    grid = {
        axis: values for axis, values in reading.flatten(plan.grid).items() if axis not in fixed
    }
    for axis, values in grid.items():
        if (
            not isinstance(values, list)
            or not values
            or len({str(value) for value in values}) < len(values)
        ):
            raise InputError(
                f"grid.{axis} must list distinct values. A single one goes under [set]."
            )
    if math.prod(map(len, grid.values())) > MAX_CELLS:
        raise InputError(f"The grid has more than the limit of {MAX_CELLS:,} cells.")

    cells, failed = {}, {}
    for point in (
        dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())
    ):
        words = re.sub(
            r"[^\w.=]+",
            "_",
            " ".join(f"{axis.split('.')[-1]}={value}" for axis, value in point.items()),
        )
        name = f"{words[:80] or 'all'}-{digest(str(point))[:6]}"
        try:
            cells[name] = point, _cell_config(plan, home, point, fixed)
        except InputError as error:
            failed[name] = str(error)
    if not cells:
        raise InputError(next(iter(failed.values())))

    devices.configure()
    rows: list[dict[str, Any]] = []
    with claimed(out) as folder:
        for i, (name, (point, config)) in enumerate(cells.items(), 1):
            log.say(f"Cell {i} of {len(cells)}: {name}")
            try:
                rows += _rows(
                    name,
                    point,
                    config,
                    audit_cell(config, folder.path / "cells" / name, log, levels_up=2),
                )
            except Exception as error:  # whatever one cell does, the others must run
                if devices.place()[1] > 1 and not isinstance(error, InputError):
                    raise  # the hosts may no longer be in step
                failed[name] = str(error) or type(error).__name__
                log.say(f"The cell {name} failed: {failed[name]}")
        if devices.is_leader():
            _publish(
                folder,
                rows,
                [axis for axis in grid if axis not in ("seed", "forge.epsilon")],
                plan.show,
            )
            folder.write("failed.json", outputs.to_json(failed))
    return {"rows": rows, "failed": failed}
