"""Hides the number of a record's IN shadows, where it may tell whether the record is a member.

LiRA draws each record IN for exactly half of all models. With one of them as the target, a member
has one IN shadow fewer than the others. Nothing here sees who the members are.
"""

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.optimize import brentq
from scipy.special import softmax

from amm_jax.signals import Signals

_SURE = 3.7  # standard errors: coins pass it once in 10,000 files
_CHUNK = 8_192  # records
_SEED = 0xBA1A9CE  # not a common one, which may have drawn the mask too


def _unpaired(mask: Bool[np.ndarray, "m n"]) -> Bool[np.ndarray, "k n"]:
    """Without complementary pairs and constant rows, which add the same to every count."""
    waiting: dict[bytes, list[int]] = {}
    for k in np.flatnonzero(mask.any(1) & ~mask.all(1)):
        if partners := waiting.get(np.packbits(~mask[k]).tobytes()):
            partners.pop()
        else:
            waiting.setdefault(np.packbits(mask[k]).tobytes(), []).append(int(k))
    return mask[sorted(k for rows in waiting.values() for k in rows)]


def _loose(mask: Bool[np.ndarray, "m n"]) -> Bool[np.ndarray, "k n"]:
    """Without a group of rows that add the same to every count, such as all but an odd one."""
    counts = mask.sum(0)
    moves_count = np.array([counts[row].mean() - counts[~row].mean() > 0.5 for row in mask], bool)
    return mask[moves_count] if np.ptp(mask[~moves_count].sum(0)) == 0 else mask


def _coin_counts(mask: Bool[np.ndarray, "m n"]) -> Float[np.ndarray, " m+1"]:
    """The distribution of a record's count, if each row tossed its own coin."""
    chances = np.ones(1)
    for rate in mask.mean(1):
        chances = np.convolve(chances, [1 - rate, rate])
    return chances


def _narrower_than_coins(mask: Bool[np.ndarray, "m n"]) -> bool:
    counts = mask.sum(0)
    chances = _coin_counts(mask)
    if np.ptp(counts) <= 1:
        return bool(chances[np.unique(counts)].sum() ** len(counts) < 1e-4)
    # People who toss coins drop or redraw the records with under two shadows on a side.
    values = np.arange(min(counts.min(), 2), max(counts.max(), len(mask) - 2) + 1)
    logs = np.log(np.maximum(chances[values], 1e-300))
    tilt = brentq(lambda t: softmax(logs + t * values) @ values - counts.mean(), -1e3, 1e3)
    chances = softmax(logs + tilt * values)
    squares = (values - counts.mean()) ** 2
    variance = chances @ squares
    error = np.sqrt(chances @ (squares - variance) ** 2 / len(counts))
    return bool(counts.var() < min(variance - _SURE * error, 0.97 * variance))


def drawn_together(mask: Bool[np.ndarray, "m n"]) -> bool:
    """Whether models share out the records, other than in complementary pairs."""
    rows = _unpaired(mask)
    return len(rows) > 1 and _narrower_than_coins(rows)


def _may_tell(in_mask: Bool[np.ndarray, "m n"], shared_draw: bool) -> bool:
    """Counts that vary, but less than coins do, are what is left of a draw with more models."""
    rows = _unpaired(in_mask)
    if len(rows) < 2 or np.ptp(rows.sum(0)) == 0:
        return False
    loose = _loose(rows)
    if len(loose) < 2:
        return False
    return (shared_draw and len(loose) == len(rows)) or _narrower_than_coins(loose)


def _choose(
    in_mask: Bool[np.ndarray, "m n"], inside: int, outside: int, rng: np.random.Generator
) -> Int[np.ndarray, "kept n"]:
    """For each record, `inside` IN shadows and `outside` OUT shadows, all in a random order."""
    out_first = np.argsort(rng.random(in_mask.T.shape) + in_mask.T, axis=1)
    chosen = np.hstack([out_first[:, :outside], out_first[:, len(in_mask) - inside :]])
    return rng.permuted(chosen, axis=1).T


def _thinned(
    shadows: Float[np.ndarray, "m n *views"],
    in_mask: Bool[np.ndarray, "m n"],
    inside: int,
    outside: int,
    rng: np.random.Generator,
) -> tuple[Float[np.ndarray, "kept n *views"], Bool[np.ndarray, "kept n"]]:
    records = np.arange(in_mask.shape[1])
    kept = np.empty((inside + outside, *shadows.shape[1:]), shadows.dtype)
    kept_mask = np.empty(kept.shape[:2], bool)
    for start in range(0, len(records), _CHUNK):
        part = slice(start, start + _CHUNK)
        rows = _choose(in_mask[:, part], inside, outside, rng)
        kept[:, part] = shadows[rows, records[part]]
        kept_mask[:, part] = in_mask[rows, records[part]]
    return kept, kept_mask


def balance(signals: Signals, shared_draw: bool) -> tuple[Signals, tuple[str, ...]]:
    """Every record keeps as many IN shadows, and OUT shadows, as the record with the fewest.

    A row then mixes the models, and so does a row of the population's.
    """
    target, shadows, in_mask, population, population_shadows = map(np.asarray, signals)
    if not _may_tell(in_mask, shared_draw):
        return signals, ()
    counts = in_mask.sum(0)
    inside = int(counts.min())
    outside = len(in_mask) - int(counts.max())
    rng = np.random.default_rng(_SEED)
    kept, kept_mask = _thinned(shadows, in_mask, inside, outside, rng)
    never_in = np.zeros(population_shadows.shape[:2], bool)
    population_kept, _ = _thinned(population_shadows, never_in, 0, len(kept), rng)
    note = (
        f"Each record keeps {inside} IN and {outside} OUT of its {len(in_mask)} shadows, chosen "
        "at random: their numbers could give its membership away."
    )
    return Signals(target, kept, kept_mask, population, population_kept), (note,)
