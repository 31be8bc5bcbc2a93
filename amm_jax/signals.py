"""What is read off a model: margins and input-gradient norms.

The margin is z_y - logsumexp(z_j, j != y), so p_y = sigmoid(margin). Everything derives from it,
because p_y rounds to 1 in float32 past a margin of 17, which is where forgeries live.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from amm_jax.views import to_unit

Predict = Callable[[Float[Array, "b h w c"]], Float[Array, "b classes"]]


class Signals(NamedTuple):
    """All that an attack sees. A last axis, if there is one, runs over augmented views."""

    target: Float[ArrayLike, "n *views"]
    shadows: Float[ArrayLike, "m n *views"]
    in_mask: Bool[ArrayLike, "m n"]
    population_target: Float[ArrayLike, "p *views"]
    population_shadows: Float[ArrayLike, "m p *views"]


def margin(logits: Float[Array, " classes"], label: Int[Array, ""]) -> Float[Array, ""]:
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    others = jnp.where(jnp.arange(len(logits)) == label, -jnp.inf, logits)
    return logits[label] - jax.nn.logsumexp(others)


def example_margin(
    predict: Predict, image: Float[Array, "h w c"], label: Int[Array, ""]
) -> Float[Array, ""]:
    return margin(predict(image[None])[0], label)


def margins(predict: Predict, images: Array, labels: Int[Array, " b"]) -> Float[Array, " b"]:
    with jax.default_matmul_precision("highest"):  # accelerators default to less than float32
        return jax.vmap(margin)(predict(to_unit(images)), labels)


def example_gradient_norm(
    predict: Predict, image: Float[Array, "h w c"], label: Int[Array, ""], ord: float = 1
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The margin, and the log norm of the loss's gradient, -sigmoid(-margin) * grad(margin)."""
    value, gradient = jax.value_and_grad(example_margin, argnums=1)(predict, image, label)
    norm = jnp.maximum(jnp.linalg.norm(gradient.ravel(), ord), jnp.finfo(gradient.dtype).tiny)
    return value, jax.nn.log_sigmoid(-value) + jnp.log(norm)


def log_gradient_norms(
    predict: Predict, images: Array, labels: Int[Array, " b"], ord: float = 1
) -> Float[Array, " b"]:
    with jax.default_matmul_precision("highest"):
        return jax.vmap(example_gradient_norm, (None, 0, 0, None))(
            predict, to_unit(images), labels, ord
        )[1]
