"""timm's architectures, by their own names or as a `config.json` describes them."""

import sys
from typing import Any

from amm_jax.errors import InputError
from amm_jax.models import extras
from amm_jax.models.description import Library
from amm_jax.models.networks import NETWORKS
from amm_jax.models.pytorch.blueprint import Blueprint
from amm_jax.models.sources import Settings
from amm_jax.models.tensors import Tensors

# Arguments of timm's factory that would make it load something. A description may not set them.
_LOADING = {
    "pretrained",
    "pretrained_cfg",
    "pretrained_cfg_overlay",
    "checkpoint_path",
    "cache_dir",
}


def _registered(name: str) -> dict[str, Any]:
    """timm's default preprocessing for an architecture."""
    unknown = f"There is no model {name!r}. Choose from {', '.join(NETWORKS)}"
    timm = extras.require("timm", f"{unknown}. A model of timm's")
    if not timm.is_model(name):
        raise InputError(f"{unknown}, or give one that timm {timm.__version__} knows.")
    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:  # an unknown tag
        raise InputError(f"{unknown}: {error}") from error
    return {} if config is None else config.to_dict()


def settings_of(name: str) -> Settings:
    return Settings.model_validate({**_registered(name), "architecture": name})


def _upgrade(weights: Tensors, module: Any) -> Tensors:
    from amm_jax.models.pytorch.modules import to_numpy, to_torch

    upgrade = getattr(sys.modules[type(module).__module__], "checkpoint_filter_fn", None)
    if upgrade is None:
        return weights
    state = upgrade({name: to_torch(value) for name, value in weights.items()}, module)
    return {name: to_numpy(value) for name, value in state.items()}


def blueprint(settings: Settings, input_shape: tuple[int, ...] | None) -> Blueprint:
    name = str(settings.architecture)
    description = settings.described(Library.TIMM)
    shape = input_shape or description.input_shape
    options = {key: v for key, v in (settings.model_args or {}).items() if key not in _LOADING}
    options.pop("num_classes", None)
    if settings.global_pool:
        options["global_pool"] = settings.global_pool
    if shape is not None:
        options["in_chans"] = shape[2]
    if _registered(name).get("fixed_input_size") and shape and not options.get("dynamic_img_size"):
        options["img_size"] = tuple(shape[:2])
    timm = extras.require("timm", name)

    def build(classes: int) -> Any:
        try:
            return timm.create_model(name, pretrained=False, num_classes=classes, **options)
        except (TypeError, ValueError, AssertionError, RuntimeError) as error:
            raise InputError(f"timm cannot build {name} with {options}: {error}") from error

    return Blueprint(build, description, _upgrade)
