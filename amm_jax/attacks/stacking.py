"""Weighs several scores into one, for each record from the membership of other records alone."""

import numpy as np
import scipy.optimize
from jaxtyping import Bool, Float, Int
from scipy.special import expit
from threadpoolctl import ThreadpoolController

from amm_jax import metrics

Columns = Float[np.ndarray, "n k"]
_FOLDS = 5
_MOST_LEARNED_FROM = 20_000
_FALSE_ALARM_COST = 3.0  # against a miss, so that the top of the ranking counts most
_RIDGE = 2e-3
_PRIOR = 4.0  # the first column's head start, in standard errors of a weight
_LEAD = 0.005  # of AUC, by which a lone column must beat the sum to replace it


def _standardised(columns: Columns, honest: int) -> Columns:
    """With their tails drawn in, by the honest records' figures."""
    centred = columns - np.median(columns[:honest], 0)
    reach = np.quantile(np.abs(centred[:honest]), 0.9, axis=0)
    reach = np.where(reach > 0, reach, np.abs(centred[:honest]).max(0) + 1e-30)
    drawn = np.arcsinh(centred / reach)
    return drawn / np.maximum(drawn[:honest].std(0), 1e-9)


@ThreadpoolController().wrap(limits=1)  # on such small products, threads only wait for each other
def _weights(columns: Columns, is_member: Bool[np.ndarray, " n"]) -> Float[np.ndarray, " k"]:
    """A logistic regression in which no weight is negative: no score may count backwards."""
    first = np.eye(columns.shape[1])[0]
    if is_member.all() or not is_member.any():
        return first
    costs = np.where(is_member, 1 / is_member.sum(), _FALSE_ALARM_COST / (~is_member).sum()) / 2

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        offset, weights = parameters[0], parameters[1:]
        odds = columns @ weights + offset
        value = costs @ np.logaddexp(0, np.where(is_member, -odds, odds))
        errors = costs * (expit(odds) - is_member)
        slope = np.append(errors.sum(), errors @ columns + _RIDGE * weights)
        return value + _RIDGE * weights @ weights / 2, slope

    bounds = [(None, None), *[(0, None)] * len(first)]
    start = np.zeros(len(bounds))
    found = scipy.optimize.minimize(loss, start, jac=True, bounds=bounds, method="L-BFGS-B").x[1:]
    weights = found + first * _PRIOR / np.sqrt(len(columns))

    def auc(values: np.ndarray) -> float:
        return metrics.auc(values[is_member], values[~is_member])

    alone = [auc(column) for column in columns.T]
    beyond_chance = max(alone) - 0.5 > 2 / np.sqrt(len(columns))
    if beyond_chance and max(alone) > auc(columns @ weights) + _LEAD:
        return np.eye(len(first))[np.argmax(alone)]
    return weights


def _percentiles(values: Float[np.ndarray, " n"], honest: int) -> Float[np.ndarray, " n"]:
    """Among the honest records, so that the folds' scores can stand side by side."""
    levels, counts = np.unique(values[:honest], return_counts=True)
    shares = np.interp(values, levels, (np.cumsum(counts) - counts / 2) / honest)
    return shares + 1e-9 * np.arcsinh(values)  # for those beyond every honest record


def cross_fitted(
    columns: Columns, is_member: Bool[np.ndarray, " honest"] | None, sources: Int[np.ndarray, " n"]
) -> Float[np.ndarray, " n"]:
    """The honest records come first, and `sources` gives the one that each row was made from.

    Without their membership, the first column is taken alone.
    """
    honest = int(sources.max()) + 1
    columns = _standardised(columns, honest)
    if is_member is None:
        return _percentiles(columns[:, 0], honest)
    places = np.random.default_rng(0).permutation(honest)
    folds = places % _FOLDS
    scores = np.empty(len(columns))
    for fold in range(_FOLDS):
        others = np.flatnonzero((folds != fold) & (places < _MOST_LEARNED_FROM))
        values = _percentiles(columns @ _weights(columns[others], is_member[others]), honest)
        here = folds[sources] == fold
        scores[here] = values[here]
    return scores
