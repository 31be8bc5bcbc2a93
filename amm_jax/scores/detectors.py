"""The paper's detectors of forgeries, users' own, and AR-MIA, which joins MFD to an attack."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from amm_jax import measurements, metrics
from amm_jax.compiling import quickly
from amm_jax.defence import features, gradient
from amm_jax.errors import InputError
from amm_jax.forgery import aware, catalogue
from amm_jax.measurements import Measured, Measurement
from amm_jax.models import model
from amm_jax.program import Program
from amm_jax.scores.score import Examples, Score, Surrogate, Values
from amm_jax.signals import Predict
from amm_jax.views import to_unit

HARDENED = "ar_"  # before the name of an attack
_PAPER_LAMBDA = 20.0
_LAMBDAS = [m * 10.0**e for e in range(-2, 9) for m in (1, 2, 5)]
_MIN_POPULATION = 21


def _log_norms(records: Measured) -> np.ndarray:
    return records.target["gradient"]["log_norm"]


def mfd(norm: int, false_alarms: float) -> Score:
    """Its parameter is the threshold, a log norm, or None without a stand-in."""

    def fit(examples: Examples) -> float | None:
        if examples.stand_in is None:
            return None
        return gradient.mfd_threshold(_log_norms(examples.stand_in.members), false_alarms)

    needs = (measurements.gradient_norms(norm),)
    return Score("mfd", "MFD", "detector", needs, lambda _, records, __: _log_norms(records), fit)


class Hardened(NamedTuple):
    attack: PyTree
    lam: float


def ar_mia(attack: Score, norm: int, lam: float | None) -> Score:
    """Without `lam`, it takes the best mean of the stand-in's honest and forged AUC."""

    def log_strength(parameters: PyTree, records: Measured, population: Measured) -> Values:
        assert attack.log_strength is not None
        return attack.log_strength(attack.apply(parameters, records, population))

    def apply(parameters: Hardened, records: Measured, population: Measured) -> Values:
        strength = log_strength(parameters.attack, records, population)
        return gradient.ar_mia(strength, _log_norms(records), parameters.lam)

    def fit(examples: Examples) -> Hardened:
        own = examples.fitted[attack.name]
        stand_in = examples.stand_in
        if lam is not None or stand_in is None:
            return Hardened(own, lam or _PAPER_LAMBDA)
        records = measurements.concatenate([stand_in.members, stand_in.honest, stand_in.forged[0]])
        strength = log_strength(own, records, stand_in.population)
        ends = np.cumsum([stand_in.members.size, stand_in.honest.size])

        def mixed_auc(candidate: float) -> float:
            scores = np.asarray(gradient.ar_mia(strength, _log_norms(records), candidate))
            members, honest, forged = np.split(scores, ends)
            return metrics.auc(members, honest) + metrics.auc(members, forged)

        return Hardened(own, max(_LAMBDAS, key=mixed_auc))

    return Score(
        HARDENED + attack.name,
        f"AR-{attack.title}",
        "defence",
        (*attack.needs, measurements.gradient_norms(norm)),
        apply,
        fit,
        attack.surrogate and _hardened(attack.surrogate.offline or attack.surrogate, norm),
        teachers=(catalogue.MFA_FAST,) if lam is None else (),
    )


def _hardened(plain: Surrogate, norm: int) -> Surrogate:
    def aim(parameters: Hardened, examples: Examples) -> aware.Aim:
        found = plain.aim(parameters.attack, examples)
        assert isinstance(found, aware.AttackAim)
        lam = np.float32(parameters.lam)
        return found._replace(hardened=np.True_, lam=lam, l1=np.bool_(norm == 1))

    return Surrogate(HARDENED + plain.name, aim, plain.exact)


def _penultimate(shared: tuple[Predict, None], images: Array, labels: Array) -> dict[str, Array]:
    with jax.default_matmul_precision("highest"):
        return {"features": model.features(shared[0], to_unit(images)).astype(jnp.float32)}


FEATURES = Measurement("features", Program("features", _penultimate))


def features_of(records: Measured) -> np.ndarray:
    return records.target[FEATURES.name]["features"]


def _mahalanobis(_: None, records: Measured, population: Measured) -> Values:
    classes = int(population.labels.max()) + 1
    reference = features_of(population)
    return quickly(features.mahalanobis, classes=classes)(
        features_of(records), reference, population.labels
    )


def _lid(_: None, records: Measured, population: Measured) -> Values:
    return features.lid(features_of(records), features_of(population))


ON_FEATURES = [
    Score(name, title, "detector", (FEATURES,), apply, population=_MIN_POPULATION)
    for name, title, apply in (("mahalanobis", "Mahalanobis", _mahalanobis), ("lid", "LID", _lid))
]


def _detect(
    detector: Callable[..., Array],
    shared: tuple[Predict, None],
    images: Array,
    labels: Int[Array, " b"],
) -> dict[str, Array]:
    scores = jnp.asarray(detector(shared[0], to_unit(images), labels))
    if scores.shape != labels.shape:
        raise InputError(
            f"A detector must return one number for each image, not shape {scores.shape}."
        )
    return {"scores": scores}


def custom(name: str, detector: Callable[..., Any]) -> Score:
    own = Measurement(f"detector {name}", Program("detect", _detect, (detector,), from_user=True))

    def apply(_: None, records: Measured, population: Measured) -> Values:
        return records.target[own.name]["scores"]

    return Score(name, name, "detector", (own,), apply)
