"""The attacks' formulas. With augmented views, view 0 is the query as it came."""

import jax
import jax.numpy as jnp
from jax.nn import log_sigmoid, logsumexp, softplus
from jaxtyping import Array, ArrayLike, Bool, Float

from amm_jax.signals import Signals

Spreads = tuple[Float[ArrayLike, ""], Float[ArrayLike, ""]]
_TINY = 1e-30
_OWN_VARIANCE_FROM = 64  # shadows; with fewer, LiRA pools the variance over the records


def _with_views(signals: Signals) -> tuple[Array, Array, Array, Array, Array]:
    """The five arrays, each with a last axis for the views."""
    target, shadows, in_mask, population, population_shadows = map(jnp.asarray, signals)
    if target.ndim == 1:
        return (
            target[:, None],
            shadows[..., None],
            in_mask[..., None],
            population[:, None],
            population_shadows[..., None],
        )
    return target, shadows, in_mask[..., None], population, population_shadows


def _mean(values: Float[Array, "m n v"], chosen: Bool[Array, "m n 1"]) -> Float[Array, "n v"]:
    return jnp.where(chosen, values, 0).sum(0) / chosen.sum(0)


@jax.jit
def loss(signals: Signals) -> Float[Array, " n"]:
    """The margin: the order of the negated loss, without its float32 ties."""
    return _with_views(signals)[0][:, 0]


@jax.jit
def attack_r(signals: Signals) -> Float[Array, " n"]:
    """One minus the quantile of the target's loss among the OUT losses (Ye et al. 2022).

    The K sorted losses stand at levels j / (K + 1), a loss of 0 at level 0, and past the largest
    the remaining 1 / (K + 1) falls as the reciprocal of the loss.
    """
    target, shadows, in_mask, _, _ = _with_views(signals)
    own, others, out = softplus(-target[:, 0]), softplus(-shadows[..., 0]), ~in_mask[..., 0]
    lower, higher = out & (others < own[None]), out & (others > own[None])
    below, above = jnp.where(lower, others, 0).max(0), jnp.where(higher, others, jnp.inf).min(0)
    tied = (out & ~lower & ~higher).sum(0)
    within = jnp.where(
        higher.any(0), 1 - (own - below) / (above - below), below / jnp.maximum(own, _TINY)
    )
    return (higher.sum(0) + jnp.where(tied > 0, (tied + 1) / 2, within)) / (out.sum(0) + 1)


def _residuals(
    shadows: Array, chosen: Array
) -> tuple[Float[Array, "n v"], Float[Array, "n v"], Array]:
    """Each record's mean, its sum of squared residuals, and their degrees of freedom."""
    mean = _mean(shadows, chosen)
    squares = jnp.where(chosen, jnp.square(shadows - mean[None]), 0).sum(0)
    return mean, squares, jnp.broadcast_to(jnp.maximum(chosen.sum(0) - 1, 0), squares.shape)


@jax.jit
def pooled_spreads(signals: Signals) -> Spreads:
    """One standard deviation for IN margins and one for OUT, from the per-record residuals."""
    _, shadows, in_mask, _, _ = _with_views(signals)

    def pooled(chosen: Array) -> Array:
        _, squares, freedom = _residuals(shadows, chosen)
        return jnp.sqrt(jnp.maximum(squares.sum() / jnp.maximum(freedom.sum(), 1), 1e-12))

    return pooled(in_mask), pooled(~in_mask)


def _gaussian(shadows: Array, chosen: Array, pooled: Float[ArrayLike, ""]) -> tuple[Array, Array]:
    mean, squares, freedom = _residuals(shadows, chosen)
    own = (len(shadows) >= _OWN_VARIANCE_FROM) & (squares > 0)
    return mean, jnp.where(own, jnp.sqrt(squares / jnp.maximum(freedom, 1)), pooled)


