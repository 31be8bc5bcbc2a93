"""An architecture from whatever names or makes one."""

import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn

from amm_jax.errors import InputError
from amm_jax.models import pytorch, sources
from amm_jax.models.architecture import Architecture, Custom, PureFunctions
from amm_jax.models.description import Description, Library, Normalisation
from amm_jax.models.networks import NETWORKS, network
from amm_jax.models.pytorch import timm_models, transformers_models
from amm_jax.models.pytorch.blueprint import Blueprint
from amm_jax.models.sources import Settings, Source

# A name, a Flax or PyTorch module, a pair (init, apply), or a function that returns one of those.
Design = str | Architecture | Callable[..., Any]


def source_of(name: str) -> Source:
    """Of an architecture's name: a built-in one, one of timm's, a folder or a hub name."""
    if name in NETWORKS:
        return Source(name, None, Settings(architecture=name))
    if sources.names_files(name):
        return sources.find(name)
    return Source(name, None, timm_models.settings_of(name))


def describe(design: Design | None) -> Description:
    return source_of(design).describe() if isinstance(design, str) else Description()


def library_blueprint(source: Source, input_shape: tuple[int, ...] | None) -> Blueprint:
    if source.library is Library.TRANSFORMERS:
        return transformers_models.blueprint(source)
    if source.library is not Library.TIMM or source.name in NETWORKS:
        raise InputError(
            f"{source.name} names no PyTorch architecture. Set model.name to resnet18, "
            "resnet18_3x3, resnet34, resnet50, a name of timm's, or your own module as "
            "module:attribute."
        )
    return timm_models.blueprint(source.settings, input_shape)


def is_factory(design: object) -> bool:
    return callable(design) and not isinstance(design, nn.Module) and not pytorch.is_module(design)


def _call(factory: Callable[..., Any], classes: int) -> Any:
    """With `num_classes`, if it takes that."""
    signature = inspect.signature(factory)
    for arguments in ({"num_classes": classes}, {}):
        try:
            signature.bind(**arguments)
        except TypeError:
            continue
        return factory(**arguments)
    raise InputError(
        f"The architecture {getattr(factory, '__name__', factory)}{signature} must need no "
        "argument but num_classes. Wrap it in a function that gives the others."
    )


def own_design(design: Design, classes: int) -> Architecture | Blueprint:
    """The user's own architecture with that many classes, or the blueprint of a PyTorch one."""
    if pytorch.is_module(design):
        return Blueprint.of_module(design)
    made = design
    if callable(design) and is_factory(design):
        with pytorch.generator_kept():
            made = _call(design, classes)
        if pytorch.is_module(made):
            return Blueprint(lambda classes: _call(design, classes))
    if isinstance(made, tuple) and len(made) == 2:
        made = PureFunctions(*made)
    if not isinstance(made, nn.Module | PureFunctions | Custom):
        raise InputError(
            "An architecture is a PyTorch module, a Flax linen module, a pair (init, apply), or a "
            f"function of num_classes that returns one. This is {type(made).__name__}."
        )
    return made


def make_architecture(
    design: Design,
    classes: int,
    input_shape: tuple[int, ...],
    normalisation: Normalisation | None = None,
) -> Architecture:
    """`normalisation` is for PyTorch architectures, which otherwise take their described one."""
    if isinstance(design, str) and design in NETWORKS:
        return network(design, classes)
    made = (
        library_blueprint(source_of(design), input_shape)
        if isinstance(design, str)
        else own_design(design, classes)
    )
    if isinstance(made, Blueprint):
        return made.architecture(classes, normalisation or made.description.normalisation)
    return made
