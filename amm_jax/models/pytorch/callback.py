"""A module that has no conversion, run by PyTorch itself and differentiable to any order."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
import torch
from jaxtyping import Array, Float

from amm_jax.models.probes import probes
from amm_jax.models.pytorch.modules import Classifier, channels_first, to_numpy
from amm_jax.models.rowwise import folding_vmap

Rows = Sequence[Array]  # arrays that share a first axis
TorchFunction = Callable[..., Sequence[torch.Tensor]]


def _pulled_back(function: TorchFunction, count: int) -> TorchFunction:
    """From `count` inputs and the outputs' cotangents to the inputs' cotangents."""

    def pull_back(*arguments: torch.Tensor) -> Sequence[torch.Tensor]:
        inputs = [x if x.requires_grad else x.detach().requires_grad_() for x in arguments[:count]]
        nested = torch.is_grad_enabled()
        with torch.enable_grad():
            pairs = zip(function(*inputs), arguments[count:], strict=True)
            total = sum((output * cotangent).sum() for output, cotangent in pairs)
            return torch.autograd.grad(total, inputs, create_graph=nested, materialize_grads=True)

    return pull_back


def _in_jax(function: TorchFunction, shapes: Sequence[tuple[int, ...]]) -> Callable[[Rows], Rows]:
    """`shapes` are those of one row of each output."""

    def on_host(*arrays: Array) -> list[np.ndarray]:
        with torch.inference_mode(False), torch.no_grad():
            return [to_numpy(y) for y in function(*(torch.tensor(np.asarray(x)) for x in arrays))]

    def call(_: None, rows: Rows) -> Rows:
        outputs = [jax.ShapeDtypeStruct((len(rows[0]), *shape), np.float32) for shape in shapes]
        return jax.pure_callback(on_host, outputs, *rows)

    def backward(rows: Rows, cotangents: Rows) -> tuple[Rows]:
        pull_back = _in_jax(_pulled_back(function, len(rows)), [x.shape[1:] for x in rows])
        return (pull_back([*rows, *cotangents]),)

    differentiable = jax.custom_vjp(lambda rows: folding_vmap(call)(None, rows))
    differentiable.defvjp(lambda rows: (differentiable(rows), rows), backward)
    return differentiable


class ThroughPyTorch:
    """A JAX function from images of one shape to the module's outputs."""

    def __init__(self, classifier: Classifier, input_shape: tuple[int, ...]) -> None:
        self.classifier = classifier.requires_grad_(False)
        self.input_shape = input_shape
        self.outputs = classifier.answers(probes(input_shape)).shape[1]

    def _forward(self, images: Float[torch.Tensor, "b h w c"]) -> Sequence[torch.Tensor]:
        batch = images.permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format)
        return [self.classifier(batch).reshape(len(images), -1)]

    def __call__(self, images: Float[Array, "b h w c"]) -> Float[Array, "b out"]:
        return _in_jax(self._forward, [(self.outputs,)])([images.astype(np.float32)])[0]

    @torch.inference_mode(False)
    def has_gradients(self) -> bool:
        """Whether autograd reaches the images, twice over, as the adaptive forger needs."""
        images = channels_first(probes(self.input_shape)).permute(0, 2, 3, 1)
        ones = torch.ones(len(images), self.outputs)
        first = _pulled_back(self._forward, 1)
        try:
            with torch.no_grad():
                (gradient,) = first(images, ones)
                _pulled_back(first, 2)(images, ones, gradient)
        except RuntimeError:
            return False
        return bool(gradient.any())
