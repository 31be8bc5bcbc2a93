import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

from amm_jax import metrics

scores = st.lists(st.integers(0, 6), min_size=1, max_size=30).map(np.array)


@given(scores, scores)
def test_auc_counts_ties_as_scikit_learn_does(positives, negatives):
    expected = roc_auc_score([1] * len(positives) + [0] * len(negatives), [*positives, *negatives])
    row = metrics.summarise(positives, negatives)
    assert row.auc == pytest.approx(expected)
    assert row.error_area == pytest.approx(1 - expected)
    assert 0 <= row.auc_ci[0] <= row.auc <= row.auc_ci[1] <= 1


@pytest.mark.parametrize("shift", [1.0, -1.0])
def test_gaussians_have_their_known_rates_also_under_chance(shift):
    grid = norm.ppf((np.arange(20000) + 0.5) / 20000)
    row = metrics.summarise(grid + shift, grid)
    assert row.auc == pytest.approx(norm.cdf(shift / 2**0.5), abs=1e-3)
    assert row.eer == pytest.approx(norm.cdf(-shift / 2), abs=1e-3)
    assert row.tpr_at_fpr["0.01"] == pytest.approx(norm.sf(norm.isf(0.01) - shift), abs=1e-3)


def test_the_interval_is_valid_and_tight(rng):
    truth = norm.cdf(1 / 2**0.5)
    intervals = [
        metrics.auc_interval(rng.normal(1, 1, 100), rng.normal(0, 1, 60)) for _ in range(1000)
    ]
    assert 0.93 < np.mean([low <= truth <= high for low, high in intervals]) < 0.975


def test_a_rate_too_fine_for_the_sample_is_none_and_ties_earn_nothing():
    rates = metrics.summarise(np.ones(50), np.ones(100)).tpr_at_fpr
    assert rates == {"0.01": 0.0, "0.001": None}


def test_nan_is_never_ranked():
    with pytest.raises(FloatingPointError):
        metrics.summarise(np.array([1.0, np.nan]), np.zeros(3))


def test_p_values_count_the_claim_itself_and_its_ties():
    np.testing.assert_allclose(
        metrics.p_values(np.array([9, 3, 0]), np.array([1, 2, 3])), [0.25, 0.5, 1]
    )


def test_a_record_that_occurs_twice_counts_once(rng):
    positives, negatives = rng.normal(1, 1, 500), rng.normal(0, 1, 60)
    once = metrics.summarise(positives, negatives)
    twice = metrics.summarise(positives, np.tile(negatives, 2), np.tile(np.arange(60), 2))
    assert twice.auc_ci == pytest.approx(once.auc_ci)
    assert twice.negatives == 60 and twice.tpr_at_fpr["0.01"] is None
