"""The paper's diagnostics, for the one forgery that a report looks at closely."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import log_expit

from amm_jax import metrics
from amm_jax.forgery import theorem
from amm_jax.forgery.catalogue import MFA
from amm_jax.report.findings import Pictures, Trial
from amm_jax.results import Collapse, Featured, MatchedConfidence, TheoremRow
from amm_jax.scores import detectors
from amm_jax.stages.evaluate import MIN_GROUP
from amm_jax.stages.forge import Attempt, Forged, Forging
from amm_jax.stages.measure import ask
from amm_jax.stages.queries import Queries, Sample

_TRACED, _SHOWN, _EMBEDDED = 64, 8, 400
_STEP_SHARES = np.array([1 / 256, 1 / 64, 1 / 16, 1 / 4, 1], np.float32)


class Diagnosis(NamedTuple):
    featured: Featured | None = None
    matched_confidence: list[MatchedConfidence] | None = None
    collapse: Collapse | None = None
    theorem_1: list[TheoremRow] | None = None


def matched_confidence(trial: Trial, bins: int = 6) -> list[MatchedConfidence]:
    """Gradient norms of members and forgeries whose margins fall in the same range.

    The norm has a factor of sigmoid(-margin), and within a range the forgeries' margins are still
    the higher ones. So each norm gets the factor of the range's median margin in place of its own.
    """
    if trial.member_margins is None or trial.margins is None or "mfd" not in trial.members:
        return []
    margins = np.concatenate([trial.member_margins, trial.margins])
    slopes = np.concatenate([trial.members["mfd"], trial.negatives["mfd"]]) - log_expit(-margins)
    is_member = np.arange(len(margins)) < len(trial.member_margins)
    edges = np.quantile(margins, np.linspace(0, 1, bins + 1))
    places = np.digitize(margins, edges[1:-1])
    rows = []
    for i in range(bins):
        members, forged = (slopes[(places == i) & side] for side in (is_member, ~is_member))
        if min(len(members), len(forged)) >= MIN_GROUP:
            factor = log_expit(-np.median(margins[places == i]))
            row = MatchedConfidence(
                margins=(edges[i], edges[i + 1]),
                member_log_norm=np.median(members) + factor,
                forged_log_norm=np.median(forged) + factor,
                auc=metrics.auc(members, forged),
            )
            rows.append(row)
    return rows


def _theorem(forging: Forging, queries: Queries, epsilon: float) -> list[TheoremRow]:
    sizes = np.float32(epsilon) * _STEP_SHARES
    program = theorem.one_step(forging.config.defence.norm)
    shared = (forging.models.target, sizes)
    changes = forging.runner.map(program, shared, (queries.images, queries.labels))["change"]
    return [
        TheoremRow(
            step=size, share_lowered=(change < 0).mean(), median_log_change=np.median(change)
        )
        for size, change in zip(sizes, changes.T, strict=True)
    ]


def _embed(forging: Forging, groups: dict[str, Queries]) -> dict[str, Float[np.ndarray, "_ 2"]]:
    from sklearn.manifold import TSNE

    parts = [
        ask(forging.runner, detectors.FEATURES, forging.models.target, queries.first(_EMBEDDED))
        for queries in groups.values()
    ]
    points = np.concatenate([part["features"] for part in parts])
    flat = TSNE(perplexity=min(30, len(points) / 4), random_state=0).fit_transform(points)
    ends = np.cumsum([len(part["features"]) for part in parts[:-1]])
    return dict(zip(groups, np.split(flat, ends), strict=True))


def diagnose(
    forging: Forging,
    sample: Sample,
    forgeries: Sequence[Forged],
    trials: Sequence[Trial],
    public: bool,
) -> tuple[Diagnosis, Pictures]:
    """Of MFA if it ran, at the largest epsilon."""
    if not forgeries:
        return Diagnosis(), Pictures()
    settings = forging.config.report
    forged = max(forgeries, key=lambda f: (f.condition.forger == MFA.name, f.condition.epsilon))
    condition = forged.condition
    originals = sample.side(condition.side).first(len(forged.queries))
    trial = next(trial for trial in trials if trial.condition == condition)
    featured = Featured(against=condition.label, epsilon=condition.epsilon)
    diagnosis = Diagnosis(featured, matched_confidence(trial))
    pictures = Pictures()
    if condition.forger == MFA.name:
        traced = originals.first(min(_TRACED, 8 * forging.runner.batch_size))
        collapse = forging.trace(Attempt(MFA, condition.epsilon, traced))
        diagnosis = diagnosis._replace(collapse=collapse)
    if public if settings.images is None else settings.images:
        pictures = Pictures(originals.images[:_SHOWN], forged.queries.images[:_SHOWN])
    if settings.geometry and forging.members is not None:
        diagnosis = diagnosis._replace(theorem_1=_theorem(forging, originals, condition.epsilon))
        sides = {"members": sample.side("members"), "non-members": sample.side("non_members")}
        pictures = pictures._replace(embedding=_embed(forging, sides | {"forged": forged.queries}))
    return diagnosis, pictures
