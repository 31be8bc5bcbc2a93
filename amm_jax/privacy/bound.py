"""A lower bound on the privacy epsilon from one training run (Steinke et al., arXiv 2305.08846).

Each canary was trained on if its own fair coin said so. A private training lets nobody guess many
of the coins, by any score that is made without them.
"""

import numpy as np
import scipy.optimize
import scipy.special
import scipy.stats
from jaxtyping import Bool, Float

CONFIDENCE = 0.99
# The shares of the canaries that are guessed to be in, and to be out. Each pair is paid for.
_GUESSED = ((0.1, 0.0), (0.25, 0.0), (0.2, 0.2), (0.35, 0.35), (0.5, 0.5))
_MOST = 50.0  # far past what any number of guesses can show


def p_value(canaries: int, guesses: int, right: int, epsilon: float, delta: float) -> float:
    """At most the chance of so many right guesses, if the training is (epsilon, delta)-private."""
    fewer = np.arange(right + 1)
    tails = scipy.stats.binom.sf(right - fewer - 1, guesses, scipy.special.expit(epsilon))
    slack = np.max((tails[1:] - tails[0]) / fewer[1:], initial=0)
    return min(1.0, float(tails[0] + 2 * canaries * delta * slack))


def _refuted(canaries: int, guesses: int, right: int, delta: float, level: float) -> float:
    def excess(epsilon: float) -> float:
        return p_value(canaries, guesses, right, epsilon, delta) - level

    return 0.0 if excess(0) >= 0 else float(scipy.optimize.brentq(excess, 0, _MOST))


def epsilon_lower_bound(
    scores: Float[np.ndarray, " n"], planted: Bool[np.ndarray, " n"], delta: float
) -> float:
    """Ties fall by the order of the canaries, which must not depend on the coins."""
    ranked = planted[np.argsort(-scores, kind="stable")]
    count = len(ranked)
    level = (1 - CONFIDENCE) / len(_GUESSED)
    bounds = []
    for shares in _GUESSED:
        top, bottom = (int(share * count) for share in shares)
        right = ranked[:top].sum() + (~ranked[count - bottom :]).sum()
        bounds.append(_refuted(count, top + bottom, int(right), delta, level))
    return max(bounds)
