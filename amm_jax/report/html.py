"""The report: one HTML file that needs no other, with all of the user's text escaped."""

import base64
from typing import NamedTuple

import jinja2
import numpy as np

from amm_jax.report import figures
from amm_jax.report.answers import answers
from amm_jax.report.findings import Findings
from amm_jax.results import Results, Row, WorstCase

_AT_RISK = 15
_MIX = {"mix:mfa": "honest and forged non-members, half each; it flatters a defence"}


class _Grid(NamedTuple):
    epsilon: float
    cells: dict[str, dict[str, Row]]  # by score, and then by forger
    worst: list[WorstCase]
    against: list[str]


class _AtRisk(NamedTuple):
    line: int  # of records.csv
    id: str
    label: str
    score: float
    rivals: int  # non-members that score as high


def _shade(auc: float) -> str:
    """Blue above chance and orange under it."""
    return f"rgba({'0,114,178' if auc > 0.5 else '213,94,0'},{min(abs(auc - 0.5) * 1.3, 0.55):.2f})"


def _grids(results: Results) -> list[_Grid]:
    grids = []
    for epsilon in sorted({row.epsilon for row in results.metrics} - {0}, reverse=True):
        cells: dict[str, dict[str, Row]] = {}
        for row in results.metrics:
            if row.epsilon in (0, epsilon):
                cells.setdefault(row.score, {})[row.against] = row
        worst = sorted(
            (r for r in results.worst_case if r.epsilon == epsilon), key=lambda r: -r.auc
        )
        grids.append(_Grid(epsilon, cells, worst, list(next(iter(cells.values())))))
    return grids


def _at_risk(findings: Findings) -> list[_AtRisk]:
    records = findings.records
    scores = records.scores[findings.results.leakage.score]
    is_member = np.ones(len(scores), bool) if records.is_member is None else records.is_member
    rows = np.flatnonzero(is_member)
    return [
        _AtRisk(
            line=row + 2,
            id=records.ids[row],
            label="" if records.labels is None else records.labels[row],
            score=scores[row],
            rivals=int((scores[~is_member] >= scores[row]).sum()),
        )
        for row in rows[np.argsort(-scores[rows], kind="stable")[:_AT_RISK]]
    ]


def _template(name: str, results: Results) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("amm_jax.report", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "named": results.title,
        "levels": results.budget,
        "shade": _shade,
        "fixed": lambda value: "n/a" if value is None else f"{value:.3f}",
        "percent": lambda value: "n/a" if value is None else f"{value:.1%}",
    }
    return environment.get_template(name, globals={"r": results, "answers": answers(results)})


def summary(results: Results) -> str:
    """A fragment for a notebook."""
    return _template("summary.html.j2", results).render()


def render(findings: Findings, files: dict[str, bytes], show_ids: bool) -> str:
    results = findings.results
    pictures = {
        name.removesuffix(".png"): base64.b64encode(data).decode()
        for name, data in files.items()
        if name.endswith(".png")
    }
    return _template("report.html.j2", results).render(
        grids=_grids(results),
        at_risk=_at_risk(findings),
        show_ids=show_ids,
        pictures=pictures,
        captions={name: drawing.caption for name, drawing in figures.FIGURES.items()},
        forgers=results.forgers | _MIX,
    )
