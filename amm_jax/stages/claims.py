"""Turns the evidence on claims of membership into p-values and verdicts."""

from typing import NamedTuple

import numpy as np
import scipy.sparse.csgraph
import scipy.stats
from jaxtyping import Float, Int, Shaped

from amm_jax import metrics
from amm_jax.data.dataset import Dataset
from amm_jax.defence import novelty
from amm_jax.results import Condition
from amm_jax.scores.robust import IMPRINT, ROBUST
from amm_jax.stages.screen import Evidence, Screen, summaries
from amm_jax.stages.stored import Stored

EVIDENCE, NO_EVIDENCE = "evidence of membership", "no evidence"
FORGED, UNLIKE = "looks forged", "unlike the audited data"
VERDICTS = (EVIDENCE, NO_EVIDENCE, FORGED, UNLIKE)
_SAME_IMAGE = 0.1  # of the thumbnails' own contrast
_PASSES_ROBUST = 1e6  # above any score

Values = Float[np.ndarray, " n"]


class Judged(NamedTuple):
    verdict: Shaped[np.ndarray, " n"]
    p_value: Values  # of "not a member": drawn at random, forged, relabelled or altered
    p_genuine: Values  # of "not forged"


def _tail_p_values(scores: Values, null: Values) -> Values:
    """Conformal, and past the highest null score as if their tail fell exponentially."""
    p = metrics.p_values(scores, null)
    top = np.sort(null[null > _PASSES_ROBUST / 2])[-11:]
    excess = (top - top[:1]).sum()
    if len(top) < 4 or excess == 0:
        return p
    return p * (1 + np.maximum(scores - top[-1], 0) / excess) ** (1 - len(top))


def p_genuine(stored: Stored, screen: Screen, claims: Evidence) -> Values:
    """Of "not forged", by the imprint or the noise, whichever tells more."""
    genuine = (stored.of_members(), stored.of_non_members()[Condition()])
    imprint = [metrics.p_values(-claims.imprint, -one[IMPRINT]) for one in genuine]
    noise = [
        metrics.p_values(-claims.purity, -one.purity) for one in (screen.members, screen.honest)
    ]
    return np.minimum(1, 2 * np.minimum(np.max(imprint, 0), np.max(noise, 0)))


def judge(stored: Stored, screen: Screen, claims: Evidence, fpr: float) -> Judged:
    """A claim takes its largest p-value over the kinds of false claim, so `fpr` holds for each."""
    known = stored.of_non_members()

    def p_random(found: Evidence) -> Values:
        return np.max([metrics.p_values(found.robust, one[ROBUST]) for one in known.values()], 0)

    def standing(found: Evidence) -> Values:
        """Claims that the robust score would pass come first, in the order of their strength."""
        passing = found.strength.astype(float) + _PASSES_ROBUST
        ranks = np.where(p_random(found) <= fpr, passing, found.robust)
        stopped = found.unlike | (p_genuine(stored, screen, found) <= fpr)
        return np.where(stopped, -np.inf, ranks)

    own = standing(claims)
    nulls = (*screen.chosen.values(), *screen.forged.values())
    p = np.max([p_random(claims), *(_tail_p_values(own, standing(null)) for null in nulls)], 0)
    genuine = p_genuine(stored, screen, claims)
    cases = [claims.unlike, genuine <= fpr, p <= fpr]
    return Judged(np.select(cases, [UNLIKE, FORGED, EVIDENCE], NO_EVIDENCE), p, genuine)


def groups(data: Dataset) -> Int[np.ndarray, " n"]:
    """A number for each claim, shared by those of one image: copied, mirrored or retouched."""
    from sklearn.neighbors import NearestNeighbors

    _, first, copies = np.unique(data.fingerprints, return_index=True, return_inverse=True)
    images = data.images.take(first)
    mirrored = (novelty.summary(images[i : i + 128][:, :, ::-1]) for i in range(0, len(first), 128))

    def shapes(found: np.ndarray) -> np.ndarray:
        centred = novelty.thumbnails(found) - novelty.thumbnails(found).mean(1, keepdims=True)
        return centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-6)

    plain = shapes(summaries(images))
    index = NearestNeighbors(radius=_SAME_IMAGE, algorithm="brute").fit(plain)
    near = index.radius_neighbors_graph(plain)
    near += index.radius_neighbors_graph(shapes(np.concatenate(list(mirrored))))
    return scipy.sparse.csgraph.connected_components(near, directed=False)[1][copies]


def q_values(data: Dataset, group: Int[np.ndarray, " n"], p_values: Values) -> Values:
    """Benjamini and Hochberg's, over the groups. Each distinct claim in one is another try.

    Only a group's best claim, or the first of its copies, can be a discovery.
    """
    claims = np.rec.fromarrays([data.fingerprints, data.labels])
    tries = np.bincount(group[np.unique(claims, return_index=True)[1]])
    order = np.argsort(p_values, kind="stable")
    best = order[np.unique(group[order], return_index=True)[1]]
    q = np.ones(len(group))
    q[best] = scipy.stats.false_discovery_control(np.minimum(1, p_values[best] * tries))
    return q
