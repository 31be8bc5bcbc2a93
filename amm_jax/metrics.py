"""How well a score separates members (the positives) from some negatives."""

from typing import NamedTuple

import numpy as np
import scipy.special
from jaxtyping import Float, Int

FALSE_POSITIVE_RATES = (0.01, 0.001)
_Z95 = 1.959964

Scores = Float[np.ndarray, " _"]
# The record that each negative came from, where some share one and so are not independent.
Sources = Int[np.ndarray, " _"] | None


class Roc(NamedTuple):
    fpr: Float[np.ndarray, " thresholds"]
    tpr: Float[np.ndarray, " thresholds"]


def _share_below(values: Scores, reference: Scores) -> Scores:
    """For each value, the share of `reference` under it. A tie counts half."""
    order = np.argsort(values)  # sorted values are found faster
    ranked = np.sort(reference)
    below = np.searchsorted(ranked, values[order], "left")
    up_to = np.searchsorted(ranked, values[order], "right")
    shares = np.empty(len(values))
    shares[order] = (below + up_to) / (2 * len(reference))
    return shares


def auc(positives: Scores, negatives: Scores) -> float:
    return float(_share_below(np.asarray(positives), negatives).mean())


def _variance_of_mean(values: Scores, sources: Sources = None) -> float:
    residuals = values - values.mean()
    if sources is not None:
        residuals = np.bincount(np.unique(sources, return_inverse=True)[1], residuals)
    count = len(residuals)
    return np.square(residuals).sum() / len(values) ** 2 * count / max(count - 1, 1)


def auc_interval(
    positives: Scores, negatives: Scores, sources: Sources = None
) -> tuple[float, float]:
    """95%, by DeLong's variance on the logit scale. It covers the draw of records only."""
    wins = _share_below(positives, negatives)
    losses = _share_below(negatives, positives)
    area = wins.mean()
    fewest = min(len(positives), len(negatives))
    variance = 0.0
    if fewest >= 2 and max(np.ptp(wins), np.ptp(losses)) > 0:
        variance = _variance_of_mean(wins) + _variance_of_mean(losses, sources)
    if variance == 0:  # no spread to go by: bound the share of records that could differ unseen
        unseen = 1 - 0.025 ** (1 / fewest)
        return float(area * (1 - unseen)), float(area + (1 - area) * unseen)
    reach = _Z95 * np.sqrt(variance) / (area * (1 - area))
    low, high = scipy.special.expit(scipy.special.logit(area) + np.array([-reach, reach]))
    return float(low), float(high)


def roc(positives: Scores, negatives: Scores) -> Roc:
    """One point for each distinct threshold, from (0, 0) to (1, 1). No convex hull is taken."""
    thresholds = np.unique(np.concatenate([positives, negatives]))[::-1]

    def rate(scores: Scores) -> Scores:
        return np.append(0, len(scores) - np.searchsorted(np.sort(scores), thresholds)) / len(
            scores
        )

    return Roc(rate(negatives), rate(positives))


class Summary(NamedTuple):
    auc: float
    auc_ci: tuple[float, float]
    error_area: float
    eer: float
    tpr_at_fpr: dict[str, float | None]  # None where the sample cannot resolve the rate
    positives: int
    negatives: int


def summarise(positives: Scores, negatives: Scores, sources: Sources = None) -> Summary:
    if np.isnan(positives).any() or np.isnan(negatives).any():
        raise FloatingPointError("A score is NaN, so no metric can be trusted.")
    fpr, tpr = roc(positives, negatives)
    area = auc(positives, negatives)
    distinct = len(negatives if sources is None else np.unique(sources))
    return Summary(
        auc=area,
        auc_ci=auc_interval(positives, negatives, sources),
        error_area=1 - area,
        eer=float(np.interp(1, fpr + tpr, fpr)),  # where the FPR equals 1 - TPR
        tpr_at_fpr={
            str(rate): float(tpr[fpr <= rate].max()) if distinct * rate >= 1 else None
            for rate in FALSE_POSITIVE_RATES
        },
        positives=len(positives),
        negatives=distinct,
    )


def p_values(scores: Scores, null_scores: Scores) -> Scores:
    """Conformal p-values: valid at any sample size for scores exchangeable with `null_scores`."""
    at_least = len(null_scores) - np.searchsorted(np.sort(null_scores), scores, "left")
    return (1 + at_least) / (1 + len(null_scores))
