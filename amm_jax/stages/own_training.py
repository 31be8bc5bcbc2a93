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
from amm_jax.stages.source_digest import source_digest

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
    ) -> Predict:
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
        return model

    def restore(self, stored: Tensors) -> Predict:
        if portable.ANSWERS in stored:
            raise InputError(
                "train.function returned black boxes, which only a pickle could hold, so this run "
                "did not store them. Let it return PyTorch modules or JAX functions."
            )
        return portable.from_tensors(stored)


class BlackBoxes:
    """The models that cannot be stored. One is trained again if a later run has new questions."""

    def __init__(self, own: OwnTraining) -> None:
        self.own = own
        self.held: dict[str, Predict] = {}

    def keep(self, key: str, model: Predict) -> Tensors:
        """The arrays for its checkpoint."""
        arrays = portable.to_tensors(model, self.own.input_shape)
        if portable.ANSWERS in arrays:
            self.held[key] = model
        return arrays

    def load(self, key: str, stored: Tensors, train: Callable[[], Predict], exact: bool) -> Predict:
        """Another draw of a shadow serves as well as the first, so it need not be `exact`."""
        if portable.ANSWERS not in stored:
            return self.own.restore(stored)
        if key not in self.held:
            answers = self.keep(key, train())[portable.ANSWERS]
            if exact and not np.allclose(answers, stored[portable.ANSWERS], rtol=1e-3, atol=1e-3):
                raise InputError(
                    "train.function gave another target for the same seed, and the first was a "
                    "black box that could not be stored. Make it follow its seed, or use a new "
                    "folder."
                )
        return self.held[key]