@jax.jit
def lira_online(signals: Signals, spreads: Spreads | None = None) -> Float[Array, " n"]:
    """The log ratio of the IN to the OUT Gaussian, averaged over views (Carlini et al. 2022)."""
    target, shadows, in_mask, _, _ = _with_views(signals)
    spread_in, spread_out = spreads or pooled_spreads(signals)
    log_density = jax.scipy.stats.norm.logpdf
    inside = log_density(target, *_gaussian(shadows, in_mask, spread_in))
    return (inside - log_density(target, *_gaussian(shadows, ~in_mask, spread_out))).mean(1)


@jax.jit
def lira_offline(signals: Signals, spreads: Spreads | None = None) -> Float[Array, " n"]:
    """The one-sided test against the OUT Gaussian, as its z: the normal CDF of z ties at 1."""
    target, shadows, in_mask, _, _ = _with_views(signals)
    mean, spread = _gaussian(shadows, ~in_mask, (spreads or pooled_spreads(signals))[1])
    return ((target - mean) / spread).mean(1)


def _mean_margin(
    shadows: Float[Array, "m n v"], weights: Float[Array, "#m #n 1"]
) -> Float[Array, "n v"]:
    """The logit of the shadows' weighted mean probability, precise at both ends."""
    right, wrong = ((weights * jax.nn.sigmoid(sign * shadows)).sum(0) for sign in (1, -1))
    return jnp.log(jnp.maximum(right, _TINY)) - jnp.log(jnp.maximum(wrong, _TINY))


def offline_log_ratio(
    target: Float[Array, "*n"], out: Float[Array, "*n"], a: Float[ArrayLike, ""]
) -> Float[Array, "*n"]:
    """log(p_target / p), where p = ((1 + a) * p_out + 1 - a) / 2, from the two margins."""
    near_one = jnp.log1p(-(1 + a) / 2 * jax.nn.sigmoid(-jnp.maximum(out, 0)))
    parts = jnp.broadcast_arrays(
        jnp.log((1 + a) / 2) + log_sigmoid(out), jnp.log(jnp.maximum((1 - a) / 2, _TINY))
    )
    return log_sigmoid(target) - jnp.where(out > 0, near_one, logsumexp(jnp.stack(parts), 0))


@jax.jit
def population_log_ratios(
    target: Float[Array, "p v"], shadows: Float[Array, "m p v"], a: float
) -> Float[Array, "p v"]:
    """Every shadow is OUT for the population."""
    return offline_log_ratio(target, _mean_margin(shadows, jnp.ones((1, 1, 1))), a)


def _dominated(
    ratios: Float[Array, "n v"], population: Float[Array, "p v"], gamma: Float[ArrayLike, ""]
) -> Float[Array, " n"]:
    """The share of the population whose ratio a record's beats by `gamma`, on most of the views."""
    ratios, views = ratios - jnp.log(gamma), ratios.shape[1]
    if views == 1:
        return jnp.searchsorted(jnp.sort(population[:, 0]), ratios[:, 0]) / len(population)

    def vote(record: Float[Array, " v"]) -> Float[Array, ""]:
        return (2 * (record[:, None] > population.T).sum(0) > views).mean()

    return jax.lax.map(vote, ratios, batch_size=32)


@jax.jit
def rmia(signals: Signals, a: float = 0.3, gamma: float = 1.0) -> Float[Array, " n"]:
    """Offline RMIA (Zarifzadeh et al. 2024), from each record's OUT shadows."""
    target, shadows, in_mask, population, population_shadows = _with_views(signals)
    own = offline_log_ratio(target, _mean_margin(shadows, 1.0 * ~in_mask), a)
    return _dominated(own, population_log_ratios(population, population_shadows, a), gamma)


@jax.jit
def rmia_online(signals: Signals, gamma: float = 1.0) -> Float[Array, " n"]:
    """Online RMIA: the reference probability is the mean of the IN and the OUT means."""
    target, shadows, in_mask, population, population_shadows = _with_views(signals)
    weights = 1 / jnp.where(
        in_mask, in_mask.sum(0, keepdims=True), (~in_mask).sum(0, keepdims=True)
    )
    own = log_sigmoid(target) - log_sigmoid(_mean_margin(shadows, weights))
    others = log_sigmoid(population) - log_sigmoid(
        _mean_margin(population_shadows, jnp.ones((1, 1, 1)))
    )
    return _dominated(own, others, gamma)
