"""Ways to make reference models from the target itself, with no knowledge of its recipe."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from amm_jax import signals
from amm_jax.models.model import features
from amm_jax.program import Program
from amm_jax.signals import Predict
from amm_jax.views import Moves, move, to_unit

_FIRST_RATE, _LEAST_RATE, _MOST_RATE = 0.004, 0.001, 0.08  # as shares of a matrix's length
_VECTOR_RATE = 0.3  # of that rate, in Adam's own units
_HEATING = 0.25  # the share of the steps in which the rate is sought
_HOT = 1.4  # times the target's loss on unseen records
_HEAD_STEPS, _HEAD_BATCH, _HEAD_STEP = 300, 256, 0.1

Heads = tuple[Float[Array, "heads features classes"], Float[Array, "heads classes"]]


def _length(x: Array) -> Float[Array, ""]:
    return jnp.sqrt(jnp.square(x).sum() + 1e-24)


class _Heat(NamedTuple):
    step: Int[Array, ""]
    rate: Float[Array, ""]
    loss: Float[Array, ""]  # a running mean


@dataclasses.dataclass(frozen=True)
class Reheating:
    """An optimizer that makes a trained model forget its members, and then learn other records.

    The rate rises until the model fits its batches worse than the target fits unseen records, is
    held there, and then falls to 0. Each weight matrix turns along Adam's direction and keeps its
    length, so that no scale of weights matters and none can blow up.
    """

    unseen_loss: float

    def __call__(self, steps: int) -> optax.GradientTransformation:
        goal = _HOT * self.unseen_loss

        def init(_: PyTree) -> _Heat:
            return _Heat(jnp.zeros((), int), jnp.float32(_FIRST_RATE), jnp.float32(goal))

        def update(
            directions: PyTree, heat: _Heat, params: PyTree, *, value: Array, **_: Any
        ) -> tuple[PyTree, _Heat]:
            loss = 0.8 * heat.loss + 0.2 * value
            sought = heat.rate * jnp.exp(0.15 * jnp.clip(1 - loss / goal, -0.3, 0.5))
            sought = jnp.clip(sought, _LEAST_RATE, _MOST_RATE)
            peak = jnp.where(heat.step < _HEATING * steps, sought, heat.rate)
            rate = peak * jnp.minimum(1, (steps - heat.step) / ((1 - _HEATING) * steps))

            def change(direction: Array, weights: Array) -> Array:
                if sum(size > 1 for size in weights.shape) < 2:
                    return -rate * _VECTOR_RATE * direction
                length = _length(weights)
                moved = weights - rate * length * direction / _length(direction)
                return moved * length / _length(moved) - weights

            return jax.tree.map(change, directions, params), _Heat(heat.step + 1, peak, loss)

        turn = optax.GradientTransformationExtraArgs(init, update)
        return optax.chain(optax.scale_by_adam(0.9, 0.99), turn)


def calibrated_loss(margins: Float[np.ndarray, " n"]) -> float:
    """The mean loss at the temperature that suits it best, since a model may be overconfident."""
    temperatures = np.geomspace(0.5, 16, 21)[:, None]
    return float(np.logaddexp(0, -margins / temperatures).mean(1).min())


@functools.partial(jax.jit, static_argnames="classes")
def refit_heads(
    key: PRNGKeyArray,
    inputs: Float[Array, "n features"],
    labels: Int[Array, " n"],
    rows: Int[Array, "heads k"],
    radius: Float[Array, ""],
    classes: int,
) -> Heads:
    """For each set of `rows`, the best linear layer whose weights are no longer than `radius`.

    The length of the target's own layer says how far it was trained, or how much it was held back.
    """
    centre = inputs.mean(0, keepdims=True)

    def loss(layer: Heads, batch: Int[Array, " b"]) -> Float[Array, ""]:
        logits = (inputs[batch] - centre) @ layer[0] + layer[1][None]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels[batch]).mean()

    def fit(own: Int[Array, " k"], key: PRNGKeyArray) -> Heads:
        def step(i: Array, state: tuple[Heads, Array]) -> tuple[Heads, Array]:
            (weights, bias), velocity = state
            batch = jax.random.choice(jax.random.fold_in(key, i), own, (_HEAD_BATCH,))
            slope, bias_slope = jax.grad(loss)((weights, bias), batch)
            velocity = 0.9 * velocity + slope
            rate = 1 - i / _HEAD_STEPS
            weights -= rate * _HEAD_STEP * radius * velocity / _length(velocity)
            weights *= jnp.minimum(1, radius / _length(weights))
            return (weights, bias - rate * bias_slope), velocity

        zeros = jnp.zeros((inputs.shape[1], classes))
        (weights, bias), _ = jax.lax.fori_loop(0, _HEAD_STEPS, step, ((zeros, zeros[0]), zeros))
        return weights, bias - (centre @ weights)[0]

    return jax.vmap(fit)(rows, jax.random.split(key, len(rows)))


def _head_margins(
    reach: int, shared: tuple[Predict, Moves, Heads], images: Array, labels: Int[Array, " b"]
) -> dict[str, Array]:
    trunk, moves, (weights, bias) = shared

    def under(view: Moves) -> Float[Array, "heads b"]:
        moved = jax.vmap(move, (0, None, None, None))(images, *view, reach)
        logits = jnp.einsum("bf,hfc->hbc", features(trunk, to_unit(moved)), weights) + bias[:, None]
        return jax.vmap(jax.vmap(signals.margin), (0, None))(logits, labels)

    with jax.default_matmul_precision("highest"):
        return {"margins": jax.lax.map(under, moves).T}


def head_margins(moves: Moves) -> Program:
    """`margins` [n, heads, views] of several last layers, with one pass through the trunk."""
    return Program(f"head_margins-{moves.reach}", _head_margins, (moves.reach,))
