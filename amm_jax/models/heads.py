"""The last linear layer of a model, and the features that it reads."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from amm_jax.errors import InputError
from amm_jax.models import modes, tensors
from amm_jax.models.architecture import Architecture, Custom, Head, Variables, template
from amm_jax.models.networks import Network


class _DenseCall(NamedTuple):
    path: tuple[str, ...]
    has_bias: bool
    features: Array
    outputs: Array


@contextlib.contextmanager
def _dense_calls() -> Iterator[list[_DenseCall]]:
    calls: list[_DenseCall] = []

    def record(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        outputs = call(*args, **kwargs)
        layer = context.module
        if isinstance(layer, nn.Dense) and context.method_name == "__call__" and args:
            calls.append(_DenseCall(layer.path, layer.use_bias, args[0], outputs))
        return outputs

    with nn.intercept_methods(record):
        yield calls


def _last_dense(module: nn.Module, variables: Variables, images: Array) -> _DenseCall | None:
    """The call of `nn.Dense` whose outputs the module returns."""
    module = modes.with_fields(module, False)
    with _dense_calls() as calls:
        outputs = module.apply(variables, images, **modes.arguments(module.__call__, False))
    return calls[-1] if calls and calls[-1].outputs is outputs else None


def find_head(architecture: Architecture, input_shape: tuple[int, ...]) -> Head | None:
    if isinstance(architecture, Custom):
        return architecture.head(input_shape)
    if isinstance(architecture, Network):
        return Head("params/fc/kernel", "params/fc/bias", classes_first=False)
    if not isinstance(architecture, nn.Module):
        return None
    heads = []

    def look(variables: Variables, images: Array) -> None:
        if last := _last_dense(architecture, variables, images):
            layer = "/".join(["params", *last.path])
            heads.append(Head(f"{layer}/kernel", f"{layer}/bias" if last.has_bias else None, False))

    images = jax.ShapeDtypeStruct((2, *input_shape), jnp.float32)
    jax.eval_shape(look, template(architecture, input_shape), images)
    return heads[0] if heads else None


def require_head(architecture: Architecture, input_shape: tuple[int, ...], setting: str) -> Head:
    head = find_head(architecture, input_shape)
    if head is None:
        raise InputError(
            f"{setting} needs a PyTorch or Flax module that ends in one linear layer. For any "
            "other model, use train.function."
        )
    return head


def head_input(
    module: nn.Module, variables: Variables, images: Float[Array, "b h w c"]
) -> Float[Array, "b features"]:
    """For a linen module in which `find_head` finds one."""
    last = _last_dense(module, variables, images)
    assert last is not None
    return last.features


def inputs(head: Head, weights: dict[str, Array]) -> int:
    """The features that it reads."""
    weight = weights[head.weight]
    return weight.size // weight.shape[0 if head.classes_first else -1]


def drawn(head: Head, like: Variables, key: PRNGKeyArray) -> dict[str, Array]:
    """New weights for the head of the variables `like`, as PyTorch draws a linear layer's."""
    old = tensors.by_name(like)
    bound = inputs(head, old) ** -0.5
    keys = jax.random.split(key, len(head.names))
    return {
        name: jax.random.uniform(own, old[name].shape, old[name].dtype, -bound, bound)
        for name, own in zip(head.names, keys, strict=True)
    }


def apply_head(
    head: Head, weights: dict[str, Array], features: Float[Array, "b features"]
) -> Float[Array, "b out"]:
    weight = weights[head.weight]
    outputs = features @ (weight.reshape(len(weight), -1).T if head.classes_first else weight)
    return outputs if head.bias is None else outputs + weights[head.bias][None]
