"""The default audit, with its adaptive forgers, and then `forge` and `verify` on its folder."""

import csv

import numpy as np
import pytest
from conftest import auc_of, finish, start
from PIL import Image
from scipy.stats import binom
from sklearn.datasets import load_digits

import amm_jax
from amm_jax.config.schema import DEFAULT_FORGERS

DIGITS = load_digits()
PIXELS = np.rint(DIGITS.images * 255 / 16).astype(np.uint8)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("digits")
    return out, amm_jax.run_audit("digits", out, progress=False)


def claims(run, role, root, classes=range(10)):
    with (run[0] / "split.csv").open() as file:
        rows = [int(row["id"]) for row in csv.DictReader(file) if row["role"] == role]
    for row in (row for row in rows if DIGITS.target[row] in classes):
        (root / str(DIGITS.target[row])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[row]).save(root / str(DIGITS.target[row]) / f"{row}.png")
    return root


def test_the_default_audit_reports_the_worst_case(run):
    results = run[1]
    assert {row["against"] for row in results["metrics"]} == {"clean", "mix:mfa", *DEFAULT_FORGERS}
    assert auc_of(results, results["best_attack"]) >= 0.58
    assert auc_of(results, "loss", "mfa") <= auc_of(results, "loss") - 0.15
    assert auc_of(results, "loss", "mfa_fast") <= auc_of(results, "loss", "mfa") + 0.01
    for row in results["worst_case"]:
        assert row["auc"] == min(
            auc_of(results, row["score"], name) for name in ("clean", *DEFAULT_FORGERS)
        )
    assert auc_of(results, "imprint", "mfa") > auc_of(results, "mfd", "mfa")


def test_each_aimed_forger_beats_the_plain_one_on_its_score(run):
    aimed = {(row["score"], row["against"]): row["auc"] for row in run[1]["variants"]}
    for score, aim in (
        ("rmia", "ratio"),
        ("lira_offline", "gap"),
        ("ar_rmia", "ar_ratio"),
        ("ar_loss", "ar_loss"),
        ("robust", "robust"),
    ):
        assert aimed[score, f"score_aware@{aim}"] < min(
            auc_of(run[1], score, "mfa"), auc_of(run[1], score)
        )


@pytest.mark.parametrize("method", [None, *DEFAULT_FORGERS])
def test_verify_holds_its_rate_on_new_non_members_through_png_files(run, tmp_path, method):
    images = claims(run, "population", tmp_path / "honest")
    if method:
        amm_jax.forge_images(run[0], images, tmp_path / "forged", method, progress=False)
        images = tmp_path / "forged"
    found = amm_jax.verify_claims(run[0], images, tmp_path / "verdicts", 0.05, progress=False)
    assert len(found["claims"]) == 400
    assert found["counts"]["evidence of membership"] <= binom.ppf(0.995, 400, 0.05)
    if method == "mfa":
        assert found["counts"]["looks forged"] > 5 * 0.05 * 400


def test_members_pass_at_the_stated_rate(run, tmp_path):
    found = amm_jax.verify_claims(
        run[0], claims(run, "member", tmp_path / "in"), tmp_path / "out", 0.2, progress=False
    )
    assert found["counts"]["evidence of membership"] / 400 == pytest.approx(found["tpr"], abs=0.01)
    assert found["tpr"] > 0.1


def test_the_commands_on_a_folder_with_only_some_classes(run, tmp_path):
    images = claims(run, "population", tmp_path / "honest", classes=(3, 7))
    finish(start("forge", run[0], images, "--out", tmp_path / "forged", "--epsilon", "4/255"))
    for path in images.glob("*/*.png"):
        forged = np.asarray(Image.open(tmp_path / "forged" / path.relative_to(images)), int)
        assert np.abs(forged - PIXELS[int(path.stem)]).max() == 4
    assert "q_value" in finish(
        start("verify", run[0], tmp_path / "forged/labels.csv", "--out", tmp_path / "out")
    )
    with (tmp_path / "out/verdicts.csv").open() as file:
        assert {row["label"] for row in csv.DictReader(file)} == {"3", "7"}


def test_what_cannot_be_promised_is_refused(run, small_run, tmp_path):
    images = claims(run, "population", tmp_path / "honest", classes=(3,))
    with pytest.raises(amm_jax.InputError, match="cannot vouch"):
        amm_jax.verify_claims(run[0], images, tmp_path / "out", 1e-4)
    with pytest.raises(amm_jax.InputError, match="needs the robust score"):
        amm_jax.verify_claims(small_run[0], images, tmp_path / "out")
    with pytest.raises(amm_jax.InputError, match="no run folder"):
        amm_jax.verify_claims(images, images, tmp_path / "out")
    with pytest.raises(amm_jax.InputError, match="not empty"):
        amm_jax.forge_images(run[0], images, images)
