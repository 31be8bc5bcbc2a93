"""What the files beside a model's weights say of it: its input, its classes and its library."""

import dataclasses
import enum
from collections.abc import Sequence

from amm_jax.errors import InputError


@dataclasses.dataclass(frozen=True)
class Normalisation:
    """What takes pixels in [0, 1] to a network's input: (pixels - mean) / std."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    reversed_channels: bool = False  # blue comes first, in the input and in `mean` and `std`

    @classmethod
    def of(
        cls, mean: Sequence[float] | None, std: Sequence[float] | None
    ) -> "Normalisation | None":
        if mean is None and std is None:
            return None
        mean = (0.0,) if mean is None else mean
        std = (1.0,) if std is None else std
        return cls(tuple(map(float, mean)), tuple(map(float, std)))

    def require_channels(self, channels: int) -> None:
        if {len(self.mean), len(self.std)} - {1, channels} or min(self.std) <= 0:
            raise InputError(
                f"The model takes {channels} channel(s): give as many values of mean and of std, "
                "with std above 0."
            )


class Library(enum.Enum):
    """What wrote a description."""

    AMM_JAX = "amm-jax"
    ONNX = "onnx"
    TIMM = "timm"
    TRANSFORMERS = "transformers"


@dataclasses.dataclass(frozen=True)
class Description:
    """Whatever is not known is None."""

    library: Library | None = None
    architecture: str | None = None  # by that library's name for it
    size: tuple[int, int] | None = None  # height and width
    channels: int | None = None
    normalisation: Normalisation | None = None
    crop_pct: float | None = None  # the share of the resized image's side that the crop keeps
    interpolation: str | None = None  # of the resizing: "bilinear", "bicubic" and so on
    squash: bool = False  # whether the resizing ignores the aspect ratio
    classes: tuple[str, ...] | None = None  # the names, in the order of the logits

    @property
    def input_shape(self) -> tuple[int, int, int] | None:
        return (*self.size, self.channels) if self.size and self.channels else None
