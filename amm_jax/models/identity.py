"""The digests of a given model and of a way to train, which key what run folders hold.

A change to either, or to the program that a user's model lowers to, makes stored runs stale.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from amm_jax.digest import digest
from amm_jax.models import tensors
from amm_jax.models.architecture import (
    Architecture,
    Custom,
    apply_training,
    init_variables,
    template,
)
from amm_jax.models.backend import traced_for
from amm_jax.models.functions import Function, as_pytree
from amm_jax.models.model import Model, adopt, calls_host, untuned
from amm_jax.models.networks import Network
from amm_jax.models.probes import probes
from amm_jax.models.pytorch.program import Program
from amm_jax.signals import Predict
from amm_jax.training import Trainer

# Raise it when a built-in architecture, or what a recipe means, changes.
_TRAINING_VERSION = 1
_BLACK_BOX_PROBES = 16


def fingerprint(function: Callable[..., Any], *arguments: Any) -> str:
    """Of the program that `function` compiles to, constants and all, so any edit changes a key.

    It is the program for a CPU wherever this runs, so that all machines give the same key.
    """
    with traced_for("cpu"), jax.default_matmul_precision(None):
        traced = jax.jit(lambda *values: function(*values)).trace(*arguments)
        try:
            return digest(traced.lower(lowering_platforms=("cpu",)).as_text())
        except (NotImplementedError, ValueError):  # it has a kernel for this accelerator alone
            return digest(traced.lower().as_text())


def _settings(network: Network) -> dict[str, object]:
    names = [field.name for field in dataclasses.fields(network)]
    return {name: getattr(network, name) for name in names if name not in ("parent", "name")}


def model_digest(predict: Predict, input_shape: tuple[int, ...]) -> str:
    """Of a model's program and weights. A black box counts by its answers to fixed images."""
    model = as_pytree(untuned(adopt(predict, input_shape)))
    architecture = model.architecture if isinstance(model, Model) else None
    if isinstance(model, Model) and isinstance(architecture, Network):
        variables = tensors.content_digest(tensors.flatten(model.variables))
        return digest(type(architecture).__name__, _settings(architecture), variables)
    weights = tensors.content_digest(tensors.flatten(model))
    if isinstance(architecture, Function) and calls_host(model):
        answers = np.asarray(model(jax.device_put(probes(input_shape, _BLACK_BOX_PROBES))))
        return digest(architecture.source, answers, weights)
    if isinstance(architecture, Custom):
        program = architecture.for_shape(input_shape)
        if isinstance(program, Program):
            return digest(program.digest, weights)
    images = np.zeros((2, *input_shape), np.float32)
    return digest(fingerprint(lambda model, x: model(x), model, images), weights)


def architecture_digest(
    architecture: Architecture, input_shape: tuple[int, ...], frozen: frozenset[str] = frozenset()
) -> str:
    """Of the program that draws its weights and takes their gradient, unless it is built in."""
    if isinstance(architecture, Network):
        return digest(type(architecture).__name__, _settings(architecture.clone(dtype="float32")))
    if isinstance(architecture, Custom):
        return architecture.training_digest(input_shape, frozen)

    def learn(key: jax.Array, images: jax.Array) -> Any:
        variables = init_variables(architecture, key, input_shape)

        def total(params: Any) -> Any:
            logits, changed = apply_training(
                architecture, {**variables, "params": params}, images, key
            )
            return logits.sum(), changed

        return variables, jax.value_and_grad(total, has_aux=True)(variables["params"])

    return fingerprint(learn, jax.random.key(0), np.ones((2, *input_shape), np.float32))


def training_digest(trainer: Trainer, built_in: str | None, precision: str) -> str:
    """Of all but the data, the seed and given first weights.

    An architecture that has a `built_in` name counts by that, so tuning it retrains nothing.
    """
    shape = trainer.input_shape
    model = built_in or architecture_digest(trainer.architecture, shape, trainer.frozen)
    recipe = dict(vars(trainer.recipe))

    def update(gradients: Any, params: Any) -> Any:
        optimizer = trainer.recipe.transformation(trainer.steps)
        return optimizer.update(gradients, optimizer.init(params), params)

    if callable(trainer.recipe.optimizer):
        params = trainer.trained(template(trainer.architecture, shape))
        recipe["optimizer"] = fingerprint(update, params, params)
    if trainer.frozen:
        recipe["frozen"] = sorted(trainer.frozen)
    return digest(_TRAINING_VERSION, model, recipe, precision)
