"""Every setting, its default and its limits. docs/configuration.md describes them."""

from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    model_validator,
)

from amm_jax.config.run import Run
from amm_jax.config.section import Auto, Floats, Names, Section, Share, listed
from amm_jax.config.training import Privacy, Train
from amm_jax.errors import InputError

DEFAULT_FORGERS = [
    "mfa",
    "mfa_fast",
    "adaptive",
    "matched",
    "eot",
    "eot_matched",
    "transfer",
    "score_aware",
]
_DEFAULT_SHADOWS = 16
_MAX_EPSILON = 0.5
_NORMS = ("inf", "2")


def _fraction(value: object) -> float:
    try:
        return float(Fraction(str(value).replace(" ", "")))
    except (ValueError, ZeroDivisionError):
        raise ValueError(f'{value!r} is no number or fraction. Write it like "4/255"') from None


def _norm(value: object) -> str:
    name = str(value).removesuffix(".0")
    if name not in _NORMS:
        raise ValueError(f"the norm is {' or '.join(_NORMS)}, not {value!r}")
    return name


def _radius(value: object, norm: str) -> float:
    epsilon = _fraction(value)
    if norm == "2" and epsilon >= 1 / 255:
        return epsilon
    if epsilon > _MAX_EPSILON:
        mend = (
            f'for {epsilon:g} of 255 levels write "{epsilon:g}/255"'
            if epsilon >= 1
            else f"the most is {_MAX_EPSILON}"
        )
        raise ValueError(f"{epsilon:g} is too large, since pixels run from 0 to 1: {mend}")
    levels = epsilon * 255
    if abs(levels - round(levels)) < 0.03:  # 0.0156 means 4/255, and would round down to 3 levels
        epsilon = round(levels) / 255
    if epsilon < 1 / 255:
        raise ValueError(f'{value} cannot change an 8-bit image. The least is "1/255"')
    return epsilon


def checked_norm(norm: object) -> str:
    try:
        return _norm(norm)
    except ValueError as error:
        raise InputError(f"norm: {error}.") from None


def checked_budget(epsilon: float | str, steps: int, norm: str) -> float:
    """A caller's epsilon as a number, once it and the steps are within their limits."""
    if steps < 1:
        raise InputError(f"steps must be 1 or more, not {steps}.")
    try:
        return _radius(epsilon, norm)
    except ValueError as error:
        raise InputError(f"epsilon: {error}.") from None


def _square(value: Any) -> Any:
    return [value, value] if isinstance(value, int) else listed(value)


def _epsilon(value: object, info: ValidationInfo) -> float:
    return _radius(value, info.data.get("norm", "inf"))


Epsilon = Annotated[float, BeforeValidator(_epsilon)]


class Data(Section):
    source: str | None = None
    members: str | None = None
    non_members: str | None = None
    train_size: PositiveInt | None = None
    population: NonNegativeInt | None = None
    evaluate: Annotated[int, Field(ge=4)] | None = None
    size: (
        Annotated[
            list[Annotated[int, Field(ge=2, le=1024)]],
            BeforeValidator(_square),
            Field(min_length=2, max_length=2),
        ]
        | None
    ) = None
    channels: Literal[1, 3] | None = None
    classes: list[str] | str | None = None
    exif: bool | None = None
    white: Annotated[int, Field(ge=1)] | None = None
    crop: Annotated[float, Field(gt=0, le=1)] | None = None
    interpolation: Literal["bilinear", "bicubic", "nearest", "lanczos"] | None = None
    squash: bool | None = None

    @model_validator(mode="after")
    def _one_way(self) -> "Data":
        given = (self.source is not None, self.members is not None, self.non_members is not None)
        if given not in ((True, False, False), (False, True, True)):
            raise ValueError("give data.source, or else data.members and data.non_members")
        return self


class Model(Section):
    name: Annotated[str, Field(min_length=1)] | None = None


class Target(Section):
    path: str | None = None
    factory: str | None = None
    mean: Floats | None = None
    std: Floats | None = None

    @model_validator(mode="after")
    def _one_way(self) -> "Target":
        if (self.path is None) == (self.factory is None):
            raise ValueError("give one of target.path and target.factory")
        if (self.mean is None) != (self.std is None) or (self.factory and self.mean):
            raise ValueError("target.mean and target.std go together, and with target.path")
        return self


class Shadows(Section):
    count: Annotated[int, Field(ge=0, le=4096)] | None = None
    retrain_on: Names = []


class References(Section):
    steps: Annotated[int, Field(ge=0, le=10_000_000)] | None = None


class Attacks(Section):
    names: Annotated[Names, Field(min_length=1)] | None = None
    views: Annotated[int, Field(ge=1, le=64)] = 1
    rmia_a: Share | Auto = "auto"
    rmia_gamma: PositiveFloat = 1.0
    custom: dict[str, str] = {}


class Forge(Section):
    norm: Annotated[str, BeforeValidator(_norm)] = "inf"
    epsilon: Annotated[list[Epsilon], BeforeValidator(listed), Field(min_length=1)] = [4 / 255]
    steps: Annotated[int, Field(ge=1, le=100_000)] = 100
    step_size: PositiveFloat | None = None
    methods: Names | None = None
    records: Annotated[int, Field(ge=2)] = 1000
    adaptive_weights: Annotated[
        list[PositiveFloat], BeforeValidator(listed), Field(min_length=1)
    ] = [0.2, 2.0]
    shadows: Annotated[int, Field(ge=1, le=16)] = 1
    custom: dict[str, str] = {}

    @model_validator(mode="after")
    def _radius_given(self) -> "Forge":
        if self.norm != "inf" and "epsilon" not in self.model_fields_set:
            raise ValueError("with this norm, set forge.epsilon too, such as 0.5")
        return self


class Defence(Section):
    lam: PositiveFloat | Auto = Field(default="auto", alias="lambda")
    norm: Literal[1, 2] = 1
    false_alarms: Annotated[float, Field(gt=0, lt=1)] = 0.05
    robust: bool = True
    references: Annotated[int, Field(ge=1, le=64)] = 4
    records: Annotated[int, Field(ge=4)] = 1000
    secret: str = ""
    custom: dict[str, str] = {}


class Report(Section):
    images: bool | None = None
    ids: bool = False
    geometry: bool = False
    title: str | None = None
    fail_above: Share | None = None


class Config(Section):
    seed: NonNegativeInt = 0
    data: Data
    model: Model = Model()
    target: Target | None = None
    train: Train | None = None
    privacy: Privacy = Privacy()
    shadows: Shadows = Shadows()
    references: References = References()
    attacks: Attacks = Attacks()
    forge: Forge = Forge()
    defence: Defence = Defence()
    report: Report = Report()
    run: Run = Run()

    def shadow_count(self, has_target: bool) -> int:
        """A given target has shadows only if its recipe is given too."""
        can_train = self.train is not None or not has_target
        if self.shadows.count and not can_train:
            raise InputError(
                "Shadows need the target's recipe: add a [train] section, or remove shadows.count."
            )
        if self.shadows.count is None:
            return _DEFAULT_SHADOWS if can_train else 0
        return self.shadows.count

    @property
    def moves(self) -> tuple[bool, int]:
        """The flips and shifts that views are drawn from: the recipe's, with a pixel at least."""
        train = self.train or Train()
        return train.flip, max(train.shift, 1)
