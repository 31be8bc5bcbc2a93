"""Whether an image carries added noise, from its pixels alone.

A forger who goes past the audit's budget gains more on every score, and leaves more noise. A
classifier learns to tell genuine images from such forgeries, and from random changes of their size.
"""

from collections.abc import Sequence

import numpy as np
import scipy.ndimage
from jaxtyping import Float

from amm_jax.defence import classifier
from amm_jax.defence.classifier import Classifier
from amm_jax.defence.novelty import Pixels

VISIBLE = 16  # levels. Past this, people see the noise for themselves
_EDGES = np.array([0, 1, 2, 3, 5, 9, 17, 33, 1024])


def _histograms(values: np.ndarray) -> Float[np.ndarray, "n bins"]:
    flat = np.abs(values).reshape(len(values), -1)
    shares = np.diff([(flat < edge).mean(1) for edge in _EDGES], axis=0).T
    return np.log(shares + 2e-3)


def features(images: Pixels) -> Float[np.ndarray, "n features"]:
    """How the pixels lie near black and white, and how they and their colours bend."""
    x = images.astype(np.int16)
    planes = [x, np.diff(x, axis=3)] if x.shape[3] > 1 else [x]
    bends = [np.diff(plane, min(2, x.shape[axis] - 1), axis) for plane in planes for axis in (1, 2)]
    return np.hstack([_histograms(values) for values in (x, 255 - x, *bends)]).astype(np.float32)


def noisy(images: Pixels, seed: int) -> Pixels:
    """Each with a pattern of its own size, grain and density, as sign steps leave them."""
    rng = np.random.default_rng(seed)
    each = (len(images), 1, 1, 1)
    fine = rng.standard_normal(images.shape, np.float32)
    coarse = 4 * scipy.ndimage.gaussian_filter(fine, (0, 1, 1, 0))
    pattern = np.where(rng.random(each) < 0.5, fine, coarse) * rng.uniform(1, 6, each)
    changes = np.round(pattern.clip(-1, 1) * rng.integers(5, VISIBLE + 1, each))
    spares_blanks = (rng.random(each) < 0.5) & ((images == 0) | (images == 255))
    return (images + np.where(spares_blanks, 0, changes)).clip(0, 255).astype(np.uint8)


def fit(seed: int, genuine: np.ndarray, altered: Sequence[np.ndarray]) -> Classifier:
    """From sets of `features`. Each altered one counts as much as the others."""
    return classifier.fit(seed, [(genuine, 1.0)], [(one, 1.0) for one in altered])
