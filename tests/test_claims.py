"""The default audit, with its adaptive forgers, and then `forge` and `verify` on its folder."""

import csv
import shutil

import numpy as np
import pytest
from conftest import auc_of, finish, start
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.stats import binom
from sklearn.datasets import load_digits

import amm_jax
from amm_jax.config.schema import DEFAULT_FORGERS

DIGITS = load_digits()
PIXELS = np.rint(DIGITS.images * 255 / 16).astype(np.uint8)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("digits")
    return out, amm_jax.run_audit(out=out, progress=False)


def claims(run, role, root, classes=range(10)):
    with (run[0] / "split.csv").open() as file:
        rows = [int(row["id"]) for row in csv.DictReader(file) if row["role"] == role]
    for row in (row for row in rows if DIGITS.target[row] in classes):
        (root / str(DIGITS.target[row])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[row]).save(root / str(DIGITS.target[row]) / f"{row}.png")
    return root


def test_the_default_audit_reports_the_worst_case(run):
    results = run[1]
    rivals = ("clean", *DEFAULT_FORGERS)
    assert {row["against"] for row in results["metrics"]} == {"mix:mfa", "best_of_all", *rivals}
    assert auc_of(results, results["best_attack"]) >= 0.58
    assert auc_of(results, "loss", "mfa") <= auc_of(results, "loss") - 0.1
    assert auc_of(results, "loss", "mfa_fast") <= auc_of(results, "loss", "mfa") + 0.01
    for row in results["worst_case"]:
        assert row["auc"] == auc_of(results, row["score"], "best_of_all")
        assert row["auc"] < min(auc_of(results, row["score"], name) for name in rivals)
    assert (
        auc_of(results, "rmia", "best_of_all")
        < 0.5
        < 0.53
        < auc_of(results, "robust", "best_of_all")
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
        ("rmia_online", "ratio_online"),
        ("lira_online", "lira_online"),
        ("combined", "combined"),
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
    assert found["collection"]["p_value"] > 0.01
    if method is None:
        assert found["collection"]["verdict"] == "no evidence"
    if method == "mfa":
        assert found["collection"]["verdict"] == "looks forged"
        assert found["counts"]["looks forged"] > 5 * 0.05 * 400


def verify(run, tmp_path, images, labels, fpr=0.05):
    np.savez(tmp_path / "claims.npz", images=images, labels=labels)
    return amm_jax.verify_claims(
        run[0], tmp_path / "claims.npz", tmp_path / "out", fpr, progress=False
    )


def rows_of(run, role, scored=None):
    with (run[0] / "split.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["role"] == role]
    return np.array([int(row["id"]) for row in rows if scored in (None, row["scored"])])


def test_members_that_took_no_part_in_the_audit_pass_at_the_stated_rate(run, tmp_path):
    out = shutil.copytree(run[0], tmp_path / "run")
    config = amm_jax.load_config(
        "demo", {"data.evaluate": 200, "forge.methods": ["mfa"], "attacks.names": ["rmia"]}
    )
    amm_jax.run_audit(config, out, progress=False)
    rows = rows_of([out], "member", scored="0")
    found = verify([out], tmp_path, PIXELS[rows], DIGITS.target[rows], 0.2)
    passed = found["counts"]["evidence of membership"] / len(rows)
    assert len(rows) == 200 and passed > 0.05
    assert passed == pytest.approx(found["tpr"], abs=3 * (2 * passed * (1 - passed) / 200) ** 0.5)


@pytest.mark.parametrize(
    "alter",
    [
        lambda x, rng: x[:, ::-1],
        lambda x, rng: x[:, :, ::-1],
        lambda x, rng: x.swapaxes(1, 2),
        lambda x, rng: x * (rng.random(x.shape) < 0.7),
        lambda x, rng: np.roll(x, 1, 1),
        lambda x, rng: rng.integers(0, 256, x.shape),
        lambda x, rng: gaussian_filter(rng.normal(0, 400, x.shape), (0, 1, 1)).clip(0, 255),
    ],
)
def test_verify_holds_its_rate_on_altered_and_foreign_images(run, tmp_path, rng, alter):
    images = alter(PIXELS[rows_of(run, "spare")], rng).astype(np.uint8)
    labels = amm_jax.load_run(run[0]).target(images[..., None] / np.float32(255)).argmax(1)
    found = verify(run, tmp_path, images, labels)
    assert found["counts"]["evidence of membership"] <= binom.ppf(0.99, len(images), 0.05)
    assert found["collection"]["p_value_if_honest"] > 0.01


def test_verify_holds_its_rate_past_the_audit_s_budget(run, tmp_path):
    images = claims(run, "population", tmp_path / "honest")
    forged = tmp_path / "forged"
    amm_jax.forge_images(run[0], images, forged, "score_aware", "16/255", progress=False)
    found = amm_jax.verify_claims(run[0], forged, tmp_path / "out", 0.05, progress=False)
    assert found["visible_budget"] == "16/255" and found["collection"]["p_value"] > 0.01
    assert found["counts"]["evidence of membership"] <= binom.ppf(0.995, 400, 0.05)


def test_members_give_the_same_evidence_in_every_form_without_labels(run, tmp_path):
    rows = np.sort(rows_of(run, "member"))
    expected = verify(run, tmp_path, PIXELS[rows], DIGITS.target[rows])
    assert expected["labelled"] and expected["collection"]["p_value_if_honest"] < 0.01

    (tmp_path / "flat").mkdir()
    names = [f"flat/{row:04d}.png" for row in rows]
    for name, row in zip(names, rows, strict=True):
        Image.fromarray(PIXELS[row]).save(tmp_path / name)
    (tmp_path / "paths.csv").write_text("\n".join(["path", *names]))
    (tmp_path / "blank.csv").write_text("\n".join(["path,label", *(f"{n}," for n in names)]))
    np.savez(tmp_path / "bare.npz", images=PIXELS[rows])
    np.save(tmp_path / "bare.npy", PIXELS[rows])
    for form in ("flat", "paths.csv", "blank.csv", "bare.npz", "bare.npy", names[0]):
        found = amm_jax.verify_claims(run[0], tmp_path / form, tmp_path / "o", 0.05, progress=False)
        assert not found["labelled"]
        for own, given in zip(found["claims"], expected["claims"], strict=False):
            assert own["label"] == given["label"]
            assert own["robust"] == pytest.approx(given["robust"], abs=1e-4)
        if form != names[0]:
            for key in ("p_value", "p_value_if_honest"):
                assert found["collection"][key] == pytest.approx(expected["collection"][key], 1e-3)


def test_a_secret_gives_other_shadows_and_keeps_them_from_the_forger(run, tmp_path):
    out = shutil.copytree(run[0], tmp_path / "run")
    settings = {
        "defence.secret": "s",
        "forge.methods": ["mfa", "score_aware"],
        "attacks.names": ["rmia"],
    }
    results = amm_jax.run_audit(amm_jax.load_config("demo", settings), out, progress=False)
    assert len(list(out.glob("checkpoints/shadow-000-*"))) == 2
    assert len(list(out.glob("checkpoints/target-*"))) == 1
    gains = [auc_of(r, "rmia") - auc_of(r, "rmia", "score_aware") for r in (results, run[1])]
    assert 0 < gains[0] < gains[1]
    assert auc_of(results, "robust", "best_of_all") > auc_of(run[1], "robust", "best_of_all")


def test_copies_of_a_claim_are_one_discovery_at_most(run, tmp_path, rng):
    rows = rows_of(run, "member")
    first = verify(run, tmp_path, PIXELS[rows], DIGITS.target[rows], 0.2)["claims"]
    best = min(range(len(rows)), key=lambda i: first[i]["p_value"])
    p = first[best]["p_value"]
    copies = np.repeat(PIXELS[rows[best]][None], 100, 0)
    found = verify(run, tmp_path, copies, np.full(100, DIGITS.target[rows[best]]), 0.2)
    assert p <= 0.05 and (found["distinct_images"], found["discoveries"]) == (1, 1)
    assert found["claims"][0]["q_value"] == pytest.approx(p)

    retouched = (copies + rng.integers(-2, 3, copies.shape)).clip(0, 255).astype(np.uint8)
    found = verify(run, tmp_path, retouched, np.full(100, DIGITS.target[rows[best]]), 0.2)
    assert found["distinct_images"] == 1 and found["discoveries"] <= 1


def test_q_values_are_benjamini_and_hochberg_s_over_all_the_claims(run, tmp_path):
    rows = rows_of(run, "member")
    found = verify(run, tmp_path, PIXELS[rows], DIGITS.target[rows], 0.2)
    p, q = (np.array([claim[key] for claim in found["claims"]]) for key in ("p_value", "q_value"))
    scaled = p * len(p) / np.array([(p <= value).sum() for value in p])
    np.testing.assert_allclose(q, [min(1, scaled[p >= value].min()) for value in p])
    assert q.min() < 1
    doubted = [c["verdict"] in ("looks forged", "unlike the audited data") for c in found["claims"]]
    assert any(doubted) and (p[doubted] == 1).all()


def test_the_commands_on_a_folder_with_only_some_classes(run, tmp_path):
    images = claims(run, "population", tmp_path / "honest", classes=(3, 7))
    finish(start("forge", run[0], images, "--out", tmp_path / "forged", "--epsilon", "4/255"))
    for path in images.glob("*/*.png"):
        forged = np.asarray(Image.open(tmp_path / "forged" / path.relative_to(images)), int)
        assert np.abs(forged - PIXELS[int(path.stem)]).max() == 4
    finish(start("verify", run[0], tmp_path / "forged/labels.csv", "--out", tmp_path / "out"))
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


def test_eot_matched_is_the_same_forger_in_the_audit_and_on_arrays(run, tmp_path):
    members, others = rows_of(run, "member"), rows_of(run, "spare")
    np.savez(tmp_path / "claims.npz", images=PIXELS[others], labels=DIGITS.target[others])
    files = amm_jax.forge_images(
        run[0], tmp_path / "claims.npz", tmp_path / "f", "eot_matched", progress=False
    )
    from_audit = np.stack([np.asarray(Image.open(file)) for file in files])
    from_arrays = (
        255
        * amm_jax.forge(
            amm_jax.load_run(run[0]).target,
            PIXELS[others, ..., None],
            DIGITS.target[others],
            6 / 255,
            method="eot_matched",
            members=(PIXELS[members, ..., None], DIGITS.target[members]),
            flip=False,
            shift=1,
        ).images[..., 0]
    )
    sizes = [
        np.abs(forged - PIXELS[others].astype(float)).mean() for forged in (from_audit, from_arrays)
    ]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.2)
