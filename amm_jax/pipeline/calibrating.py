"""Sets every free parameter by auditing a shadow as if it were the target."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from amm_jax import metrics
from amm_jax.attacks import Settings, pooled_spreads, scores
from amm_jax.defence import gradient, robust
from amm_jax.digest import seed_from
from amm_jax.forgery import aware
from amm_jax.models import tensors
from amm_jax.pipeline.forging import Forge
from amm_jax.pipeline.lab import Queries, Subject, values_digest
from amm_jax.pipeline.observing import Arena, Instruments, Observation, observe
from amm_jax.pipeline.scoring import Calibration, joined, tune_a
from amm_jax.pipeline.study import Study
from amm_jax.pipeline.zoo import Zoo
from amm_jax.signals import Signals

_PAPER_LAMBDA = 20.0
_LAMBDAS = np.array([m * 10.0**e for e in range(-2, 9) for m in (1, 2, 5)])
_TEACHERS = ("mfa_fast", "matched", "eot", "eot_matched")
_AIMED_ROUNDS = 2

SetUpForge = Callable[[Subject, Queries, Observation], Forge]


def _best_lambda(log_strength: np.ndarray, log_norms: np.ndarray, ends: np.ndarray) -> float:
    """For the mean of the AUCs against honest and against forged non-members."""

    def mixed_auc(lam: float) -> float:
        members, honest, forged = np.split(
            np.asarray(gradient.ar_mia(log_strength, log_norms, lam)), ends
        )
        return metrics.auc(members, honest) + metrics.auc(members, forged)

    return max(_LAMBDAS.tolist(), key=mixed_auc)


def _fit_robust(
    study: Study,
    forge: Forge,
    watch: Callable[..., list[Observation]],
    outside: Queries,
    seen: list[Observation],
    epsilon: float,
) -> dict[str, robust.Parameters]:
    """Fits, lets a forger aim at the fit on fresh records, and fits again with its forgeries."""
    members, honest, *forged = (observation.answers for observation in seen)
    seed = seed_from(study.config.seed, "robust")

    def fit(aimed: list[Any], gradients: bool = True) -> robust.Parameters:
        examples: Any = (members, honest, forged, aimed, gradients)
        arrays = study.lab.cached(
            "robust",
            [seed, values_digest(examples)],
            lambda: tensors.flatten(robust.fit(seed, *examples)),
        )
        return tensors.restore(tensors.blank(robust.Parameters), arrays)

    aimed: list[Any] = []
    for turn in range(_AIMED_ROUNDS):
        aiming = dataclasses.replace(forge, aims={"robust": fit(aimed)}, steps=forge.steps // 2)
        chosen = outside.take(np.arange(turn, len(outside), _AIMED_ROUNDS))
        aimed.append(watch([aiming("score_aware@robust", epsilon, chosen)])[0].answers)
    return {"robust": fit(aimed), "robust_logits": fit(aimed, gradients=False)}


def calibrate(
    study: Study,
    zoo: Zoo,
    instruments: Instruments,
    set_up: SetUpForge,
    population: Queries,
    honest: Signals,
) -> Calibration:
    """`honest` gives LiRA's pooled spreads, which come from the shadows' margins alone."""
    config, attacks = study.config, study.plan.attacks
    given_a, given_lambda = config.attacks.rmia_a, config.defence.lam
    spreads = jax.device_get(pooled_spreads(honest)) if zoo.shadows else None
    settings = Settings(
        Settings().a if given_a == "auto" else given_a, config.attacks.rmia_gamma, spreads
    )
    lam = dict.fromkeys(attacks, _PAPER_LAMBDA if given_lambda == "auto" else given_lambda)
    if not study.plan.calibrates:
        return Calibration(settings, lam)

    # Shadow 1 trained on shadow 0's complement, so it is no reference for it.
    arena, epsilon = Arena(zoo.shadows[0], zoo.shadows[2:]), max(config.forge.epsilon)
    instruments = dataclasses.replace(instruments, detectors={})
    watch = functools.partial(observe, study.lab, arena, instruments, what="the stand-in")
    inside, outside = (
        Queries.of(study.data, study.split.shadow(k)[: config.defence.records]) for k in (0, 1)
    )
    seen = watch([inside, outside])
    reference = None
    if len(population):
        (reference,) = observe(
            study.lab,
            arena,
            dataclasses.replace(instruments, probing=None),
            [population],
            "the stand-in's population",
        )
    if given_a == "auto" and "rmia" in attacks:
        is_member = np.arange(len(inside) + len(outside)) < len(inside)
        settings = settings._replace(a=tune_a(joined(seen, reference), is_member, settings.gamma))

    forge = set_up(arena.target, inside, seen[0])
    teachers = _TEACHERS if study.plan.robust else _TEACHERS[: given_lambda == "auto"]
    if teachers:
        seen += watch(
            [forge(name, epsilon, outside.first(max(2, len(outside) // 2))) for name in teachers]
        )
    if given_lambda == "auto":
        signals, log_norms = (
            joined(seen[:3], reference),
            np.concatenate([s.log_norm for s in seen[:3]]),
        )
        ends = np.cumsum([len(inside), len(outside)])
        for name, attack in attacks.items():
            lam[name] = _best_lambda(
                np.asarray(attack.log_strength(attack.score(signals, settings))), log_norms, ends
            )
    parameters = (
        _fit_robust(study, forge, watch, outside, seen, epsilon) if study.plan.robust else {}
    )
    return Calibration(
        settings,
        lam,
        gradient.mfd_threshold(seen[0].log_norm, config.defence.false_alarms),
        parameters,
    )


def aims(
    study: Study, calibration: Calibration, population: Observation | None
) -> dict[str, PyTree]:
    """What a forger knows of each score. Attacks with the same smooth stand-in share a forger."""
    if not study.plan.forger_shadows:
        return {}
    settings, ratios = calibration.settings, np.zeros(1, np.float32)
    if population is not None:
        ratios = np.asarray(
            scores.population_log_ratios(population.target, population.shadows, settings.a)
        )[:, 0]
    knots = np.quantile(ratios, np.linspace(0, 1, 34)[1:-1]).astype(np.float32)
    spread = np.asarray(1 if settings.spreads is None else settings.spreads[1], np.float32)
    found: dict[str, PyTree] = {}
    for name, family in aware.FAMILY_OF.items():
        if name in study.plan.attacks:
            for hardened in (False, True):
                numbers = (
                    np.float32(calibration.lam[name]),
                    np.bool_(study.config.defence.norm == 1),
                    np.float32(settings.a),
                    spread,
                    knots,
                )
                found.setdefault(
                    "ar_" * hardened + family,
                    aware.Aim(np.int32(aware.FAMILIES.index(family)), np.bool_(hardened), *numbers),
                )
    return found | dict(calibration.robust)
