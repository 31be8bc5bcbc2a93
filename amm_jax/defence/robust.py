"""The robust score: evidence of membership, less a penalty for looking forged.

The evidence is a ratio of the target to the OUT shadows, over many views. It is a fixed formula,
since a fitted one has bumps that a forger can climb. The detector sees all the answers. It can only
subtract, and it leaves most honest images alone, so a forger gains nothing by looking more genuine
than they do.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from amm_jax import metrics
from amm_jax.attacks.scores import mean_margin, offline_log_ratio
from amm_jax.compiling import quickly
from amm_jax.defence import classifier
from amm_jax.defence.classifier import Classifier
from amm_jax.defence.probes import Answers

_LEVEL, _TEMPERATURE, _A = 1.0, 1.5, 0.3  # of the margins in the ratio, and RMIA's a
_UNPENALISED = 0.98  # the share of members
_MOVED_HANDICAP = 0.02  # of honest AUC, given up because moves are harder to forge
_PLATEAU_COST = 0.03  # of honest AUC at most
_LEAD = 0.005  # of honest AUC over the plain ratio, which the plateau may not spend


class Parameters(NamedTuple):
    detector: Classifier
    threshold: Float[ArrayLike, ""]
    moved: Bool[ArrayLike, ""]  # whether the evidence is read under the moves
    gradients: Bool[ArrayLike, ""]  # whether the detector sees the imprint
    plateau: Float[ArrayLike, " 2"]  # scores in this range count as equal
    dead_zone: Float[ArrayLike, ""] = 0.0  # see `probes.cleaned`
    evidence: Classifier | None = None  # that a stored run may have been calibrated with


def _read(answers: Answers, moved: Bool[ArrayLike, ""]) -> tuple[Array, Float[Array, " shadows"]]:
    column = jnp.asarray(moved, int)
    return jnp.asarray(answers.target)[column], jnp.asarray(answers.reference)[:, column]


def _evidence(answers: Answers, moved: Bool[ArrayLike, ""]) -> Float[Array, ""]:
    """RMIA's offline ratio of tempered probabilities, stretched around 1, where most records lie.

    Easy records fall in the middle whatever is done to them.
    """
    own, shadows = ((margins - _LEVEL) / _TEMPERATURE for margins in _read(answers, moved))
    return jnp.arcsinh(1e4 * offline_log_ratio(own, mean_margin(shadows, True), _A)) / 4


def _features(
    answers: Answers, moved: Bool[ArrayLike, ""], gradients: Bool[ArrayLike, ""]
) -> Float[Array, " features"]:
    """Stored runs fix their order."""
    target, _, denoised, imprint = map(jnp.asarray, answers)
    own, shadows = _read(answers, moved)
    others = shadows.mean()
    ratio = jnp.arcsinh(100 * offline_log_ratio(own, others, _A))
    traces = [jnp.diff(target), target - denoised, gradients * imprint.ravel()]
    return jnp.concatenate([jnp.stack([ratio, own, others, own - others]), *traces])


@quickly
def _all(answers: Answers, moved: Bool[ArrayLike, ""], gradients: Bool[ArrayLike, ""]) -> Any:
    return jax.vmap(lambda one: (_evidence(one, moved), _features(one, moved, gradients)))(answers)


def _parts(parameters: Parameters, answers: Answers) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The evidence, and the log odds of forgery past the threshold."""
    features = _features(answers, parameters.moved, parameters.gradients)
    suspicion = -classifier.log_odds(parameters.detector, features) - parameters.threshold
    if parameters.evidence is None:
        return _evidence(answers, parameters.moved), suspicion
    return classifier.log_odds(parameters.evidence, features[:4]), suspicion


def _levelled(values: Any, plateau: Any) -> Any:
    return values.clip(max=plateau[0]) + (values - plateau[1]).clip(min=0)


