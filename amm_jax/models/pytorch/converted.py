"""A PyTorch module as an architecture, converted for each shape and mode that it is run in."""

import functools
from collections.abc import Callable

import jax
import numpy as np
import torch
from jaxtyping import Array, Float, PRNGKeyArray
from torch import nn

from amm_jax.digest import digest
from amm_jax.models import tensors
from amm_jax.models.architecture import Custom, Head, Variables
from amm_jax.models.description import Normalisation
from amm_jax.models.functions import Function, in_jax
from amm_jax.models.probes import probes
from amm_jax.models.pytorch.autograd import flow
from amm_jax.models.pytorch.callback import ThroughPyTorch
from amm_jax.models.pytorch.export import Unconvertible, export
from amm_jax.models.pytorch.modules import (
    Classifier,
    copied,
    fixed_parameters,
    reinitialised,
    seeded,
)
from amm_jax.models.pytorch.program import Program

_TOLERANCE = 1e-3  # of the largest output
_GRADIENT_TOLERANCE = 0.02  # of its norm: rounding puts a few ReLUs on the other side
_CHECKED_IMAGES = 4
_infer = jax.jit(Program.infer, static_argnums=0)


class Converted(Custom):
    """Takes over `module`. `build` makes an untrained one, from PyTorch's global generator."""

    def __init__(
        self,
        module: nn.Module,
        normalisation: Normalisation | None = None,
        build: Callable[[], nn.Module] | None = None,
    ) -> None:
        self.classifier = Classifier(module, normalisation)
        self._build = build or functools.partial(reinitialised, self.classifier.body)
        self._inference: dict[tuple[int, ...], Program | Unconvertible] = {}
        self._training: dict[tuple[tuple[int, ...], frozenset[str]], Program] = {}

    def variables(self) -> Variables:
        """Those of the module that it took over."""
        with jax.core.eval_context():
            return jax.device_put(self.classifier.variables())

    def program(self, input_shape: tuple[int, ...]) -> Program:
        """The forward pass in inference mode, up to the logits."""
        return self._whole(tuple(input_shape)).without_probabilities()

    def replacement(
        self,
        variables: Variables,
        input_shape: tuple[int, ...],
        images: Float[np.ndarray, "n h w c"] | None,
    ) -> tuple[Custom, Variables] | None:
        """PyTorch itself, unless the conversion gives PyTorch's outputs on `images`."""
        try:
            program = self._whole(input_shape)
            if images is not None:
                some = images[np.linspace(0, len(images) - 1, _CHECKED_IMAGES, dtype=int)]
                _compare(program, variables, some, self._with(variables).answers(some))
        except Unconvertible as error:
            through = ThroughPyTorch(self._with(variables), input_shape)
            kind = Function(
                has_gradients=through.has_gradients(),
                calls_host=True,
                source=tensors.content_digest(tensors.flatten(variables)),
                cautions=(f"{error} It runs in PyTorch itself, on one device.",),
            )
            return in_jax(through, probes(input_shape) if images is None else images, kind)
        return None

    def _with(self, variables: Variables) -> Classifier:
        classifier = copied(self.classifier)
        classifier.assign(variables)
        return classifier

    def _convert(self, shape: tuple[int, ...]) -> Program:
        if self.classifier.normalisation is not None:
            self.classifier.normalisation.require_channels(shape[-1])
        images = probes(shape, _CHECKED_IMAGES)
        expected = self.classifier.answers(images)
        program = export(self.classifier, shape)
        variables = self.classifier.variables()
        _compare(program, variables, images, expected)
        gradients = flow(self.classifier, images)
        if gradients.custom_gradient is not None:
            _compare_gradient(program, variables, images, gradients.custom_gradient)
        # A trunk that is detached to freeze it still has a gradient, which a forger would use.
        return program if gradients.reaches_images else program.without_detaching()

    def _whole(self, shape: tuple[int, ...]) -> Program:
        if shape not in self._inference:
            try:
                self._inference[shape] = self._convert(shape)
            except Unconvertible as error:
                self._inference[shape] = error
        found = self._inference[shape]
        if isinstance(found, Unconvertible):
            raise found
        return found

    def _training_program(self, shape: tuple[int, ...], frozen: frozenset[str]) -> Program:
        if (shape, frozen) not in self._training:
            self._whole(shape[1:])  # the operators are checked in inference mode
            with self.classifier.in_training(frozen):
                program = export(self.classifier, shape[1:], shape[0])
            self._training[shape, frozen] = program.without_probabilities()
        return self._training[shape, frozen]

    def _drawn(self, seed: int, input_shape: tuple[int, ...]) -> Variables:
        with seeded(seed), torch.no_grad():
            fresh = Classifier(copied(self._build()), self.classifier.normalisation)
            if any(map(nn.parameter.is_lazy, fresh.parameters())):
                fresh.answers(probes(input_shape))
        return fresh.variables()

    def init(self, key: PRNGKeyArray, images: Float[Array, "b h w c"]) -> Variables:
        shape = images.shape[1:]
        self._whole(shape)
        template = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self.classifier.variables()
        )
        seed = jax.random.bits(key, dtype=np.uint32)
        return jax.pure_callback(
            lambda seed: self._drawn(int(seed), shape), template, seed, vmap_method="sequential"
        )

    def infer(
        self, variables: Variables, images: Float[Array, "b h w c"], head: bool = True
    ) -> Float[Array, "b out"]:
        return self.program(images.shape[1:]).infer(variables, images, head)

    def train(
        self,
        variables: Variables,
        images: Float[Array, "b h w c"],
        key: PRNGKeyArray,
        frozen: frozenset[str],
    ) -> tuple[Float[Array, "b out"], Variables]:
        program = self._training_program(images.shape, frozen)
        values = program.run(variables, images, key)
        updates = {name: values[step] for name, step in program.updates.items()}
        state = tensors.overlay({"buffers": variables["buffers"]}, updates)
        return values[program.output].reshape(len(images), -1), state

    def head(self, input_shape: tuple[int, ...]) -> Head | None:
        return self.program(input_shape).head(input_shape)

    def for_shape(self, input_shape: tuple[int, ...]) -> Custom:
        return self.program(input_shape)

    def training_digest(self, input_shape: tuple[int, ...], frozen: frozenset[str]) -> str:
        program = self._training_program((2, *input_shape), frozen)
        first = tensors.content_digest(tensors.flatten(self._drawn(0, input_shape)))
        return digest(program.digest, first)

    def fixed(self) -> frozenset[str]:
        return frozenset(f"params/{name}" for name in fixed_parameters(self.classifier.body))


