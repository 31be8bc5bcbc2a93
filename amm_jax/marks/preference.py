"""Format 1's test of whether a model prefers the published twins.

Only `z_score` sees the coins. So whatever a model answers, the preferences are constants and the
coins are fair, which is all that `p_value` assumes.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
import scipy.special
import scipy.stats
from jaxtyping import Array, Bool, Float, Int, UInt8

from amm_jax.models import probabilities
from amm_jax.signals import Predict
from amm_jax.views import move, to_unit

# Each is asked plain and mirrored. A step is a sixteenth of the shorter side.
_STEPS = ((0, 0), (1, 1), (1, -1), (-1, 1), (-1, -1))
_CANDIDATES = 8
_LOWEST_LOGIT = -1e30
# Bentkus and Dzindzalieta, Bernoulli 21 (2015): the least constant that holds for any weights.
_TAIL_FACTOR = 1 / (4 * scipy.special.ndtr(-np.sqrt(2)))


class Answers(NamedTuple):
    """For each image, the classes that the model finds likeliest for its two twins together."""

    classes: Int[np.ndarray, "n k"]
    logits: Float[np.ndarray, "n k"]  # the mean over both twins and all views
    margins: Float[np.ndarray, "n 2 k"]  # of each twin, the mean over its views
    finite: Bool[np.ndarray, " n"]


def ask(predict: Predict, images: UInt8[Array, "b h w c"]) -> dict[str, Array]:
    """The logits of each view, as [b, views, classes]."""
    step = min(images.shape[1:3]) // 16
    flips = np.repeat([False, True], len(_STEPS))
    offsets = step * np.array(_STEPS * 2, np.int32)

    def one(view: tuple[Array, Array]) -> Array:
        return predict(to_unit(jax.vmap(lambda image: move(image, *view, step))(images)))

    with jax.default_matmul_precision("highest"):
        return {"logits": jax.lax.map(one, (flips, offsets)).swapaxes(0, 1)}


def summarised(outputs: Float[np.ndarray, "n 2 views classes"]) -> Answers:
    """What the test needs of the logits, in a size that does not grow with the classes."""
    logits = np.maximum(outputs.astype(np.float64), _LOWEST_LOGIT)
    finite = np.asarray(np.isfinite(logits).all(axis=(1, 2, 3)))
    if probabilities.look_like(logits[finite].reshape(-1, logits.shape[3])):
        logits = np.log(np.maximum(logits, np.finfo(np.float32).tiny))
    logits[~finite] = 0
    mean = logits.mean(axis=(1, 2))
    classes = np.argsort(-mean, axis=1, kind="stable")[:, :_CANDIDATES]
    margins = []
    for chosen in classes.T[..., None, None, None]:
        others = np.where(np.arange(logits.shape[3]) == chosen, -np.inf, logits)
        own = np.take_along_axis(logits, chosen, axis=3)[..., 0]
        margins.append((own - np.logaddexp.reduce(others, axis=3)).mean(axis=2))
    return Answers(classes, np.take_along_axis(mean, classes, 1), np.stack(margins, 2), finite)


def _beliefs(answers: Answers, labels: Sequence[str | None]) -> Float[np.ndarray, "n k"]:
    """The log odds that each candidate was the trainer's label.

    The owner's labels only group the images: a class is likelier if the model gives it to others
    of the group.
    """
    classes = answers.classes.tolist()
    given = Counter((label, row[0]) for label, row in zip(labels, classes, strict=True))
    counts = np.array(
        [[given[label, one] for one in row] for label, row in zip(labels, classes, strict=True)]
    )
    counts[:, 0] -= 1  # the image itself
    return answers.logits + np.log(counts + 0.5)


def _quantiles(values: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    return (scipy.stats.rankdata(values) - 0.5) / len(values)


def preferences(answers: Answers, labels: Sequence[str | None]) -> Float[np.ndarray, " n"]:
    """For each image, how much the model prefers twin 0. Without a finite answer, not at all.

    It is the rank of the twins' difference in margin, so that no few images decide. It counts more
    for a hard image, which training had to learn by heart, and less if the label is in doubt.
    """
    found = np.zeros(len(labels))
    rows = np.flatnonzero(answers.finite)
    if not len(rows):
        return found
    answers = Answers(*(field[rows] for field in answers))
    beliefs = _beliefs(answers, [labels[row] for row in rows.tolist()])
    margins = answers.margins[np.arange(len(rows)), :, beliefs.argmax(axis=1)]
    difference = margins[:, 0] - margins[:, 1]
    hardness = 1 - _quantiles(margins.sum(axis=1))
    second, best = np.sort(beliefs, axis=1)[:, -2:].T
    weight = hardness**2 * np.tanh(best - second)
    found[rows] = np.sign(difference) * _quantiles(np.abs(difference)) * weight
    return found


def z_score(preferences: Float[np.ndarray, " n"], coins: Int[np.ndarray, " n"]) -> float:
    spread = np.linalg.norm(preferences)
    return float(np.where(coins, -preferences, preferences).sum() / spread) if spread else 0.0


def p_value(z: float) -> float:
    """At most this often do fair coins give such a z, whatever the preferences."""
    return float(np.clip(_TAIL_FACTOR * scipy.special.ndtr(-z), 1e-300, 1))
