"""The type of every score, and the examples that one is fitted on."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from jaxtyping import ArrayLike, Float, PyTree

from amm_jax.forgery.aware import Aim
from amm_jax.forgery.forger import Forger
from amm_jax.measurements import Measured, Measurement

Values = Float[ArrayLike, " n"]
Fitted = Mapping[str, PyTree]  # each score's parameters, by its name


class StandIn(NamedTuple):
    """A shadow, audited as if it were the target with the other shadows as its own."""

    members: Measured
    honest: Measured
    population: Measured
    forged: tuple[Measured, ...] = ()  # by the scores' `teachers`
    aimed: tuple[Measured, ...] = ()  # by forgers that aimed at earlier fits


class Examples(NamedTuple):
    """All that a score may learn from. Nothing here says which records the target trained on."""

    records: Measured  # those to be scored, both sides mixed
    population: Measured
    stand_in: StandIn | None
    fitted: Fitted  # the scores before this one


class Surrogate(NamedTuple):
    """The smooth function that `score_aware` ascends in a score's place."""

    name: str  # scores with the same one share a forger
    aim: Callable[[PyTree, Examples], Aim]  # of the score's parameters
    exact: bool = True  # whether it orders records as this score does
    offline: "Surrogate | None" = None  # that is ascended in its place under AR-MIA's weight


@dataclasses.dataclass(frozen=True)
class Score:
    """One number a record, higher for a genuine member."""

    name: str
    title: str
    role: Literal["attack", "defence", "detector"]
    needs: tuple[Measurement, ...]
    apply: Callable[[PyTree, Measured, Measured], Values]  # (parameters, records, population)
    fit: Callable[[Examples], PyTree] | None = None
    surrogate: Surrogate | None = None
    # The log of an increasing map into [0, 1], which AR-MIA weights. None if it has no such form.
    log_strength: Callable[[Any], Values] | None = None
    out_shadows: int = 0  # that each record needs
    in_shadows: int = 0
    population: int = 0  # the records that it needs there
    reads_population: bool = False  # whether it is measured there even if it needs none
    teachers: tuple[Forger, ...] = ()  # that forge examples for it on the stand-in
    aimed_rounds: int = 0  # how often a forger then aims at its fit, for more examples
    # If not None, `apply` gives several columns, which are cross-fitted with these earlier scores.
    stacks: tuple[str, ...] | None = None

    @property
    def min_shadows(self) -> int:
        return 2 * max(self.out_shadows, self.in_shadows)

    @property
    def uses_gradients(self) -> bool:
        return any(measurement.uses_gradients for measurement in self.needs)


def needs_of(scores: Iterable[Score]) -> list[Measurement]:
    return list({need.name: need for score in scores for need in score.needs}.values())


def population_needs(scores: Iterable[Score]) -> list[Measurement]:
    return needs_of(score for score in scores if score.reads_population or score.population)
