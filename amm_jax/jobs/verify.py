"""Judges claims that images were trained on, against the target of a finished audit."""

import dataclasses
from typing import Any

import numpy as np
import scipy.stats

from amm_jax import metrics
from amm_jax.defence import robust
from amm_jax.errors import InputError
from amm_jax.progress import Progress
from amm_jax.report.text_files import to_csv, to_json
from amm_jax.results import Condition
from amm_jax.runtime import job
from amm_jax.runtime.folder import FORMAT, VERDICT_FILES, Location
from amm_jax.scores import robust as robust_scores
from amm_jax.stages.measure import measure
from amm_jax.stages.queries import Queries
from amm_jax.stages.stored import FinishedAudit, Stored
from amm_jax.stages.user_code import UserCode

EVIDENCE, NO_EVIDENCE, FORGED = "evidence of membership", "no evidence", "looks forged"


def _judge(
    stored: Stored, scores: np.ndarray, detections: np.ndarray, fpr: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The p-values of "a non-member, honest or forged" and of "not forged", and the verdicts."""
    known = stored.of_non_members()
    p = np.max([metrics.p_values(scores, one["robust"]) for one in known.values()], 0)
    genuine = (stored.of_members(), known[Condition()])
    p_genuine = np.max([metrics.p_values(-detections, -one["imprint"]) for one in genuine], 0)
    verdicts = np.where(p_genuine <= fpr, FORGED, np.where(p <= fpr, EVIDENCE, NO_EVIDENCE))
    return p, p_genuine, verdicts


def verify_claims(
    run: Location,
    images: Location,
    out: Location,
    fpr: float = 0.01,
    *,
    target: Any = None,
    architecture: Any = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Judges each claim "this image was trained on", and returns what verdicts.json holds."""
    job.start()
    audit = FinishedAudit(run, UserCode(target, architecture), Progress(progress))
    stored = audit.stored
    parameters = stored.aims.get("robust")
    if parameters is None or stored.probing is None:
        raise InputError(
            "verify needs the robust score, and this audit has none. Run it with [train], 4 "
            "shadows or more and defence.robust = true."
        )
    fewest = min(len(known["robust"]) for known in stored.of_non_members().values())
    if not 0 < fpr < 1:
        raise InputError(
            "The false-positive rate is a fraction between 0 and 1, such as 0.01 for 1%, not "
            f"{fpr}."
        )
    if fpr < 1 / (fewest + 1):
        raise InputError(
            f"The audit's {fewest} non-members cannot vouch for a rate under "
            f"{1 / (fewest + 1):.2g}. Raise --fpr, or audit with forge.records and data.evaluate "
            f"of {int(np.ceil(1 / fpr))} or more."
        )
    models, runner = audit.open_models()
    data = audit.read(images)
    # A claim that is one of the shadows' own records must be put to shadows that did not see it.
    pool = np.concatenate([shadow.trained_on for shadow in models.shadows[:2]])
    known = dict(zip(stored.fingerprints[pool], pool, strict=True))
    rows = np.array([known.get(fingerprint, -1) for fingerprint in data.fingerprints])
    queries = dataclasses.replace(Queries.of(data, np.arange(len(data))), rows=rows)
    needs = robust_scores.needs(stored.probing, audit.config.defence.references)
    (measured,) = measure(runner, models, needs, [queries], "the claims")
    scores, detections = map(np.asarray, robust.scores(parameters, robust_scores.answers(measured)))
    p, p_genuine, verdicts = _judge(stored, scores, detections, fpr)
    columns = {
        "id": data.ids,
        "label": np.array(data.classes)[data.labels],
        "verdict": verdicts,
        "p_value": p,
        "q_value": scipy.stats.false_discovery_control(p),
        "p_genuine": p_genuine,
        "robust": scores,
    }
    members = stored.of_members()
    summary = {
        "format": FORMAT,
        "fpr": fpr,
        "tpr": float(
            (_judge(stored, members["robust"], members["imprint"], fpr)[2] == EVIDENCE).mean()
        ),
        "holds_against": sorted({c.forger for c in stored.of_non_members() if c.epsilon}),
        "epsilon": max(audit.config.forge.epsilon),
        "counts": {v: int((verdicts == v).sum()) for v in (EVIDENCE, NO_EVIDENCE, FORGED)},
        "expected_by_chance": fpr * len(data),
        "discoveries": int(((columns["q_value"] <= 0.05) & (verdicts != FORGED)).sum()),
        "claims": [
            dict(zip(columns, row, strict=True))
            for row in zip(*(c.tolist() for c in columns.values()), strict=True)
        ],
    }
    with job.claimed(out, VERDICT_FILES, "verify") as folder:
        folder.write("verdicts.csv", to_csv(columns))
        folder.write("verdicts.json", to_json(summary))
    return summary
