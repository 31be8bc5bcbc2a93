"""The target that a user brings, and the architecture of the models that an audit trains."""

from typing import Any

import flax.linen as nn

from amm_jax.config import Config
from amm_jax.errors import InputError
from amm_jax.models import loading
from amm_jax.models.model import Architecture, PureFunctions
from amm_jax.models.networks import network
from amm_jax.signals import Predict
from amm_jax.stages.user_code import UserCode


def make_architecture(own: Any, name: str | None, classes: int) -> Architecture:
    if own is None:
        if name is None:
            raise InputError("Set model.name: the shadows need the target's architecture.")
        return network(name, classes)
    if callable(own) and not isinstance(own, nn.Module):
        own = own(num_classes=classes)
    if isinstance(own, tuple) and len(own) == 2:
        own = PureFunctions(*own)
    if not isinstance(own, nn.Module | PureFunctions):
        raise InputError(
            "An architecture is a Flax linen module, a pair (init, apply), or a function of "
            f"num_classes that returns one. This is {type(own).__name__}."
        )
    return own


def given_target(
    config: Config, code: UserCode, input_shape: tuple[int, ...] | None, classes: int
) -> Predict | None:
    if code.target is not None or config.target is None or config.target.path is None:
        return code.target
    target = config.target
    path, description = loading.locate(config.target.path)
    if loading.is_torch(path) and target.mean is None and "mean" not in description:
        raise InputError(
            f"{path} does not say how its input was normalised. Set target.mean and target.std as "
            "in training: 0 and 1 if it was not."
        )
    own = code.architecture and make_architecture(code.architecture, None, classes)
    architecture = (
        description.get("architecture")
        if own is None and config.model.name is None
        else own or config.model.name
    )
    return loading.load_model(
        config.target.path, architecture, mean=target.mean, std=target.std, input_shape=input_shape
    )
