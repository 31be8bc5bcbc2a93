"""What a report is made from."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped, UInt8

from amm_jax.results import Condition, Results

Scores = dict[str, Float[np.ndarray, " _"]]


class Trial(NamedTuple):
    """Members against the negatives of one condition."""

    condition: Condition
    members: Scores = {}
    negatives: Scores = {}
    member_margins: Float[np.ndarray, " _"] | None = None
    margins: Float[np.ndarray, " _"] | None = None
    sources: Int[np.ndarray, " _"] | None = None  # each negative's record, if some share one


class Records(NamedTuple):
    ids: Shaped[np.ndarray, " n"]
    labels: Shaped[np.ndarray, " n"] | None
    is_member: Bool[np.ndarray, " n"] | None
    scores: Scores

    def trials(self) -> list[Trial]:
        """The honest one, if membership is known."""
        if self.is_member is None:
            return []
        members = {name: values[self.is_member] for name, values in self.scores.items()}
        others = {name: values[~self.is_member] for name, values in self.scores.items()}
        return [Trial(Condition(), members, others)]


class Pictures(NamedTuple):
    originals: UInt8[np.ndarray, "k h w c"] | None = None
    forged: UInt8[np.ndarray, "k h w c"] | None = None
    embedding: dict[str, Float[np.ndarray, "_ 2"]] = {}


class Findings(NamedTuple):
    results: Results
    records: Records
    trials: list[Trial]  # the honest one first
    pictures: Pictures = Pictures()

    def trial(self, against: str, epsilon: float) -> Trial | None:
        matching = (t for t in self.trials if t.condition.label == against)
        return next((t for t in matching if t.condition.epsilon == epsilon), None)
