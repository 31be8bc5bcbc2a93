"""Tells a last axis of classes from one of augmented views."""

import numpy as np
from jaxtyping import Int, Shaped

_RECORDS = 5_000  # that are looked at
_SURE = 5.0  # standard errors


def _table(values: Shaped[np.ndarray, "n *views last"]) -> Shaped[np.ndarray, "rows last"]:
    step = -(-len(values) // _RECORDS)
    return np.clip(values[::step].astype(float), -1e4, 1e4).reshape(-1, values.shape[-1])


def _has_axis(target: np.ndarray) -> bool:
    return target.ndim > 1 and target.shape[-1] > 1


def is_distribution(target: Shaped[np.ndarray, "n ..."]) -> bool:
    """Whether the last axis sums to 1, as probabilities or as their logs."""
    if not _has_axis(target):
        return False
    table = _table(target)
    sums = table.sum(1) if table.min() >= 0 else np.exp(np.minimum(table, 1)).sum(1)
    return bool(np.abs(sums - 1).max() < 0.02)


def _agreement(first: Int[np.ndarray, " n"], second: Int[np.ndarray, " n"], size: int) -> float:
    """Cohen's kappa, or 0 where chance explains it."""
    shares = [np.bincount(choices, minlength=size) / len(choices) for choices in (first, second)]
    chance = float(shares[0] @ shares[1])
    excess = float((first == second).mean()) - chance
    # The second term allows for the long tail of a count of rare matches.
    noise = np.sqrt(chance * (1 - chance) / len(first)) + 1 / len(first)
    return excess / (1 - chance) if excess > _SURE * noise else 0.0


def follows_labels(target: Shaped[np.ndarray, "n ..."], labels: np.ndarray | None) -> bool:
    """Whether a record's largest value tends to stand at its label."""
    if target.ndim != 2 or labels is None:
        return False
    size = target.shape[1]
    if labels.dtype.kind == "U":
        labels = np.unique(labels, return_inverse=True)[1]
    if labels.max() >= size:
        return False
    return _agreement(target.argmax(1), labels, size) > 0.5 / size


def looks_like_classes(
    target: Shaped[np.ndarray, "n ..."],
    shadows: Shaped[np.ndarray, "m n ..."],
    labels: np.ndarray | None,
) -> bool:
    """Views rise and fall together. Classes compete, and models agree on which wins."""
    if target.ndim == 3:
        return True
    if not _has_axis(target):
        return False
    if is_distribution(target) or follows_labels(target, labels):
        return True
    table = _table(target)
    size = table.shape[1]
    apart = table.var(0).sum()
    if apart == 0:
        return False
    together = table.sum(1).var() / apart  # 1 if they are independent, `size` if they are equal
    if len(table) >= 30 and np.log(together + 1e-12) < -_SURE * np.sqrt(2 / len(table)):
        return True
    if not len(shadows):
        return False
    correlation = (together - 1) / (size - 1)
    agreement = _agreement(table.argmax(1), _table(shadows[0]).argmax(1), size)
    return bool(agreement > (0.1 if correlation < 0.2 else 0.7))
