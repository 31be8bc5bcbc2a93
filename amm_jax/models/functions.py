"""Any function from images to logits or probabilities, as an architecture that can be queried."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from amm_jax.errors import InputError
from amm_jax.models import probabilities
from amm_jax.models.architecture import Custom, Variables
from amm_jax.models.probes import probes
from amm_jax.models.rowwise import folding_vmap
from amm_jax.signals import Predict

Images = Float[np.ndarray, "b h w c"]
_NO_DERIVATIVE = (TypeError, ValueError, NotImplementedError)


@dataclasses.dataclass(frozen=True)
class Function(Custom):
    """Calls its variable `params`, which is a function and a pytree of that function's weights."""

    returns_probabilities: bool = False
    has_gradients: bool = True
    calls_host: bool = False
    source: str | None = dataclasses.field(default=None, compare=False)  # a digest of its weights
    cautions: tuple[str, ...] = dataclasses.field(default=(), compare=False)

    def infer(
        self, variables: Variables, images: Float[Array, "b h w c"], head: bool = True
    ) -> Float[Array, "b out"]:
        call = folding_vmap(_call) if self.calls_host and not self.has_gradients else _call
        outputs = call(variables["params"], images)
        return probabilities.to_logits(outputs) if self.returns_probabilities else outputs

    def replacement(
        self, variables: Variables, input_shape: tuple[int, ...], images: Images | None
    ) -> tuple[Custom, Variables] | None:
        """Itself, with the cautions that its probabilities call for on `images`."""
        inner = getattr(variables["params"], "func", None)
        if images is None or not isinstance(inner, _OnHost) or not inner.returns_probabilities:
            return None
        found = tuple(probabilities.cautions(_ask(inner.function, images)))
        return (
            None
            if found == self.cautions
            else (dataclasses.replace(self, cautions=found), variables)
        )


@dataclasses.dataclass(frozen=True, eq=False)
class _OnHost:
    """A NumPy function as a JAX one. Its probabilities become logits in their own precision."""

    function: Callable[[Images], Any]
    outputs: int
    returns_probabilities: bool

    def __call__(self, images: Float[Array, "b h w c"]) -> Float[Array, "b out"]:
        result = jax.ShapeDtypeStruct((len(images), self.outputs), np.float32)
        return jax.pure_callback(self._logits, result, images)

    def _logits(self, images: Images) -> Float[np.ndarray, "b out"]:
        outputs = _ask(self.function, images)
        if self.returns_probabilities:
            outputs = probabilities.to_logits(outputs)
        return outputs.astype(np.float32)


def _call(predict: Predict, images: Array) -> Array:
    return predict(images)


def as_pytree(predict: Predict) -> Predict:
    leaves = jax.tree.leaves(predict)
    if all(hasattr(leaf, "shape") for leaf in leaves) and not jax.tree_util.all_leaves([predict]):
        return predict
    return jax.tree_util.Partial(predict)


class _Traced(NamedTuple):
    output: Any  # its shape and type for two images
    calls_host: bool
    has_gradients: bool


def _has_callback(jaxpr: Any) -> bool:
    own = any(
        eqn.primitive.name in ("pure_callback", "io_callback", "buffer_callback")
        for eqn in jaxpr.eqns
    )
    return own or any(map(_has_callback, jax.extend.core.subjaxprs(jaxpr)))


@functools.lru_cache(maxsize=8)
def _trace(structure: Any, leaves: tuple[Any, ...], input_shape: tuple[int, ...]) -> _Traced:
    predict = structure.unflatten(jax.ShapeDtypeStruct(*leaf) for leaf in leaves)
    images = jax.ShapeDtypeStruct((2, *input_shape), jnp.float32)
    program, output = jax.make_jaxpr(_call, return_shape=True)(predict, images)
    calls_host = _has_callback(program.jaxpr)

    def gradients(predict: Predict, images: Array) -> Array:
        return jax.vmap(jax.grad(lambda image: predict(image[None]).sum()))(images)

    def second_order(predict: Predict, images: Array) -> Array:
        return jax.grad(lambda x: gradients(predict, x).sum())(images)

    try:
        if hasattr(output, "shape"):
            jax.eval_shape(second_order if calls_host else gradients, predict, images)
    except _NO_DERIVATIVE:
        return _Traced(output, calls_host, has_gradients=False)
    return _Traced(output, calls_host, has_gradients=True)


