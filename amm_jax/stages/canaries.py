"""The attack on the canaries, and what the audit can say of differential privacy."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from amm_jax import metrics
from amm_jax.config import Config
from amm_jax.privacy import bound
from amm_jax.results import Canaries, Privacy, Promise
from amm_jax.runtime.runner import Runner
from amm_jax.scores.score import Examples, Score
from amm_jax.stages import evaluate
from amm_jax.stages.load import Inputs
from amm_jax.stages.measure import measure
from amm_jax.stages.queries import Queries
from amm_jax.stages.train import Ensemble


class Assessed(NamedTuple):
    privacy: Privacy | None
    warnings: list[str]
    notes: list[str]
    left_out: list[str]


def scores(
    runner: Runner, inputs: Inputs, models: Ensemble, attack: Score, examples: Examples
) -> Float[np.ndarray, " canaries"]:
    """The bound holds because nothing here is told the target's coins."""
    split = inputs.split
    if not len(split.canaries):
        return np.zeros(0)
    shadows = [
        dataclasses.replace(shadow, trained_on=split.planted_in_shadow(k))
        for k, shadow in enumerate(models.shadows)
    ]
    queries = Queries.of(inputs.data, split.canaries)
    asked = Ensemble(models.target, shadows)
    (measured,) = measure(runner, asked, attack.needs, [queries], "the canaries")
    return evaluate.apply([attack], examples, measured, None, np.arange(len(queries)))[attack.name]


def _of_given_target(config: Config) -> Assessed:
    notes, left_out = [], []
    if config.privacy.epsilon is not None:
        notes.append("The shadows trained with DP-SGD. Nothing is promised of the given target.")
    if config.privacy.canaries:
        left_out.append(
            "Canaries and the bound on the privacy ε: need a target that the audit trains, so that "
            "coins decide what it trains on."
        )
    return Assessed(None, [], notes, left_out)


def assess(
    config: Config, inputs: Inputs, promise: Promise | None, found: Float[np.ndarray, " canaries"]
) -> Assessed:
    if inputs.target is not None:
        return _of_given_target(config)
    split = inputs.split
    if promise is None and not len(found):
        return Assessed(None, [], [], [])
    delta = inputs.delta
    notes = []
    if promise is not None:
        notes.append(
            "DP-SGD's noise and batches follow from the config's seed, so the promise does not "
            "hold against anyone who knows or can guess it. Do not release these weights."
        )
    if not len(found):
        privacy = Privacy(delta=delta, promise=promise, epsilon_lower_bound=None)
        return Assessed(privacy, [], notes, [])

    planted = np.isin(split.canaries, split.planted("target"))
    figures = metrics.summarise(found[planted], found[~planted])
    least = bound.epsilon_lower_bound(found, planted, delta)
    notes.append(
        f"The target also trained on {planted.sum()} mislabelled canaries. They count in no figure "
        "but their own, yet they change the model: take its accuracy and its ordinary leakage from "
        "a run without them."
    )
    if figures.tpr_at_fpr["0.01"] is None:
        notes.append(
            f"The coins left {figures.negatives} canaries out, and their TPR at 1% FPR needs 100. "
            "Raise privacy.canaries to 250 for that."
        )
    warnings = []
    if promise is not None and least > promise.epsilon:
        warnings.append(
            f"The canaries show a privacy ε of {least:.2f} at least, and DP-SGD promised "
            f"{promise.epsilon:g}. Chance does that in {1 - bound.CONFIDENCE:.0%} of runs at most. "
            "Do not rely on the promise."
        )
    canaries = Canaries(
        count=len(planted),
        planted=planted.sum(),
        auc=figures.auc,
        auc_ci=figures.auc_ci,
        tpr_at_fpr=figures.tpr_at_fpr,
    )
    privacy = Privacy(
        delta=delta,
        promise=promise,
        canaries=canaries,
        epsilon_lower_bound=least,
        confidence=bound.CONFIDENCE,
    )
    return Assessed(privacy, warnings, notes, [])
