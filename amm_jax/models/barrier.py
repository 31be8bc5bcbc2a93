"""Stops XLA's CPU back end from fusing the making of a value into its readers."""

import jax
from jax import lax
from jaxtyping import Array, Float


def kept(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """For a map with several readers: XLA's CPU back end would compute it again for each."""
    return lax.optimization_barrier(x) if jax.default_backend() == "cpu" else x
