"""The settings of how models are trained."""

from typing import Annotated, Any

from pydantic import Field, PositiveFloat, model_validator

from amm_jax.config.section import Names, Section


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
    init: Annotated[str, Field(min_length=1)] | None = None
    freeze: Names | None = None
    function: str | None = None

    @model_validator(mode="after")
    def _one_way(self) -> "Train":
        if self.function is not None and (self.init is not None or self.freeze):
            raise ValueError("train.function does all the training: remove train.init and .freeze")
        return self

    def recipe(self) -> dict[str, Any]:
        """The settings of the optimiser and of the augmentation."""
        return self.model_dump(exclude={"init", "freeze", "function"})


class Privacy(Section):
    pass
