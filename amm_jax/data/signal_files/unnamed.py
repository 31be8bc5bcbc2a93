"""Signals of no named kind are margins, unless they look like something else."""

from pathlib import Path

import numpy as np

from amm_jax.data.signal_files import evidence
from amm_jax.data.signal_files.class_axis import is_distribution, looks_like_classes
from amm_jax.data.signal_files.kinds import ROUNDING, Kind, how_to_name
from amm_jax.data.signal_files.stored import Arrays
from amm_jax.errors import InputError

_CLEAR = 3.1  # standard errors
_FEW_RECORDS = 30  # so few margins are often all positive by chance


def _training_raises(arrays: Arrays) -> bool:
    """Training raises a margin and lowers a loss."""
    shadows = arrays["shadows"]
    gains = [evidence.shadows_gain(shadows, arrays["in_mask"])]
    if "is_member" in arrays:
        gains.append(evidence.target_gain(arrays["target"], shadows, arrays["is_member"]))
    return max(gains) > _CLEAR and min(gains) > -_CLEAR


def _too_large_for_losses(arrays: Arrays) -> bool:
    """As losses, most would be worse than a guess."""
    target = arrays["target"]
    if len(target) < _FEW_RECORDS:
        return bool(np.median(target) > 1)
    classes = max(len(np.unique(arrays["labels"])), 10) if "labels" in arrays else 100
    return bool(np.median(target) > np.log(classes) + 0.25)


def _far_below_zero(target: np.ndarray) -> bool:
    """Log-probabilities crowd below 0. Far from it, they and the margins are nearly the same."""
    return bool((target > -1).mean() < 0.05 and (target > -0.1).mean() < 0.002)


def _likely_kind(arrays: Arrays) -> tuple[Kind, str] | None:
    """Another kind that the values may be, and why."""
    target = arrays["target"]
    shadows = arrays["shadows"]
    if looks_like_classes(target, shadows, arrays.get("labels")):
        reason = "the last axis looks like classes, not views"
        if not is_distribution(target):
            return "logits", reason
        return "probabilities" if target.min() >= 0 else "log_probabilities", reason
    # The target alone may be of another kind, and so may the shadows.
    for name, values in (("target", target), ("shadows", shadows)):
        if len(target) >= _FEW_RECORDS and values.size and 0 <= values.min() <= values.max() <= 1:
            return "probabilities", f"all values of {name} lie in [0, 1]"
    low = float(min(target.min(), shadows.min(initial=target.min())))
    high = float(max(target.max(), shadows.max(initial=target.max())))
    if low >= -ROUNDING and high <= 1 + ROUNDING:
        return "probabilities", "all values lie in [0, 1]"
    if high <= ROUNDING and not _far_below_zero(target):
        return "log_probabilities", "no value is positive"
    if low >= -ROUNDING and not (_too_large_for_losses(arrays) or _training_raises(arrays)):
        return "losses", "no value is negative, and training does not raise them"
    return None


def check_margins(arrays: Arrays, source: Path) -> None:
    if likely := _likely_kind(arrays):
        kind, reason = likely
        raise InputError(
            f"{source}: {reason}, so these look like {kind}. If they are, give "
            f"{how_to_name(kind)}. If they are margins, give --kind margins."
        )
