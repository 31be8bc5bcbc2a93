"""Logits from a softmax or from one sigmoid, as far as rounding has left them."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

Outputs = TypeVar("Outputs", np.ndarray, jax.Array)


def look_like(outputs: Float[np.ndarray, "b out"]) -> bool:
    inside = ((outputs >= 0) & (outputs <= 1 + 1e-6)).all()
    sums = outputs.sum(1, dtype=np.float64)
    return bool(inside and (outputs.shape[1] == 1 or np.allclose(sums, 1, atol=2e-2)))


def to_logits(probabilities: Outputs) -> Outputs:
    """A probability of 0 or 1 gets the most extreme logit that its type can tell from it."""
    xp = probabilities.__array_namespace__()
    limits = jnp.finfo(probabilities.dtype)
    if probabilities.shape[1:] > (1,):
        return xp.log(xp.maximum(probabilities, limits.tiny))
    inside = xp.clip(probabilities, limits.tiny, 1 - limits.epsneg)
    logits = xp.log(inside) - xp.log1p(-inside)
    return xp.where((probabilities < 0) | (probabilities > 1 + 1e-6), xp.nan, logits)


def cautions(probabilities: Float[np.ndarray, "b out"]) -> list[str]:
    """Says so if the class that the model chose has all the probability for some images."""
    if probabilities.shape[1] == 1:
        probabilities = np.column_stack([1 - probabilities, probabilities])
    saturated = np.sort(probabilities, 1)[:, -2] < jnp.finfo(probabilities.dtype).tiny
    if not saturated.any():
        return []
    return [
        f"The model's probabilities are exactly 0 and 1 for {saturated.sum()} of {len(saturated)} "
        "images that were tried. Such images tie, so the leak may be larger than it reads here. "
        "Return logits if you can."
    ]
