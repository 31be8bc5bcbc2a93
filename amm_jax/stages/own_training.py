"""`train.function`: the user's own code trains each model, in any framework."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, Int, UInt8

from amm_jax.errors import InputError
from amm_jax.models import portable
from amm_jax.models.model import adopt, count_outputs
from amm_jax.models.tensors import Tensors
from amm_jax.signals import Predict
from amm_jax.stages.source_digest import pickled_by_value, source_digest

TrainFunction = Callable[[Float[np.ndarray, "n h w c"], Int[np.ndarray, " n"], int], Any]
_TRIED_IMAGES = 64


@dataclasses.dataclass(frozen=True, eq=False)
class OwnTraining:
    function: TrainFunction
    input_shape: tuple[int, ...]
    classes: int

    @functools.cached_property
    def digest(self) -> str:
        return source_digest(self.function)

    def train(
        self, images: UInt8[np.ndarray, "n h w c"], labels: Int[np.ndarray, " n"], seed: int
    ) -> Tensors:
        """The trained model, as a checkpoint's arrays."""
        trained = self.function(images / np.float32(255), labels.astype(np.int64), seed)
        if not callable(trained):
            raise InputError(
                "train.function must return the model: a PyTorch module, or a function from images "
                f"to logits or probabilities. It returned {type(trained).__name__}."
            )
        model = adopt(trained, self.input_shape, images[:_TRIED_IMAGES])
        outputs = count_outputs(model, self.input_shape)
        if outputs < self.classes:
            raise InputError(
                f"train.function returned a model with {outputs} outputs for {self.classes} "
                "classes. Give it an output for every class, also for one that its images lack."
            )
        with pickled_by_value():
            return portable.to_tensors(model, self.input_shape)

    def restore(self, stored: Tensors) -> Predict:
        return portable.from_tensors(stored)
