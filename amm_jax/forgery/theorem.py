"""The paper's Theorem 1: a small signed step down the loss lowers the gradient norm."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from amm_jax import signals
from amm_jax.program import Program
from amm_jax.views import to_unit


def _one_step(
    norm: int,
    shared: tuple[signals.Predict, Float[Array, " sizes"]],
    images: Array,
    labels: Int[Array, " b"],
) -> dict[str, Float[Array, "b sizes"]]:
    predict, sizes = shared
    images = to_unit(images)
    slopes = jax.vmap(jax.grad(signals.example_margin, 1), (None, 0, 0))(predict, images, labels)

    def after(size: Float[Array, ""]) -> Float[Array, " b"]:
        moved = jnp.clip(images + size * jnp.sign(slopes), 0, 1)
        return signals.log_gradient_norms(predict, moved, labels, norm)

    log_norms = jax.lax.map(after, jnp.append(0, sizes))
    return {"change": (log_norms[1:] - log_norms[:1]).T}


def one_step(norm: int) -> Program:
    """The `change` of the log norm after one step of each size."""
    return Program(f"one_step-{norm}", _one_step, (norm,))
