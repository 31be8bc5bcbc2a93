"""Margins from a file, in the form that an audit's own measurements have."""

import numpy as np

from amm_jax.measurements import Measured
from amm_jax.scores.attacks import QUERIES
from amm_jax.scores.score import Examples, Score, StandIn
from amm_jax.signals import Signals

_BORROWED_POPULATION = 10_000
_FEWEST = 10


def _measured(target: np.ndarray, shadows: np.ndarray, in_mask: np.ndarray) -> Measured:
    if target.ndim == 1:
        target, shadows = target[:, None], shadows[..., None]
    readings = ({QUERIES: {"margins": margins}} for margins in (target, shadows))
    return Measured(np.zeros(len(target), int), in_mask, next(readings), next(readings))


def own_population(signals: Signals) -> Signals:
    """The records as their own population, each with its OUT shadows' mean in every IN place."""
    target, shadows, in_mask = (np.asarray(values) for values in signals[:3])
    chosen = np.random.default_rng(0).permutation(len(target))[:_BORROWED_POPULATION]
    shadows = shadows[:, chosen].astype(float)
    out = ~in_mask[:, chosen].reshape(len(shadows), -1, *[1] * (target.ndim - 1))
    right, wrong = (
        np.logaddexp.reduce(np.where(out, -np.logaddexp(0, sign * shadows), -np.inf), 0)
        for sign in (-1, 1)
    )
    reference = np.where(out, shadows, right - wrong).astype(np.float32)
    return signals._replace(population_target=target[chosen], population_shadows=reference)


def _stand_in(signals: Signals) -> StandIn | None:
    """Shadow 0 with the others, but for its complement. None where that is not possible."""
    _, shadows, in_mask, _, population = (np.asarray(values) for values in signals)
    if not len(shadows):
        return None
    others = np.flatnonzero((in_mask == in_mask[0]).any(1) & (in_mask != in_mask[0]).any(1))
    usable = (~in_mask[others]).any(0)
    sides = [np.flatnonzero(usable & (in_mask[0] == side)) for side in (True, False)]
    if min(map(len, sides)) < _FEWEST:
        return None
    members, honest = (
        _measured(shadows[0, at], shadows[np.ix_(others, at)], in_mask[np.ix_(others, at)])
        for at in sides
    )
    nobody = np.zeros((len(others), population.shape[1]), bool)
    return StandIn(members, honest, _measured(population[0], population[others], nobody))


def examples_of(
    signals: Signals, references: np.ndarray | None, reference_in_mask: np.ndarray | None
) -> Examples:
    target, shadows, in_mask, population, population_shadows = map(np.asarray, signals)
    nobody = np.zeros(population_shadows.shape[:2], bool)
    reference = _measured(population, population_shadows, nobody)
    records = _measured(target, shadows, in_mask)
    if references is not None and reference_in_mask is not None:
        margins = references.reshape(len(references), len(target), -1)
        given = {"given": {"margins": margins, "in_mask": reference_in_mask}}
        records = records._replace(references=given)
    return Examples(records, reference, _stand_in(signals), {})


def lacks(score: Score, in_mask: np.ndarray) -> str | None:
    for side, counts, needed in (
        ("IN", in_mask.sum(0), score.in_shadows),
        ("OUT", (~in_mask).sum(0), score.out_shadows),
    ):
        if needed and counts.min() == 0:
            return f"{(counts == 0).sum()} record(s) have no {side} shadow."
        if counts.max() < needed:
            return f"it needs records with {needed} {side} shadows or more."
    return None
