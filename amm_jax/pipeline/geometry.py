"""The paper's diagnostics of where forgeries lie: Theorem 1, and t-SNE of the features."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from amm_jax import signals
from amm_jax.pipeline.lab import Lab, Queries, Subject
from amm_jax.pipeline.observing import measure
from amm_jax.views import to_unit

_STEP_SHARES = (1 / 256, 1 / 64, 1 / 16, 1 / 4, 1.0)
_EMBEDDED = 400


def one_step(
    norm: int,
    shared: tuple[signals.Predict, Float[Array, " sizes"]],
    images: Array,
    labels: Int[Array, " b"],
) -> dict[str, Float[Array, "b sizes"]]:
    (predict, sizes), images = shared, to_unit(images)
    direction = jnp.sign(
        jax.vmap(jax.grad(signals.example_margin, 1), (None, 0, 0))(predict, images, labels)
    )

    def after(size: Float[Array, ""]) -> Float[Array, " b"]:
        return signals.log_gradient_norms(
            predict, jnp.clip(images + size * direction, 0, 1), labels, norm
        )

    log_norms = jax.lax.map(after, jnp.append(0, sizes))
    return {"change": (log_norms[1:] - log_norms[:1]).T}


def theorem_check(
    lab: Lab, target: Subject, queries: Queries, epsilon: float, norm: int
) -> list[dict[str, Any]]:
    """Theorem 1 says that a small signed step down the loss lowers the gradient norm."""
    sizes = np.float32(epsilon) * np.array(_STEP_SHARES, np.float32)
    changes = measure(lab, one_step, norm, target, sizes, queries)["change"]
    return [
        {
            "step": float(size),
            "share_lowered": float((change < 0).mean()),
            "median_log_change": float(np.median(change)),
        }
        for size, change in zip(sizes, changes.T, strict=True)
    ]


def embed(groups: dict[str, Float[np.ndarray, "_ d"]]) -> dict[str, Float[np.ndarray, "_ 2"]]:
    from sklearn.manifold import TSNE

    parts = [features[:_EMBEDDED] for features in groups.values()]
    points = np.concatenate(parts)
    flat = TSNE(perplexity=min(30, len(points) / 4), random_state=0).fit_transform(points)
    return dict(
        zip(groups, np.split(flat, np.cumsum([len(part) for part in parts[:-1]])), strict=True)
    )
