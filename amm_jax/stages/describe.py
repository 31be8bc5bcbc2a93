"""Gathers what a job found into `Results`."""

import datetime
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

import amm_jax
from amm_jax.config import Config
from amm_jax.data.dataset import Dataset
from amm_jax.models import precision
from amm_jax.report.findings import Records, Trial
from amm_jax.results import Calibration, Flagged, Mfd, Mitigations, Results, Setting
from amm_jax.runtime.folder import FORMAT
from amm_jax.runtime.job import hardware
from amm_jax.scores import attacks, detectors
from amm_jax.scores.combined import COMBINED
from amm_jax.scores.score import Fitted, Score
from amm_jax.stages import evaluate, verdict
from amm_jax.stages.load import Inputs
from amm_jax.stages.plan import Plan
from amm_jax.stages.queries import Sample
from amm_jax.stages.train import Ensemble


def short_name(source: str) -> str:
    """Reports get passed around, so they name a file and not the folders above it."""
    return (
        PurePath(source.partition("{class}")[0].rstrip("*/\\"))
        .name.encode(errors="backslashreplace")
        .decode()
    )


def today() -> str:
    return datetime.datetime.now(datetime.UTC).date().isoformat()


def records_of(data: Dataset, sample: Sample, honest: Trial) -> Records:
    rows = sample.records.rows[sample.order]
    scores = {
        name: np.concatenate([values, honest.negatives[name]])
        for name, values in honest.members.items()
    }
    is_member = np.arange(len(rows)) < len(sample.members)
    return Records(data.ids[rows], np.array(data.classes)[data.labels[rows]], is_member, scores)


def setting(
    config: Config,
    inputs: Inputs,
    plan: Plan,
    models: Ensemble,
    sample: Sample,
    mitigations: Mitigations | None,
) -> Setting:
    return Setting(
        data=short_name(config.data.source or config.data.members or ""),
        input_shape=list(inputs.data.input_shape),
        classes=len(inputs.data.classes),
        model=short_name(inputs.model_name or "your model"),
        title=config.report.title,
        digest=models.target.content or models.target.digest,
        date=today(),
        given_target=inputs.target is not None,
        mitigations=mitigations,
        members=len(inputs.split.members),
        population=len(sample.population),
        scored=(len(sample.members), len(sample.non_members)),
        forged=min(config.forge.records, len(sample.non_members)) if plan.forgers else 0,
        shadows=inputs.shadows,
        references={made.kind: len(made.trained_on) for made in models.references},
        reference_steps=sum(made.steps for made in models.references),
        steps=config.forge.steps,
        norm=config.forge.norm,
        precision=precision.summary(
            config.run.precision, models.target.load(), inputs.making, bool(plan.forgers)
        ),
        seed=config.seed,
        hardware=hardware(),
    )


def _hardened(scores: Sequence[Score]) -> dict[str, str]:
    names = [score.name for score in scores]
    forms = {name: detectors.HARDENED + name for name in names}
    return {name: form for name, form in forms.items() if form in names}


def calibration(
    scores: Sequence[Score],
    fitted: Fitted,
    on_shadows: bool,
    trials: Sequence[Trial] = (),
    false_alarms: float = 0.0,
) -> Calibration:
    mfd = None
    if (threshold := fitted.get("mfd")) is not None:
        sets = [("members", 0.0, trials[0].members)]
        sets += [(t.condition.label, t.condition.epsilon, t.negatives) for t in trials]
        flagged = [
            Flagged(set=name, epsilon=epsilon, share=(values["mfd"] <= threshold).mean())
            for name, epsilon, values in sets
        ]
        mfd = Mfd(threshold=np.exp(threshold), false_alarms=false_alarms, flagged=flagged)
    return Calibration(
        on_shadows=on_shadows,
        rmia_a=fitted.get("rmia", attacks.Parameters()).a,
        lam={name: fitted[form].lam for name, form in _hardened(scores).items()},
        mfd=mfd,
    )


def results(
    scores: Sequence[Score],
    records: Records,
    trials: Sequence[Trial],
    doubts: verdict.Doubts,
    fail_above: float | None = None,
    **parts: Any,
) -> Results:
    """`parts` are the fields that differ between the jobs. One that is None is left out."""
    titles = {score.name: score.title for score in scores}
    attack_titles = {score.name: score.title for score in scores if score.role == "attack"}
    tables = evaluate.tabulate(trials, scores)
    honest = [row for row in tables.metrics if row.epsilon == 0 and row.score in attack_titles]
    best = max(honest, key=lambda row: row.auc).score if honest else None
    if best:
        parts |= {"best_attack": best, "by_class": evaluate.by_class(records, COMBINED)}
    leakage = verdict.judge(records, attack_titles, COMBINED, doubts)
    if fail_above is not None:
        parts |= {"gate": verdict.gate(leakage, fail_above)}
    return Results(
        format=FORMAT,
        version=amm_jax.__version__,
        leakage=leakage,
        attacks=list(attack_titles),
        detectors=[score.name for score in scores if score.role == "detector"],
        titles=titles,
        hardened=_hardened(scores),
        metrics=tables.metrics,
        variants=tables.variants,
        worst_case=tables.worst_case,
        **{name: part for name, part in parts.items() if part is not None},
    )
