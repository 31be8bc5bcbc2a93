"""The kinds of architecture, and how each draws its weights and runs in either mode.

The program that these functions lower to is part of stored keys: see `identity.py`.
"""

import abc
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from amm_jax.errors import InputError
from amm_jax.models import modes, tensors
from amm_jax.models.networks import Network
from amm_jax.models.rowwise import rowwise

Variables = dict[str, PyTree]


class PureFunctions(NamedTuple):
    """An architecture without Flax: `init(key, images) -> params`, `apply(params, images)`."""

    init: Callable[[PRNGKeyArray, Array], PyTree]
    apply: Callable[[PyTree, Array], Array]


class Head(NamedTuple):
    """The full names of the variables of a model's last linear layer."""

    weight: str
    bias: str | None
    classes_first: bool  # PyTorch's order of the weight's axes, and not Flax's

    @property
    def names(self) -> list[str]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]


_NOT_TRAINABLE = "This model can only be queried. Give model.name or train.function for shadows."


class Custom(abc.ABC):
    """An architecture from outside JAX, or one around another. Hashable, as `jit` needs."""

    @abc.abstractmethod
    def infer(
        self, variables: Variables, images: Float[Array, "b h w c"], head: bool = True
    ) -> Float[Array, "b out"]:
        """The outputs in inference mode. Without `head`, the last layer's input if it is known."""

    def init(self, key: PRNGKeyArray, images: Float[Array, "b h w c"]) -> Variables:
        raise InputError(_NOT_TRAINABLE)

    def train(
        self,
        variables: Variables,
        images: Float[Array, "b h w c"],
        key: PRNGKeyArray,
        frozen: frozenset[str],
    ) -> tuple[Float[Array, "b out"], Variables]:
        """The outputs in training mode, and every collection but `params`."""
        raise InputError(_NOT_TRAINABLE)

    def training_digest(self, input_shape: tuple[int, ...], frozen: frozenset[str]) -> str:
        """Of all that `init` and `train` do."""
        raise InputError(_NOT_TRAINABLE)

    def head(self, input_shape: tuple[int, ...]) -> Head | None:
        return None

    def fixed(self) -> frozenset[str]:
        """The full names of the parameters that the architecture itself does not train."""
        return frozenset()

    def replacement(
        self,
        variables: Variables,
        input_shape: tuple[int, ...],
        images: Float[np.ndarray, "n h w c"] | None,
    ) -> "tuple[Custom, Variables] | None":
        """What must run in its place on such images, if it cannot run on them itself."""
        return None

    def for_shape(self, input_shape: tuple[int, ...]) -> "Custom":
        """One that answers such images alike, and is equal to more of those that do."""
        return self


Architecture = nn.Module | PureFunctions | Custom


def as_logits(outputs: Float[Array, "b *out"]) -> Float[Array, "b classes"]:
    """A lone logit z for each image stands for the logits [0, z]."""
    if getattr(outputs, "ndim", 0) not in (1, 2) or outputs.shape[1:] not in ((), (1,)):
        return outputs
    return jnp.pad(outputs.reshape(-1, 1), ((0, 0), (1, 0)))


@functools.partial(jax.jit, static_argnums=(0, 2))
def init_variables(
    architecture: Architecture, key: PRNGKeyArray, input_shape: tuple[int, ...]
) -> Variables:
    images = jnp.zeros((1, *input_shape))
    if isinstance(architecture, Custom):
        return architecture.init(key, images)
    if isinstance(architecture, PureFunctions):
        return {"params": architecture.init(key, images)}
    module = modes.with_fields(architecture, False)
    return dict(module.init(key, images, **modes.arguments(module.__call__, False)))


@functools.cache
def template(architecture: Architecture, input_shape: tuple[int, ...]) -> Variables:
    """The shapes and types of its variables."""
    return jax.eval_shape(lambda: init_variables(architecture, jax.random.key(0), input_shape))


def apply_training(
    architecture: Architecture,
    variables: Variables,
    images: Float[Array, "b h w c"],
    key: PRNGKeyArray,
    frozen: frozenset[str] = frozenset(),
) -> tuple[Float[Array, "b classes"], Variables]:
    """Logits in training mode, and the new state of every collection but `params`.

    Layers whose variables are all `frozen` run in inference mode.
    """
    state: Mapping[str, PyTree]
    if isinstance(architecture, Custom):
        outputs, state = architecture.train(variables, images, key, frozen)
    elif isinstance(architecture, PureFunctions):
        outputs, state = architecture.apply(variables["params"], images), {}
    else:
        module = modes.with_fields(architecture, True)
        mutable = [name for name in variables if name != "params"]
        mode = modes.arguments(module.__call__, True)
        with modes.frozen_in_inference(tensors.by_name(variables), frozen):
            outputs, state = module.apply(
                variables, images, mutable=mutable, rngs={"dropout": key}, **mode
            )
    return as_logits(outputs), dict(state)


def apply_inference(
    architecture: Any, variables: Variables, images: Float[Array, "b h w c"], head: bool
) -> Float[Array, "b out"]:
    """The logits. Without `head`, the last layer's input where the architecture gives it."""
    if isinstance(architecture, Network):
        outputs = rowwise(functools.partial(architecture.apply, head=head))(variables, images)
    elif isinstance(architecture, Custom):
        outputs = architecture.infer(variables, images, head)
    elif isinstance(architecture, PureFunctions):
        outputs = architecture.apply(variables["params"], images)
    else:
        module = modes.with_fields(architecture, False)
        outputs = module.apply(variables, images, **modes.arguments(module.__call__, False))
    return as_logits(outputs) if head or outputs.ndim == 1 else outputs


def with_precision(architecture: Architecture, dtype: str) -> Architecture:
    """A built-in network that multiplies in `dtype`. Others keep their own precision."""
    return architecture.clone(dtype=dtype) if isinstance(architecture, Network) else architecture
