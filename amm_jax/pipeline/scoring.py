"""Signals to scores."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from amm_jax import metrics
from amm_jax.attacks import Attack, Settings, rmia, score_all
from amm_jax.defence import features, gradient, robust
from amm_jax.defence.robust import Parameters
from amm_jax.pipeline.observing import Observation
from amm_jax.report.findings import Scores
from amm_jax.signals import Signals

_A_GRID = np.linspace(0, 1, 11).round(1)
_MIN_REFERENCE = 21


class Calibration(NamedTuple):
    """Everything that is set on a stand-in, and never on the target's members."""

    settings: Settings
    lam: dict[str, float]
    mfd_threshold: float | None = None  # a log norm
    robust: Mapping[str, Parameters] = MappingProxyType({})


def joined(sets: Sequence[Observation], population: Observation | None) -> Signals:
    """All the sets as one, so that each attack compiles once. A lone view has no axis."""
    target = np.concatenate([seen.target for seen in sets])
    shadows = np.concatenate([seen.shadows for seen in sets], 1)
    others = (
        (target[:0], shadows[:, :0])
        if population is None
        else (population.target, population.shadows)
    )
    values = [v[..., 0] if target.shape[1] == 1 else v for v in (target, shadows, *others)]
    return Signals(
        values[0],
        values[1],
        np.concatenate([seen.in_mask for seen in sets], 1),
        values[2],
        values[3],
    )


def tune_a(stand_in: Signals, is_member: np.ndarray, gamma: float) -> float:
    """RMIA's `a` that attacks a stand-in best."""
    placed = jax.device_put(stand_in)
    scores = (np.asarray(rmia(placed, float(a), gamma)) for a in _A_GRID)
    return float(_A_GRID[np.argmax([metrics.auc(s[is_member], s[~is_member]) for s in scores])])


def score_sets(
    attacks: Mapping[str, Attack],
    calibration: Calibration,
    sets: Sequence[Observation],
    population: Observation | None,
    population_labels: Int[np.ndarray, " p"],
) -> list[Scores]:
    signals = joined(sets, population)
    log_norms = np.concatenate([seen.log_norm for seen in sets])
    scores: dict[str, Any] = score_all(attacks, signals, calibration.settings)
    for name, attack in attacks.items():
        scores[f"ar_{name}"] = gradient.ar_mia(
            attack.log_strength(scores[name]), log_norms, calibration.lam[name]
        )
    scores["mfd"] = log_norms
    for name, parameters in calibration.robust.items():
        scores[name], detections = robust.scores(
            parameters, robust.concatenate([seen.answers for seen in sets])
        )
        scores.setdefault("imprint", detections)
    if population is not None and len(population_labels) >= _MIN_REFERENCE:
        points = np.concatenate([seen.features for seen in sets])
        scores["mahalanobis"] = features.mahalanobis(
            points, population.features, population_labels, int(population_labels.max()) + 1
        )
        scores["lid"] = features.lid(points, population.features)
    scores |= {
        name: np.concatenate([seen.detections[name] for seen in sets])
        for name in sets[0].detections
    }
    ends = np.cumsum([len(seen.target) for seen in sets])
    parts = {name: np.split(np.asarray(values), ends[:-1]) for name, values in scores.items()}
    return [{name: values[i] for name, values in parts.items()} for i in range(len(sets))]
