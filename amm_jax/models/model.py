"""A model is an architecture and its weights: a callable pytree from images to logits."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree, Shaped

from amm_jax.errors import InputError
from amm_jax.models import functions, modes, pytorch, tuning
from amm_jax.models.architecture import (
    Architecture,
    Custom,
    Variables,
    apply_inference,
    init_variables,
    with_precision,
)
from amm_jax.models.functions import Function
from amm_jax.models.layers import FROZEN
from amm_jax.models.networks import Network, network
from amm_jax.models.probes import probes
from amm_jax.models.tuning import Tuned
from amm_jax.signals import Predict


@functools.partial(jax.jit, static_argnums=(0, 3))
def _infer(architecture: Any, variables: Variables, images: Array, head: bool) -> Array:
    return apply_inference(architecture, variables, images, head)


@functools.partial(jax.jit, static_argnums=(0, 2))
def _freeze(architecture: Network, variables: Variables, input_shape: tuple[int, ...]) -> Any:
    return architecture.apply(variables, jnp.zeros((1, *input_shape)), mutable=[FROZEN])[1]


@flax.struct.dataclass(eq=False)
class Model:
    """Calling it always runs in inference mode. Its weights reach `jit` as arguments."""

    architecture: Architecture = flax.struct.field(pytree_node=False)
    variables: Variables

    def __call__(self, images: Float[Array, "b h w c"]) -> Float[Array, "b classes"]:
        return self._run(images, head=True)

    def features(self, images: Float[Array, "b h w c"]) -> Float[Array, "b features"]:
        """The last linear layer's input, in a built-in or converted network; else the logits."""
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


def is_traced(values: PyTree) -> bool:
    """Whether these are abstract, or anything computed now would be, as under `jit`."""
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((values, jnp.zeros(()) + 0)))


def adopt(
    model: Any, input_shape: tuple[int, ...], images: Shaped[ArrayLike, "n h w c"] | None = None
) -> Predict:
    """Whatever a user gives as a model, as a JAX function to two logits or more.

    A conversion is checked on `images`, and a black box is tried on them.
    """
    traced = is_traced(model)
    own = None if images is None else np.asarray(images)
    if own is not None:
        own = own.astype(np.float32) / (255 if own.dtype == np.uint8 else 1)
    if pytorch.is_module(model):
        architecture = pytorch.architecture_of(model)
        model = Model(architecture, architecture.variables())
    if not isinstance(model, Model):
        predict = modes.nnx_in_inference(model)
        adapted = functions.adapt(predict, probes(input_shape) if own is None else own, traced)
        return predict if adapted is None else Model(*adapted)
    if isinstance(model.architecture, Custom):
        replaced = model.architecture.replacement(model.variables, tuple(input_shape), own)
        return model if replaced is None else Model(*replaced)
    return model


def untuned(predict: Predict) -> Predict:
    """Without the work that `for_queries` did on it, unless it is built in."""
    if not isinstance(predict, Model) or not isinstance(predict.architecture, Tuned):
        return predict
    return Model(predict.architecture.base, tuning.without_ready(predict.variables))


def _function(predict: object) -> Function:
    """How a model was adopted. Most need nothing, and get the defaults."""
    architecture = getattr(predict, "architecture", None)
    base = architecture.base if isinstance(architecture, Tuned) else architecture
    return base if isinstance(base, Function) else Function()


def has_gradients(predict: Predict) -> bool:
    """Of what `adopt` or `for_queries` gave: whether it can be differentiated in its images."""
    return _function(predict).has_gradients


def cautions(predict: Predict) -> list[str]:
    """What the user should know of the way that `adopt` took their model."""
    return list(_function(predict).cautions)


def notes(predict: Predict) -> list[str]:
    """How `adopt` took a model, and its cautions."""
    if isinstance(predict, Model) and pytorch.is_converted(predict.architecture):
        return ["The PyTorch model was converted to JAX, and gave PyTorch's outputs in a check."]
    return cautions(predict)


def may_change(predict: Predict) -> bool:
    """Whether it is a black box whose weights are out of sight."""
    return _function(predict).calls_host and _function(predict).source is None


def calls_host(values: PyTree) -> bool:
    """Whether any model among these runs outside JAX."""
    leaves = jax.tree.leaves(values, is_leaf=lambda value: isinstance(value, Model))
    return any(_function(leaf).calls_host for leaf in leaves)


