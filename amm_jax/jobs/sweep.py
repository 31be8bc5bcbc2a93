"""A grid of audits that share their models, gathered into one table."""

from collections.abc import Mapping, Sequence
from typing import Any

from amm_jax.config import reading
from amm_jax.config.sweep import Show, Sweep
from amm_jax.errors import InputError
from amm_jax.jobs.audit import audit
from amm_jax.progress import Progress
from amm_jax.report import sweep_figures, sweep_tables
from amm_jax.report.sweep_tables import Cell
from amm_jax.report.text_files import to_csv, to_json
from amm_jax.runtime.folder import AUDIT_FILES, SWEEP_FILES, Location, RunFolder
from amm_jax.runtime.job import begin, can_go_on_after, claimed
from amm_jax.stages.user_code import UserCode


def _publish(folder: RunFolder, cells: list[Cell], axes: list[str], show: Show) -> None:
    rows = [row for cell in cells for row in cell.tidy()]
    columns = {key: [row[key] for row in rows] for key in (rows[0] if rows else ())}
    folder.write("sweep.csv", to_csv(columns))
    table = sweep_tables.table(cells, axes, show)
    folder.write("tables.md", sweep_tables.markdown(table))
    folder.write("tables.tex", sweep_tables.latex(table))
    for name, content in sweep_figures.draw(cells, axes, show).items():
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
    plan = Sweep.read(sweep, reading.parse_overrides(overrides))
    points = plan.points()
    configs, failed = {}, {}
    for name, point in points.items():
        try:
            configs[name] = plan.cell(point)
        except InputError as error:
            failed[name] = str(error)
    if not configs:
        raise InputError(next(iter(failed.values())))

    log = Progress(progress)
    begin(log)
    cells = []
    with claimed(out, SWEEP_FILES) as folder:
        for i, (name, (config, changes)) in enumerate(configs.items(), 1):
            log.say(f"Cell {i} of {len(configs)}: {name}")
            try:
                with claimed(folder.path / "cells" / name, AUDIT_FILES, levels_up=2) as own:
                    results = audit(config, UserCode(), own, log)
                cells.append(Cell(name, points[name], changes, max(config.forge.epsilon), results))
            except Exception as error:  # whatever one cell does, the others must run
                if not can_go_on_after(error):
                    raise
                failed[name] = str(error) or type(error).__name__
                log.say(f"The cell {name} failed: {failed[name]}")
        axes = [axis for axis in plan.grid if axis not in ("seed", "forge.epsilon")]
        _publish(folder, cells, axes, plan.file.show)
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
