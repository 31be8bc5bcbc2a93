"""The attacks' formulas. With augmented views, view 0 is the query as it came."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.nn import log_sigmoid, logsumexp, softplus
from jaxtyping import Array, ArrayLike, Bool, Float, Shaped

from amm_jax.signals import Signals

Spreads = tuple[Float[ArrayLike, ""], Float[ArrayLike, ""]]
_TINY = 1e-30
_OWN_VARIANCE_FROM = 64  # shadows; with fewer, LiRA pools the variance over the records


def _row(values: Shaped[Array, "n *views"]) -> Shaped[Array, "n v"]:
    return values if values.ndim == 2 else values[:, None]


def _with_views(signals: Signals) -> tuple[Array, Array, Array, Array, Array]:
    """The target's arrays get an axis for the views. The shadows' get it row by row, uncopied."""
    target, shadows, in_mask, population, population_shadows = map(jnp.asarray, signals)
    return _row(target), shadows, in_mask, _row(population), population_shadows


def _sums(terms: Callable[..., tuple[Array, ...]], *per_shadow: Array) -> tuple[Array, ...]:
    """Adds `terms` up one shadow at a time, so that no term is as large as the signals."""
    shapes = jax.eval_shape(terms, *(_row(array[0]) for array in per_shadow))
    zeros = tuple(jnp.zeros(s.shape, jnp.result_type(s.dtype, float)) for s in shapes)

    def add(sums: tuple[Array, ...], rows: tuple[Array, ...]) -> tuple[tuple[Array, ...], None]:
        return tuple(map(jnp.add, sums, terms(*map(_row, rows)))), None

    return jax.lax.scan(add, zeros, per_shadow)[0]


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
    own, shadows, out = target[:, :1], shadows[..., 0] if shadows.ndim == 3 else shadows, ~in_mask

    def narrow(
        ends: tuple[Array, Array], row: tuple[Array, Array]
    ) -> tuple[tuple[Array, Array], None]:
        margin, counts = map(_row, row)
        return (
            jnp.where(counts & (margin > own), jnp.minimum(ends[0], margin), ends[0]),
            jnp.where(counts & (margin < own), jnp.maximum(ends[1], margin), ends[1]),
        ), None

    # The loss falls as the margin rises, so only the two neighbours' losses are needed.
    far = jnp.full(own.shape, jnp.inf, jnp.result_type(shadows, float))
    below, above = (softplus(-end) for end in jax.lax.scan(narrow, (far, -far), (shadows, out))[0])
    higher, tied, total = _sums(lambda m, o: (o & (m < own), o & (m == own), o), shadows, out)
    own = softplus(-own)
    within = jnp.where(
        higher > 0,
        1 - jnp.clip((own - below) / jnp.maximum(above - below, _TINY), 0, 1),
        below / jnp.maximum(own, _TINY),
    )
    return ((higher + jnp.where(tied > 0, (tied + 1) / 2, within)) / (total + 1))[:, 0]


def _residuals(
    shadows: Array, chosen: Array
) -> tuple[Float[Array, "n v"], Float[Array, "n v"], Array]:
    """Each record's mean, its sum of squared residuals, and their degrees of freedom."""
    total, count = _sums(lambda m, c: (jnp.where(c, m, 0), c), shadows, chosen)
    mean = total / count
    (squares,) = _sums(lambda m, c: (jnp.where(c, jnp.square(m - mean), 0),), shadows, chosen)
    return mean, squares, jnp.broadcast_to(jnp.maximum(count - 1, 0), squares.shape)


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
    shadows: Float[Array, "m n *views"],
    in_mask: Bool[Array, "m n"] | None = None,
    weights: tuple[ArrayLike, ArrayLike] = (0.0, 1.0),
) -> Float[Array, "n v"]:
    """The logit of the mean probability, precise at both ends. `weights` are for IN and OUT."""

    def terms(margin: Array, is_in: Array) -> tuple[Array, ...]:
        return tuple(jnp.where(is_in, *weights) * jax.nn.sigmoid(s * margin) for s in (1, -1))

    in_mask = jnp.zeros((len(shadows), 1), bool) if in_mask is None else in_mask
    right, wrong = _sums(terms, shadows, in_mask)
    return jnp.log(jnp.maximum(right, _TINY)) - jnp.log(jnp.maximum(wrong, _TINY))


def mean_margin(margins: Float[Array, " m"], chosen: Bool[ArrayLike, " m"]) -> Float[Array, ""]:
    """The margin of the mean of the chosen models' probabilities."""
    right, wrong = (logsumexp(log_sigmoid(sign * margins), where=chosen) for sign in (1, -1))
    return right - wrong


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
    target: Float[Array, "p v"], shadows: Float[Array, "m p *views"], a: float
) -> Float[Array, "p v"]:
    """Every shadow is OUT for the population."""
    return offline_log_ratio(target, _mean_margin(shadows), a)


@jax.jit
def dominated(
    ratios: Float[Array, "n v"], population: Float[Array, "p v"], gamma: Float[ArrayLike, ""]
) -> Float[Array, " n"]:
    """The share of the population whose ratio a record's beats by `gamma`, on most of the views."""
    ratios, views = ratios - jnp.log(gamma), ratios.shape[1]
    if views == 1:
        return jnp.searchsorted(jnp.sort(population[:, 0]), ratios[:, 0]) / len(population)

    def vote(record: Float[Array, " v"]) -> Float[Array, ""]:
        return (2 * (record[:, None] > population.T).sum(0) > views).mean()

    return jax.lax.map(vote, ratios, batch_size=32)


class Ratios(NamedTuple):
    """RMIA's log ratios."""

    records: Float[Array, "n v"]
    population: Float[Array, "p v"]


@jax.jit
def offline_ratios(signals: Signals, a: float) -> Ratios:
    target, shadows, in_mask, population, population_shadows = _with_views(signals)
    own = offline_log_ratio(target, _mean_margin(shadows, in_mask), a)
    return Ratios(own, population_log_ratios(population, population_shadows, a))


@jax.jit
def online_ratios(signals: Signals) -> Ratios:
    target, shadows, in_mask, population, population_shadows = _with_views(signals)
    (inside,) = _sums(lambda is_in: (is_in,), in_mask)
    weights = 1 / inside, 1 / (len(shadows) - inside)
    own = log_sigmoid(target) - log_sigmoid(_mean_margin(shadows, in_mask, weights))
    return Ratios(own, log_sigmoid(population) - log_sigmoid(_mean_margin(population_shadows)))


@jax.jit
def rmia(signals: Signals, a: float = 0.3, gamma: float = 1.0) -> Float[Array, " n"]:
    """Offline RMIA (Zarifzadeh et al. 2024), from each record's OUT shadows."""
    return dominated(*offline_ratios(signals, a), gamma)


@jax.jit
def rmia_online(signals: Signals, gamma: float = 1.0) -> Float[Array, " n"]:
    """Online RMIA: the reference probability is the mean of the IN and the OUT means."""
    return dominated(*online_ratios(signals), gamma)
