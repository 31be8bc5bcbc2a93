"""Gives the saturated margins a finite value."""

import numpy as np

from amm_jax.data.signal_files.stored import Arrays

_INFINITE = 1e15  # np.nan_to_num puts the largest float in place of infinity


def clip_saturated(margins: Arrays) -> tuple[Arrays, tuple[str, ...]]:
    """They tie just beyond the other margins, so they keep their rank and add little variance.

    The bounds are whole numbers, whose float32 mean is exact: ties have a variance of exactly 0.
    """
    low = high = 0.0
    saturated = 0
    for values in margins.values():
        finite = np.abs(values) < np.float32(_INFINITE)
        saturated += values.size - int(np.count_nonzero(finite))
        low = min(low, float(values.min(where=finite, initial=0)))
        high = max(high, float(values.max(where=finite, initial=0)))
    if not saturated:
        return {name: values.astype(np.float32, copy=False) for name, values in margins.items()}, ()
    low = float(np.ceil(low)) - 1
    high = float(np.floor(high)) + 1
    note = (
        f"{saturated} value(s) are saturated (a probability of 0 or 1) and tie at a margin of "
        f"{low:g} or {high:g}. Margins from the logits would tell them apart, and may show more."
    )
    clipped = {name: np.clip(v, low, high).astype(np.float32) for name, v in margins.items()}
    return clipped, (note,)
