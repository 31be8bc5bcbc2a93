"""What PyTorch's autograd does with a module, where a record of the forward pass does not tell."""

from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float

from amm_jax.models.pytorch.modules import Classifier, channels_first, to_numpy


class Flow(NamedTuple):
    reaches_images: bool
    # Of the outputs' squares, if a `torch.autograd.Function` has a say in it.
    custom_gradient: Float[np.ndarray, "b h w c"] | None


def _nodes(output: torch.Tensor) -> set[Any]:
    found: set[Any] = set()
    waiting = [output.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found:
            found.add(node)
            waiting.extend(earlier for earlier, _ in node.next_functions)
    return found


def flow(classifier: Classifier, images: Float[np.ndarray, "b h w c"]) -> Flow:
    with torch.inference_mode(False), torch.enable_grad():
        pixels = channels_first(images).requires_grad_()
        outputs = classifier(pixels.clone())
        nodes = _nodes(outputs)
        if not any(getattr(node, "variable", None) is pixels for node in nodes):
            return Flow(reaches_images=False, custom_gradient=None)
        if not any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in nodes):
            return Flow(reaches_images=True, custom_gradient=None)
        (gradient,) = torch.autograd.grad(outputs.square().sum(), pixels)
    return Flow(reaches_images=True, custom_gradient=to_numpy(gradient.permute(0, 2, 3, 1)))
