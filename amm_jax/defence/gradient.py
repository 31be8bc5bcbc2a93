"""The paper's defences, which rest on the collapse of a forgery's input-gradient norm."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from amm_jax.compiling import quickly


def mfd_threshold(member_log_norms: Float[ArrayLike, " n"], false_alarms: float) -> float:
    """The log norm at or under which MFD says "forged", and wrongs that share of members."""
    return float(np.quantile(np.asarray(member_log_norms), false_alarms))


@jax.jit
def log_weight(log_norms: Float[ArrayLike, "*n"], lam: Float[ArrayLike, ""]) -> Float[Array, "*n"]:
    """log tanh(lam * norm), exact where the norm underflows and where tanh rounds to 1."""
    log_x = log_norms + jnp.log(lam)
    x = jnp.exp(jnp.clip(log_x, -10, 10))
    exact = jnp.where(
        x < 1, jnp.log(jnp.tanh(x)), jnp.log1p(-2 * jax.nn.sigmoid(-2 * jnp.maximum(x, 1)))
    )
    return jnp.where(log_x < -10, log_x, exact)


def ar_mia(
    log_strength: Float[ArrayLike, " n"],
    log_norms: Float[ArrayLike, " n"],
    lam: Float[ArrayLike, ""],
) -> Float[np.ndarray, " n"]:
    """The log of tanh(lam * norm) * S, for a score S in [0, 1], in float64 to keep S's order."""
    return np.asarray(quickly(log_weight)(log_norms, lam), float) + np.asarray(log_strength, float)
