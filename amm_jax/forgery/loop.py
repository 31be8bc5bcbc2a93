"""The one forging loop: ascent of an objective inside a threat's ball."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from amm_jax.forgery.threat import Images, Threat
from amm_jax.views import Image


class Step(NamedTuple):
    """What an objective knows of one example at one step, beside its pixels."""

    label: Int[Array, ""]
    key: PRNGKeyArray
    number: Int[Array, ""]
    memory: PyTree


# (knowledge, image, step) -> (the value to raise, the memory for the next step)
Objective = Callable[[PyTree, Image, Step], tuple[Float[Array, ""], PyTree]]
# (step, steps) -> the step size, as a share of the first
Schedule = Callable[[Int[Array, ""], Int[ArrayLike, ""]], Float[ArrayLike, ""]]


def cosine(step: Int[Array, ""], steps: Int[ArrayLike, ""]) -> Float[Array, ""]:
    return (1 + jnp.cos(jnp.pi * step / steps)) / 2


def constant(step: Int[Array, ""], steps: Int[ArrayLike, ""]) -> float:
    return 1.0


def geometric(step: Int[Array, ""], steps: Int[ArrayLike, ""]) -> Float[Array, ""]:
    return 0.9 ** (step.astype(jnp.float32) + 1)


class Budget(NamedTuple):
    """The numbers of an ascent. They are traced, so new ones never compile again."""

    epsilon: Float[ArrayLike, ""]
    steps: Int[ArrayLike, ""]
    step_size: Float[ArrayLike, ""]  # the first one, as a share of epsilon
    momentum: Float[ArrayLike, ""]


@dataclasses.dataclass(frozen=True)
class Ascent:
    objective: Objective
    schedule: Schedule = cosine
    random_start: bool = False
    first_memory: Callable[..., PyTree] | None = None  # of the image, and any notes on the record
    keeps_best: bool = False  # whether it gives its best iterate, in place of its last


class Iterate(NamedTuple):
    images: Images
    velocity: Images
    memory: PyTree
    best: Images
    best_value: Float[Array, " b"]


def begin(
    ascent: Ascent,
    threat: Threat,
    budget: Budget,
    images: Images,
    keys: PRNGKeyArray,
    *notes: Array,
) -> Iterate:
    memory = jax.vmap(ascent.first_memory)(images, *notes) if ascent.first_memory else None
    if ascent.random_start:
        noise = jax.vmap(
            lambda key: jax.random.uniform(key, images.shape[1:], images.dtype, -1, 1)
        )(keys)
        images = threat.project(images + budget.epsilon * noise, images, budget.epsilon)
    return Iterate(images, jnp.zeros_like(images), memory, images, jnp.full(len(images), -jnp.inf))


def advance(
    ascent: Ascent,
    threat: Threat,
    knowledge: PyTree,
    budget: Budget,
    originals: Images,
    labels: Int[Array, " b"],
    keys: PRNGKeyArray,
    iterate: Iterate,
    start: Int[ArrayLike, ""],
    stop: Int[ArrayLike, ""],
) -> Iterate:
    """Steps `start` to `stop` of the ascent."""
    axes: Any = (0, 0, None, 0)
    of_one = jax.value_and_grad(ascent.objective, argnums=1, has_aux=True)
    gradient = jax.vmap(of_one, (None, 0, Step(*axes)))

    def body(index: Int[Array, ""], iterate: Iterate) -> Iterate:
        step_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, index)
        (value, memory), slope = gradient(
            knowledge, iterate.images, Step(labels, step_keys, index, iterate.memory)
        )
        velocity = budget.momentum * iterate.velocity + (1 - budget.momentum) * slope
        size = budget.epsilon * budget.step_size * ascent.schedule(index, budget.steps)
        moved = iterate.images + size * threat.direction(velocity)
        best, best_value = iterate.best, iterate.best_value
        if ascent.keeps_best:
            best = jnp.where((value >= best_value)[:, None, None, None], iterate.images, best)
            best_value = jnp.maximum(value, best_value)
        images = threat.project(moved, originals, budget.epsilon)
        return Iterate(images, velocity, memory, best, best_value)

    return jax.lax.fori_loop(start, stop, body, iterate)


def shrink(
    confidence: Callable[[Images], Float[Array, " b"]],
    goals: Float[Array, " b"],
    originals: Images,
    forged: Images,
    keys: PRNGKeyArray,
    rounds: int = 7,
) -> Images:
    """The least multiple of each perturbation whose confidence reaches its goal, by bisection.

    Rounding is dithered: otherwise all the pixels at the ball's edge would change level at once.
    """
    dither = jax.vmap(
        lambda key: jax.random.uniform(key, originals.shape[1:], minval=0.01, maxval=0.99)
    )(keys)

    def scaled(share: Float[Array, " b"]) -> Images:
        return (
            jnp.floor(
                255 * (originals + share[:, None, None, None] * (forged - originals)) + dither
            )
            / 255
        )

    def bisect(index: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = jnp.where(index == 0, 0, (low + high) / 2)  # the original may be enough
        reached = confidence(scaled(middle)) >= goals
        return jnp.where(reached, low, middle), jnp.where(reached, middle, high)

    return scaled(
        jax.lax.fori_loop(0, rounds + 1, bisect, (jnp.zeros_like(goals), jnp.ones_like(goals)))[1]
    )
