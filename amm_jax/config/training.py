"""The settings of how models are trained."""

from typing import Annotated, Any

from pydantic import Field, PositiveFloat, model_validator

from amm_jax.config.section import Names, Section
from amm_jax.errors import InputError

_DELTA = 1e-5
_FEWEST_CANARIES = 20
_OF_BUILT_IN_OPTIMIZERS = (
    "train.learning_rate",
    "train.momentum",
    "train.weight_decay",
    "train.warmup",
)


class Train(Section):
    epochs: Annotated[int, Field(ge=1, le=100_000)] = 100
    batch_size: Annotated[int, Field(ge=1, le=65_536)] = 128
    optimizer: str = "sgd"
    learning_rate: PositiveFloat = 0.1
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    weight_decay: Annotated[float, Field(ge=0)] = 5e-4
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.1
    flip: bool = True
    shift: Annotated[int, Field(ge=0, le=128)] = 4
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.0
    mixup: Annotated[float, Field(ge=0, le=100)] = 0.0
    init: Annotated[str, Field(min_length=1)] | None = None
    freeze: Names | None = None
    function: str | None = None

    @model_validator(mode="after")
    def _one_way(self) -> "Train":
        if self.function is not None and (self.init is not None or self.freeze):
            raise ValueError("train.function does all the training: remove train.init and .freeze")
        if self.function is not None and (self.label_smoothing or self.mixup):
            raise ValueError(
                "train.function does all the training, so label smoothing and mixup belong in it"
            )
        return self

    def why_unused(self, key: str) -> str | None:
        """Of a dotted key that these settings leave without effect."""
        if self.function is not None and key.startswith("train.") and key != "train.function":
            return "train.function does all the training"
        if self.optimizer not in ("sgd", "adamw") and key in _OF_BUILT_IN_OPTIMIZERS:
            return "train.optimizer is your own"
        return None

    def recipe(self) -> dict[str, Any]:
        """The settings of the optimiser and of the augmentation."""
        return self.model_dump(exclude={"label_smoothing", "mixup", "init", "freeze", "function"})


class Privacy(Section):
    epsilon: Annotated[float, Field(ge=0.01, le=1000)] | None = None
    delta: Annotated[float, Field(ge=1e-12, lt=1)] | None = None
    clip_norm: PositiveFloat = 1.0
    canaries: Annotated[int, Field(ge=0, le=100_000)] = 0

    @model_validator(mode="after")
    def _enough_canaries(self) -> "Privacy":
        if 0 < self.canaries < _FEWEST_CANARIES:
            raise ValueError(f"privacy.canaries is 0, or {_FEWEST_CANARIES} or more. Try 200")
        return self

    def delta_for(self, records: int) -> float:
        """At 1 / records, a model that gives one whole record away would count as private."""
        if self.delta is None:
            return min(_DELTA, 0.1 / records)
        if self.delta * records >= 1:
            raise InputError(
                f"privacy.delta = {self.delta:g} promises nothing for {records} training records. "
                f"Keep it well under 1/{records}."
            )
        return self.delta
