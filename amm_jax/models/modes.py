"""Training mode and inference mode, however a Flax module is told of them."""

import contextlib
import dataclasses
import inspect
import re
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import flax.linen as nn
import jax

from amm_jax.models.layers import Conv, Norm

# The usual names of a module's mode, each with its value in training.
_MODES = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


def arguments(call: Callable[..., Any], train: bool) -> dict[str, Any]:
    """The mode, under whichever of its names `call` takes."""
    parameters = inspect.signature(call).parameters
    return {name: value == train for name, value in _MODES.items() if name in parameters}


def with_fields(module: nn.Module, train: bool) -> nn.Module:
    """The module with its mode set, where that is a field and not an argument."""
    fields = {field.name for field in dataclasses.fields(module)}
    fields -= set(arguments(module.__call__, train))
    modes: dict[str, Any] = {n: value == train for n, value in _MODES.items() if n in fields}
    return module.clone(**modes) if modes else module


def nnx_in_inference(predict: Any) -> Any:
    """A copy of an NNX module in inference mode. Anything else is returned as it is."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None or not isinstance(predict, nnx.Module):
        return predict
    copy = nnx.clone(predict)
    for _, layer in nnx.iter_graph(copy):
        for name, value in _MODES.items():
            if isinstance(layer, nnx.Module) and isinstance(vars(layer).get(name), bool):
                setattr(layer, name, not value)
    copy.eval()
    takes_mode = arguments(copy.__call__, False)
    return jax.tree_util.Partial(_call_in_inference, copy) if takes_mode else copy


def _call_in_inference(module: Any, images: jax.Array) -> jax.Array:
    return module(images, **arguments(module.__call__, False))


def layer_path(name: str) -> list[str]:
    """The layers that a variable's full name passes through, and its own name."""
    return re.split(r"[./]", name)[1:]


def is_frozen(path: Sequence[str], names: Collection[str], frozen: frozenset[str]) -> bool:
    """Whether all of a layer's variables are. One with none goes with the layer that holds it."""
    if not frozen:
        return False
    own = [name for name in names if layer_path(name)[: len(path)] == list(path)]
    return frozen.issuperset(own) if own else is_frozen(path[:-1], names, frozen)


def frozen_in_inference(
    names: Collection[str], frozen: frozenset[str]
) -> contextlib.AbstractContextManager[None]:
    """Within it, frozen layers of linen modules keep their statistics and drop nothing."""

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if context.method_name != "__call__" or isinstance(layer, Conv):
            return call(*args, **kwargs)
        if not is_frozen([part for name in layer.path for part in name.split(".")], names, frozen):
            return call(*args, **kwargs)
        if isinstance(layer, Norm):
            return call(None)
        modes = arguments(layer.__call__, False)
        for name in modes:  # Flax refuses a mode that is both a field and an argument
            if isinstance(getattr(layer, name, None), bool):
                object.__setattr__(layer, name, None)
        bound = inspect.signature(layer.__call__).bind(*args, **kwargs)
        bound.arguments.update(modes)
        return call(*bound.args, **bound.kwargs)

    return nn.intercept_methods(intercept) if frozen else contextlib.nullcontext()
