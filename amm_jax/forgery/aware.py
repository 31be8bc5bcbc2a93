"""Forgers that ascend the defender's own score.

They know the method and its parameters. Unless the audit has a secret, they also have the
defender's shadows and views.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from amm_jax.attacks.scores import mean_margin, offline_log_ratio
from amm_jax.defence import gradient, probes, robust
from amm_jax.defence.probes import Answers
from amm_jax.forgery import estimate
from amm_jax.forgery.estimate import Estimate, mean_where, running_mean, valued
from amm_jax.forgery.forger import Forger
from amm_jax.forgery.loop import Ascent, Step
from amm_jax.forgery.objectives import Knowledge
from amm_jax.signals import example_gradient_norm, example_margin
from amm_jax.views import Image, Moves

# Each attack's smooth stand-in: the target's margin, its gap to the OUT shadows', RMIA's ratio in
# both forms, LiRA's likelihood ratio, and the tempered ratio that leads `combined`.
FAMILIES = ("loss", "gap", "ratio", "ratio_online", "lira_online", "combined")
_TEMPERED = (1.0, 1.5)  # the level and the temperature
_ASSUMED_GAIN = 2.0  # of an IN shadow's margin, for a forger who has none
_SLOPE_MEMORY = 0.85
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
    in_spread: Float[ArrayLike, ""] = 1.0
    views: Moves | None = None  # if the attack reads more than the image as it lies


def _stretched(log_ratio: Array) -> Array:
    return jnp.arcsinh(1e4 * log_ratio)


def _online_log_ratio(target: Array, shadows: Float[Array, " m"], seen: Bool[Array, " m"]) -> Array:
    """Without IN shadows, the offline one."""
    online = offline_log_ratio(target, mean_margin(shadows, jnp.ones_like(seen)), 1.0)
    return jnp.where(
        seen.any(), online, offline_log_ratio(target, mean_margin(shadows, ~seen), 0.3)
    )


def attack_score(
    knowledge: Knowledge, image: Image, step: Step
) -> tuple[Float[Array, ""], Estimate]:
    aim: AttackAim = knowledge.score
    start, seen, _ = step.memory
    view = step.number % start.shape[1]
    shown = estimate.viewed(knowledge, image, view)
    asked, log_norm = example_gradient_norm(
        knowledge.target, shown, step.label, knowledge.gradient_norm
    )
    memory, drift, drifts = estimate.updated(
        knowledge, step.memory, step, image, view, asked - start[0, view]
    )
    value = jnp.where(jnp.ptp(start[0]) > 0, start[0].mean() + drift, asked)  # one view is exact
    shadows = start[1:].mean(1) + drifts

    out = mean_where(shadows, ~seen)
    inside = jnp.where(seen.any(), mean_where(shadows, seen), out + _ASSUMED_GAIN)
    ratio = _stretched(offline_log_ratio(value, mean_margin(shadows, ~seen), aim.a))
    level, temperature = _TEMPERED
    tempered = [(margins - level) / temperature for margins in (value, shadows)]
    by_family = [
        value,
        value - out,
        ratio,
        _stretched(_online_log_ratio(value, shadows, seen)),
        jnp.square((value - out) / aim.spread) - jnp.square((value - inside) / aim.in_spread),
        _stretched(_online_log_ratio(tempered[0], tempered[1], seen)),
    ]
    plain = jnp.stack(by_family)[aim.family]

    knots = _stretched(jnp.asarray(aim.ratios))
    log_strengths = [
        jax.nn.log_sigmoid(value),
        jax.scipy.special.log_ndtr((value - out) / aim.spread),
        jax.nn.logsumexp(jax.nn.log_sigmoid(ratio - knots)) - jnp.log(len(knots)),
    ]
    log_strength = jnp.stack(log_strengths)[jnp.minimum(aim.family, 2)]
    # The log of minus the log score keeps its gradient's scale as the score nears its ceiling.
    shortfall = -gradient.log_weight(log_norm, aim.lam) - log_strength
    hardened = -jnp.log(jnp.maximum(shortfall, 0) + 1e-6)
    return jnp.where(aim.hardened, hardened, plain), memory


class Memory(NamedTuple):
    margins: Estimate
    slope: Image  # the running mean of the target's, over the moves
    lit: Bool[Array, "h w c"]  # pixels that are neither black nor white in the original


def _attack_memory(image: Image, start: Array, seen: Array) -> Estimate:
    return estimate.begin(start, seen)


def _robust_memory(image: Image, start: Array, seen: Array) -> Memory:
    return Memory(estimate.begin(start, seen), jnp.zeros_like(image), (image > 0) & (image < 1))


def robust_score(knowledge: Knowledge, image: Image, step: Step) -> tuple[Float[Array, ""], Memory]:
    """View 0 is the image as it lies, and the others are the moves."""
    parameters: robust.Parameters = knowledge.score
    start, seen, _ = step.memory.margins
    view = 1 + step.number % (start.shape[1] - 1)
    cleaned = probes.cleaned(image, parameters.dead_zone)
    # A pixel that could leave the dead zone keeps its gradient inside it.
    cleaned = jnp.where(step.memory.lit, valued(cleaned, image), cleaned)

    def ask(at: Image, one: Int[Array, ""]) -> Float[Array, ""]:
        return example_margin(knowledge.target, estimate.viewed(knowledge, at, one), step.label)

    values, slopes = jax.lax.map(
        lambda one: jax.value_and_grad(ask)(stop_gradient(cleaned), one), jnp.stack([0, view])
    )
    still, moved = valued(values, (slopes * cleaned[None]).sum((1, 2, 3)))
    read = jnp.where(parameters.moved, view, 0)
    margins, drift, drifts = estimate.updated(
        knowledge, step.memory.margins, step, cleaned, read, moved - start[0, view]
    )
    slope = running_mean(step.memory.slope, slopes[1], step, _SLOPE_MEMORY)

    at_start = probes.still_and_moved(start.T).T
    target = jnp.stack([still, at_start[0, 1] + drift])
    shadows = at_start[1:] + drifts[:, None]
    if knowledge.paired:
        shadows = jnp.where(seen[::2, None], shadows[1::2], shadows[::2])
    slopes = jnp.stack([slopes[0], slope])
    detail = probes.faint_detail(image)
    imprint = probes.imprint(detail, slopes)
    denoised = target - (slopes * detail[-1:]).sum((1, 2, 3))  # the detail is a level at most
    answers = Answers(target, shadows, denoised, valued(imprint, _IMPRINT_SLOPE * imprint))
    return robust.smooth_score(parameters, answers), Memory(margins, slope, step.memory.lit)


Aim = AttackAim | robust.Parameters
SCORE_AWARE = Forger(
    "score_aware",
    "knows the scores and ascends each in turn; the worst of those",
    Ascent(attack_score, first_memory=_attack_memory, keeps_best=True),
    step_size=0.5,
    momentum=0.6,
    steps=lambda steps: steps // 5,
    uses_shadows=True,
)


def aimed(name: str, aim: Aim) -> Forger:
    """The variant of `score_aware` that ascends one score's smooth stand-in."""
    forger = dataclasses.replace(SCORE_AWARE, variant=name, aim=aim)
    if isinstance(aim, robust.Parameters):
        ascent = Ascent(robust_score, first_memory=_robust_memory, keeps_best=True)
        return dataclasses.replace(
            forger, ascent=ascent, step_size=0.35, momentum=0.85, steps=lambda steps: steps
        )
    if aim.views is None:
        return forger
    return dataclasses.replace(forger, momentum=0.85, steps=lambda steps: 2 * steps // 5)
