"""Rank tests of which way signals point. Each gives a z: standard normal, or less, by chance."""

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from scipy import stats

_RECORDS = 20_000  # that are looked at


def _sample(records: int) -> Int[np.ndarray, " k"]:
    return np.sort(np.random.default_rng(0x5A3B1E).permutation(records)[:_RECORDS])


def _per_record(models: Shaped[np.ndarray, "m n *views"]) -> Float[np.ndarray, "m k"]:
    """The mean over the views, for a sample of the records."""
    values = np.clip(models[:, _sample(models.shape[1])].astype(float), -1e6, 1e6)
    return values.mean(2) if values.ndim == 3 else values


def _rank_sum(values: Float[np.ndarray, " n"], side: Bool[np.ndarray, " n"]) -> float:
    """Mann and Whitney's z, positive where `side` has the higher values."""
    ranks = stats.rankdata(values)
    ranks -= ranks.mean()
    variance = side.sum() * (~side).sum() * ranks.var() / max(len(ranks) - 1, 1)
    if not variance:
        return 0.0
    # Ties make the sum move in large steps, which the normal tail does not know: give up half.
    step = np.diff(np.unique(ranks)).max()
    total = ranks[side].sum()
    return float(np.sign(total) * max(abs(total) - step / 2, 0) / np.sqrt(variance))


def _between_models(means: Float[np.ndarray, " m"], is_in: Bool[np.ndarray, " m"]) -> float:
    """Where each shadow is IN for all records or for none, the models are the sample."""
    if len(means) < 3 or is_in.all() or not is_in.any():
        return 0.0
    inside = means[is_in]
    outside = means[~is_in]
    freedom = len(means) - 2
    variance = (inside.var() * len(inside) + outside.var() * len(outside)) / freedom
    error = np.sqrt(variance * (1 / len(inside) + 1 / len(outside)))
    t = (inside.mean() - outside.mean()) / max(error, 1e-12)
    return float(np.sign(t) * stats.norm.isf(stats.t.sf(abs(t), freedom)))


def shadows_gain(
    shadows: Shaped[np.ndarray, "m n *views"], in_mask: Bool[np.ndarray, "m n"]
) -> float:
    """Positive where a record's IN shadows have higher values than its OUT shadows."""
    if len(shadows) < 2:
        return 0.0
    values = _per_record(shadows)
    mask = in_mask[:, _sample(in_mask.shape[1])]
    if (mask == mask[:, :1]).all():
        return _between_models(values.mean(1), mask[:, 0])
    ranks = stats.rankdata(values, axis=0)
    ranks -= ranks.mean(1, keepdims=True)  # a shadow that is better on all records shows nothing
    weights = mask - mask.mean(0)
    gains = (weights * ranks).sum(0)
    shuffled = (weights**2).sum(0) @ (ranks**2).sum(0) / (len(ranks) - 1)
    variance = max(shuffled, gains @ gains)
    return float(gains.sum() / np.sqrt(variance)) if variance > 1e-9 else 0.0


def target_gain(
    target: Shaped[np.ndarray, "n *views"],
    shadows: Shaped[np.ndarray, "m n *views"],
    is_member: Bool[np.ndarray, " n"],
) -> float:
    """Positive where the target has higher values on its members than the shadows explain.

    Members may be harder records, and the target's scale may differ from the shadows'. So the
    shadows' mean is taken off at three slopes, and the z is the least that all agree on.
    """
    own = _per_record(target[None])[0]
    side = is_member[_sample(len(is_member))]
    if not len(shadows):
        return _rank_sum(own, side)
    ease = _per_record(shadows).mean(0)
    if not ease.var() or not own.var():
        return _rank_sum(own, side)
    same_spread = own.std() / ease.std()
    least_squares = same_spread * np.corrcoef(own, ease)[0, 1]
    gains = [_rank_sum(own - slope * ease, side) for slope in (1, same_spread, least_squares)]
    return float(np.clip(0, min(gains), max(gains)))


def agreement(
    target: Shaped[np.ndarray, "n *views"], shadows: Shaped[np.ndarray, "m n *views"]
) -> float:
    """Positive where the records that are easy for the shadows are easy for the target."""
    if not len(shadows):
        return 0.0
    ease = _per_record(shadows).mean(0)
    return _rank_sum(_per_record(target[None])[0], ease > np.median(ease))
