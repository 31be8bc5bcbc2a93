"""A grid of audits that share their models, gathered into one table."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import pydantic

from amm_jax.config import Config, reading
from amm_jax.config.section import Section
from amm_jax.digest import digest
from amm_jax.errors import InputError
from amm_jax.jobs.audit import audit
from amm_jax.progress import Progress
from amm_jax.report import sweep_tables
from amm_jax.report.sweep_tables import Cell
from amm_jax.report.text_files import to_csv, to_json
from amm_jax.runtime.folder import AUDIT_FILES, SWEEP_FILES, Location, RunFolder
from amm_jax.runtime.job import begin, can_go_on_after, claimed
from amm_jax.stages.user_code import UserCode

MAX_CELLS = 10_000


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


def _points(grid: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Each cell's settings, by the name of its folder."""
    for axis, values in grid.items():
        if not isinstance(values, list) or not 0 < len(set(map(str, values))) == len(values):
            raise InputError(
                f"grid.{axis} must list distinct values. A single one goes under [set]."
            )
    if math.prod(map(len, grid.values())) > MAX_CELLS:
        raise InputError(f"The grid has more than the limit of {MAX_CELLS:,} cells.")
    points = {}
    for values in itertools.product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        text = " ".join(f"{axis.split('.')[-1]}={value}" for axis, value in point.items())
        words = re.sub(r"[^\w.=]+", "_", text)
        points[f"{words[:80] or 'all'}-{digest(str(point))[:6]}"] = point
    return points


def _publish(folder: RunFolder, cells: list[Cell], axes: list[str], show: Show) -> None:
    rows = [row for cell in cells for row in cell.tidy()]
    columns = {key: [row[key] for row in rows] for key in (rows[0] if rows else ())}
    folder.write("sweep.csv", to_csv(columns))
    tables = list(sweep_tables.tables(cells, axes, show.metric, show.scores))
    folder.write("tables.md", sweep_tables.markdown(tables))
    folder.write("tables.tex", sweep_tables.latex(tables))
    for name, content in sweep_tables.plots(cells, axes, show.metric, show.scores).items():
        folder.write(f"figures/{name}", content)


def run_sweep(
    sweep: Location,
    out: Location,
    overrides: Sequence[str] | Mapping[str, Any] = (),
    *,
    progress: bool = True,
) -> dict[str, Any]:
    """Returns the tidy `rows`, and by cell the `warnings` and the errors of those that `failed`.

    An override fixes an axis.
    """
    plan, home = _read(sweep)
    fixed = reading.parse_overrides(overrides)
    grid = {axis: v for axis, v in reading.flatten(plan.grid).items() if axis not in fixed}
    points = _points(grid)
    configs, failed = {}, {}
    for name, point in points.items():
        try:
            configs[name] = _cell_config(plan, home, point, fixed)
        except InputError as error:
            failed[name] = str(error)
    if not configs:
        raise InputError(next(iter(failed.values())))

    log = Progress(progress)
    begin(log)
    cells = []
    with claimed(out, SWEEP_FILES) as folder:
        for i, (name, config) in enumerate(configs.items(), 1):
            log.say(f"Cell {i} of {len(configs)}: {name}")
            try:
                with claimed(folder.path / "cells" / name, AUDIT_FILES, levels_up=2) as own:
                    results = audit(config, UserCode(), own, log)
                cells.append(Cell(name, points[name], max(config.forge.epsilon), results))
            except Exception as error:  # whatever one cell does, the others must run
                if not can_go_on_after(error):
                    raise
                failed[name] = str(error) or type(error).__name__
                log.say(f"The cell {name} failed: {failed[name]}")
        axes = [axis for axis in grid if axis not in ("seed", "forge.epsilon")]
        _publish(folder, cells, axes, plan.show)
        folder.write("failed.json", to_json(failed))
    return {
        "rows": [row for cell in cells for row in cell.tidy()],
        "warnings": {cell.name: cell.warnings for cell in cells if cell.warnings},
        "failed": failed,
        "failed_gate": {
            cell.name: gate.reason
            for cell in cells
            if (gate := cell.results.gate) and not gate.passed
        },
    }
