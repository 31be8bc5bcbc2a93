"""Answers to scores, and scores to the rows of results.json. Only here do they meet the truth."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from amm_jax import measurements, metrics
from amm_jax.attacks.stacking import cross_fitted
from amm_jax.measurements import Measured
from amm_jax.report.findings import Records, Scores, Trial
from amm_jax.results import ClassRow, Condition, Row, WorstCase
from amm_jax.scores.attacks import QUERIES
from amm_jax.scores.score import Examples, Score
from amm_jax.stages.forge import Forged
from amm_jax.stages.queries import Sample

# The paper's detection AUC counts margins above this percentile of the non-members'.
_CONFIDENT = 90
MIN_GROUP = 10


class Tables(NamedTuple):
    metrics: list[Row]  # a forger's row is that of its best variant
    variants: list[Row]
    worst_case: list[WorstCase]


def apply(
    scores: Sequence[Score],
    examples: Examples,
    records: Measured,
    is_member: Bool[np.ndarray, " honest"] | None,
    sources: Int[np.ndarray, " n"],
) -> Scores:
    """`records` start with the honest ones, and `sources` gives the one that each was made from."""
    values: Scores = {}
    for score in scores:
        found = np.asarray(score.apply(examples.fitted[score.name], records, examples.population))
        if score.stacks is not None:
            earlier = [values[name] for name in score.stacks if name in values]
            found = cross_fitted(np.column_stack([found, *earlier]), is_member, sources)
        values[score.name] = found
    return values


def trials(
    scores: Sequence[Score], examples: Examples, sample: Sample, forgeries: Sequence[Forged]
) -> list[Trial]:
    """The honest one, and one for each forgery."""
    # All the sets are scored as one, so that each score compiles once.
    sets = [examples.records, *(forged.measured for forged in forgeries)]
    joined = measurements.concatenate(sets)
    rows = np.concatenate([sample.records.rows, *(forged.queries.rows for forged in forgeries)])
    sources = np.searchsorted(sample.records.rows, rows)
    values = apply(scores, examples, joined, sample.is_member, sources)
    margins = joined.target[QUERIES]["margins"][:, 0]
    places = np.split(np.arange(joined.size), np.cumsum([one.size for one in sets[:-1]]))

    def at(rows: np.ndarray, *roles: str) -> Scores:
        return {s.name: values[s.name][rows] for s in scores if not roles or s.role in roles}

    members = at(sample.members)

    def trial(condition: Condition, rows: np.ndarray) -> Trial:
        if condition.side == "non_members":
            return Trial(condition, members, at(rows), margins[sample.members], margins[rows])
        # Altered members are still members, but a detector must tell them from genuine ones.
        positives = members | at(rows, "attack", "defence")
        return Trial(condition, positives, at(sample.non_members) | at(rows, "detector"))

    conditions = (forged.condition for forged in forgeries)
    return [trial(Condition(), sample.non_members), *map(trial, conditions, places[1:])]


def mixed(honest: Trial, forged: Trial) -> Trial:
    """Half and half. The first non-members are the forged ones, so the last are the honest half."""
    assert honest.margins is not None and forged.margins is not None
    count = len(forged.margins)
    negatives = {
        name: np.concatenate([values, honest.negatives[name][-count:]])
        for name, values in forged.negatives.items()
    }
    records = np.arange(len(honest.margins))
    sources = np.concatenate([records[:count], records[-count:]])
    return Trial(forged.condition._replace(mixed=True), forged.members, negatives, sources=sources)


def _row(trial: Trial, score: Score, confident: float) -> Row:
    positives = trial.members[score.name]
    negatives = trial.negatives[score.name]
    figures = metrics.summarise(positives, negatives, trial.sources)._asdict()
    if score.role == "detector" and trial.member_margins is not None and trial.margins is not None:
        sides = positives[trial.member_margins > confident], negatives[trial.margins > confident]
        enough = min(map(len, sides)) >= MIN_GROUP
        figures["auc_confident"] = metrics.auc(*sides) if enough else None
    condition = trial.condition
    return Row(score=score.name, against=condition.label, epsilon=condition.epsilon, **figures)


def _worst_cases(rows: Sequence[Row], scores: Sequence[Score]) -> list[WorstCase]:
    worst = []
    for epsilon in sorted({row.epsilon for row in rows} - {0}) or [0.0]:
        rivals = [row for row in rows if row.epsilon in (0, epsilon) and not row.condition.mixed]
        for name in (score.name for score in scores if score.role != "detector"):
            low = min((row for row in rivals if row.score == name), key=lambda row: row.auc)
            figures = low.model_dump(include={"score", "against", "auc", "auc_ci"})
            worst.append(WorstCase(epsilon=epsilon, **figures))
    return worst


def tabulate(all_trials: Sequence[Trial], scores: Sequence[Score]) -> Tables:
    if not all_trials:
        return Tables([], [], [])
    honest_margins = all_trials[0].margins
    confident = 0.0 if honest_margins is None else float(np.percentile(honest_margins, _CONFIDENT))
    chosen: dict[tuple[str, float, str], Row] = {}
    variants = []
    for trial in all_trials:
        condition = trial.condition
        for score in scores:
            row = _row(trial, score, confident)
            if condition.variant:
                variants.append(row)
                named = {"against": condition.name, "variant": condition.variant}
                row = row.model_copy(update=named)
            key = (condition.name, condition.epsilon, score.name)
            if key not in chosen or row.auc < chosen[key].auc:
                chosen[key] = row
    rows = list(chosen.values())
    return Tables(rows, variants, _worst_cases(rows, scores))


def by_class(records: Records, score: str) -> list[ClassRow]:
    if records.labels is None or records.is_member is None:
        return []
    rows = []
    for label in np.unique(records.labels):
        here = records.labels == label
        values = records.scores[score][here]
        sides = values[records.is_member[here]], values[~records.is_member[here]]
        if min(map(len, sides)) >= 2:
            interval = metrics.auc_interval(*sides)
            rows.append(ClassRow(name=str(label), auc=metrics.auc(*sides), auc_ci=interval))
    return rows
