"""How the audit's own models come about: by an architecture and a recipe, or by the user's code."""

import dataclasses
import functools
from typing import Any

from amm_jax.config import Config
from amm_jax.errors import InputError
from amm_jax.models import building, loading, pytorch, sources, tensors
from amm_jax.models.architecture import Architecture, Custom, template
from amm_jax.models.building import Design
from amm_jax.models.description import Library, Normalisation
from amm_jax.models.fine_tuning import FineTuning, frozen_names
from amm_jax.models.model import Model, count_outputs
from amm_jax.models.networks import NETWORKS, with_group_norm
from amm_jax.models.sources import Settings
from amm_jax.models.tensors import Tensors
from amm_jax.stages.target import TargetFiles, named_design
from amm_jax.stages.user_code import UserCode

_DEFAULT_NETWORK = "cnn"
_AS_THEY_ARE = Normalisation((0.0,), (1.0,))


@dataclasses.dataclass(frozen=True, eq=False)
class Making:
    """An architecture, and what of it is given and not trained."""

    architecture: Architecture
    input_shape: tuple[int, ...]
    settings: Settings  # what `load_model` needs beside a checkpoint
    frozen: frozenset[str] = frozenset()
    fine_tuning: FineTuning | None = None

    @property
    def built_in(self) -> str | None:
        """The name of the architecture, if that says all of it."""
        name = self.settings.architecture
        return name if name in NETWORKS and self.fine_tuning is None else None

    @functools.cached_property
    def unstored(self) -> dict[str, Any]:
        """The variables that checkpoints leave out, as the pretrained weights hold them."""
        if self.fine_tuning is None:
            return {}
        pretrained = tensors.by_name(self.fine_tuning.pretrained.model.variables)
        return {name: pretrained[name] for name in self.frozen}

    def restore(self, stored: Tensors) -> Model:
        blank = template(self.architecture, self.input_shape)
        return Model(self.architecture, tensors.unflatten(blank, self.unstored | stored))


def _design_of_target(code: UserCode, files: TargetFiles | None) -> Design | None:
    if pytorch.is_module(code.target):
        return code.target
    if files is None:
        return None
    source = files.source
    if source.library is Library.AMM_JAX or source.settings.is_plain_resnet:
        return source.settings.architecture
    return source.name if source.library in (Library.TIMM, Library.TRANSFORMERS) else None


def _require_outputs(making: Making, classes: int) -> None:
    blank = Model(making.architecture, template(making.architecture, making.input_shape))
    outputs = count_outputs(blank, making.input_shape)
    if outputs < classes:
        raise InputError(f"The architecture has {outputs} outputs, and the data {classes} classes.")


def _from_scratch(
    design: Design,
    freeze: list[str],
    normalisation: Normalisation | None,
    settings: Settings,
    classes: int,
    shape: tuple[int, ...],
) -> Making:
    if freeze and isinstance(design, str):
        raise InputError("train.freeze would keep random weights. Set train.init too.")
    architecture = building.make_architecture(design, classes, shape, normalisation)
    frozen = architecture.fixed() if isinstance(architecture, Custom) else frozenset()
    frozen |= frozen_names(architecture, shape, freeze) if freeze else frozenset()
    return Making(architecture, shape, settings, frozen)


def _fine_tuned(
    design: Design | None,
    freeze: list[str],
    normalisation: Normalisation | None,
    settings: Settings,
    classes: int,
    shape: tuple[int, ...],
) -> Making:
    pretrained = loading.load_pretrained(str(settings.init), design, classes, shape, normalisation)
    architecture = pretrained.model.architecture
    frozen = architecture.fixed() if isinstance(architecture, Custom) else frozenset()
    frozen = (frozen - pretrained.new) | frozen_names(architecture, shape, freeze, pretrained.new)
    settings = settings.model_copy(update={"init_digest": pretrained.digest()})
    return Making(architecture, shape, settings, frozen, FineTuning(pretrained, frozen, shape))


def plan_making(
    config: Config, code: UserCode, classes: int, shape: tuple[int, ...], has_target: bool
) -> Making:
    """Unless it is named, the architecture is that of `train.init`, or else the target's."""
    init = config.train.init if config.train else None
    freeze = (config.train.freeze if config.train else None) or []
    files = TargetFiles.of(config, code)
    design = named_design(config, code)
    if design is None and not (init and sources.find(init).library):
        design = _design_of_target(code, files) if has_target else None
    normalisation = files and files.normalisation
    if has_target and files is None and not isinstance(design, str | None):
        normalisation = _AS_THEY_ARE  # a module that is a target normalises its own input

    if design is None and init is None and not has_target:
        design = _DEFAULT_NETWORK
    if config.privacy.epsilon is not None and init is None and isinstance(design, str):
        design = with_group_norm(design)

    name = design if isinstance(design, str) else None
    settings = Settings(architecture=name, input_shape=shape, outputs=classes, init=init)
    if normalisation is not None:
        settings = settings.with_normalisation(normalisation)
    if init is not None:
        making = _fine_tuned(design, freeze, normalisation, settings, classes, shape)
    elif design is not None:
        making = _from_scratch(design, freeze, normalisation, settings, classes, shape)
    else:
        raise InputError(
            "The shadows need the target's architecture. Set model.name, train.init or "
            "train.function."
        )
    _require_outputs(making, classes)
    return making
