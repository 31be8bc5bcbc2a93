"""The robust score: evidence of membership, less a penalty for looking forged.

The evidence sees only the margins of target and OUT shadows, averaged over secret moves, which a
forger can shift least. The detector sees all the answers. It can only subtract, and it leaves
most honest images alone, so a forger gains nothing by looking more genuine than they do.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from amm_jax import metrics
from amm_jax.attacks.scores import offline_log_ratio
from amm_jax.defence import classifier
from amm_jax.defence.classifier import Classifier
from amm_jax.defence.probes import Answers

_UNPENALISED = 0.95  # the share of members
_MOVED_HANDICAP = 0.02  # of honest AUC, given up because moves are harder to forge
_PLATEAU_TOP = 0.85  # the share of members at or under it
_PLATEAU_COST = 0.02  # of honest AUC at most, and only out of a lead over the plain attack
_EVIDENCE_FEATURES = 4


class Parameters(NamedTuple):
    evidence: Classifier
    detector: Classifier
    threshold: Float[ArrayLike, ""]
    moved: Bool[ArrayLike, ""]  # whether the evidence is read under the moves
    gradients: Bool[ArrayLike, ""]  # whether the detector sees the imprint
    plateau: Float[ArrayLike, " 2"]  # scores in this range count as equal


def _features(
    answers: Answers, moved: Bool[ArrayLike, ""], gradients: Bool[ArrayLike, ""]
) -> Float[Array, " features"]:
    """The evidence's come first."""
    target, reference, denoised, imprint = map(jnp.asarray, answers)
    own, others = (jnp.where(moved, margins[1], margins[0]) for margins in (target, reference))
    ratio = jnp.arcsinh(100 * offline_log_ratio(own, others, 0.3))
    brittleness = [jnp.diff(target), target - denoised]
    return jnp.concatenate(
        [jnp.stack([ratio, own, others, own - others]), *brittleness, gradients * imprint.ravel()]
    )


_all_features = jax.jit(jax.vmap(_features, (0, None, None)))


def _parts(parameters: Parameters, answers: Answers) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The log odds of membership, and those of forgery past the threshold."""
    features = _features(answers, parameters.moved, parameters.gradients)
    evidence = classifier.log_odds(parameters.evidence, features[:_EVIDENCE_FEATURES])
    return evidence, -classifier.log_odds(parameters.detector, features) - parameters.threshold


def _levelled(values: Any, plateau: Any) -> Any:
    return values.clip(max=plateau[0]) + (values - plateau[1]).clip(min=0)


def _plateau(members: np.ndarray, honest: np.ndarray, least_auc: float) -> Float[np.ndarray, " 2"]:
    """In the middle of the range a forger can outdo most members, and a tie is better than that.

    The plateau reaches down as far as it can while the honest AUC stays at `least_auc`.
    """
    levels = np.quantile(members, np.linspace(_PLATEAU_TOP, 0.15, 15)).astype(np.float32)
    plateau = levels[[0, 0]]
    for wider in (np.array([level, levels[0]]) for level in levels[1:]):
        if metrics.auc(_levelled(members, wider), _levelled(honest, wider)) < least_auc:
            break
        plateau = wider
    return plateau


def smooth_score(parameters: Parameters, answers: Answers) -> Float[Array, ""]:
    """One record's score without its plateau and its corner, for a forger to ascend."""
    evidence, suspicion = _parts(parameters, answers)
    return evidence - jax.nn.softplus(4 * suspicion) / 4


@jax.jit
def scores(
    parameters: Parameters, answers: Answers
) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
    """The robust score, and its detector's. Both are higher for a genuine member."""
    with jax.default_matmul_precision("highest"):
        evidence, suspicion = jax.vmap(_parts, (None, 0))(parameters, answers)
    return _levelled(evidence - jax.nn.relu(suspicion), parameters.plateau), -suspicion


def concatenate(sets: Sequence[Any]) -> Answers:
    return Answers(*map(np.concatenate, zip(*sets, strict=True)))


def fit(
    seed: int,
    members: Answers,
    honest: Answers,
    forged: Sequence[Answers],
    aimed: Sequence[Answers],
    gradients: bool = True,
) -> Parameters:
    """From a shadow that stands in for the target. `aimed` were forged against earlier fits."""
    sets = (members, honest, concatenate(forged), concatenate(aimed or forged))
    everything, ends = concatenate(sets), np.cumsum([np.shape(s.target)[0] for s in sets[:-1]])
    still, moving = (
        np.split(np.asarray(_all_features(everything, m, gradients)), ends) for m in (False, True)
    )
    # A model that trained without augmentation knows its members only as they lie.
    still_auc, moved_auc = (metrics.auc(ins[:, 0], outs[:, 0]) for ins, outs, *_ in (still, moving))
    moved = moved_auc > still_auc - _MOVED_HANDICAP
    ins, outs, fakes, aims = moving if moved else still

    few = slice(_EVIDENCE_FEATURES)
    evidence = classifier.fit(
        seed, [(ins[:, few], 1.0)], [(outs[:, few], 0.5), (aims[:, few], 0.5)]
    )
    # Answers that no image gives keep a forger from hiding where there were no examples.
    unseen = np.tile(ins, (8, 1))
    unseen += ins.std(0) * np.random.default_rng(seed).standard_normal(unseen.shape, np.float32)
    detector = classifier.fit(
        seed, [(ins, 0.7), (outs, 0.3)], [(fakes, 0.4), (aims, 0.4), (unseen, 0.2)]
    )
    flags = np.bool_(moved), np.bool_(gradients)
    parameters = Parameters(evidence, detector, np.float32(0), *flags, np.zeros(2, np.float32))
    genuine = concatenate([members, honest])
    suspicion = -np.asarray(scores(parameters, genuine)[1])[: len(ins)]
    parameters = parameters._replace(threshold=np.float32(np.quantile(suspicion, _UNPENALISED)))
    high, low = np.split(np.asarray(scores(parameters, genuine)[0]), ends[:1])
    least_auc = max(metrics.auc(high, low) - _PLATEAU_COST, still_auc + 0.01)
    return parameters._replace(plateau=_plateau(high, low, least_auc))
