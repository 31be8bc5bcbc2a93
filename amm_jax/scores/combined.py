"""The headline attack: the target against every other model at hand, view by view.

Each column is a contrast that rises with the target's margin, but for the last, which finds members
that soft labels hold at one margin. `attacks/stacking.py` weighs them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import expit, log_expit

from amm_jax import measurements
from amm_jax.forgery.aware import Aim
from amm_jax.measurements import Measured, Measurement
from amm_jax.scores import attacks as published
from amm_jax.scores.score import Examples, Score, Surrogate
from amm_jax.views import Augmentation, distinct_moves

COMBINED = "combined"
SHADOWS = "shadows"
_TEMPERATURE = 1.5
_UNSURE, _SURE = 1.0, 4.0  # the margins around which a contrast is most sensitive
_ASSUMED_IN = 0.7  # the share of its doubt that a model is taken to lose by training on a record
_VIEWS_COUNT = 0.6  # if training raises them by this share of what it raises the image itself
_VIEWS, _VIEWS_OF_LARGE, _SMALL_IMAGE = 18, 6, 64 * 64
_SHARP = 0.14  # a peak's width, as a share of the margins' range; a normal one has 0.19
_SAMPLED = 20_000
_TINY = 1e-300

Margins = Float[np.ndarray, "n views"]


class Comparison(NamedTuple):
    """Models that the target is compared with."""

    margins: Float[np.ndarray, "m n views"]
    in_mask: Bool[np.ndarray, "m n"]


class Crowd(NamedTuple):
    """The narrowest band that holds a quarter of the margins, where soft labels gather members."""

    centre: float
    width: float

    @classmethod
    def of(cls, margins: Float[np.ndarray, " n"]) -> "Crowd | None":
        """None without a sharp peak: nearness to a broad one would let low margins count."""
        ordered, count = np.sort(margins), max(1, len(margins) // 4)
        widths = ordered[count - 1 :] - ordered[: len(ordered) - count + 1]
        first = widths.argmin()
        if widths[first] >= _SHARP * np.ptp(np.quantile(margins, [0.05, 0.95])):
            return None
        return cls(float(ordered[first + count // 2]), float(widths[first]) + 1e-6)


class Parameters(NamedTuple):
    scales: dict[str, tuple[float, float]]  # the factor and offset that make margins the target's
    views_count: bool
    crowd: Crowd | None


def view_count(pixels: int) -> int:
    """Large images get fewer views."""
    return _VIEWS if pixels <= _SMALL_IMAGE else _VIEWS_OF_LARGE


def view_predictions(augmentation: Augmentation, pixels: int) -> Measurement:
    moves = distinct_moves(view_count(pixels), augmentation.flip, max(augmentation.shift, 1))
    return measurements.predictions("views", moves)._replace(of_references=True)


def _comparisons(records: Measured, views: str) -> dict[str, Comparison]:
    found = {SHADOWS: Comparison(records.shadows[views]["margins"], records.in_mask)}
    # The kind with the fewest models has the most training in each, and goes first.
    kinds = sorted(records.references.items(), key=lambda item: len(item[1]["in_mask"]))
    found |= {kind: Comparison(**readings) for kind, readings in kinds}
    return {kind: one for kind, one in found.items() if len(one.margins)}


def _means(one: Comparison, scale: tuple[float, float]) -> tuple[np.ndarray, np.ndarray]:
    """Over the IN models and over the OUT ones: the margin, and each doubt and its complement."""
    shape = one.margins.shape[1:]
    inside, outside = np.zeros((2, 5, *shape), np.float32)
    for margins, is_in in zip(one.margins, one.in_mask, strict=True):
        scaled = np.float32(scale[0]) * margins + np.float32(scale[1])
        shifted = ((scaled - level) / np.float32(_TEMPERATURE) for level in (_UNSURE, _SURE))
        terms = np.stack([scaled, *(expit(sign * x) for x in shifted for sign in (1, -1))])
        inside += terms * is_in[:, None]
        outside += terms * ~is_in[:, None]
    count = one.in_mask.sum(0)[:, None]
    outside /= np.maximum(len(one.margins) - count, 1)
    assumed = outside.copy()
    assumed[1::2] += _ASSUMED_IN * outside[2::2]
    assumed[2::2] *= 1 - _ASSUMED_IN
    return np.where(count > 0, inside / np.maximum(count, 1), assumed), outside


def _contrasts(target: Margins, one: Comparison, scale: tuple[float, float]) -> list[Margins]:
    """Log ratios of tempered probabilities, as in RMIA, and the plain gap."""
    middle, *chances = np.mean(_means(one, scale), 0, dtype=float)

    def log_chance(margins: Margins, level: float) -> Margins:
        return log_expit((margins - level) / _TEMPERATURE)

    def log_mean(right: Margins, wrong: Margins) -> Margins:
        return log_expit(np.log(right + _TINY) - np.log(wrong + _TINY))

    return [
        log_chance(target, _UNSURE) - log_mean(*chances[:2]),
        log_chance(target, _SURE) - log_mean(*chances[2:]),
        log_chance(target, _UNSURE) - log_chance(middle, _UNSURE),
        target - middle,
    ]


def _fit(views: str, examples: Examples) -> Parameters:
    some = examples.records.take(np.arange(min(examples.records.size, _SAMPLED)))
    target = some.target[views]["margins"]
    comparisons = _comparisons(some, views)
    scales = dict.fromkeys(comparisons, (1.0, 0.0))
    for kind, (margins, _) in comparisons.items():
        if kind != SHADOWS:
            factor = float(target.std() / max(margins.std(), 1e-6))
            scales[kind] = (factor, float(target.mean() - factor * margins.mean()))
    crowd = Crowd.of(target[:, 0])
    if not comparisons:
        return Parameters(scales, True, crowd)
    inside, outside = _means(next(iter(comparisons.values())), (1.0, 0.0))
    gains = (inside[0] - outside[0]).mean(0)
    return Parameters(scales, bool(gains.mean() >= _VIEWS_COUNT * gains[0]), crowd)


def _columns(views: Measurement, parameters: Parameters, records: Measured) -> np.ndarray:
    """The first is the one to trust where nothing can be learned."""
    target = records.target[views.name]["margins"].astype(float)
    count = target.shape[1]
    every, plain = np.arange(count), np.arange(1)
    groups = [every, plain] if parameters.views_count else [plain, every]
    if views.moves is not None and np.any(views.moves.flips):
        groups += [np.arange(2), np.flatnonzero(~np.asarray(views.moves.flips))]
    contrasts = [
        contrast
        for kind, one in _comparisons(records, views.name).items()
        for contrast in _contrasts(target, one, parameters.scales[kind])
    ]
    contrasts.append(log_expit((target - _UNSURE) / _TEMPERATURE))
    if crowd := parameters.crowd:
        contrasts.append(-np.log(np.abs(target - crowd.centre) + crowd.width))
    groups = groups if count > 1 else groups[:1]
    return np.column_stack([values[:, group].mean(1) for values in contrasts for group in groups])


def combined(views: Measurement, attacks: Sequence[Score]) -> Score:
    """View 1, if it is mirrored, is not shifted. The other `attacks` join the columns."""
    also = attacks[0].needs  # the plain queries, which every report reads

    def aim(parameters: Parameters, examples: Examples) -> Aim:
        read = views if parameters.views_count else also[0]
        return published.surrogate(COMBINED, read).aim(published.Parameters(), examples)

    return Score(
        COMBINED,
        "Combined",
        "attack",
        (views, *also),
        lambda parameters, records, _: _columns(views, parameters, records),
        lambda examples: _fit(views.name, examples),
        Surrogate(COMBINED, aim),
        stacks=tuple(attack.name for attack in attacks),
    )
