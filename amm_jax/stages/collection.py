"""One verdict on a collection of claims.

Among records that the shadows find equally hard, the target is surer of its members. The test asks
whether the collection shows more of that than any kind of false claim does.
"""

from typing import NamedTuple

import numpy as np
import scipy.stats
from jaxtyping import Bool, Int

from amm_jax.stages import claims
from amm_jax.stages.claims import Values
from amm_jax.stages.screen import Evidence, Screen
from amm_jax.stages.stored import Stored

IF_HONEST = "evidence of membership, if the claimant is honest"
PICKED = "looks picked"
_KNOTS = 12
_LOWEST, _HIGHEST = 0.0, 4.0  # of one claim's excess, in spreads
_OF_STOPPED = -0.25  # and that of a claim that looks forged or foreign
_FOCUS = 4  # the power of the share of easier records that is a claim's weight
_STOPPED = 0.01  # the rate at which a claim counts as forged, whatever `level` is
# The shares of a value's variance that it has in common with its style and with its class.
_OF_STYLE, _OF_CLASS = 0.3, 0.2
_FEWEST_OF_A_CLASS = 20


class Verdict(NamedTuple):
    p_value: float  # of "not trained on", for a claimant who may have forged or altered the images
    p_value_if_honest: float
    verdict: str


class Weighted(NamedTuple):
    """Values with weights, and what they may have in common."""

    values: Values
    weights: Values
    label: Int[np.ndarray, " n"]
    style: Int[np.ndarray, " n"]
    group: Int[np.ndarray, " n"]  # of copies of one image


def _shares(sample: Weighted) -> Values:
    """The copies of an image weigh as much as one."""
    weights = sample.weights / np.bincount(sample.group)[sample.group]
    return weights / weights.sum()


def _with_classes_of(null: Weighted, label: Int[np.ndarray, " n"], shares: Values) -> Values:
    """The null's shares, with each class as large as among the claims, where it has enough."""
    own = _shares(null)
    classes = max(label.max(), null.label.max()) + 1
    counts = np.bincount(null.label, minlength=classes)
    wanted = np.where(counts >= _FEWEST_OF_A_CLASS, np.bincount(label, shares, classes), 0)
    within = own / np.bincount(null.label, own, classes)[null.label]
    return wanted[null.label] * within + max(1 - wanted.sum(), 0) * own


def p_higher(sample: Weighted, null: Weighted) -> float:
    """Of "the sample's weighted mean is no higher than the null's".

    Both means are uncertain. Records of one style or class err together, which counts as far as the
    two sides differ in their styles and classes.
    """
    shares = _shares(sample)
    sides = ((sample, shares), (null, _with_classes_of(null, sample.label, shares)))
    means = [own @ side.values for side, own in sides]
    spreads = [own @ (s.values - mean) ** 2 for (s, own), mean in zip(sides, means, strict=True)]
    alone = [np.square(np.bincount(side.group, own)).sum() for side, own in sides]
    signed = np.concatenate([shares, -sides[1][1]])

    def together(*columns: np.ndarray) -> float:
        return np.square(np.bincount(np.concatenate(columns), signed)).sum()

    shared = _OF_STYLE * together(sample.style, null.style)
    shared += _OF_CLASS * together(sample.label, null.label)
    beyond_chance = max(shared - (_OF_STYLE + _OF_CLASS) * sum(alone), 0)
    variance = max(spreads) * alone[0] + spreads[1] * (alone[1] + beyond_chance)
    if variance < 1e-12:
        return 1.0
    freedom = max(1 / max(alone) - 1, 1)
    return float(scipy.stats.t.sf((means[0] - means[1]) / np.sqrt(variance), freedom))


def _sample(found: Evidence, values: np.ndarray, weights: Values | None = None) -> Weighted:
    each = np.ones(len(values)) if weights is None else weights
    return Weighted(values.astype(float), each, found.label, found.style, np.arange(len(values)))


def _excess(honest: Evidence, found: Evidence, stopped: Bool[np.ndarray, " n"]) -> Weighted:
    """The target's margin over that of honest non-members that the shadows find as hard.

    Training does most for hard records, so those weigh most.
    """
    order = np.argsort(honest.reference)
    edges = (np.linspace(0, 1, _KNOTS + 1)[1:-1] ** 1.5 * len(order)).astype(int)
    parts = [part for part in np.split(order, edges) if len(part)]
    knots, levels = (
        [np.mean(margins[part]) for part in parts] for margins in (honest.reference, honest.target)
    )

    def over_usual(one: Evidence) -> Values:
        beyond = np.maximum(one.reference - knots[-1], 0)
        return one.target - np.interp(one.reference, knots, levels) - beyond

    spread = max(over_usual(honest)[order[: len(order) // 2 + 1]].std(), 1e-6)
    excess = np.clip(over_usual(found) / spread, _LOWEST, _HIGHEST)
    easier = len(order) - np.searchsorted(honest.reference[order], found.reference)
    return _sample(
        found, np.where(stopped, _OF_STOPPED, excess), ((easier + 1) / len(order)) ** _FOCUS
    )


def judge(
    stored: Stored, screen: Screen, found: Evidence, group: Int[np.ndarray, " n"], level: float
) -> Verdict:
    def is_forged(one: Evidence) -> Bool[np.ndarray, " n"]:
        return (claims.p_genuine(stored, screen, one) <= _STOPPED) & ~one.unlike

    def excess(one: Evidence) -> Weighted:
        return _excess(screen.honest, one, one.unlike | is_forged(one))

    def p_above(values: np.ndarray, null: Weighted) -> float:
        return p_higher(_sample(found, values)._replace(group=group), null)

    own = excess(found)._replace(group=group)
    unforged = (screen.honest, *screen.chosen.values())
    p_if_honest = max(p_higher(own, excess(null)) for null in unforged)
    p = max(p_if_honest, *(p_higher(own, excess(null)) for null in screen.forged.values()))

    flagged = np.bincount(group, is_forged(found)) / np.bincount(group)
    p_genuine = max(
        scipy.stats.binom.sf(np.floor(flagged.sum()) - 1, len(flagged), _STOPPED),
        *(
            p_above(is_forged(found), _sample(g, is_forged(g)))
            for g in (screen.members, screen.honest)
        ),
    )
    gaps = np.sort(screen.members.target - screen.members.reference)

    def rank(one: Evidence) -> np.ndarray:
        return np.searchsorted(gaps, one.target - one.reference)

    # Someone who keeps the best of many images gets a collection that no sample of members equals.
    is_picked = p_above(rank(found), _sample(screen.members, rank(screen.members))) <= _STOPPED

    if found.unlike.mean() > 0.5:
        return Verdict(1.0, 1.0, claims.UNLIKE)
    if p_genuine <= min(level, _STOPPED):
        return Verdict(1.0, p_if_honest, claims.FORGED)
    if is_picked:
        return Verdict(1.0, p_if_honest, PICKED)
    if p <= level:
        return Verdict(p, p_if_honest, claims.EVIDENCE)
    return Verdict(p, p_if_honest, IF_HONEST if p_if_honest <= level else claims.NO_EVIDENCE)
