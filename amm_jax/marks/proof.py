"""The result of `prove`, and what it means in plain words."""

import dataclasses
import functools
from typing import Any

from amm_jax.marks.manifest import FORMAT, HASH_SECONDS

LEVEL = 0.01
_AFFORDABLE_TRIES = 1e9
_UNITS = (("years", 365.25 * 86400), ("days", 86400), ("hours", 3600), ("minutes", 60))


def _number(value: float) -> str:
    return f"{float(f'{value:.2g}'):,.0f}" if value < 1e9 else f"{value:.0e}"


def _duration(seconds: float) -> str:
    unit, length = next((one for one in _UNITS if seconds >= 2 * one[1]), ("seconds", 1))
    return f"{_number(seconds / length)} {unit}"


@dataclasses.dataclass(frozen=True)
class Proof:
    p_value: float  # of "the model does not depend on which twins were published"
    z: float
    images: int
    preferred: int  # images whose published twin the model prefers
    undecided: int  # images whose twins tie, or have no finite answer
    unanswered: int  # the latter alone
    commitment: str
    commitment_checked: bool  # whether a posted one was given, and so is the same
    model: str
    reading: dict[str, Any]  # how the twins became the model's input
    settings: dict[str, Any]  # those that the caller gave

    @property
    def shown(self) -> bool:
        return self.p_value <= LEVEL

    def _finding(self) -> str:
        count = (
            f"It prefers the published twin of {self.preferred} images, and the hidden twin of "
            f"{self.images - self.preferred - self.undecided}."
        )
        if not self.shown:
            return (
                f"No evidence that this model was trained on the marked images "
                f"(p = {self.p_value:.2g}). {count} That does not show that it was not: the marks "
                "may be too few, or the model's size, crop or normalisation may be set wrongly."
            )
        return (
            f"Evidence that this model was trained on some of the marked images, or learnt from a "
            f"model that was (p = {self.p_value:.2g}). {count} For a model that owes nothing to "
            "them, the chance of so strong a preference is p at most."
        )

    def _forgery(self) -> str:
        tries = 1 / self.p_value
        cost = (
            "Someone who had the model's weights and made up this collection afterwards would "
            f"have needed about {_number(tries)} tries, each a slow hash: "
            f"{_duration(tries * HASH_SECONDS)} of one CPU core."
        )
        if tries < _AFFORDABLE_TRIES:
            cost += " A forger can afford that, so this result rests on the commitment."
        matches = "matches the one given" if self.commitment_checked else "was not checked"
        return (
            f"{cost} The commitment {matches}. If it was posted before its author could query "
            "this model or one like it, there was a single try."
        )

    @functools.cached_property
    def verdict(self) -> str:
        paragraphs = [self._finding()]
        if self.unanswered:
            paragraphs.append(
                f"The model gave NaN or infinity for {self.unanswered} images, which count for "
                "neither twin."
            )
        if self.shown:
            paragraphs.append(self._forgery())
        if self.shown and self.settings:
            paragraphs.append(
                f"These were set by hand: {', '.join(self.settings)}. They must be the model's "
                "own, since each other value that is tried is a try that costs no hash."
            )
        paragraphs.append("This test does not show who made or owns the images.")
        return "\n\n".join(paragraphs)

    def __str__(self) -> str:
        height, width = self.reading["size"]
        return (
            f"{self.verdict}\n\nModel: {self.model}, asked at {height}x{width}\n"
            f"Commitment: {self.commitment}"
        )

    def as_json(self) -> dict[str, Any]:
        words = {"shown": self.shown, "verdict": self.verdict}
        return {"format": FORMAT, **dataclasses.asdict(self), **words}
