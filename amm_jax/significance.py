"""Whether a score tells members from non-members better than chance, on average or at its top."""

import numpy as np
import scipy.special
import scipy.stats

from amm_jax.metrics import Scores

_TOP = 5000  # records; a leak that reaches further down moves the AUC
_ODDS = np.array([[2.0], [5.0], [25.0], [1000.0]])


def rank_p_value(positives: Scores, negatives: Scores) -> float:
    """Mann and Whitney's one-sided test, of "the AUC is no more than 0.5"."""
    if np.ptp(np.concatenate([positives, negatives])) == 0:
        return 1.0
    test = scipy.stats.mannwhitneyu(
        positives, negatives, alternative="greater", method="asymptotic"
    )
    return float(test.pvalue)


def top_p_value(positives: Scores, negatives: Scores) -> float:
    """Of "the highest scores go to members and non-members alike", at whatever depth suits best.

    Going down the ranking, a bettor takes each next record for a member, at several odds. Under
    chance the mean of the stakes is a martingale, so it reaches 1 / p with chance p at most.
    """
    values = np.concatenate([positives, negatives])
    shuffled = np.random.default_rng(0).permutation(len(values))  # ties fall at random
    is_member = shuffled[np.argsort(-values[shuffled], kind="stable")[:_TOP]] < len(positives)
    members_left = len(positives) - (np.cumsum(is_member) - is_member)
    share = members_left / (len(values) - np.arange(len(is_member)))
    log_stakes = np.cumsum(is_member * np.log(_ODDS) - np.log1p((_ODDS - 1) * share), 1)
    best = scipy.special.logsumexp(log_stakes, 0).max() - np.log(len(_ODDS))
    return float(np.exp(-max(best, 0)))


def p_value(positives: Scores, negatives: Scores) -> float:
    return min(1.0, 2 * rank_p_value(positives, negatives), 2 * top_p_value(positives, negatives))
