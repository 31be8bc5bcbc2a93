"""Fills in, without writing anything, the parts that a stored run may lack."""

from typing import Any

import numpy as np

from amm_jax import storage
from amm_jax.data import labels
from amm_jax.data.dataset import Dataset
from amm_jax.data.split import Split, make_split
from amm_jax.errors import InputError
from amm_jax.forgery.profile import QUANTILES
from amm_jax.report.findings import Records
from amm_jax.results import Setting
from amm_jax.runtime.checkpoints import Checkpoints
from amm_jax.runtime.runner import Runner
from amm_jax.scores import attacks
from amm_jax.signals import Signals
from amm_jax.stages import verdict
from amm_jax.stages.load import read_data
from amm_jax.stages.measure import ask, measure
from amm_jax.stages.queries import Queries, Sample
from amm_jax.stages.screen import Examiner, Screen
from amm_jax.stages.stored import Entry, FinishedAudit
from amm_jax.stages.train import Ensemble

_AGAIN = "Run the audit again in this folder, which reuses its models."


def results(found: dict[str, Any], records: Records) -> dict[str, Any]:
    """With a leakage verdict, from the scores."""
    names = found["attacks"]
    doubts = verdict.Doubts(understated="the run has warnings" if found["warnings"] else None)
    headline = found.get("best_attack", names[0])
    leakage = verdict.judge(records, {name: name for name in names}, headline, doubts)
    hardened = {name: f"ar_{name}" for name in names if f"ar_{name}" in records.scores}
    return found | {"leakage": leakage, "hardened": hardened}


def shadows(audit: FinishedAudit, count: int) -> list[Entry]:
    """Those that calibration.npz does not list are found by their names."""
    entries = list(audit.header.subjects.references)
    stored = storage.children(audit.folder.shared / "checkpoints")
    for name in (f"shadow-{k:03d}" for k in range(len(entries), count)):
        paths = [path for path in stored if path.name.startswith(f"{name}-")]
        found = len(paths) == 1 and Checkpoints(audit.folder, paths[0].name, print).latest()
        if not found:
            raise InputError(f"Cannot tell which checkpoint is this run's {name}. {_AGAIN}")
        entries.append((name, paths[0].name, found[1]))
    return entries


def _data(audit: FinishedAudit, lacking: str) -> tuple[Dataset, Split]:
    config = audit.config
    problem = f"This run kept no {lacking}, and its data is gone or has changed. {_AGAIN}"
    try:
        data = read_data(config.data, audit.reading)
        data = labels.resolve(data, audit.header.classes, len(audit.header.classes))
        split = make_split(data, config.seed, config.data.train_size, config.data.population)
    except InputError as error:
        raise InputError(f"{problem} ({error})") from error
    first = audit.stored.trained_on.get("shadow-000", split.shadow(0))
    same_images = np.array_equal(data.fingerprints, audit.stored.fingerprints)
    if not same_images or not np.array_equal(first, split.shadow(0)):
        raise InputError(problem)
    return data, split


def _members(audit: FinishedAudit, data: Dataset, split: Split) -> Queries:
    return Sample.of(data, split, audit.config.data.evaluate).side("members")


def open_models(audit: FinishedAudit) -> tuple[Ensemble, Runner]:
    """After making sure that a user's target or architecture is the one that was audited."""
    models, runner = audit.open_models()
    header, profile = audit.header, audit.stored.profile
    is_given = header.target_digest is not None
    doubtful = (
        models.target.digest != header.target_digest if is_given else header.custom_architecture
    )
    if header.identifies_models or not doubtful or profile is None:
        return models, runner
    members = _members(audit, *_data(audit, "fingerprint of its target"))
    margins = ask(runner, attacks.queries(1, False, 0), models.target, members)["margins"]
    if not np.allclose(np.quantile(margins, QUANTILES), profile.margins, rtol=1e-3, atol=1e-2):
        raise InputError(
            "The target is not the one that this run audited, so its calibration does not hold. "
            "Give the same model and architecture, or run the audit again."
        )
    return models, runner


def screen(audit: FinishedAudit, examiner: Examiner) -> Screen:
    """Prepared now, on the run's data."""
    data, split = _data(audit, "examples of relabelled and altered claims")
    return examiner.prepare(data, split, _members(audit, data, split))


def signals(audit: FinishedAudit, setting: Setting, records: Records) -> Signals:
    """Measured again, on the run's data."""
    config = audit.config
    data, split = _data(audit, "signals")
    models, runner = open_models(audit)
    entries = enumerate(shadows(audit, setting.shadows))
    models = models._replace(shadows=[audit.model(entry, split.shadow(k)) for k, entry in entries])
    row_of = {name: row for row, name in enumerate(data.ids)}
    scored = np.array([row_of[name] for name in records.ids])
    sets = [Queries.of(data, rows) for rows in (scored, split.population)]
    need = attacks.queries(config.attacks.views, *config.moves)
    return attacks.signals_of(*measure(runner, models, [need], sets, "the records"))