def _plateau(
    members: np.ndarray, honest: np.ndarray, forged: np.ndarray, plain_auc: float
) -> Float[np.ndarray, " 2"]:
    """Where a forger can outdo members at will, a tie is better. Honest AUC counts half as much."""
    levels = np.quantile(members, np.linspace(0.05, 0.95, 10)).astype(np.float32)

    def auc(plateau: np.ndarray, negatives: np.ndarray) -> float:
        return metrics.auc(_levelled(members, plateau), _levelled(negatives, plateau))

    least = max(metrics.auc(members, honest) - _PLATEAU_COST, plain_auc + _LEAD)
    ranges = map(np.array, itertools.combinations(levels, 2))
    affordable = [levels[[0, 0]], *(one for one in ranges if auc(one, honest) >= least)]
    return max(affordable, key=lambda one: auc(one, forged) + auc(one, honest) / 2)


def smooth_score(parameters: Parameters, answers: Answers) -> Float[Array, ""]:
    """One record's score without its plateau and its corner, for a forger to ascend."""
    evidence, suspicion = _parts(parameters, answers)
    return evidence - jax.nn.softplus(4 * suspicion) / 4


smooth_scores = quickly(jax.vmap(smooth_score, (None, 0)))


@quickly
def scores(
    parameters: Parameters, answers: Answers
) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
    """The robust score, and its detector's. Both are higher for a genuine member."""
    with jax.default_matmul_precision("highest"):
        evidence, suspicion = jax.vmap(_parts, (None, 0))(parameters, answers)
    return _levelled(evidence - jax.nn.relu(suspicion), parameters.plateau), -suspicion


def margins(
    parameters: Parameters, answers: Answers
) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " n"]]:
    """The target's and the OUT shadows' mean, as the evidence reads them."""
    read = int(np.asarray(parameters.moved))
    return np.asarray(answers.target)[:, read], np.asarray(answers.reference)[..., read].mean(1)


def concatenate(sets: Sequence[Any]) -> Answers:
    return Answers(*map(np.concatenate, zip(*sets, strict=True)))


def fit(
    seed: int,
    members: Answers,
    honest: Answers,
    forged: Sequence[Answers],
    aimed: Sequence[Answers],
    gradients: bool = True,
    dead_zone: float = 0.0,
) -> Parameters:
    """From a shadow that stands in for the target. `aimed` were forged against earlier fits."""
    sets = (members, honest, concatenate(forged), concatenate(aimed or forged))
    everything, ends = concatenate(sets), np.cumsum([np.shape(s.target)[0] for s in sets[:-1]])
    still, moving = (
        [np.split(np.asarray(part), ends) for part in _all(everything, moved, gradients)]
        for moved in (False, True)
    )
    # A model that trained without augmentation knows its members only as they lie.
    still_auc, moved_auc = (metrics.auc(ins, outs) for (ins, outs, *_), _ in (still, moving))
    moved = moved_auc > still_auc - _MOVED_HANDICAP
    plain_auc = metrics.auc(*(features[:, 0] for features in still[1][:2]))
    (high, low, _, lifted), (ins, outs, fakes, aims) = moving if moved else still

    # Answers that no image gives keep a forger from hiding where there were no examples.
    unseen = np.tile(ins, (8, 1))
    unseen += ins.std(0) * np.random.default_rng(seed).standard_normal(unseen.shape, np.float32)
    detector = classifier.fit(
        seed, [(ins, 0.7), (outs, 0.3)], [(fakes, 0.4), (aims, 0.4), (unseen, 0.2)]
    )
    return Parameters(
        detector,
        threshold=np.float32(np.quantile(-classifier.all_log_odds(detector, ins), _UNPENALISED)),
        moved=np.bool_(moved),
        gradients=np.bool_(gradients),
        plateau=_plateau(high, low, lifted, plain_auc),  # as if forgers slip past the detector
        dead_zone=np.float32(dead_zone),
    )
