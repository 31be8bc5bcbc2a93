"""The settings of how the work is run."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from amm_jax.config.section import Section


class Run(Section):
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    batch_size: Annotated[int, Field(ge=1, le=65_536)] | None = None
    checkpoint_seconds: PositiveFloat = 120.0

    @property
    def training_precision(self) -> str:
        """The same on any hardware, since checkpoints are keyed by it."""
        return "float32" if self.precision == "auto" else self.precision
