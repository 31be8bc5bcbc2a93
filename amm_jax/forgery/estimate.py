"""A forger's running estimate of many models' margins under many views.

Asking every model under every view at each step would cost too much. So the forger starts from the
exact margins of the original, asks one view and one pair of shadows a step, and tracks their drift.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float, Int

from amm_jax.forgery.loop import Step
from amm_jax.forgery.objectives import Knowledge
from amm_jax.signals import Predict, example_margin
from amm_jax.views import Image, move

_MEMORY = 0.7


class Estimate(NamedTuple):
    start: Float[Array, "1+m views"]  # the original's margins: the target's, then the shadows'
    seen: Bool[Array, " m"]  # whether each shadow trained on the record
    drift: Float[Array, " 3"]  # since then: of the target, the OUT shadows and the IN shadows


def begin(start: Float[Array, "1+m views"], seen: Bool[Array, " m"]) -> Estimate:
    return Estimate(start, seen, jnp.zeros(3))


def valued(value: Array, slope_of: Array) -> Array:
    """Equal to `value`, with the gradient of `slope_of`."""
    return stop_gradient(value) + slope_of - stop_gradient(slope_of)


def running_mean(old: Array, new: Array, step: Step, memory: float = _MEMORY) -> Array:
    """With the gradient of `new`."""
    keep = jnp.minimum(memory, step.number / (step.number + 1))
    return valued(keep * old + (1 - keep) * new, new)


def mean_where(values: Float[Array, " m"], chosen: Bool[Array, " m"]) -> Float[Array, ""]:
    return jnp.where(chosen, values, 0).sum() / jnp.maximum(chosen.sum(), 1)


def viewed(knowledge: Knowledge, image: Image, view: Int[Array, ""]) -> Image:
    assert knowledge.views is not None
    flip, offset = (jnp.asarray(column)[view] for column in knowledge.views)
    return move(image, flip, offset, knowledge.shift)


def _turn(
    knowledge: Knowledge, step: Step, views: int
) -> tuple[Int[Array, " g"], Sequence[Predict]]:
    """The shadows that this step asks. Of a complementary pair, one is OUT for every record."""
    size = 2 if knowledge.paired else 1
    shadows = knowledge.shadows
    groups = [shadows[i : i + size] for i in range(0, len(shadows), size)]
    turn = (step.number + step.number // views) % len(groups)
    models = jax.lax.switch(turn, [lambda group=group: group for group in groups])
    return size * turn + jnp.arange(size), models


def updated(
    knowledge: Knowledge,
    estimate: Estimate,
    step: Step,
    image: Image,
    view: Int[Array, ""],
    target_change: Float[Array, ""],
) -> tuple[Estimate, Float[Array, ""], Float[Array, " m"]]:
    """The new estimate, and the drift of the target and of each shadow.

    On average over the steps, each drift has the gradient of that model's mean margin.
    """
    places, models = _turn(knowledge, step, estimate.start.shape[1])
    shown = viewed(knowledge, image, view)
    asked = jnp.stack([example_margin(model, shown, step.label) for model in models])
    changes = asked - estimate.start[1 + places, view]
    seen = estimate.seen[places]
    new = jnp.stack([target_change, mean_where(changes, ~seen), mean_where(changes, seen)])
    drift = running_mean(estimate.drift, new, step)
    turns = len(estimate.seen) // len(models)
    slopes = jnp.zeros(len(estimate.seen)).at[places].set(turns * asked)
    of_shadows = valued(jnp.where(estimate.seen, drift[2], drift[1]), slopes)
    return estimate._replace(drift=drift), drift[0], of_shadows
