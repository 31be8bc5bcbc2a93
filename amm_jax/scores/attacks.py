"""The published attacks, and users' own, as scores."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from amm_jax import measurements, metrics
from amm_jax.attacks import scores as formulas
from amm_jax.compiling import quickly
from amm_jax.errors import InputError
from amm_jax.forgery import aware
from amm_jax.measurements import Measured, Measurement
from amm_jax.scores.score import Examples, Score, StandIn, Surrogate, Values
from amm_jax.signals import Signals
from amm_jax.views import draw_moves

QUERIES = "queries"  # the measurement that these attacks read: the image, and any views after it
DEFAULT_A = 0.3
_A_GRID = np.linspace(0, 1, 11).round(1).tolist()
_TIE_WIDTH = 1e-7  # less than a step of the largest population
_KNOTS = np.linspace(0, 1, 34)[1:-1]


class Parameters(NamedTuple):
    a: float = DEFAULT_A  # RMIA's
    spreads: formulas.Spreads | None = None  # LiRA's


def queries(views: int, flip: bool, shift: int) -> Measurement:
    return measurements.predictions(QUERIES, draw_moves(0, views - 1, flip, shift))


def signals_of(records: Measured, population: Measured) -> Signals:
    """What the attacks see. A lone view has no axis."""

    def margins(readings: measurements.Readings) -> np.ndarray:
        values = readings[QUERIES]["margins"]
        return values[..., 0] if values.shape[-1] == 1 else values

    return Signals(
        margins(records.target),
        margins(records.shadows),
        records.in_mask,
        margins(population.target),
        margins(population.shadows),
    )


def _pooled_spreads(examples: Examples) -> Parameters:
    signals = signals_of(examples.records, examples.population)
    return Parameters(spreads=jax.device_get(quickly(formulas.pooled_spreads)(signals)))


def _untied(ratios: formulas.Ratios, gamma: float) -> Float[np.ndarray, " n"]:
    """RMIA's share, with ties in the order of the ratios: all that beat the population tie at 1."""
    share = np.asarray(quickly(formulas.dominated)(*ratios, gamma), float)
    order = np.arcsinh(1e12 * np.asarray(ratios.records, float).mean(1)) / 100 + 0.5  # in (0, 1)
    return share * (1 - _TIE_WIDTH) + order * _TIE_WIDTH


def _best_a(stand_in: StandIn, gamma: float) -> float:
    both = measurements.concatenate([stand_in.members, stand_in.honest])
    signals = jax.device_put(signals_of(both, stand_in.population))

    def auc(a: float) -> float:
        scores = _untied(quickly(formulas.offline_ratios)(signals, a), gamma)
        return metrics.auc(*np.split(scores, [stand_in.members.size]))

    return max(_A_GRID, key=auc)


def surrogate(family: str, queries: Measurement, exact: bool = True) -> Surrogate:
    """For an attack that reads `queries`."""
    assert queries.moves is not None
    views = queries.moves if len(np.asarray(queries.moves.flips)) > 1 else None

    def aim(parameters: Parameters, examples: Examples) -> aware.AttackAim:
        ratios = np.zeros(1)
        if examples.population.size:
            margins = [examples.population.target, examples.population.shadows]
            asked = [readings[QUERIES]["margins"] for readings in margins]
            ratios = np.asarray(quickly(formulas.population_log_ratios)(*asked, parameters.a))[:, 0]
        in_spread, spread = parameters.spreads or np.ones(2, np.float32)
        return aware.AttackAim(
            family=np.int32(aware.FAMILIES.index(family)),
            hardened=np.False_,
            lam=np.float32(1),
            l1=np.True_,
            a=np.float32(parameters.a),
            spread=spread,
            ratios=np.quantile(ratios, _KNOTS).astype(np.float32),
            in_spread=in_spread,
            views=views,
        )

    return Surrogate(family, aim, exact)


def _log_share(share: Values) -> Values:
    return np.log(np.maximum(share, 1e-30))


def _attack(
    name: str,
    title: str,
    queries: Measurement,
    formula: Callable[[Signals, Parameters], Any],
    fit: Callable[[Examples], Parameters] = lambda _: Parameters(),
    log_strength: Callable[[Any], Values] = jax.nn.log_sigmoid,
    **traits: Any,
) -> Score:
    def apply(parameters: Parameters, records: Measured, population: Measured) -> Any:
        return formula(signals_of(records, population), parameters)

    traits |= {"log_strength": log_strength, "reads_population": True}
    return Score(name, title, "attack", (queries,), apply, fit, **traits)


def published(queries: Measurement, a: float | None = None, gamma: float = 1.0) -> list[Score]:
    """Without `a`, RMIA takes the one that attacks the stand-in best."""

    def fit_a(examples: Examples) -> Parameters:
        if a is not None:
            return Parameters(a)
        return Parameters(_best_a(examples.stand_in, gamma) if examples.stand_in else DEFAULT_A)

    def online(family: str, offline: str) -> Surrogate:
        return surrogate(family, queries)._replace(offline=surrogate(offline, queries, exact=False))

    return [
        _attack(
            "loss",
            "Loss",
            queries,
            lambda s, _: formulas.loss(s),
            surrogate=surrogate("loss", queries),
        ),
        _attack(
            "attack_r",
            "Attack R",
            queries,
            lambda s, _: quickly(formulas.attack_r)(s),
            _pooled_spreads,
            _log_share,
            surrogate=surrogate("gap", queries, exact=False),
            out_shadows=1,
        ),
        _attack(
            "lira_online",
            "LiRA online",
            queries,
            lambda s, p: quickly(formulas.lira_online)(s, p.spreads),
            _pooled_spreads,
            surrogate=online("lira_online", "gap"),
            out_shadows=2,
            in_shadows=2,
        ),
        _attack(
            "lira_offline",
            "LiRA offline",
            queries,
            lambda s, p: quickly(formulas.lira_offline)(s, p.spreads),
            _pooled_spreads,
            jax.scipy.special.log_ndtr,
            surrogate=surrogate("gap", queries),
            out_shadows=2,
        ),
        _attack(
            "rmia",
            "RMIA",
            queries,
            lambda s, p: _untied(quickly(formulas.offline_ratios)(s, p.a), gamma),
            fit_a,
            _log_share,
            surrogate=surrogate("ratio", queries),
            out_shadows=1,
            population=1,
        ),
        _attack(
            "rmia_online",
            "RMIA online",
            queries,
            lambda s, _: _untied(quickly(formulas.online_ratios)(s), gamma),
            lambda _: Parameters(DEFAULT_A if a is None else a),
            _log_share,
            surrogate=online("ratio_online", "ratio"),
            out_shadows=1,
            in_shadows=1,
            population=1,
        ),
    ]


def custom(name: str, function: Callable[[Signals], Any], queries: Measurement) -> Score:
    def formula(signals: Signals, _: Parameters) -> Array:
        scores = jnp.asarray(function(signals))
        if scores.shape != jnp.shape(signals.target)[:1] or jnp.isnan(scores).any():
            raise InputError(
                f"The attack {name} must return one number for each record, and no NaN. It gave "
                f"shape {scores.shape}."
            )
        return scores

    return _attack(name, name, queries, formula)
