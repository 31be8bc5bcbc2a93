"""A model is an architecture and its weights: a callable pytree from images to logits."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from amm_jax.errors import InputError
from amm_jax.models.layers import FROZEN
from amm_jax.models.networks import Network, network
from amm_jax.models.rowwise import rowwise
from amm_jax.signals import Predict

Variables = dict[str, PyTree]


class PureFunctions(NamedTuple):
    """An architecture without Flax: `init(key, images) -> params`, `apply(params, images)`."""

    init: Callable[[PRNGKeyArray, Array], PyTree]
    apply: Callable[[PyTree, Array], Array]


Architecture = nn.Module | PureFunctions
# The usual names of a Flax module's mode argument, each with its value in training.
_MODE_ARGUMENTS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


def _mode(module: nn.Module, train: bool) -> dict[str, bool]:
    parameters = inspect.signature(module.__call__).parameters
    return {name: value == train for name, value in _MODE_ARGUMENTS.items() if name in parameters}


@functools.partial(jax.jit, static_argnums=(0, 2))
def init_variables(
    architecture: Architecture, key: PRNGKeyArray, input_shape: tuple[int, ...]
) -> Variables:
    images = jnp.zeros((1, *input_shape))
    if isinstance(architecture, PureFunctions):
        return {"params": architecture.init(key, images)}
    return dict(architecture.init(key, images, **_mode(architecture, False)))


def apply_training(
    architecture: Architecture,
    variables: Variables,
    images: Float[Array, "b h w c"],
    key: PRNGKeyArray,
) -> tuple[Float[Array, "b classes"], Variables]:
    """Logits in training mode, and the new state of every collection but `params`."""
    if isinstance(architecture, PureFunctions):
        return architecture.apply(variables["params"], images), {}
    mutable = [name for name in variables if name != "params"]
    logits, state = architecture.apply(
        variables, images, mutable=mutable, rngs={"dropout": key}, **_mode(architecture, True)
    )
    return logits, dict(state)


@functools.partial(jax.jit, static_argnums=(0, 3))
def _infer(architecture: Any, variables: Variables, images: Array, head: bool) -> Array:
    if isinstance(architecture, Network):
        return rowwise(functools.partial(architecture.apply, head=head))(variables, images)
    if isinstance(architecture, PureFunctions):
        return architecture.apply(variables["params"], images)
    return architecture.apply(variables, images, **_mode(architecture, False))


@functools.partial(jax.jit, static_argnums=(0, 2))
def _freeze(architecture: Network, variables: Variables, input_shape: tuple[int, ...]) -> Any:
    return architecture.apply(variables, jnp.zeros((1, *input_shape)), mutable=[FROZEN])[1]


def with_precision(architecture: Architecture, dtype: str) -> Architecture:
    """A built-in network that multiplies in `dtype`. Others keep their own precision."""
    return architecture.clone(dtype=dtype) if isinstance(architecture, Network) else architecture


@flax.struct.dataclass
class Model:
    """Calling it always runs in inference mode. Its weights reach `jit` as arguments."""

    architecture: Architecture = flax.struct.field(pytree_node=False)
    variables: Variables

    def __call__(self, images: Float[Array, "b h w c"]) -> Float[Array, "b classes"]:
        return self._run(images, head=True)

    def features(self, images: Float[Array, "b h w c"]) -> Float[Array, "b features"]:
        """The penultimate layer of a built-in network; the logits of any other."""
        return self._run(images, head=False)

    def _run(self, images: Array, head: bool) -> Array:
        if images.ndim != 4 or not jnp.issubdtype(images.dtype, jnp.floating):
            raise InputError(
                f"A model takes floats in [0, 1] of shape [batch, height, width, channels], not "
                f"{images.dtype} of shape {images.shape}. Divide 8-bit pixels by 255."
            )
        try:
            return _infer(self.architecture, self.variables, images, head)
        except flax.errors.ScopeParamShapeError as error:
            raise InputError(
                f"The weights do not fit images of shape {images.shape[1:]}: {error}"
            ) from error


def for_queries(predict: Predict, input_shape: tuple[int, ...], dtype: str = "float32") -> Predict:
    """`predict` as a pytree, with the work on its weights done once for images of this shape."""
    if isinstance(predict, Model) and isinstance(predict.architecture, Network):
        jax.eval_shape(
            Model.__call__, predict, jax.ShapeDtypeStruct((1, *input_shape), jnp.float32)
        )
        architecture = with_precision(predict.architecture, dtype)
        variables = {name: v for name, v in predict.variables.items() if name != FROZEN}
        return Model(architecture, {**variables, **_freeze(architecture, variables, input_shape)})
    is_pytree = jax.tree.leaves(predict) != [predict]
    if is_pytree and all(hasattr(leaf, "shape") for leaf in jax.tree.leaves(predict)):
        return predict
    return jax.tree_util.Partial(predict)


def init_model(
    architecture: str | Architecture,
    key: PRNGKeyArray,
    input_shape: tuple[int, int, int],
    num_classes: int = 10,
) -> Model:
    """A fresh model: a built-in one by name, a Flax module, or `PureFunctions`."""
    if isinstance(architecture, str):
        architecture = network(architecture, num_classes)
    return Model(architecture, init_variables(architecture, key, tuple(input_shape)))
