"""Forgers that ascend the defender's own score.

They know the method and its parameters, and have shadows of their own. They are given neither the
defender's shadows nor the seed of its views.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from amm_jax.attacks.scores import offline_log_ratio
from amm_jax.defence import gradient, probes, robust
from amm_jax.defence.probes import Answers
from amm_jax.forgery.forger import Forger
from amm_jax.forgery.loop import Ascent, Step
from amm_jax.forgery.objectives import Knowledge, Value
from amm_jax.signals import Predict, example_margin
from amm_jax.views import Image, Moves, draw

# Each attack's smooth stand-in: the target's margin, its gap to the shadows', or RMIA's ratio.
FAMILIES = ("loss", "gap", "ratio")
_MARGIN_MEMORY, _SLOPE_MEMORY = 0.7, 0.85
_IMPRINT_SLOPE = 0.25  # in full, its steep gradient would set the sign of every pixel's step


class AttackAim(NamedTuple):
    """An attack's score, with or without AR-MIA's weight."""

    family: Int[ArrayLike, ""]
    hardened: Bool[ArrayLike, ""]
    lam: Float[ArrayLike, ""]
    l1: Bool[ArrayLike, ""]
    a: Float[ArrayLike, ""]
    spread: Float[ArrayLike, ""]  # of the OUT margins
    ratios: Float[ArrayLike, " knots"]  # quantiles of RMIA's log ratio over the population


def attack_score(knowledge: Knowledge, image: Image, step: Step) -> Value:
    aim: AttackAim = knowledge.score
    # One backward pass gives both the slope and the norm; a ReLU network's norm is locally flat.
    value, slope = jax.value_and_grad(example_margin, 1)(
        knowledge.target, stop_gradient(image), step.label
    )
    value = _valued(value, jnp.vdot(slope, image))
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
    """Running means over the forger's own random moves."""

    margins: Float[Array, " 2"]  # of the target, and of the reference
    slope: Image


def _blank(image: Image) -> Memory:
    return Memory(jnp.zeros(2), jnp.zeros_like(image))


def _valued(value: Array, slope_of: Array) -> Array:
    """Equal to `value`, with the gradient of `slope_of`."""
    return stop_gradient(value) + slope_of - stop_gradient(slope_of)


def robust_score(knowledge: Knowledge, image: Image, step: Step) -> tuple[Float[Array, ""], Memory]:
    """The score's slope at a running mean of the answers, times this draw's slope in the pixels."""
    parameters: robust.Parameters = knowledge.score
    flip, offset = draw(step.key, 1, knowledge.flip, knowledge.shift)
    moves = Moves(jnp.append(False, flip), jnp.vstack([jnp.zeros((1, 2), int), offset]))

    def ask(predict: Predict, at: Image, one: Moves) -> Float[Array, ""]:
        return probes.moved_margin(at, predict, step.label, one, knowledge.shift)

    def mean(old: Array, new: Array, memory: float) -> Array:
        keep = jnp.minimum(memory, step.number / (step.number + 1))
        return _valued(keep * old + (1 - keep) * new, new)

    ask_target = jax.value_and_grad(ask, argnums=1)
    values, slopes = jax.lax.map(
        lambda one: ask_target(knowledge.target, stop_gradient(image), one), moves
    )
    still, moved = _valued(values, (slopes * image[None]).sum((1, 2, 3)))
    read = jax.tree.map(lambda pair: jnp.where(parameters.moved, pair[1], pair[0]), moves)
    reference = jnp.stack([ask(shadow, image, read) for shadow in knowledge.shadows]).mean()
    margins = mean(step.memory.margins, jnp.stack([moved, reference]), _MARGIN_MEMORY)
    slope = mean(step.memory.slope, slopes[1], _SLOPE_MEMORY)

    target, slopes, detail = (
        jnp.stack([still, margins[0]]),
        jnp.stack([slopes[0], slope]),
        probes.faint_detail(image),
    )
    imprint = probes.imprint(detail, slopes)
    denoised = target - (slopes * detail[-1:]).sum((1, 2, 3))  # the detail is a level at most
    answers = Answers(
        target, jnp.full(2, margins[1]), denoised, _valued(imprint, _IMPRINT_SLOPE * imprint)
    )
    return robust.smooth_score(parameters, answers), Memory(margins, slope)


Aim = AttackAim | robust.Parameters
SCORE_AWARE = Forger(
    "score_aware",
    "knows the scores and ascends each in turn; the worst of those",
    Ascent(attack_score),
    step_size=0.5,
    momentum=0.5,
    steps=lambda steps: steps // 5,
    uses_shadows=True,
)


def aimed(name: str, aim: Aim) -> Forger:
    """The variant of `score_aware` that ascends one score's smooth stand-in."""
    forger = dataclasses.replace(SCORE_AWARE, variant=name, aim=aim)
    if isinstance(aim, AttackAim):
        return forger
    return dataclasses.replace(
        forger,
        ascent=Ascent(robust_score, first_memory=_blank),
        step_size=0.35,
        momentum=0.85,
        steps=lambda steps: steps,
    )
