"""Puts the tuned convolution and pooling under every architecture that is not built in."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from amm_jax.models.architecture import (
    Architecture,
    Custom,
    Head,
    Variables,
    apply_inference,
    apply_training,
)
from amm_jax.models.networks import Network
from amm_jax.models.tuned import Ready, prepare, tuned

READY = "tuned"  # the collection that holds the work done on the weights


@dataclasses.dataclass(frozen=True)
class Tuned(Custom):
    """`base`, for queries."""

    base: Architecture

    def infer(
        self, variables: Variables, images: Float[Array, "b h w c"], head: bool = True
    ) -> Float[Array, "b out"]:
        forward = functools.partial(apply_inference, self.base, head=head)
        return tuned(forward, variables.get(READY))(without_ready(variables), images)

    def head(self, input_shape: tuple[int, ...]) -> Head | None:
        return self.base.head(input_shape) if isinstance(self.base, Custom) else None


def without_ready(variables: Variables) -> Variables:
    return {name: collection for name, collection in variables.items() if name != READY}


@functools.partial(jax.jit, static_argnums=(0, 2))
def ready(base: Architecture, variables: Variables, input_shape: tuple[int, ...]) -> Ready:
    forward = functools.partial(apply_inference, base, head=True)
    return prepare(forward, variables, jnp.zeros((1, *input_shape)))


def apply_training_tuned(
    architecture: Architecture,
    variables: Variables,
    images: Float[Array, "b h w c"],
    key: PRNGKeyArray,
    frozen: frozenset[str],
) -> tuple[Float[Array, "b classes"], Variables]:
    forward = functools.partial(apply_training, architecture, frozen=frozen)
    return (forward if isinstance(architecture, Network) else tuned(forward))(
        variables, images, key
    )
