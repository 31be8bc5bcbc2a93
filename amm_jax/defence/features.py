"""The baseline detectors on penultimate features. Both are negated: higher means genuine."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_NEIGHBOURS = 20


@jax.jit(static_argnames="classes")
def mahalanobis(
    features: Float[Array, "n d"],
    reference: Float[Array, "p d"],
    reference_labels: Int[Array, " p"],
    classes: int,
) -> Float[Array, " n"]:
    """Squared distance to the nearest class mean, under a shared covariance (Lee et al. 2018)."""
    with jax.default_matmul_precision("highest"):
        counts = jnp.bincount(reference_labels, length=classes)
        means = (
            jax.ops.segment_sum(reference, reference_labels, classes)
            / jnp.maximum(counts, 1)[:, None]
        )
        residuals = reference - means[reference_labels]
        covariance = residuals.T @ residuals / len(reference)
        ridge = (
            1e-3 * jnp.trace(covariance) / len(covariance) + 1e-12
        )  # dead units make it singular
        root = jnp.linalg.cholesky(covariance + ridge * jnp.eye(len(covariance)))
        points, centres = (
            jax.scipy.linalg.solve_triangular(root, x.T, lower=True).T for x in (features, means)
        )
        return -jax.lax.map(
            lambda x: jnp.where(counts > 0, _squared_distances(x, centres), jnp.inf).min(),
            points,
            batch_size=16,
        )


def _squared_distances(
    point: Float[Array, " d"], others: Float[Array, "p d"]
) -> Float[Array, " p"]:
    return jnp.square(others - point[None]).sum(1)


@jax.jit
def lid(features: Float[Array, "n d"], reference: Float[Array, "p d"]) -> Float[Array, " n"]:
    """Local intrinsic dimension among the nearest reference points (Ma et al. 2018)."""

    def one(point: Float[Array, " d"]) -> Float[Array, ""]:
        nearest = -jax.lax.top_k(
            -_squared_distances(point, reference), min(_NEIGHBOURS, len(reference))
        )[0]
        logs = jnp.log(jnp.maximum(nearest, 1e-30)) / 2
        return 1 / jnp.minimum((logs - logs[-1]).mean(), -1e-12)

    return jax.lax.map(one, features, batch_size=16)