@dataclasses.dataclass(frozen=True)
class _Same:
    """Equal where the immutable arrays of two models are the same objects."""

    identity: tuple[object, ...]
    model: Model = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=2)
def _prepared(same: _Same, input_shape: tuple[int, ...], dtype: str) -> Model:
    architecture = with_precision(same.model.architecture, dtype)
    variables = {name: v for name, v in same.model.variables.items() if name != FROZEN}
    with _fitting(input_shape):
        if isinstance(architecture, Network):
            return Model(architecture, variables | _freeze(architecture, variables, input_shape))
        if not is_traced(variables):  # or else the caller may want the gradient in the weights
            variables[tuning.READY] = tuning.ready(architecture, variables, input_shape)
        return Model(Tuned(architecture), variables)


def for_queries(
    predict: Predict,
    input_shape: tuple[int, ...],
    dtype: str = "float32",
    images: Shaped[ArrayLike, "n h w c"] | None = None,
) -> Model:
    """`predict` as a pytree, with the work on its weights done once for images of this shape.

    It may be anything that `adopt` takes, with `images` to check it on.
    """
    input_shape = tuple(input_shape)
    model = adopt(predict, input_shape, images)
    if model is not predict:
        for caution in cautions(model):
            warnings.warn(caution, stacklevel=2)
    if not isinstance(model, Model):
        model = Model(Function(), {"params": functions.as_pytree(model)})
    if isinstance(model.architecture, Tuned) or calls_host(model):
        return model
    if isinstance(model.architecture, Custom):
        model = Model(model.architecture.for_shape(input_shape), model.variables)
    elif not isinstance(model.architecture, Network):
        count_outputs(model, input_shape)
    leaves, structure = jax.tree.flatten(model)
    same = _Same((structure, *map(id, leaves)), jax.tree.unflatten(structure, leaves))
    immutable = all(isinstance(x, jax.Array) for x in leaves) and not is_traced(leaves)
    return (_prepared if immutable else _prepared.__wrapped__)(same, input_shape, dtype)


def features(predict: Predict, images: Float[Array, "b h w c"]) -> Float[Array, "b features"]:
    return predict.features(images) if isinstance(predict, Model) else predict(images)


def map_pixels(model: Predict | Architecture | None, input_shape: tuple[int, ...]) -> int:
    """A rough measure of the working memory that one image takes."""
    architecture = model.architecture if isinstance(model, Model) else model
    pixels = input_shape[0] * input_shape[1]
    # Most networks for large images have several times the maps of a ResNet-18.
    wide = architecture.keeps_resolution if isinstance(architecture, Network) else pixels > 128**2
    return pixels * (4 if wide else 1)


def count_outputs(predict: Predict, input_shape: tuple[int, ...]) -> int:
    """The classes of a model, after checking that it takes such images."""
    model = functions.as_pytree(untuned(adopt(predict, tuple(input_shape))))
    leaves, structure = jax.tree.flatten(model)
    return _count_outputs(structure, tuple((x.shape, x.dtype) for x in leaves), tuple(input_shape))


@functools.lru_cache(maxsize=8)
def _count_outputs(structure: Any, leaves: tuple[Any, ...], input_shape: tuple[int, ...]) -> int:
    predict = structure.unflatten(jax.ShapeDtypeStruct(*leaf) for leaf in leaves)
    images = jax.ShapeDtypeStruct((2, *input_shape), jnp.float32)
    try:
        out = jax.eval_shape(lambda predict, images: predict(images), predict, images)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The model does not take images of shape {input_shape}: {error}"
        ) from error
    if getattr(out, "ndim", None) != 2 or out.shape[0] != 2:
        raise InputError(f"A model must return logits [batch, classes], not {out}.")
    return out.shape[1]


def init_model(
    architecture: str | Architecture,
    key: PRNGKeyArray,
    input_shape: tuple[int, ...],
    num_classes: int = 10,
) -> Model:
    """A fresh model: a built-in one by name, a Flax or PyTorch module, or `PureFunctions`."""
    if isinstance(architecture, str):
        architecture = network(architecture, num_classes)
    elif pytorch.is_module(architecture):
        architecture = pytorch.architecture_of(architecture)
    return Model(architecture, init_variables(architecture, key, tuple(input_shape)))
