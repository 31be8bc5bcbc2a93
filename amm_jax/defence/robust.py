"""The robust score: evidence of membership, less a penalty for looking forged.

The evidence sees only the margins of target and OUT shadows, averaged over secret moves and
denoisers, which a forger can shift least. The detector sees how they differ between probes. It
can only subtract, and leaves most honest images alone, so looking very genuine gains nothing.
"""

import os
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from amm_jax.attacks.scores import offline_log_ratio
from amm_jax.defence import classifier
from amm_jax.defence.classifier import Classifier
from amm_jax.defence.probes import IN_PLACE

# Axis "2" is the target's probes, then the mean of the references'.
Answers = Float[np.ndarray, "n 2 probes"]
Answer = Float[Array, "2 probes"]
_UNPENALISED = float(os.environ.get("UNP", 0.9))  # the share of honest images
_HONEST_SHARE = float(os.environ.get("HS", 0.5))
_MODE = os.environ.get("MODE", "mlp")
_SLOPE = float(os.environ.get("SL", 1))


class Parameters(NamedTuple):
    evidence: Classifier
    detector: Classifier
    threshold: Float[Array, ""]


STRUCTURE = Parameters(classifier.STRUCTURE, classifier.STRUCTURE, np.zeros(()))


def _evidence_features(answer: Answer) -> Float[Array, " features"]:
    target, reference = answer[:, IN_PLACE:].mean(1)
    ratio = jnp.arcsinh(100 * offline_log_ratio(target, reference, 0.3))
    return jnp.stack([ratio, target, reference, target - reference])


def _detector_features(answer: Answer) -> Float[Array, " features"]:
    def changes(probes: Array) -> Array:
        still, moved = probes[:IN_PLACE], probes[IN_PLACE:]
        return jnp.concatenate([still[:1] - moved[:1], jnp.diff(still), jnp.diff(moved)])

    target, reference = answer
    return jnp.concatenate(
        [_evidence_features(answer), changes(target), changes(target - reference)]
    )


def _parts(parameters: Parameters, answer: Answer) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The log odds of membership, and those of forgery past the threshold."""
    evidence = classifier.log_odds(parameters.evidence, _evidence_features(answer))
    if _MODE == "ratio":
        evidence = _evidence_features(answer)[0] / 3
    return evidence, _SLOPE * (
        -classifier.log_odds(parameters.detector, _detector_features(answer)) - parameters.threshold
    )


def smooth_score(parameters: Parameters, answer: Answer) -> Float[Array, ""]:
    """The score with its corner rounded, for a forger to ascend."""
    evidence, suspicion = _parts(parameters, answer)
    return evidence - jax.nn.softplus(4 * suspicion) / 4


@jax.jit
def scores(
    parameters: Parameters, answers: Answers
) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
    """The robust score, and the detector's. Both are higher for a genuine member."""
    with jax.default_matmul_precision("highest"):
        evidence, suspicion = jax.vmap(_parts, (None, 0))(parameters, answers)
    return evidence - jax.nn.relu(suspicion), -suspicion


def fit(
    seed: int,
    members: Answers,
    honest: Answers,
    forged: Sequence[Answers],
    aimed: Sequence[Answers],
) -> Parameters:
    """From a shadow that stands in for the target. `aimed` were forged against earlier fits."""
    sets = (members, honest, np.concatenate(forged), np.concatenate(aimed or forged))
    ins, outs, fakes, aims = (np.asarray(jax.vmap(_evidence_features)(s)) for s in sets)
    evidence = classifier.fit(
        seed, [(ins, 1.0)], [(outs, _HONEST_SHARE), (aims, 1 - _HONEST_SHARE)]
    )

    ins, outs, fakes, aims = (np.asarray(jax.vmap(_detector_features)(s)) for s in sets)
    # Answers that no image gives keep a forger from hiding where there were no examples.
    unseen = np.tile(ins, (8, 1))
    unseen = unseen + ins.std(0) * np.random.default_rng(seed).standard_normal(
        unseen.shape, np.float32
    )
    detector = classifier.fit(
        seed, [(ins, 0.7), (outs, 0.3)], [(fakes, 0.4), (aims, 0.4), (unseen, 0.2)]
    )
    suspicion = -scores(Parameters(evidence, detector, np.float32(0)), members)[1] / _SLOPE
    return Parameters(
        evidence, detector, np.quantile(np.asarray(suspicion), _UNPENALISED).astype(np.float32)
    )
