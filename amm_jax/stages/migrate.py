"""Fills in, without writing anything, the parts that a stored run may lack."""

from typing import Any

import numpy as np

from amm_jax.data import labels
from amm_jax.data.split import Split
from amm_jax.errors import InputError
from amm_jax.report.findings import Records
from amm_jax.results import Setting
from amm_jax.runtime.checkpoints import Checkpoints
from amm_jax.scores import attacks
from amm_jax.signals import Signals
from amm_jax.stages import verdict
from amm_jax.stages.load import read_data
from amm_jax.stages.measure import measure
from amm_jax.stages.queries import Queries
from amm_jax.stages.stored import Entry, FinishedAudit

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
    for name in (f"shadow-{k:03d}" for k in range(len(entries), count)):
        paths = list((audit.folder.shared / "checkpoints").glob(f"{name}-*"))
        found = len(paths) == 1 and Checkpoints(audit.folder, paths[0].name, print).latest()
        if not found:
            raise InputError(f"Cannot tell which checkpoint is this run's {name}. {_AGAIN}")
        entries.append((name, paths[0].name, found[1]))
    return entries


def signals(audit: FinishedAudit, setting: Setting, records: Records) -> Signals:
    """Measured again, on the run's data."""
    config = audit.config
    data = read_data(config.data, audit.reading)
    if not np.array_equal(data.fingerprints, audit.stored.fingerprints):
        raise InputError(f"This run kept no signals, and its data has changed. {_AGAIN}")
    data = labels.resolve(data, audit.header.classes, len(audit.header.classes))
    lines = (audit.folder.path / "split.csv").read_text().splitlines()[1:]
    roles = np.array([line.rsplit(",", 2)[1] for line in lines])
    parts = ("member", "non-member", "population", "spare", "repeat")
    split = Split(config.seed, *(np.flatnonzero(roles == role) for role in parts))  # type: ignore[arg-type]

    models, runner = audit.open_models()
    entries = enumerate(shadows(audit, setting.shadows))
    models = models._replace(shadows=[audit.model(entry, split.shadow(k)) for k, entry in entries])
    row_of = {name: row for row, name in enumerate(data.ids)}
    scored = np.array([row_of[name] for name in records.ids])
    sets = [Queries.of(data, rows) for rows in (scored, split.population)]
    need = attacks.queries(config.attacks.views, *config.moves)
    return attacks.signals_of(*measure(runner, models, [need], sets, "the records"))
