"""The leakage verdict is right both ways, and `combined` is fitted on other records alone."""

import shutil

import numpy as np
import pytest
from conftest import finish, start
from test_attacks import simulate

from amm_jax import metrics
from amm_jax.report.findings import Records
from amm_jax.results import Leakage
from amm_jax.scores import attacks
from amm_jax.scores.combined import combined
from amm_jax.stages import calibrate, evaluate, signal_examples, verdict

QUERIES = attacks.queries(1, False, 0)
PUBLISHED = attacks.published(QUERIES, a=0.3)
SCORES = [*PUBLISHED, combined(QUERIES, PUBLISHED)]


def scored(signals, is_member):
    examples = signal_examples.examples_of(signals, None, None)
    for score in SCORES:
        examples = calibrate.fit(score, examples)
    rows = np.arange(len(is_member))
    values = evaluate.apply(SCORES, examples, examples.records, is_member, rows)
    return Records(rows, None, is_member, values)


def judged(records, **doubts):
    titles = {score.name: score.title for score in SCORES}
    return verdict.judge(records, titles, "combined", verdict.Doubts(**doubts))


def test_of_1000_audits_with_no_leak_few_show_one_and_the_interval_covers(rng):
    found = []
    for i in range(1000):
        signals, is_member = simulate(rng, records=200, leak=i % 2)
        found.append(judged(scored(signals, rng.permutation(is_member))))
    assert sum(leakage.shown is True for leakage in found) <= 40
    assert sum(leakage.shown is None for leakage in found) <= 15
    assert 930 <= sum(leakage.auc_ci[0] < 0.5 < leakage.auc_ci[1] for leakage in found) <= 980


def test_a_leak_of_2_percent_of_the_records_is_shown(rng):
    for _ in range(10):
        signals, is_member = simulate(rng, records=1000, leak=0.0)
        signals.target[np.flatnonzero(is_member)[:20]] += 10
        leakage = judged(scored(signals, is_member))
        assert leakage.shown and leakage.auc < 0.58 and "at least" in leakage.verdict


def test_what_voids_the_attacks_gives_no_verdict(rng):
    signals, is_member = simulate(rng, records=400, leak=1.0)
    leaking = scored(signals, is_member)
    assert judged(leaking, understated="the shadows are unlike the target").shown is True
    assert judged(scored(signals, ~is_member)).shown is None
    assert (
        judged(leaking, blind=metrics.summarise(rng.normal(1, 1, 200), rng.normal(0, 1, 200))).shown
        is None
    )
    tight = scored(*simulate(rng, records=400, leak=0.0))
    assert judged(tight).shown is False
    assert judged(tight, understated="the shadows are unlike the target").shown is None


@pytest.mark.parametrize("record", [0, 1, 77])
def test_a_record_s_scores_do_not_change_with_its_own_membership(rng, record):
    signals, is_member = simulate(rng, records=200, views=(3,), leak=1.0)
    flipped = is_member ^ (np.arange(200) == record)
    before, after = (scored(signals, truth).scores for truth in (is_member, flipped))
    assert all(before[name][record] == after[name][record] for name in before)
    assert (before["combined"] != after["combined"]).any()


@pytest.mark.parametrize("trained_views", [1, 4])
@pytest.mark.parametrize("scale", [0.3, 1, 6])
def test_combined_keeps_up_with_the_best_attack(rng, trained_views, scale):
    signals, is_member = simulate(rng, records=2000, population=200, views=(4,), leak=0.8)
    for margins, seen in ((signals.target, is_member), (signals.shadows, signals.in_mask)):
        margins[..., trained_views:] -= 0.8 * seen[..., None]
    signals = signals._replace(
        **{k: v * scale for k, v in signals._asdict().items() if k != "in_mask"}
    )
    aucs = {
        name: metrics.auc(values[is_member], values[~is_member])
        for name, values in scored(signals, is_member).scores.items()
    }
    assert aucs["combined"] > max(aucs.values()) - 0.01


def test_combined_does_not_learn_sides_that_differ_only_in_difficulty(rng):
    signals, is_member = simulate(rng, records=4000, population=200, leak=0.0)
    for margins in (signals.target, signals.shadows):
        margins -= 3 * is_member  # a score that read the shadows alone would have 0.85
    values = scored(signals, is_member).scores["combined"]
    assert metrics.auc(values[is_member], values[~is_member]) < 0.52


@pytest.mark.parametrize(
    ("shown", "found", "passed"),
    [
        (True, 0.05, True),
        (True, 0.051, False),
        (False, 0.01, True),
        (None, 0.0, False),
        (False, None, False),
    ],
)
def test_the_gate_passes_only_a_measured_rate_within_its_limit(shown, found, passed):
    leakage = Leakage(score="s", shown=shown, verdict="", reason="", tpr_at_fpr={"0.01": found})
    assert verdict.gate(leakage, 0.05).passed is passed


def test_a_failed_gate_exits_with_3_after_the_report(small_run, small_file, tmp_path):
    out = shutil.copytree(small_run[0], tmp_path / "run")
    (out / "report.html").unlink()
    command = ("audit", small_file, "--out", out, "--set", "report.fail_above=0")
    assert "GATE FAILED" in finish(start(*command), code=3)
    assert "over the limit" in (out / "report.html").read_text()