def _ask(function: Callable[[Images], Any], images: Images) -> Float[np.ndarray, "b out"]:
    outputs = function(np.array(images, np.float32))
    if hasattr(outputs, "detach"):  # a PyTorch tensor
        outputs = outputs.detach().cpu()
    outputs = np.asarray(outputs)
    rows = outputs.ndim in (1, 2) and len(outputs) == len(images)
    if not rows or not jnp.issubdtype(outputs.dtype, jnp.floating):
        raise InputError(
            f"A model must return logits or probabilities [batch, classes] as floats. For "
            f"{len(images)} images this one returns {outputs.dtype} of shape {outputs.shape}."
        )
    return outputs.reshape(len(images), -1)


def _read_outputs(function: Callable[[Images], Any], images: Images) -> tuple[int, bool, list[str]]:
    """How many outputs it has, whether they are probabilities, and what to caution the user of."""
    outputs = _ask(function, images)
    if np.isnan(outputs).any() or np.isposinf(outputs).any():
        raise InputError("The model returns NaN or infinity for images in [0, 1].")
    are_probabilities = probabilities.look_like(outputs)
    if are_probabilities and outputs.shape[1] == 1:
        # A lone logit may lie in [0, 1] by chance. Far from any image it seldom stays there.
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            far = _ask(function, 100 * (probes(images.shape[1:], 16) - 0.5))
            are_probabilities = not ((far < 0) | (far > 1)).any()
    if not are_probabilities and np.isneginf(outputs).any():
        raise InputError("The model returns -inf. Return the probabilities, and not their logs.")
    cautions = probabilities.cautions(outputs) if are_probabilities else []
    return outputs.shape[1], are_probabilities, cautions


def on_host(
    function: Callable[[Images], Any], images: Images, source: str | None = None
) -> tuple[Function, Variables]:
    """A function of NumPy arrays, after trying it on `images`."""
    try:
        outputs, are_probabilities, cautions = _read_outputs(function, images)
    except InputError:
        raise
    except Exception as error:  # whatever the user's function raises
        raise InputError(
            f"The model does not take images of shape {images.shape[1:]}: {error}\nA function "
            "gets floats in [0, 1], channels last. Pass PyTorch code as an nn.Module."
        ) from error
    kind = Function(has_gradients=False, calls_host=True, source=source, cautions=tuple(cautions))
    return kind, {"params": jax.tree_util.Partial(_OnHost(function, outputs, are_probabilities))}


def in_jax(predict: Predict, images: Images | None, kind: Function) -> tuple[Function, Variables]:
    """A JAX function. With `images`, it is asked whether it returns probabilities."""
    if images is not None:
        with jax.core.eval_context():
            _, are_probabilities, cautions = _read_outputs(
                lambda x: predict(jnp.asarray(x)), images
            )
        cautions = [*kind.cautions, *cautions]
        kind = dataclasses.replace(
            kind, returns_probabilities=are_probabilities, cautions=tuple(cautions)
        )
    return kind, {"params": as_pytree(predict)}


def adapt(predict: Any, images: Images, is_traced: bool) -> tuple[Function, Variables] | None:
    """None for a differentiable JAX function to two logits or more, which needs nothing."""
    if not callable(predict):
        raise InputError(
            "A model is a PyTorch module, or a function from images to logits or probabilities. "
            f"This is {type(predict).__name__}."
        )
    leaves, structure = jax.tree.flatten(as_pytree(predict))
    shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    try:
        traced = (_trace.__wrapped__ if is_traced else _trace)(structure, shapes, images.shape[1:])
    except InputError:
        raise
    except Exception:  # NumPy, PyTorch and the rest each refuse a tracer in their own way
        return on_host(predict, images)
    shape: tuple[int, ...] = getattr(traced.output, "shape", ())
    if len(shape) not in (1, 2) or shape[0] != 2:
        raise InputError(f"A model must return logits [batch, classes], not {traced.output}.")
    if traced.has_gradients and not traced.calls_host and shape[1:] > (1,):
        return None
    kind = Function(has_gradients=traced.has_gradients, calls_host=traced.calls_host)
    return in_jax(predict, None if is_traced else images, kind)
