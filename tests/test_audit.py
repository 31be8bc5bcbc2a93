"""The main job, and what running it again may reuse."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import auc_of, finish, small, start
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

import amm_jax
from amm_jax.runtime import devices


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def checkpoints(out):
    return {path.relative_to(out) for path in out.glob("checkpoints/*/*")}


@pytest.fixture
def rerun(small_run, tmp_path):
    """Audits again in a copy of the finished run, and says which models that trained."""
    out = shutil.copytree(small_run[0], tmp_path / "run")

    def run(**overrides):
        before = checkpoints(out)
        results = amm_jax.run_audit(small(**overrides), out, progress=False)
        return results, sorted(
            path.parent.name.rsplit("-", 1)[0] for path in checkpoints(out) - before
        )

    run.out = out
    return run


def test_the_folder_holds_what_it_promises(small_run):
    out, results = small_run
    assert json.loads((out / "results.json").read_text(), parse_constant=pytest.fail) == results
    assert results["format"] == 1 and len(checkpoints(out)) == 5
    assert amm_jax.load_config(out / "config.resolved.toml") == small()
    assert {row["against"] for row in results["metrics"]} == {"clean", "mfa", "mix:mfa"}
    assert auc_of(results, "rmia", "mix:mfa") == pytest.approx(
        (auc_of(results, "rmia") + auc_of(results, "rmia", "mfa")) / 2
    )
    report = (out / "report.html").read_text()
    assert report.count("data:image/png") == len(list(out.glob("figures/*.png"))) == 7
    assert (
        "http" not in report.replace("http-equiv", "").split("<body>")[0] and str(out) not in report
    )


def test_records_keep_their_ids_and_give_the_reported_numbers(small_run):
    out, results = small_run
    records, digits = table(out / "records.csv"), load_digits()
    ids, is_member = (np.array([int(row[key]) for row in records]) for key in ("id", "is_member"))
    assert [int(row["label"]) for row in records] == digits.target[ids].tolist()
    for score in ("loss", "rmia", "ar_lira_online", "mfd"):
        assert roc_auc_score(is_member, [float(row[score]) for row in records]) == pytest.approx(
            auc_of(results, score)
        )

    target = amm_jax.load_model(next(out.glob("checkpoints/target-*")))
    images = np.rint(digits.images[ids, ..., None] * 255 / 16).astype(np.uint8)
    np.testing.assert_allclose(
        amm_jax.margins(target, images, digits.target[ids]),
        [float(row["loss"]) for row in records],
        atol=1e-4,
    )
    assert len(table(out / "split.csv")) == len(digits.target)


def test_the_paper_s_effects(small_run):
    results = small_run[1]
    assert auc_of(results, "rmia") > 0.55
    assert auc_of(results, "loss", "mfa") < auc_of(results, "loss") - 0.15
    assert auc_of(results, "mfd", "mfa") > 0.6
    assert auc_of(results, "ar_loss", "mfa") > auc_of(results, "loss", "mfa") + 0.1


def test_the_same_run_computes_nothing_again(small_run, rerun, computed):
    assert rerun() == (small_run[1], [])
    assert computed == []


def test_a_stage_is_keyed_by_the_code_that_computes_it(small_run, tmp_path):
    out = shutil.copytree(small_run[0], tmp_path / "run")
    package = shutil.copytree(Path(amm_jax.__file__).parent, tmp_path / "edited/amm_jax")
    objectives = package / "forgery/objectives.py"
    objectives.write_text(
        objectives.read_text().replace("return jax.nn.log_sig", "return -jax.nn.log_sig")
    )
    command = ("audit", out / "config.resolved.toml", "--out", out)
    finish(start(*command, PYTHONPATH=str(package.parent), PYTHONSAFEPATH="1"))
    assert checkpoints(out) == checkpoints(small_run[0])
    results = amm_jax.load_run(out).results
    assert (
        results.row("loss", "mfa").auc
        > results.row("loss").auc
        > auc_of(small_run[1], "loss", "mfa")
    )


def test_a_new_epsilon_trains_nothing_and_only_forges(small_run, rerun, computed):
    results, trained = rerun(forge__epsilon="4/255")
    assert trained == [] and sum(name.startswith("forge") for name in computed) == 2
    assert auc_of(results, "loss") == auc_of(small_run[1], "loss")
    assert auc_of(results, "loss", "mfa") > auc_of(small_run[1], "loss", "mfa")


def test_more_shadows_train_only_the_new_ones_and_forge_nothing_again(rerun, computed):
    assert rerun(shadows__count=7)[1] == ["shadow-004", "shadow-005", "shadow-006"]
    assert computed and all(name.startswith("predictions") for name in computed)


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"train__learning_rate": 0.04},
        {"forge__steps": 2},
        {"defence__norm": 2, "attacks__views": 3},
    ],
)
def test_a_stale_result_is_never_reused(small_run, rerun, tmp_path, change):
    results, _ = rerun(**change)
    assert results["metrics"] != small_run[1]["metrics"]
    assert results == amm_jax.run_audit(small(**change), tmp_path / "fresh", progress=False)


def test_one_changed_pixel_retrains_the_models_that_saw_it(rerun, tmp_path):
    digits, source = load_digits(), tmp_path / "digits.npz"
    images = np.rint(digits.images * 255 / 16).astype(np.uint8)
    np.savez(source, images=images, labels=digits.target)
    assert rerun(data__source=source)[1] == []
    assert not (rerun.out / "figures/examples.png").exists()  # these are now the user's own pixels
    images[int(table(rerun.out / "records.csv")[0]["id"]), 0, 0] += 1
    np.savez(source, images=images, labels=digits.target)
    trained = rerun(data__source=source)[1]
    assert len(trained) == 3 and "target" in trained


def test_batch_size_and_streaming_change_nothing(small_run, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "data_allowance", lambda: 0)
    results = amm_jax.run_audit(small(run__batch_size=37), tmp_path, progress=False)
    expected = [row["auc"] for row in small_run[1]["metrics"]]
    np.testing.assert_allclose([row["auc"] for row in results["metrics"]], expected, atol=2e-3)


def test_in_shadows_can_train_on_the_forgeries_as_received(small_run, rerun):
    results, trained = rerun(shadows__retrain_on="mfa", report__geometry=True)
    assert trained == [f"shadow-00{k}" for k in range(4)]
    assert auc_of(results, "lira_online") == auc_of(small_run[1], "lira_online")
    assert auc_of(results, "lira_online", "mfa") != auc_of(small_run[1], "lira_online", "mfa")
    assert (
        results["theorem_1"][0]["share_lowered"] > 0.8 and (rerun.out / "figures/tsne.png").exists()
    )


def test_divergence_is_reported_and_not_scored(tmp_path):
    with pytest.raises(amm_jax.RunError, match=r"diverged.*learning_rate"):
        amm_jax.run_audit(small(train__learning_rate=1e9), tmp_path, progress=False)
    assert not (tmp_path / "results.json").exists()


def test_an_audit_in_the_l2_ball(rerun):
    results, trained = rerun(forge__norm=2, forge__epsilon=1.0)
    assert trained == [] and auc_of(results, "loss", "mfa") < 0.3
    assert "pixel budget of 1 (L2)" in (rerun.out / "report.html").read_text()
    pictures = np.load(rerun.out / "findings.npz")
    changes = (pictures["pictures/forged"] / 255 - pictures["pictures/originals"] / 255).reshape(
        8, -1
    )
    assert (
        0.9
        < np.linalg.norm(changes, axis=1).min()
        <= np.linalg.norm(changes, axis=1).max()
        <= 1 + 1e-5
    )


def test_hiding_alters_the_members_and_lowers_the_auc(small_run, tmp_path):
    out = shutil.copytree(small_run[0], tmp_path / "run")
    own = {"dim": amm_jax.hiding(lambda predict, image, label: -predict(image[None])[0, label])}
    config = small(forge__methods="hide", forge__records=150)
    results = amm_jax.run_audit(config, out, forgers=own, progress=False)
    for forger in ("hide", "dim"):
        row = amm_jax.load_run(out).results.row("loss", forger)
        assert (row.positives, row.negatives) == (150, 200)
        assert row.auc < auc_of(results, "loss") - 0.2
    assert auc_of(results, "rmia", "hide") < 0.5


def test_the_leakage_is_out_before_any_forging_starts(small_run, tmp_path, capsys):
    def broken(predict, image, label):
        raise RuntimeError("the forger broke")

    out = shutil.copytree(small_run[0], tmp_path / "run")
    with pytest.raises(RuntimeError, match="the forger broke"):
        amm_jax.run_audit(small(), out, forgers={"broken": broken})
    said = capsys.readouterr().err
    assert 0 < said.index("How much does the model leak?") < said.index("Forging")
    results = amm_jax.load_run(out).results
    assert not results.finished and results["leakage"] == small_run[1]["leakage"]


def test_signals_npz_gives_score_the_audit_s_attacks(small_run, tmp_path):
    again = amm_jax.score_signals(small_run[0] / "signals.npz", tmp_path)
    for name in ("loss", "attack_r", "lira_online", "lira_offline", "rmia_online"):
        assert auc_of(again, name) == pytest.approx(auc_of(small_run[1], name), abs=1e-4)


def test_load_run_gives_the_models_curves_and_figures(small_run):
    run, digits = amm_jax.load_run(small_run[0]), load_digits()
    assert run.results.as_dict() == small_run[1] and len(run.shadows) == 4
    rows = run.records.ids.astype(int)
    images = np.rint(digits.images[rows, ..., None] * 255 / 16).astype(np.uint8)
    for model, margins in (
        (run.target, run.signals.target),
        (run.shadows[3], run.signals.shadows[3]),
    ):
        np.testing.assert_allclose(
            amm_jax.margins(model, images, digits.target[rows]), margins, atol=1e-4
        )
    for against in ("clean", "mfa"):
        fpr, tpr = run.roc("rmia", against)
        assert np.trapezoid(tpr, fpr) == pytest.approx(auc_of(small_run[1], "rmia", against))
    assert set(run.figures) == {path.stem for path in small_run[0].glob("figures/*.png")}
    assert run.figures["tnr_tpr"]().axes[0].get_title() == "Against mfa, pixel budget 16/255"
    assert run.results.leakage.verdict in run._repr_html_()


def test_the_adaptive_forger_measures_the_norm_that_the_defender_does(rerun):
    def median_gap(norm):
        rerun(
            defence__norm=norm,
            forge__methods="adaptive",
            forge__adaptive_weights=2.0,
            forge__steps=100,
        )
        forged = np.load(rerun.out / "findings.npz")["trials/0/negatives/mfd"]
        run = amm_jax.load_run(rerun.out)
        return np.median(forged) - np.median(run.scores["mfd"][run.is_member])

    assert median_gap(2) == pytest.approx(median_gap(1), abs=0.4)  # the norms' logs differ by 1.8
