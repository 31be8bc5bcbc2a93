"""What each forger ascends, written for one example."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from amm_jax.forgery.loop import Step
from amm_jax.forgery.profile import MemberProfile
from amm_jax.signals import Predict, example_gradient_norm, example_margin
from amm_jax.views import Image, Moves, flip_and_shift

Value = tuple[Float[Array, ""], None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Knowledge:
    """What a forger has to work with."""

    target: Predict
    shadows: tuple[Predict, ...] = ()
    members: MemberProfile | None = None
    weight: Float[ArrayLike, ""] = 1.0  # of the gradient-norm penalty
    score: PyTree = None  # the parameters of the score that it aims at
    views: Moves | None = None  # that this score reads, or the forger's guess at them
    # Whether the shadows are the defender's, in complementary pairs.
    paired: bool = dataclasses.field(default=False, metadata={"static": True})
    flip: bool = dataclasses.field(default=True, metadata={"static": True})
    shift: int = dataclasses.field(default=4, metadata={"static": True})
    gradient_norm: int = dataclasses.field(default=1, metadata={"static": True})  # the defender's


def log_confidence(knowledge: Knowledge, image: Image, step: Step) -> Value:
    """The negated cross-entropy, by way of the margin so that its gradient stays exact."""
    return jax.nn.log_sigmoid(example_margin(knowledge.target, image, step.label)), None


def logit_margin(knowledge: Knowledge, image: Image, step: Step) -> Value:
    """The loss's direction at a steady scale: momentum on the loss is all old gradients."""
    return example_margin(knowledge.target, image, step.label), None


def runner_up_margin(knowledge: Knowledge, image: Image, step: Step) -> Value:
    """Carlini and Wagner's z_y - max z_j."""
    logits = knowledge.target(image[None])[0]
    return logits[step.label] - jnp.where(
        jnp.arange(len(logits)) == step.label, -jnp.inf, logits
    ).max(), None


def penalised_margin(knowledge: Knowledge, image: Image, step: Step) -> Value:
    """The margin, less a penalty for a gradient norm under a typical member's."""
    assert knowledge.members is not None
    value, log_norm = example_gradient_norm(
        knowledge.target, image, step.label, knowledge.gradient_norm
    )
    shortfall = jax.nn.relu(knowledge.members.log_norm - log_norm)
    return value - knowledge.weight * jnp.square(shortfall), None


def random_view(knowledge: Knowledge, image: Image, key: PRNGKeyArray) -> Image:
    return flip_and_shift(key, image[None], knowledge.flip, knowledge.shift)[0]


def view_margin(knowledge: Knowledge, image: Image, step: Step) -> Value:
    """One draw of the mean margin over flips and shifts (Athalye et al. 2018)."""
    return example_margin(
        knowledge.target, random_view(knowledge, image, step.key), step.label
    ), None


def shadow_margin(knowledge: Knowledge, image: Image, step: Step) -> Value:
    """The same on the forger's shadows alone. Random views make a perturbation transfer better."""
    view = random_view(knowledge, image, step.key)
    return jnp.mean(
        jnp.stack([example_margin(shadow, view, step.label) for shadow in knowledge.shadows])
    ), None


@dataclasses.dataclass(frozen=True)
class Custom:
    """A user's `function(predict, image, label) -> scalar`, as an objective."""

    function: Callable[[Predict, Image, Int[Array, ""]], Float[Array, ""]]

    def __call__(self, knowledge: Knowledge, image: Image, step: Step) -> Value:
        return self.function(knowledge.target, image, step.label), None
