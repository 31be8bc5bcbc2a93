"""Whether an image is unlike the audited data, from its pixels alone.

Models disagree about foreign images, and the attacks would take that for memory. A classifier
learns to tell the audited images from altered ones, and from points that no image gives.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float, Int, UInt8

from amm_jax.defence import classifier
from amm_jax.defence.classifier import Classifier

Pixels = UInt8[np.ndarray, "n h w c"]
_SIDE, _AXES, _CENTRES = 14, 32, 48
_TAKEN_FOR_TYPICAL = 0.95  # the share of genuine images


def _noisy(images: Pixels, seed: int) -> Pixels:
    noise = 40 * np.random.default_rng(seed).standard_normal(images.shape, np.float32)
    return (images + noise).clip(0, 255).astype(np.uint8)


ALTERATIONS: dict[str, Callable[[Pixels, int], Pixels]] = {
    "upside down": lambda x, _: x[:, ::-1],
    "turned": lambda x, _: np.rot90(x, 1 if x.shape[1] == x.shape[2] else 2, (1, 2)),
    "inverted": lambda x, _: 255 - x,
    "noisy": _noisy,
    "blended": lambda x, _: x // 2 + np.roll(x, 1, 0) // 2,
    "rolled": lambda x, _: np.roll(x, max(1, x.shape[2] // 4), 2),
}


class Novelty(NamedTuple):
    mean: Float[np.ndarray, " d"]  # of the thumbnails
    axes: Float[np.ndarray, "axes d"]  # their principal components
    centres: Float[np.ndarray, "centres axes"]  # of their clusters
    typical: Classifier | None = None
    threshold: Float[ArrayLike, ""] = 0.0


def summary(images: Pixels) -> Float[np.ndarray, "n d+2"]:
    """A thumbnail, and the roughness down and across."""
    x = images.astype(np.float32) / 255
    thumbnail = x
    for axis in (1, 2):
        starts = np.unique(np.arange(_SIDE) * x.shape[axis] // _SIDE)
        thumbnail = np.add.reduceat(thumbnail, starts, axis) * len(starts) / x.shape[axis]
    roughness = [np.abs(np.diff(x, axis=axis)).mean((1, 2, 3)) for axis in (1, 2)]
    return np.column_stack([thumbnail.reshape(len(x), -1), *roughness])


def thumbnails(summaries: np.ndarray) -> Float[np.ndarray, "n d"]:
    return summaries[:, :-2]


def _distances(novelty: Novelty, place: np.ndarray) -> Float[np.ndarray, "centres n"]:
    return np.array([np.linalg.norm(place - centre, axis=1) for centre in novelty.centres])


def styles(novelty: Novelty, summaries: np.ndarray) -> Int[np.ndarray, " n"]:
    """The cluster that each thumbnail lies in."""
    return _distances(novelty, (thumbnails(summaries) - novelty.mean) @ novelty.axes.T).argmin(0)


def _features(novelty: Novelty, summaries: np.ndarray) -> Float[np.ndarray, "n features"]:
    centred = thumbnails(summaries) - novelty.mean
    place = centred @ novelty.axes.T
    residual = np.linalg.norm(centred - place @ novelty.axes, axis=1)
    nearest = _distances(novelty, place).min(0)
    sizes = np.log(np.column_stack([residual, nearest, summaries[:, -2:]]) + 2e-3)
    return np.column_stack([place, sizes]).astype(np.float32)


def _typicality(novelty: Novelty, summaries: np.ndarray) -> Float[np.ndarray, " n"]:
    assert novelty.typical is not None
    return classifier.all_log_odds(novelty.typical, _features(novelty, summaries))


def is_unlike(novelty: Novelty, summaries: np.ndarray) -> np.ndarray:
    return _typicality(novelty, summaries) < novelty.threshold


def fit(seed: int, genuine: np.ndarray, alterations: np.ndarray, held_out: np.ndarray) -> Novelty:
    """From three sets of `summary`. The genuine ones that are `held_out` set the threshold."""
    from sklearn.cluster import KMeans

    mean = thumbnails(genuine).mean(0)
    centred = thumbnails(genuine) - mean
    count = max(1, min(_AXES, len(genuine) // 10, centred.shape[1] // 2))
    axes = np.linalg.eigh(centred.T @ centred)[1].T[::-1][:count].copy()
    clusters = KMeans(max(1, min(_CENTRES, len(genuine) // 20)), n_init=1, random_state=0)
    novelty = Novelty(mean, axes, clusters.fit(centred @ axes.T).cluster_centers_)

    examples = _features(novelty, genuine)
    unseen = np.tile(examples, (4, 1))
    unseen += examples.std(0) * np.random.default_rng(seed).standard_normal(
        unseen.shape, np.float32
    )
    others = [(_features(novelty, alterations), 0.75), (unseen, 0.25)]
    novelty = novelty._replace(typical=classifier.fit(seed, [(examples, 1.0)], others))
    threshold = np.quantile(_typicality(novelty, held_out), 1 - _TAKEN_FOR_TYPICAL)
    return novelty._replace(threshold=np.float32(threshold))
