"""The rows of the report's tables."""

from typing import NamedTuple

import numpy as np

from amm_jax.report.findings import Findings
from amm_jax.results import HONEST, Results, Row, WorstCase

_AT_RISK = 15


def attack_rows(results: Results) -> list[Row]:
    """On honest queries: the headline attack, and then the others from the strongest down."""
    rows = [r for r in results.metrics if r.against == HONEST and r.score in results.attacks]
    return sorted(rows, key=lambda row: (row.score != results.leakage.score, -row.auc))


def worst_cases(results: Results) -> dict[str, WorstCase]:
    """By score, at the featured pixel budget. Empty if no forger ran."""
    epsilon = results.featured.epsilon if results.featured else None
    return {row.score: row for row in results.worst_case if row.epsilon == epsilon}


class Standing(NamedTuple):
    """How one score does on honest queries and under forgery. TPRs are at 1% FPR."""

    honest: Row
    featured: Row
    worst: WorstCase

    @property
    def honest_tpr(self) -> float | None:
        return self.honest.tpr_at_fpr.get("0.01")


class Trade(NamedTuple):
    """A defence, beside the attack that an auditor would use without it."""

    defended: Standing
    plain: Standing

    @property
    def gain(self) -> float:
        return self.defended.worst.auc - self.plain.worst.auc

    @property
    def cost(self) -> float | None:
        """The honest TPR that is lost."""
        if self.defended.honest_tpr is None or self.plain.honest_tpr is None:
            return None
        return self.plain.honest_tpr - self.defended.honest_tpr


def trades(results: Results) -> list[Trade]:
    """From the best worst case down. One that hardens no single attack replaces the headline."""
    if (featured := results.featured) is None:
        return []
    standings = {
        name: Standing(
            results.row(name), results.row(name, featured.against, featured.epsilon), worst
        )
        for name, worst in worst_cases(results).items()
    }
    hardens = {form: attack for attack, form in results.hardened.items()}
    found = [
        Trade(standing, standings[hardens.get(name, results.leakage.score)])
        for name, standing in standings.items()
        if name not in results.attacks
    ]
    return sorted(found, key=lambda trade: -trade.defended.worst.auc)


class Grid(NamedTuple):
    """Every score against every forger, at one pixel budget."""

    epsilon: float
    cells: dict[str, dict[str, Row]]  # by score, and then by forger
    worst: list[WorstCase]
    against: list[str]


def grids(results: Results) -> list[Grid]:
    found = []
    for epsilon in sorted({row.epsilon for row in results.metrics} - {0}, reverse=True):
        rows = [row for row in results.metrics if row.epsilon in (0, epsilon)]
        cells: dict[str, dict[str, Row]] = {}
        for row in rows:
            cells.setdefault(row.score, {})[row.against] = row
        worst = [row for row in results.worst_case if row.epsilon == epsilon]
        worst.sort(key=lambda row: -row.auc)
        found.append(Grid(epsilon, cells, worst, list(dict.fromkeys(r.against for r in rows))))
    return found


class AtRisk(NamedTuple):
    line: int  # of records.csv
    id: str
    label: str
    score: float
    rivals: int  # non-members that score as high


def at_risk(findings: Findings) -> list[AtRisk]:
    records = findings.records
    scores = records.scores[findings.results.leakage.score]
    is_member = np.ones(len(scores), bool) if records.is_member is None else records.is_member
    rows = np.flatnonzero(is_member)
    return [
        AtRisk(
            line=row + 2,
            id=records.ids[row],
            label="" if records.labels is None else records.labels[row],
            score=scores[row],
            rivals=int((scores[~is_member] >= scores[row]).sum()),
        )
        for row in rows[np.argsort(-scores[rows], kind="stable")[:_AT_RISK]]
    ]
