"""Attacks on margins that some other framework computed."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from amm_jax.attacks import ATTACKS, Attack, Settings, score_all
from amm_jax.data.signal_files import read_signals
from amm_jax.errors import InputError
from amm_jax.pipeline import outputs
from amm_jax.pipeline.extensions import Extensions
from amm_jax.pipeline.plan import check_names, custom_attacks
from amm_jax.pipeline.scoring import tune_a
from amm_jax.report.findings import Findings, Records, Trial
from amm_jax.runtime import devices
from amm_jax.runtime.folder import KIT, Location, RunFolder
from amm_jax.signals import Signals

_BORROWED_POPULATION = 10_000


def _lacks(attack: Attack, in_mask: np.ndarray, ids: np.ndarray) -> str | None:
    for side, counts, needed in (
        ("IN", in_mask.sum(0), attack.in_shadows),
        ("OUT", (~in_mask).sum(0), attack.out_shadows),
    ):
        if needed and counts.min() == 0:
            return (
                f"{(counts == 0).sum()} record(s), such as {ids[counts.argmin()]}, have no {side} "
                "shadow."
            )
        if counts.max() < needed:
            return f"it needs records with {needed} {side} shadows or more."
    return None


def _own_population(signals: Signals) -> Signals:
    """The records as their own population, each with its OUT shadows' mean in every IN place."""
    target, shadows, in_mask = (np.asarray(values) for values in signals[:3])
    chosen = np.random.default_rng(0).permutation(len(target))[:_BORROWED_POPULATION]
    shadows, out = (
        shadows[:, chosen].astype(float),
        ~in_mask[:, chosen].reshape(len(shadows), -1, *[1] * (target.ndim - 1)),
    )
    right, wrong = (
        np.logaddexp.reduce(np.where(out, -np.logaddexp(0, sign * shadows), -np.inf), 0)
        for sign in (-1, 1)
    )
    return signals._replace(
        population_target=target[chosen],
        population_shadows=np.where(out, shadows, right - wrong).astype(np.float32),
    )


def _tuned_a(signals: Signals) -> float | None:
    """Attacks shadow 0 with the others, but for its complement. None where that is not possible."""
    _, shadows, in_mask, _, population = (np.asarray(values) for values in signals)
    others = np.flatnonzero((in_mask == in_mask[0]).any(1) & (in_mask != in_mask[0]).any(1))
    usable = (~in_mask[others]).any(0)
    is_member = in_mask[0, usable]
    if min(is_member.sum(), (~is_member).sum()) < 10:
        return None
    stand_in = Signals(
        shadows[0, usable],
        shadows[others][:, usable],
        in_mask[others][:, usable],
        population[0],
        population[others],
    )
    return tune_a(stand_in, is_member, 1.0)


def score_signals(
    signals: Location,
    out: Location,
    *,
    target: str | None = None,
    attacks: Mapping[str, Callable[..., Any]] | None = None,
) -> dict[str, Any]:
    """Runs every attack on a signals file, or on a LiRA folder whose `target` can be named."""
    devices.configure()
    check_names(Extensions(attacks=attacks or {}))
    found = read_signals(Path(signals), target)
    margins, notes, left_out = found.signals, list(found.notes), []
    folder = RunFolder.create(out)
    if (folder.path / KIT).exists():
        raise InputError(
            f"{folder.path} holds an audit, whose report this would replace. Use another folder."
        )
    if not np.size(margins.population_target):
        margins = _own_population(margins)
        notes.append("There is no population, so RMIA ranks each record among the others.")
    a = _tuned_a(margins)
    settings, usable = Settings() if a is None else Settings(a), {}
    for name, attack in (ATTACKS | custom_attacks(attacks or {})).items():
        if reason := _lacks(attack, np.asarray(margins.in_mask), found.ids):
            left_out.append(f"{name}: {reason}")
        else:
            usable[name] = attack
    scores = {name: np.asarray(s) for name, s in score_all(usable, margins, settings).items()}

    records, trials = Records(found.ids, found.labels, found.is_member, scores), []
    if found.is_member is not None:
        members, others = (
            {name: values[side] for name, values in scores.items()}
            for side in (found.is_member, ~found.is_member)
        )
        trials.append(Trial("clean", 0.0, members, others))
    results = outputs.summary(records, trials, list(scores), [])
    results["setting"] = {
        "data": outputs.short_name(str(signals)),
        "shadows": len(np.asarray(margins.in_mask)),
        "records": len(found.ids),
    }
    results["calibration"] = {"on_shadows": a is not None, "rmia_a": settings.a}
    results |= {
        "warnings": [],
        "notes": notes,
        "left_out": [*left_out, "Forgers and defences: they need the model itself."],
    }
    with folder.lock():
        outputs.publish(folder, Findings(results, records, trials))
    return results
