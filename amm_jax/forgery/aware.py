"""Forgers that ascend the defender's own score.

They know the method and its parameters, and have shadows of their own. They know neither the
defender's shadows nor the seed of its views.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from amm_jax.attacks.scores import offline_log_ratio
from amm_jax.defence import gradient, probes, robust
from amm_jax.defence.probes import Answers
from amm_jax.forgery.forgers import Forger
from amm_jax.forgery.loop import Ascent, Image, Step
from amm_jax.forgery.objectives import Knowledge, Value
from amm_jax.signals import Predict, example_margin
from amm_jax.views import draw

# The smooth stand-in for each attack: the target's margin, its gap to the shadows', or RMIA's ratio.
FAMILIES = ("loss", "gap", "ratio")
FAMILY_OF = {
    "loss": "loss",
    "lira_offline": "gap",
    "attack_r": "gap",
    "lira_online": "gap",
    "rmia": "ratio",
    "rmia_online": "ratio",
}
_MARGIN_MEMORY, _SLOPE_MEMORY = 0.6, 0.85


class Aim(NamedTuple):
    """An attack's score, with or without AR-MIA's weight."""

    family: Int[ArrayLike, ""]
    hardened: Bool[ArrayLike, ""]
    lam: Float[ArrayLike, ""]
    l1: Bool[ArrayLike, ""]
    a: Float[ArrayLike, ""]
    spread: Float[ArrayLike, ""]  # of the OUT margins
    ratios: Float[ArrayLike, " knots"]  # quantiles of RMIA's log ratio over the population


def attack_score(knowledge: Knowledge, image: Image, step: Step) -> Value:
    aim: Aim = knowledge.score
    # One backward pass gives both the slope and the norm; a ReLU network's norm is locally flat.
    value, slope = jax.value_and_grad(example_margin, 1)(
        knowledge.target, jax.lax.stop_gradient(image), step.label
    )
    value += jnp.vdot(slope, image - jax.lax.stop_gradient(image))
    out = jnp.mean(
        jnp.stack([example_margin(shadow, image, step.label) for shadow in knowledge.shadows])
    )
    ratio = offline_log_ratio(value, out, aim.a)
    stretched, knots = jnp.arcsinh(1e4 * ratio), jnp.arcsinh(1e4 * jnp.asarray(aim.ratios))
    rank = jax.nn.logsumexp(jax.nn.log_sigmoid(stretched - knots))
    plain = jnp.stack([value, value - out, stretched])[aim.family]
    log_strength = jnp.stack(
        [jax.nn.log_sigmoid(value), jax.scipy.special.log_ndtr((value - out) / aim.spread), rank]
    )[aim.family]
    norm = jnp.where(aim.l1, jnp.abs(slope).sum(), jnp.linalg.norm(slope)) + 1e-30
    log_weight = gradient.log_weight(jax.nn.log_sigmoid(-value) + jnp.log(norm), aim.lam)
    # The log of minus the log score keeps its gradient's scale as the score nears its ceiling.
    ceiling = jnp.where(aim.family == FAMILIES.index("ratio"), jnp.log(len(knots)), 0)
    hardened = -jnp.log(jnp.maximum(ceiling - log_weight - log_strength, 0) + 1e-6)
    return jnp.where(aim.hardened, hardened, plain), None


class Memory(NamedTuple):
    """Running means, over the forger's own random moves, of the answers and of the gradient."""

    answers: Answers
    slope: Image


def _linearised(
    predict: Predict,
    images: Float[Array, "k h w c"],
    moves: probes.Moves,
    shift: int,
    label: Int[Array, ""],
) -> tuple[Float[Array, " k"], Float[Array, "k h w c"]]:
    """Margins that are right to first order in `images`, and their slopes, from one small loop."""
    fixed = jax.lax.stop_gradient(images)
    values, slopes = jax.lax.map(
        lambda pair: jax.value_and_grad(probes.moved_margin)(
            pair[0], predict, label, pair[1], shift
        ),
        (fixed, moves),
    )
    return values + (slopes * (images - fixed)).sum((1, 2, 3)), slopes


def _blank(knowledge: Knowledge, image: Image, label: Int[Array, ""], key: PRNGKeyArray) -> Memory:
    return Memory(Answers(*[jnp.zeros(2)] * 3, jnp.zeros((2, 2))), jnp.zeros_like(image))


def robust_score(knowledge: Knowledge, image: Image, step: Step) -> tuple[Float[Array, ""], Memory]:
    """The score's slope at a running mean of the answers, times this draw's slope in the pixels."""
    flip, offset = draw(step.key, 1, knowledge.flip, knowledge.shift)
    moves = probes.Moves(jnp.append(False, flip), jnp.vstack([jnp.zeros((1, 2), int), offset]))
    detail, both = probes.faint_detail(image), jnp.stack([image, image])
    twice = jax.tree.map(lambda x: jnp.concatenate([x, x]), moves)
    images = jnp.concatenate([both, both - detail[-1:]])
    target, slopes = _linearised(knowledge.target, images, twice, knowledge.shift, step.label)
    references = [
        _linearised(shadow, both, moves, knowledge.shift, step.label)[0]
        for shadow in knowledge.shadows
    ]

    def mean(old: Array, new: Array, memory: ArrayLike) -> Array:
        keep = jnp.minimum(memory, step.index / (step.index + 1))
        return (
            keep * old + (1 - keep) * jax.lax.stop_gradient(new) + new - jax.lax.stop_gradient(new)
        )

    slope = mean(step.memory.slope, slopes[1], _SLOPE_MEMORY)
    drawn = (target[:2], jnp.stack(references).mean(0), target[2:])
    margins = (
        mean(old, new, jnp.array([0, _MARGIN_MEMORY]))
        for old, new in zip(step.memory.answers, drawn, strict=False)
    )
    answers = Answers(*margins, probes.imprint(detail, jnp.stack([slopes[0], slope])))
    return robust.smooth_score(knowledge.score, answers), Memory(answers, slope)


AT_ATTACK = Forger(
    Ascent(attack_score), step_size=0.5, momentum=0.5, steps=lambda steps: steps // 5
)
AT_ROBUST = Forger(
    Ascent(robust_score, remember=_blank),
    step_size=0.5,
    momentum=0.8,
    steps=lambda steps: 2 * steps // 5,
)
