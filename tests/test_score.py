import csv

import numpy as np
import pytest
from conftest import auc_of
from test_attacks import ATTACKS, simulate

import amm_jax


@pytest.fixture
def arrays(rng):
    signals, is_member = simulate(rng, records=400, population=100)
    return signals._asdict() | {"is_member": is_member, "labels": np.arange(400) // 100}


def score(tmp_path, arrays, **options):
    np.savez(tmp_path / "signals.npz", **{name: v for name, v in arrays.items() if v is not None})
    return amm_jax.score_signals(tmp_path / "signals.npz", tmp_path / "out", **options)


def test_every_attack_runs_and_the_scores_do_not_see_the_answers(tmp_path, arrays):
    def scores():
        with (tmp_path / "out/records.csv").open() as file:
            return [[row[name] for name in ATTACKS] for row in csv.DictReader(file)]

    results = score(tmp_path, arrays)
    assert all(auc_of(results, name) > 0.7 for name in ATTACKS) and len(results["by_class"]) == 4
    informed = scores()
    assert score(tmp_path, arrays | {"is_member": None})["metrics"] == []
    assert scores() == informed


def test_names_stay_text(tmp_path, arrays):
    arrays["target"][[0, 2]] = 50
    arrays["shadows"][:, [0, 2]] = np.where(arrays["in_mask"][:, [0, 2]], 50, -5)
    score(
        tmp_path,
        arrays
        | {
            "ids": np.array(["=1+1.png", "1", "<b>.png", *map(str, range(3, 400))]),
            "labels": np.array(["$<i>", "@x"] * 200),
        },
        show_ids=True,
    )
    assert "\n'=1+1.png,$<i>," in (tmp_path / "out/records.csv").read_text()
    report = (tmp_path / "out/report.html").read_text()
    assert "&lt;b&gt;.png" in report and "<b>.png" not in report and "<i>" not in report


def test_without_in_shadows_or_a_population_the_offline_attacks_run(tmp_path, arrays):
    out = arrays["shadows"].T[~arrays["in_mask"].T].reshape(400, 4).T
    results = score(
        tmp_path,
        arrays
        | {
            "shadows": out,
            "in_mask": np.zeros((4, 400), int),
            "population_target": None,
            "population_shadows": None,
        },
    )
    assert results["attacks"] == ["loss", "attack_r", "lira_offline", "rmia", "combined"]
    assert auc_of(results, "rmia") > 0.75 and "no IN shadow" in results["left_out"][0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"shadows": a["shadows"].T, "in_mask": a["in_mask"].T}, "transposed"),
        (lambda a: {"in_mask": a["in_mask"].T}, "transposed"),
        (lambda a: {"population_shadows": a["population_shadows"].T}, "transposed"),
        (lambda a: {"in_mask": a["in_mask"] | (np.arange(400) == 7)}, "record 7 has no OUT shadow"),
        (
            lambda a: {"target": np.where(np.arange(400) == 3, np.nan, a["target"])},
            r"target\[3\] is nan",
        ),
        (
            lambda a: {"target": a["target"] * 0 + 0.5, "shadows": a["shadows"] * 0 + 0.9},
            "probabilities",
        ),
        (lambda a: {"is_member": a["in_mask"][2]}, "shadow 2 is the target"),
        (lambda a: {"is_member": a["labels"]}, "true and false"),
        (lambda a: {"in_mask": None}, "lacks in_mask"),
    ],
)
def test_broken_signals(tmp_path, arrays, change, message):
    with pytest.raises(amm_jax.InputError, match=message):
        score(tmp_path, arrays | change(arrays))


def test_a_folder_of_the_lira_release(tmp_path, rng):
    signals, _ = simulate(rng, records=400, views=(2,))
    for k, (keep, margins) in enumerate(zip(signals.in_mask, signals.shadows, strict=True)):
        (tmp_path / f"exp/experiment-{k}_8/scores").mkdir(parents=True)
        np.save(tmp_path / f"exp/experiment-{k}_8/keep.npy", keep)
        np.save(tmp_path / f"exp/experiment-{k}_8/scores/0000000020.npy", 0 * margins)
        np.save(tmp_path / f"exp/experiment-{k}_8/scores/0000000100.npy", margins.astype(float))
    results = amm_jax.score_signals(tmp_path / "exp", tmp_path / "out", target="experiment-3_8")
    assert results["metrics"][0]["positives"] == signals.in_mask[3].sum()
    assert results["setting"]["shadows"] == 6 and auc_of(results, "lira_online") > 0.9


@pytest.mark.parametrize("name", ["rmia", "rmia_online"])
def test_records_that_beat_the_whole_population_keep_their_order(tmp_path, rng, name):
    signals, is_member = simulate(rng, records=2000, population=10, leak=3.0)
    signals = signals._replace(population_target=signals.population_target - 2)
    shares = np.asarray(getattr(amm_jax.attacks, name)(signals))
    assert (shares[~is_member] == 1).mean() > 0.01
    score(tmp_path, signals._asdict() | {"is_member": is_member})
    run = amm_jax.load_run(tmp_path / "out")
    assert run.results.row(name).tpr_at_fpr["0.01"] > 0.3
    if name == "rmia_online":
        np.testing.assert_allclose(run.scores[name], shares, atol=1e-6)
