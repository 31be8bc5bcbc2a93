"""A model is an architecture and its weights: a callable pytree from images to logits."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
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


def _mode(module: nn.Module, train: bool) -> dict[str, Any]:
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


@flax.struct.dataclass(eq=False)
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
        with _fitting(images.shape[1:]):
            return _infer(self.architecture, self.variables, images, head)


@contextlib.contextmanager
def _fitting(input_shape: tuple[int, ...]) -> Iterator[None]:
    try:
        yield
    except flax.errors.ScopeParamShapeError as error:
        raise InputError(
            f"The weights do not fit images of shape {input_shape}: {error}"
        ) from error


@dataclasses.dataclass(frozen=True)
class _Same:
    """Equal where the immutable arrays of two models are the same objects."""

    identity: tuple[object, ...]
    model: Model = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=2)
def _frozen(same: _Same, input_shape: tuple[int, ...], dtype: str) -> Model:
    architecture = with_precision(same.model.architecture, dtype)
    variables = {name: v for name, v in same.model.variables.items() if name != FROZEN}
    with _fitting(input_shape):
        return Model(architecture, {**variables, **_freeze(architecture, variables, input_shape)})


def is_traced(values: PyTree) -> bool:
    """Whether these are abstract, or anything computed now would be, as under `jit`."""
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((values, jnp.zeros(()) + 0)))


def for_queries(predict: Predict, input_shape: tuple[int, ...], dtype: str = "float32") -> Predict:
    """`predict` as a pytree, with the work on its weights done once for images of this shape."""
    leaves, structure = jax.tree.flatten(predict)
    if isinstance(predict, Model) and isinstance(predict.architecture, Network):
        same = _Same((structure, *map(id, leaves)), jax.tree.unflatten(structure, leaves))
        immutable = all(isinstance(x, jax.Array) for x in leaves) and not is_traced(leaves)
        return (_frozen if immutable else _frozen.__wrapped__)(same, input_shape, dtype)
    return _as_pytree(predict)


def _as_pytree(predict: Predict) -> Predict:
    leaves = jax.tree.leaves(predict)
    return (
        predict
        if all(hasattr(leaf, "shape") for leaf in leaves)
        else jax.tree_util.Partial(predict)
    )


def _call(predict: Predict, images: Array) -> Array:
    return predict(images)


def features(predict: Predict, images: Float[Array, "b h w c"]) -> Float[Array, "b features"]:
    return predict.features(images) if isinstance(predict, Model) else predict(images)


def map_pixels(model: Predict | Architecture | None, input_shape: tuple[int, ...]) -> int:
    """A rough measure of the working memory that one image takes."""
    architecture = model.architecture if isinstance(model, Model) else model
    wide = isinstance(architecture, Network) and architecture.keeps_resolution
    return input_shape[0] * input_shape[1] * (4 if wide else 1)


def count_outputs(predict: Predict, input_shape: tuple[int, ...]) -> int:
    """The classes of a model, after checking that it takes such images."""
    leaves, structure = jax.tree.flatten(_as_pytree(predict))
    return _count_outputs(structure, tuple((x.shape, x.dtype) for x in leaves), tuple(input_shape))


@functools.lru_cache(maxsize=8)
def _count_outputs(structure: Any, leaves: tuple[Any, ...], input_shape: tuple[int, ...]) -> int:
    predict = structure.unflatten(jax.ShapeDtypeStruct(*leaf) for leaf in leaves)
    try:
        out = jax.eval_shape(_call, predict, jax.ShapeDtypeStruct((2, *input_shape), jnp.float32))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The model does not take images of shape {input_shape}: {error}"
        ) from error
    if getattr(out, "ndim", None) != 2 or out.shape[0] != 2 or out.shape[1] < 2:
        raise InputError(
            f"A model must return logits [batch, classes], with 2 classes or more, not {out}."
        )
    return out.shape[1]


def init_model(
    architecture: str | Architecture,
    key: PRNGKeyArray,
    input_shape: tuple[int, ...],
    num_classes: int = 10,
) -> Model:
    """A fresh model: a built-in one by name, a Flax module, or `PureFunctions`."""
    if isinstance(architecture, str):
        architecture = network(architecture, num_classes)
    return Model(architecture, init_variables(architecture, key, tuple(input_shape)))
