"""Each score against a plain float64 loop that follows its paper."""

import jax
import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import norm

from amm_jax import attacks, metrics
from amm_jax.scores.attacks import published, queries
from amm_jax.signals import Signals

ATTACKS = {score.name: score for score in published(queries(1, False, 0))}
pytestmark = pytest.mark.usefixtures("strict_ranks")


def simulate(rng, records=40, shadows=8, population=30, views=(), leak=2.0):
    is_member = np.arange(records) % 2 == 0
    in_mask = rng.permuted(np.tile(np.arange(shadows)[:, None] % 2 == 0, records), axis=0)

    def margins(seen):
        ease = np.random.default_rng(seen.shape[-1]).normal(0, 2, seen.shape[-1])
        mean = (ease + leak * seen).reshape(*seen.shape, *[1] * len(views))
        return (mean + rng.normal(size=(*seen.shape, *views))).astype(np.float32)

    nobody = np.zeros((shadows, population), bool)
    return Signals(
        margins(is_member), margins(in_mask), in_mask, margins(nobody[0]), margins(nobody)
    ), is_member


def sides(signals, inside):
    return [
        signals.shadows[signals.in_mask[:, i] == inside, i].astype(float)
        for i in range(len(signals.target))
    ]


def test_attack_r_interpolates_the_out_losses(rng):
    signals, _ = simulate(rng)
    expected = []
    for own, out in zip(signals.target.astype(float), sides(signals, False), strict=True):
        loss, losses = np.logaddexp(0, -own), np.sort(np.logaddexp(0, -out))
        alpha = np.interp(loss, [0, *losses], np.arange(5) / 5)
        expected.append(1 - alpha if loss < losses[-1] else losses[-1] / loss / 5)
    np.testing.assert_allclose(attacks.attack_r(signals), expected, atol=1e-5)


@pytest.mark.parametrize(("shadows", "views"), [(8, ()), (64, ()), (8, (3,))])
def test_lira(rng, shadows, views):
    signals, _ = simulate(rng, shadows=shadows, views=views)

    def gaussian(inside):
        values = np.array(sides(signals, inside))
        variance = values.var(1, ddof=1)
        return values.mean(1), np.sqrt(variance if shadows >= 64 else variance.mean())

    def averaged(values):
        return values.reshape(40, -1).mean(1)

    ratio = norm.logpdf(signals.target, *gaussian(True)) - norm.logpdf(
        signals.target, *gaussian(False)
    )
    mean, spread = gaussian(False)
    np.testing.assert_allclose(attacks.lira_online(signals), averaged(ratio), atol=1e-4)
    np.testing.assert_allclose(
        attacks.lira_offline(signals), averaged((signals.target - mean) / spread), atol=1e-4
    )


@pytest.mark.parametrize("views", [(), (3,)])
@pytest.mark.parametrize(("a", "gamma"), [(0.3, 1.0), (0.0, 1.1), (1.0, 2.0)])
def test_rmia(rng, a, gamma, views):
    signals, _ = simulate(rng, views=views)
    p_in, p_out = (expit(sides(signals, inside)).mean(1) for inside in (True, False))
    p_population = expit(signals.population_shadows.astype(float)).mean(0)

    def share(reference, population_reference):
        own = (expit(signals.target) / reference).reshape(40, 1, -1)
        others = (expit(signals.population_target) / population_reference).reshape(1, 30, -1)
        return ((own / others > gamma).mean(2) > 0.5).mean(1)

    offline = share(((1 + a) * p_out + 1 - a) / 2, ((1 + a) * p_population + 1 - a) / 2)
    np.testing.assert_allclose(attacks.rmia(signals, a, gamma), offline, atol=1e-6)
    np.testing.assert_allclose(
        attacks.rmia_online(signals, gamma), share((p_in + p_out) / 2, p_population), atol=1e-6
    )


def test_scores_keep_their_order_where_float32_probabilities_tie():
    margins = np.array([18.0, 25.0, 32.0, 40.0], np.float32)
    shadows = np.full((2, 4), 60.0, np.float32)
    signals = Signals(margins, shadows, np.zeros((2, 4), bool), margins - 3, shadows)
    np.testing.assert_array_equal(attacks.loss(signals), margins)
    np.testing.assert_allclose(attacks.rmia(signals), [0.25, 0.5, 0.75, 1.0])


@pytest.mark.parametrize("name", ATTACKS)
def test_members_score_higher_and_random_membership_is_chance(rng, name):
    signals, is_member = simulate(rng, records=2000, population=500)
    scores = np.asarray(getattr(attacks, name)(signals))
    assert metrics.auc(scores[is_member], scores[~is_member]) > 0.7
    shuffled = rng.permutation(is_member)
    assert metrics.auc(scores[shuffled], scores[~shuffled]) == pytest.approx(0.5, abs=0.04)

    strength = np.asarray(ATTACKS[name].log_strength(np.sort(scores)))
    assert (np.diff(strength) >= -1e-6).all() and strength.max() <= 1e-6


@pytest.mark.parametrize("name", ATTACKS)
def test_the_order_of_records_and_shadows_does_not_matter(rng, name):
    signals, _ = simulate(rng)
    rows, models = rng.permutation(40), rng.permutation(8)
    shuffled = Signals(
        signals.target[rows],
        signals.shadows[models][:, rows],
        signals.in_mask[models][:, rows],
        signals.population_target,
        signals.population_shadows[models],
    )
    score = getattr(attacks, name)
    np.testing.assert_allclose(score(shuffled), score(signals)[rows], atol=1e-4)


@pytest.mark.parametrize("name", ["attack_r", "lira_offline", "rmia"])
def test_offline_attacks_never_read_an_in_shadow(rng, name):
    signals, _ = simulate(rng)
    spoiled = signals._replace(shadows=np.where(signals.in_mask, np.float32(-50), signals.shadows))
    score = getattr(attacks, name)
    np.testing.assert_array_equal(score(spoiled), score(signals))


@pytest.mark.parametrize("name", ATTACKS)
def test_working_memory_is_a_fraction_of_the_signals(rng, name):
    signals, _ = simulate(rng, records=2000, shadows=64)
    compiled = jax.jit(getattr(attacks, name)).lower(signals).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < signals.shadows.nbytes / 2


def test_attack_r_orders_margins_whose_losses_underflow(rng):
    signals, _ = simulate(rng)
    shifted = signals._replace(target=signals.target + 200, shadows=signals.shadows + 200)
    beaten = ((shifted.shadows < shifted.target) & ~signals.in_mask).sum(0)
    levels = 5 * np.asarray(attacks.attack_r(shifted))
    assert (levels > beaten - 1e-5).all() and (levels < beaten + 1 + 1e-5).all()
