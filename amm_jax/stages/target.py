"""The target that a user brings, and what the files of the audit's models say of their input."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8

from amm_jax.config import Config
from amm_jax.errors import InputError
from amm_jax.models import building, loading, sources
from amm_jax.models.building import Design
from amm_jax.models.description import Description, Library, Normalisation
from amm_jax.models.model import adopt
from amm_jax.models.sources import Source
from amm_jax.signals import Predict
from amm_jax.stages.user_code import UserCode


def named_design(config: Config, code: UserCode) -> Design | None:
    return config.model.name if code.architecture is None else code.architecture


class TargetFiles(NamedTuple):
    """`target.path`, before any of its weights are read."""

    source: Source
    design: Design | None  # of its architecture, unless its own files give that
    description: Description
    normalisation: Normalisation | None

    @classmethod
    def of(cls, config: Config, code: UserCode) -> "TargetFiles | None":
        if code.target is not None or config.target is None or config.target.path is None:
            return None
        source = sources.find(config.target.path)
        design = named_design(config, code)
        if design is None and source.library is None and config.train:
            design = config.train.init
        if source.library is Library.ONNX:
            design = None
        description = source.describe()
        normalisation = Normalisation.of(config.target.mean, config.target.std)
        if source.library is not Library.AMM_JAX:
            normalisation = normalisation or loading.normalisation_of(source, design)
            if normalisation is None:
                raise InputError(
                    f"{source.name} does not say how its input was normalised. Set target.mean "
                    "and target.std as in training: 0 and 1 if it was not."
                )
        return cls(source, design, description, normalisation)

    @property
    def needs_data(self) -> bool:
        """Whether it loads only once the images' shape and the classes are known."""
        return self.source.library in (Library.AMM_JAX, Library.ONNX)

    def load(self, input_shape: tuple[int, ...] | None, classes: int | None = None) -> Predict:
        return loading.load_source(
            self.source, self.design, self.normalisation, input_shape, classes
        )


def described_input(config: Config, code: UserCode, files: TargetFiles | None) -> Description:
    """By the target's own files, or else by those of its architecture or its pretrained weights.

    The others speak of another model: its classes do not count, nor its resizing if `data.size`
    shows that this one has another.
    """
    own = Description() if files is None else files.description
    if own.size is not None or code.target is not None:
        return own
    init = config.train.init if config.train else None
    lent = sources.describe(init) if init else Description()
    if lent.size is None:
        lent = building.describe(named_design(config, code))
    if config.data.size is not None and tuple(config.data.size) != lent.size:
        lent = Description(channels=lent.channels)
    if lent.size is None:
        return dataclasses.replace(own, channels=own.channels or lent.channels)
    return dataclasses.replace(lent, classes=own.classes)


def given_target(
    config: Config,
    code: UserCode,
    input_shape: tuple[int, ...],
    classes: int,
    images: UInt8[np.ndarray, "n h w c"] | None = None,
) -> Predict | None:
    files = TargetFiles.of(config, code)
    target = code.target if files is None else files.load(input_shape, classes)
    return None if target is None else adopt(target, input_shape, images)
