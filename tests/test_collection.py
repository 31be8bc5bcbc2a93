"""The verdict on a collection, on made-up margins whose truth is known."""

import numpy as np
import pytest
from scipy.stats import binom

from amm_jax.stages import collection
from amm_jax.stages.screen import Evidence, Screen
from amm_jax.stages.stored import Stored

_WORLD = np.random.default_rng(1)
OF_CLASS, OF_STYLE = _WORLD.normal(0, 0.4, 10), _WORLD.normal(0, 0.4, 50)


def draw(rng, count, trained=False, lift=0.0, label=None, style=None):
    """The target has a leaning for each class and style that the shadows lack."""
    labels = rng.integers(0, 10, count) if label is None else np.full(count, label)
    styles = rng.integers(0, 50, count) if style is None else np.full(count, style)
    reference = rng.normal(5, 4, count)
    target = reference + OF_CLASS[labels] + OF_STYLE[styles] + rng.normal(lift, 1.2, count)
    target += trained * np.logaddexp(0, 4 - reference)
    imprint, purity = rng.normal(size=(2, count))
    unlike = rng.random(count) < 0.05
    return Evidence(target, imprint, target, target, reference, purity, unlike, labels, styles)


def judged(rng, found, group=None):
    """Against new calibration records each time, so that their own error counts."""
    members, honest = draw(rng, 1000, trained=True), draw(rng, 1000)
    screen = Screen(None, members, honest, {}, {"4/255": draw(rng, 500, lift=0.5)})
    scores = {"members": {"imprint": members.imprint}, "clean 0.0": {"imprint": honest.imprint}}
    stored = Stored(None, None, scores=scores)
    group = np.arange(len(found.robust)) if group is None else group
    return collection.judge(stored, screen, found, group, 0.01)


def copies(rng):
    group = np.repeat(np.arange(10), 50)
    return draw(rng, 10).take(group), group


FALSE = {
    "large": lambda rng: (draw(rng, 5000), None),
    "small": lambda rng: (draw(rng, 5), None),
    "one class": lambda rng: (draw(rng, 500, label=OF_CLASS.argmax()), None),
    "one style": lambda rng: (draw(rng, 500, style=OF_STYLE.argmax()), None),
    "copies": copies,
}


@pytest.mark.parametrize("kind", FALSE)
def test_honest_non_members_stay_within_the_rate_and_are_seldom_called_forged(rng, kind):
    verdicts = [judged(rng, *FALSE[kind](rng)) for _ in range(100)]
    most = binom.ppf(0.99, 100, 0.01)
    assert sum(one.p_value_if_honest <= 0.01 for one in verdicts) <= most
    assert sum(one.verdict == "looks forged" for one in verdicts) <= most


def test_forgeries_pass_only_as_honest_claims(rng):
    verdicts = [judged(rng, draw(rng, 800, lift=0.5)) for _ in range(100)]
    assert sum(one.p_value <= 0.01 for one in verdicts) <= binom.ppf(0.99, 100, 0.01)
    assert sum(one.verdict == collection.IF_HONEST for one in verdicts) > 50


def test_members_give_evidence_together_also_of_one_class(rng):
    for label in (None, 3):
        verdicts = [judged(rng, draw(rng, 300, trained=True, label=label)) for _ in range(20)]
        assert sum(one.verdict == "evidence of membership" for one in verdicts) >= 18


def test_the_best_of_many_non_members_look_picked(rng):
    many = draw(rng, 9000)
    verdict = judged(rng, many.take(np.argsort(many.reference - many.target)[:100]))
    assert (verdict.verdict, verdict.p_value) == ("looks picked", 1)


def test_noisy_and_foreign_collections_are_named(rng):
    found = draw(rng, 200, trained=True)
    noisy = found._replace(purity=found.purity - 5 * (np.arange(200) < 40))
    assert judged(rng, noisy).verdict == "looks forged"
    foreign = judged(rng, found._replace(unlike=np.arange(200) < 150))
    assert foreign == (1, 1, "unlike the audited data")