def _compare(
    program: Program,
    variables: Variables,
    images: Float[np.ndarray, "b h w c"],
    expected: Float[np.ndarray, "b out"],
) -> None:
    try:
        with jax.core.eval_context(), jax.default_matmul_precision("highest"):
            found = np.asarray(_infer(program, variables, images))
    except (TypeError, ValueError, IndexError, NotImplementedError) as error:
        raise Unconvertible(f"an operator is used in a way that JAX lacks ({error})") from error
    distance = np.abs(found - expected).max() if found.shape == expected.shape else np.inf
    if not distance <= _TOLERANCE * np.abs(expected).max():
        raise Unconvertible(f"the conversion's outputs are up to {distance:.2g} from PyTorch's")


def _compare_gradient(
    program: Program,
    variables: Variables,
    images: Float[np.ndarray, "b h w c"],
    expected: Float[np.ndarray, "b h w c"],
) -> None:
    with jax.core.eval_context(), jax.default_matmul_precision("highest"):
        found = jax.grad(lambda x: (_infer(program, variables, x) ** 2).sum())(images)
        distance = np.linalg.norm(np.asarray(found) - expected)
    if not distance <= _GRADIENT_TOLERANCE * np.linalg.norm(expected):
        raise Unconvertible("it defines a backward pass that is not its forward pass's gradient")
