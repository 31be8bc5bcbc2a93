"""Gathers what an audit found, for results.json and the report."""

from typing import Any, NamedTuple

import numpy as np

from amm_jax.pipeline import checks, geometry, outputs, results
from amm_jax.pipeline.forging import Forge
from amm_jax.pipeline.lab import Queries
from amm_jax.pipeline.observing import Arena, Observation
from amm_jax.pipeline.plan import DETECTORS
from amm_jax.pipeline.scoring import Calibration
from amm_jax.pipeline.study import Study
from amm_jax.report.findings import Findings, Records, Trial
from amm_jax.runtime import devices

_TRACED, _SHOWN = 64, 8


class Evidence(NamedTuple):
    arena: Arena
    forge: Forge
    calibration: Calibration
    sides: tuple[Queries, Queries]
    honest: list[Observation]
    forgeries: dict[tuple[str, float], Queries]
    forged: list[Observation]
    trials: list[Trial]  # the honest one, one for each of `forgeries`, then the mixes


def roles(study: Study, members: Queries, non_members: Queries) -> dict[str, np.ndarray]:
    """The part that every record of the data plays."""
    role, split = np.full(len(study.data), "", object), study.split
    parts = {
        "member": split.members,
        "non-member": split.non_members,
        "population": split.population,
        "spare": split.spare,
        "repeat": split.repeats,
    }
    for name, rows in parts.items():
        role[rows] = name
    return {
        "id": study.data.ids,
        "role": role,
        "scored": np.isin(np.arange(len(role)), np.r_[members.rows, non_members.rows]),
    }


def _setting(study: Study, evidence: Evidence) -> dict[str, Any]:
    config, split = study.config, study.split
    return {
        "data": outputs.short_name(config.data.source or config.data.members or ""),
        "input_shape": list(study.data.input_shape),
        "classes": len(study.data.classes),
        "model": outputs.short_name(study.model_name or "")
        if study.extensions.architecture is None and study.model_name
        else "your model",
        "given_target": study.given is not None,
        "members": len(split.members),
        "population": len(split.population),
        "scored": [len(side) for side in evidence.sides],
        "forged": min(config.forge.records, len(evidence.sides[1])) if evidence.forgeries else 0,
        "shadows": study.plan.shadows,
        "steps": config.forge.steps,
        "precision": config.run.precision,
        "seed": config.seed,
        "hardware": devices.describe(),
    }


def _calibrated(study: Study, evidence: Evidence) -> dict[str, Any]:
    calibration, threshold = evidence.calibration, evidence.calibration.mfd_threshold
    found = {
        "on_shadows": study.plan.calibrates,
        "rmia_a": calibration.settings.a,
        "lambda": calibration.lam,
        "mfd": None,
    }
    if threshold is not None:
        sets = [
            ("members", 0.0, evidence.trials[0].members),
            *((t.against, t.epsilon, t.negatives) for t in evidence.trials),
        ]
        flagged = [
            {"set": name, "epsilon": epsilon, "share": float((scores["mfd"] <= threshold).mean())}
            for name, epsilon, scores in sets
        ]
        found["mfd"] = {
            "threshold": float(np.exp(threshold)),
            "false_alarms": study.config.defence.false_alarms,
            "flagged": flagged,
        }
    return found


def describe(study: Study, evidence: Evidence) -> Findings:
    config, data, clean = study.config, study.data, evidence.trials[0]
    rows = np.concatenate([side.rows for side in evidence.sides])
    scores = {
        name: np.concatenate([values, clean.negatives[name]])
        for name, values in clean.members.items()
    }
    records = Records(
        data.ids[rows],
        np.array(data.classes)[data.labels[rows]],
        np.arange(len(rows)) < len(evidence.sides[0]),
        scores,
    )
    models = checks.model_table(
        [s.name for s in (evidence.arena.target, *evidence.arena.shadows)], *evidence.honest
    )
    warnings, notes = checks.repeats(data, study.split)
    warnings += checks.model_warnings(models, len(data.classes))
    left_out = study.plan.left_out + [
        "mahalanobis and lid: need a population of 21 records or more."
    ] * ("lid" not in scores)
    if data.is_member is not None:
        warnings += checks.blind_warnings(data, study.split)
        notes += [
            f"{len(study.split.population)} of the non-members serve as the population and are "
            "not scored."
        ] * bool(len(study.split.population))
    detectors = [name for name in (*DETECTORS, *study.extensions.detectors) if name in scores]
    found = outputs.summary(records, evidence.trials, list(study.plan.attacks), detectors)
    found |= {
        "setting": _setting(study, evidence),
        "models": models,
        "calibration": _calibrated(study, evidence),
    }
    found |= {"warnings": warnings, "notes": [*data.notes, *notes], "left_out": left_out}
    if not evidence.forgeries:
        return Findings(found, records, evidence.trials)

    # One forgery is looked at closely: MFA if it ran, at the largest epsilon.
    keys = list(evidence.forgeries)
    name, epsilon = key = max(keys, key=lambda key: (key[0] == "mfa", key[1]))
    originals, at = evidence.sides[1].first(config.forge.records), keys.index(key)
    found["featured"] = {"against": name, "epsilon": epsilon}
    found["matched_confidence"] = results.matched_confidence(evidence.trials[1 + at])
    if name == "mfa":
        found["collapse"] = evidence.forge.collapse(
            epsilon, originals.first(min(_TRACED, 8 * study.lab.batch_size)), config.defence.norm
        )
    examples = embedding = None
    if data.public if config.report.images is None else config.report.images:
        examples = (originals.images[:_SHOWN], evidence.forgeries[key].images[:_SHOWN])
    if config.report.geometry:
        found["theorem_1"] = geometry.theorem_check(
            study.lab, evidence.arena.target, originals, epsilon, config.defence.norm
        )
        seen = (*evidence.honest, evidence.forged[at])
        embedding = geometry.embed(
            {
                title: s.features
                for title, s in zip(("members", "non-members", "forged"), seen, strict=True)
            }
        )
    return Findings(found, records, evidence.trials, examples, embedding)
