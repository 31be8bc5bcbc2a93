"""Digests of models and of users' code, which key what a run keeps."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from amm_jax.digest import digest
from amm_jax.models import tensors
from amm_jax.models.model import Model, for_queries
from amm_jax.models.networks import Network
from amm_jax.signals import Predict


def fingerprint(function: Callable[..., Any], *arguments: Any) -> str:
    """Of the program that `function` compiles to, constants and all, so any edit changes a key."""
    return digest(jax.jit(lambda *values: function(*values)).lower(*arguments).as_text())


def model_digest(predict: Predict, input_shape: tuple[int, ...]) -> str:
    if isinstance(predict, Model) and isinstance(predict.architecture, Network):
        settings = {
            field.name: getattr(predict.architecture, field.name)
            for field in dataclasses.fields(predict.architecture)
            if field.name not in ("parent", "name")
        }
        return digest(
            type(predict.architecture).__name__,
            settings,
            tensors.content_digest(tensors.flatten(predict.variables)),
        )
    pytree = for_queries(predict, input_shape)
    images = np.zeros((2, *input_shape), np.float32)
    return digest(
        fingerprint(lambda model, x: model(x), pytree, images),
        tensors.content_digest(tensors.flatten(pytree)),
    )
