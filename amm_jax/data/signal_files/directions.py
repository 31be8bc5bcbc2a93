"""Refuses signals that point the wrong way: a leak would read as safety."""

from pathlib import Path

import numpy as np
from jaxtyping import Bool
from scipy.stats import norm

from amm_jax.data.signal_files import evidence
from amm_jax.data.signal_files.kinds import how_to_name
from amm_jax.errors import InputError
from amm_jax.signals import Signals

# Each is passed by chance at the rate in its brackets, where nothing leaks.
_INVERTED = norm.ppf(5e-4)
_SWAPPED = norm.ppf(8e-4)
_OPPOSED = norm.ppf(5e-5)
_HINT = 2.0  # only chooses the message


def check_directions(
    signals: Signals, is_member: Bool[np.ndarray, " n"] | None, source: Path
) -> None:
    target, shadows, in_mask = (np.asarray(array) for array in signals[:3])
    if evidence.agreement(target, shadows) < _OPPOSED:
        raise InputError(
            f"{source}: the target does worst on the records where the shadows do best, so one "
            "of the two is negated or of another kind. Give both as the same kind of signal."
        )
    shadows_gain = evidence.shadows_gain(shadows, in_mask)
    target_gain = 0.0 if is_member is None else evidence.target_gain(target, shadows, is_member)
    if shadows_gain >= _INVERTED and target_gain >= _SWAPPED:
        return
    negated = (
        "the values are negated (a margin rises with confidence: change their sign), or of "
        f"another kind (for losses, give {how_to_name('losses')})"
    )
    if max(shadows_gain, target_gain) < -_HINT:
        raise InputError(
            f"{source}: the target and the shadows do worse on the records that they trained on. "
            f"Either {negated}, or both in_mask and is_member are inverted."
        )
    if shadows_gain < _INVERTED:
        cause = "the shadows do worse on their IN records than on their OUT records"
        mend = "in_mask looks inverted: make it true where the shadow trained on the record."
    else:
        cause = "the target does worse on its members than on the other records"
        mend = "is_member looks swapped: make it true where the target trained on the record."
    if max(shadows_gain, target_gain) < _HINT:
        mend += f" If it is right, {negated}."
    if not len(shadows):
        mend += " If the members are just harder records, add shadows, which allow for that."
    raise InputError(f"{source}: {cause}. {mend}")
