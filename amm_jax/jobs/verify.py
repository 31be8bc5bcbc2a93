"""Judges claims that images were trained on, against the target of a finished audit."""

import dataclasses
from typing import Any

import numpy as np

from amm_jax.data.dataset import Dataset
from amm_jax.defence import robust
from amm_jax.errors import InputError
from amm_jax.forgery.threat import THREATS
from amm_jax.progress import Progress
from amm_jax.report.text_files import to_csv, to_json
from amm_jax.runtime import job
from amm_jax.runtime.folder import FORMAT, VERDICT_FILES, Location
from amm_jax.scores.robust import ROBUST
from amm_jax.stages import claims, collection, migrate
from amm_jax.stages.forge import Forging
from amm_jax.stages.queries import Queries
from amm_jax.stages.screen import Examiner
from amm_jax.stages.stored import FinishedAudit, Stored
from amm_jax.stages.train import Ensemble
from amm_jax.stages.user_code import UserCode

_DISCOVERY_RATE = 0.05


def _check_rate(stored: Stored, fpr: float) -> None:
    fewest = min(len(known[ROBUST]) for known in stored.of_non_members().values())
    if not 0 < fpr < 1:
        raise InputError(
            f"The false-positive rate is a fraction between 0 and 1, such as 0.01, not {fpr}."
        )
    if fpr < 1 / (fewest + 1):
        raise InputError(
            f"The audit's {fewest} non-members cannot vouch for a rate under "
            f"{1 / (fewest + 1):.2g}. Raise --fpr, or audit with forge.records and data.evaluate "
            f"of {int(np.ceil(1 / fpr))} or more."
        )


def examiner_of(audit: FinishedAudit) -> Examiner:
    stored = audit.stored
    parameters = stored.aims.get(ROBUST)
    if not isinstance(parameters, robust.Parameters) or stored.probing is None:
        raise InputError(
            "verify needs the robust score, and this audit has none. Run it to its end with "
            "[train], 4 shadows or more and defence.robust = true."
        )
    models, runner = migrate.open_models(audit)
    forging = Forging(runner, audit.config, models, stored.profile, stored.probing)
    return Examiner(forging, parameters)


def queries_of(stored: Stored, models: Ensemble, data: Dataset) -> Queries:
    """A claim that is one of the shadows' own records goes to shadows that did not see it."""
    pool = np.concatenate([shadow.trained_on for shadow in models.shadows[:2]])
    known = dict(zip(stored.fingerprints[pool], pool, strict=True))
    rows = np.array([known.get(fingerprint, -1) for fingerprint in data.fingerprints])
    return dataclasses.replace(Queries.of(data, np.arange(len(data))), rows=rows)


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
    log = Progress(progress)
    job.begin(log)
    audit = FinishedAudit(run, UserCode(target, architecture), log)
    stored, config = audit.stored, audit.config
    examiner = examiner_of(audit)
    _check_rate(stored, fpr)
    unlabelled = audit.read_unlabelled(images)
    labelled = unlabelled is None
    data = unlabelled or audit.read(images)
    with job.claimed(out, VERDICT_FILES, "verify") as folder:
        screen = stored.screen or migrate.screen(audit, examiner)
        queries = queries_of(stored, examiner.forging.models, data)
        if not labelled:
            queries = examiner.under_own_label(queries)
            data = dataclasses.replace(data, labels=queries.labels)
        (evidence,) = examiner.examine(screen.gates, [queries], "the claims")
        judged = claims.judge(stored, screen, evidence, fpr)
        of_members = claims.judge(stored, screen, screen.members, fpr)
        group = claims.groups(data)
        q_values = claims.q_values(data, group, judged.p_value)
        columns = {
            "id": data.ids,
            "label": np.array(data.classes)[data.labels],
            "verdict": judged.verdict,
            "p_value": judged.p_value,
            "q_value": q_values,
            "p_genuine": judged.p_genuine,
            "robust": evidence.robust,
            "group": group,
        }
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        epsilon = max(config.forge.epsilon)
        label = THREATS[config.forge.norm].label
        summary = {
            "format": FORMAT,
            "collection": collection.judge(stored, screen, evidence, group, fpr)._asdict(),
            "labelled": labelled,
            "fpr": fpr,
            "tpr": float((of_members.verdict == claims.EVIDENCE).mean()),
            "holds_against": sorted({c.forger for c in stored.of_non_members() if c.epsilon}),
            "holds_for": list(screen.chosen),
            "epsilon": epsilon,
            "budget": label(epsilon),
            "visible_budget": label(examiner.budgets[-1]),
            "counts": {name: int((judged.verdict == name).sum()) for name in claims.VERDICTS},
            "distinct_images": int(group.max()) + 1,
            "expected_by_chance": fpr * len(data),
            "discoveries": int((q_values <= _DISCOVERY_RATE).sum()),
            "claims": [dict(zip(columns, row, strict=True)) for row in rows],
        }
        folder.write("verdicts.csv", to_csv(columns))
        folder.write("verdicts.json", to_json(summary))
    return summary
