"""Refuses shadows that tell who the members are: a score would show a leak that is not there."""

from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float
from scipy.stats import hypergeom

from amm_jax.errors import InputError

_BY_CHANCE = 1e-4  # for the counts, and again for the single shadows
_SAME_SPLIT_FROM = 32  # records; fewer may match by chance


def same_split(first: Bool[np.ndarray, " n"], second: Bool[np.ndarray, " n"]) -> bool:
    return np.array_equal(first, second) or np.array_equal(first, ~second)


def check_no_copy(
    target: Float[np.ndarray, "n *views"],
    shadows: Float[np.ndarray, "m n *views"],
    in_mask: Bool[np.ndarray, "m n"],
    is_member: Bool[np.ndarray, " n"] | None,
    source: Path,
) -> None:
    varies = np.ptp(target) > 0  # two saturated models are equal without being one
    for k, (values, row) in enumerate(zip(shadows, in_mask, strict=True)):
        if (varies and np.array_equal(values, target)) or (
            is_member is not None and len(row) >= _SAME_SPLIT_FROM and same_split(row, is_member)
        ):
            raise InputError(
                f"{source}: shadow {k} is the target, or trained on its members or their "
                "complement, which gives the answers away. Leave it out."
            )


def _telling(groups: Bool[np.ndarray, "k n"], is_member: Bool[np.ndarray, " n"]) -> int | None:
    """The first group of records with too many or too few members, by Fisher's exact test."""
    members = int(is_member.sum())
    share = members / len(is_member)
    for k, group in enumerate(groups):
        size = np.count_nonzero(group)
        found = np.count_nonzero(group & is_member)
        variance = size * (1 - size / len(group)) * share * (1 - share)
        if (found - size * share) ** 2 <= 9 * variance + 1e-9:
            continue  # far from significant, and the exact test is slow
        chance = hypergeom(len(group), members, size)
        if 2 * min(chance.cdf(found), chance.sf(found - 1)) < _BY_CHANCE / len(groups):
            return k
    return None


def check_mask_is_blind(
    in_mask: Bool[np.ndarray, "m n"], is_member: Bool[np.ndarray, " n"], source: Path
) -> None:
    counts = in_mask.sum(0)
    values = np.unique(counts)[:, None]
    if _telling(np.vstack([counts == values, counts > values]), is_member) is not None:
        raise InputError(
            f"{source}: the number of a record's IN shadows depends on whether it is a member "
            f"({counts[is_member].mean():.2f} on average, against {counts[~is_member].mean():.2f})"
            ", which gives the answers away. Draw the shadows' records without regard to the "
            "target's, or keep as many IN and OUT shadows for one record as for another."
        )
    shadow = _telling(in_mask, is_member)
    if shadow is not None:
        raise InputError(
            f"{source}: shadow {shadow} trained on {in_mask[shadow, is_member].mean():.1%} of the "
            f"members and {in_mask[shadow, ~is_member].mean():.1%} of the others, which gives the "
            "answers away. Leave it out, or draw its records without regard to the target's."
        )
