"""A sweep's file, and the config of each of its cells."""

import dataclasses
import itertools
import math
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, Field

from amm_jax.config import reading
from amm_jax.config.reading import Table
from amm_jax.config.schema import Config
from amm_jax.config.section import Names, Section, listed
from amm_jax.config.training import Train
from amm_jax.digest import digest
from amm_jax.errors import InputError

MAX_CELLS = 10_000
CASE = "case"  # the axis that the cases lie on
Metric = Literal["auc", "error_area", "eer", "tpr_at_fpr_0.01", "tpr_at_fpr_0.001"]


class Show(Section):
    metric: Annotated[list[Metric], BeforeValidator(listed), Field(min_length=1)] = ["auc"]
    scores: list[str] | None = None


Keys = Annotated[Table, BeforeValidator(lambda t: reading.flatten(t) if isinstance(t, dict) else t)]


class Case(Section):
    """Settings that change together."""

    set: Keys = {}
    scale: Keys = {}  # factors on the values that the cell would have had


class _File(Section):
    base: str | None = None
    unset: Names = []
    set: Keys = {}
    grid: Keys = {}
    cases: dict[str, Case] = {}
    show: Show = Show()


def _scaled(config: Config, key: str, factor: Any) -> int | float:
    whole = config.model_copy(update={"train": config.train or Train()})
    value = reading.flatten(whole.model_dump()).get(key)
    if type(value) not in (int, float) or type(factor) not in (int, float) or not 0 < factor < 1e9:
        raise InputError(f"scale.{key} needs a setting that is a number, and a factor over 0.")
    return max(1, round(value * factor)) if isinstance(value, int) else float(value * factor)


def _without(flat: Table, unset: list[str]) -> Table:
    def stays(key: str) -> bool:
        return not any(f"{key}.".startswith(f"{name}.") for name in unset)

    kept = {key: value for key, value in flat.items() if stays(key)}
    lost_target = any(key.startswith("target.") for key in flat.keys() - kept.keys())
    if lost_target and not kept.keys() & {"model.name", "train.init", "train.function"}:
        raise InputError(
            "This sweep trains its own targets in place of the given one, so it needs their "
            "recipe. Set model.name or train.init, and [train]."
        )
    return kept


@dataclasses.dataclass(frozen=True)
class Sweep:
    file: _File
    folder: Path  # that its relative paths start from
    overrides: Table

    @classmethod
    def read(cls, source: str | os.PathLike[str], overrides: Table) -> "Sweep":
        table, folder = reading.read_toml(source, reading.PRESETS / "sweeps")
        try:
            file = _File.model_validate(table)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"]))
            raise InputError(
                f"{source}: {where}: {problem['msg']}. A sweep has base, unset, [set], [grid], "
                "[cases.NAME] and [show]; settings go under [set]."
            ) from None
        if unknown := set(file.unset).difference(reading.known_keys()):
            raise InputError(f"{source}: unset names {min(unknown)}, which is no setting.")
        return cls(file, folder, overrides)

    @property
    def grid(self) -> dict[str, Any]:
        """An override fixes an axis."""
        grid = {axis: v for axis, v in self.file.grid.items() if axis not in self.overrides}
        if not self.file.cases:
            return grid
        names = listed(self.overrides.get(CASE, list(self.file.cases)))
        if unknown := [name for name in names if name not in list(self.file.cases)]:
            raise InputError(
                f"There is no case {unknown[0]!r}. Choose from {', '.join(self.file.cases)}."
            )
        return grid | {CASE: names}

    def points(self) -> dict[str, Table]:
        """Each cell's place on the axes, by the name of its folder."""
        grid = self.grid
        for axis, values in grid.items():
            if not isinstance(values, list) or not 0 < len(set(map(str, values))) == len(values):
                raise InputError(
                    f"grid.{axis} must list distinct values. A single one goes under [set]."
                )
        if math.prod(map(len, grid.values())) > MAX_CELLS:
            raise InputError(f"The grid has more than the limit of {MAX_CELLS:,} cells.")
        points = {}
        for values in itertools.product(*grid.values()):
            point = dict(zip(grid, values, strict=True))
            text = " ".join(f"{axis.split('.')[-1]}={value}" for axis, value in point.items())
            words = re.sub(r"[^\w.=]+", "_", text)
            points[f"{words[:80] or 'all'}-{digest(str(point))[:6]}"] = point
        return points

    def cell(self, point: Table) -> tuple[Config, Table]:
        """Its config, and what its case changed. A key that cases set is overridden only there."""
        file = self.file
        table = {"base": file.base, **file.set, **point}
        case = file.cases[table.pop(CASE)] if file.cases else Case()
        table |= {key: value for key, value in self.overrides.items() if key == "base"}
        apart = {"base", *(key for each in file.cases.values() for key in (CASE, *each.set))}
        common = {key: value for key, value in self.overrides.items() if key not in apart}
        flat = _without(reading.merged(reading.settings(table, self.folder), common), file.unset)

        before = reading.validate(flat)
        changes = {key: self.overrides.get(key, value) for key, value in case.set.items()}
        changes |= {key: _scaled(before, key, factor) for key, factor in case.scale.items()}
        config = reading.validate(reading.merged(flat, reading.anchored(changes, self.folder)))
        for key in changes:
            if reason := config.train and config.train.why_unused(key):
                raise InputError(f"{key} would change nothing: {reason}.")
        return config, changes
