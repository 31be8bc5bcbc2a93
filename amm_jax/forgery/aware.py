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
from amm_jax.forgery.forgers import Forger
from amm_jax.forgery.loop import Ascent, Image, Step
from amm_jax.forgery.objectives import Knowledge, Value, random_view
from amm_jax.signals import example_margin, margins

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
_WARM_UP_VIEWS = 3
_MEMORY = 0.6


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


def _answers(
    knowledge: Knowledge, image: Image, label: Int[Array, ""], key: PRNGKeyArray
) -> Float[Array, "2 probes"]:
    """The robust score's probes, with one random move in place of the mean over secret ones."""
    filtered = probes.denoised(image, knowledge.score[1])
    moved = jax.vmap(random_view, (None, 0, None))(knowledge, filtered, key)
    views, labels = (
        jnp.concatenate([filtered[: probes.IN_PLACE], moved]),
        jnp.full(probes.PROBES, label),
    )
    references = jnp.stack([margins(shadow, views, labels) for shadow in knowledge.shadows])
    return jnp.stack([margins(knowledge.target, views, labels), references.mean(0)])


def _first_answers(
    knowledge: Knowledge, image: Image, label: Int[Array, ""], key: PRNGKeyArray
) -> Float[Array, "2 probes"]:
    return jax.lax.map(
        lambda k: _answers(knowledge, image, label, k), jax.random.split(key, _WARM_UP_VIEWS)
    ).mean(0)


def robust_score(
    knowledge: Knowledge, image: Image, step: Step
) -> tuple[Float[Array, ""], Float[Array, "2 probes"]]:
    """The score's slope at a running mean of the answers, times this draw's slope in the pixels."""
    drawn = _answers(knowledge, image, step.label, step.key)
    fixed = jax.lax.stop_gradient(drawn)
    keep = jnp.where(jnp.arange(probes.PROBES) < probes.IN_PLACE, 0, _MEMORY)[None]
    estimate = keep * step.memory + (1 - keep) * fixed
    return robust.smooth_score(knowledge.score[0], estimate + drawn - fixed), estimate


AT_ATTACK = Forger(
    Ascent(attack_score), step_size=0.5, momentum=0.5, steps=lambda steps: steps // 5
)
AT_ROBUST = Forger(
    Ascent(robust_score, remember=_first_answers),
    step_size=0.5,
    momentum=0.8,
    steps=lambda steps: 2 * steps // 5,
)
