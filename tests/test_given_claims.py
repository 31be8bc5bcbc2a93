"""`robust`, `forge` and `verify` with a given target and a user's architecture."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import auc_of
from PIL import Image
from sklearn.datasets import load_digits

import amm_jax

DIGITS = load_digits()
PIXELS = np.rint(DIGITS.images[..., None] * 255 / 16).astype(np.uint8)
ROWS = np.random.default_rng(0).permutation(len(PIXELS))
CLASSES = np.array(["+", "猫", ":smile:", *"defghij"])


def architecture(activation=jnp.tanh):
    def init(key, images):
        return [0.1 * jax.random.normal(key, shape) for shape in ((64, 32), (32, 10))]

    return amm_jax.PureFunctions(init, lambda p, x: activation(x.reshape(len(x), -1) @ p[0]) @ p[1])


OWN = architecture()


def audit(folder, is_member, target=None, **changes):
    rows = ROWS[:450]
    ids = [f"secret-{row}" for row in rows]
    labels = CLASSES[DIGITS.target[rows]]
    np.savez(folder / "d.npz", images=PIXELS[rows], labels=labels, ids=ids, is_member=is_member)
    config = {
        "data.source": folder / "d.npz",
        "train": {"epochs": 60, "batch_size": 50, "learning_rate": 0.3, "flip": False, "shift": 0},
        "shadows.count": 4,
        "references.steps": 0,
        "forge": {"methods": ["mfa"], "steps": 16, "epsilon": "16/255"},
    }
    options = {"target": target, "architecture": OWN, "progress": False}
    return amm_jax.run_audit(config | changes, folder / "run", **options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, is_member = tmp_path_factory.mktemp("given"), np.arange(450) < 200
    audit(folder, is_member, **{"shadows.count": 0, "forge": {"methods": []}})
    target = amm_jax.load_run(folder / "run", architecture=OWN).target
    results = audit(folder, is_member, target)
    new = ROWS[450:750]
    np.savez(folder / "new.npz", images=PIXELS[new], labels=CLASSES[DIGITS.target[new]])
    return folder, results, {"target": target, "architecture": OWN, "progress": False}


def test_forgeries_gain_and_are_caught(run, tmp_path):
    folder, results, own = run
    assert auc_of(results, "robust", "mfa") > auc_of(results, "loss", "mfa") + 0.2
    files = amm_jax.forge_images(folder / "run", folder / "new.npz", tmp_path / "forged", **own)
    assert np.abs(np.asarray(Image.open(files[0]), int) - PIXELS[ROWS[450], ..., 0]).max() == 16
    honest, forged = (
        amm_jax.verify_claims(folder / "run", claims, tmp_path / "out", 0.05, **own)
        for claims in (folder / "new.npz", tmp_path / "forged/labels.csv")
    )
    assert {claim["label"] for claim in forged["claims"]} == set(CLASSES)
    assert forged["counts"]["looks forged"] > 100 > 40 > honest["counts"]["looks forged"]
    assert max(found["counts"]["evidence of membership"] for found in (honest, forged)) <= 25


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": architecture(jax.nn.relu)}, "architecture .* is not the one"),
        ({"target": lambda images: images.reshape(len(images), -1)[:, :10]}, "target is not the"),
    ],
)
def test_another_model_is_refused(run, tmp_path, change, message):
    with pytest.raises(amm_jax.InputError, match=message):
        amm_jax.verify_claims(run[0] / "run", run[0] / "new.npz", tmp_path, 0.05, **run[2] | change)


def test_the_report_names_no_record_and_every_class(run):
    report = (run[0] / "run/report.html").read_text()
    assert "secret-" not in report and "猫" in report
    labels = amm_jax.load_run(run[0] / "run").figure("classes").axes[0].get_yticklabels()
    assert sum(label.get_text().startswith("no. ") for label in labels) == 1


def test_no_score_changes_when_two_records_trade_their_membership(run, tmp_path):
    shutil.copytree(run[0] / "run", tmp_path / "run")
    before = amm_jax.load_run(run[0] / "run").records
    traded = [before.ids[before.is_member][0], before.ids[~before.is_member][0]]
    is_member = (np.arange(450) < 200) ^ np.isin([f"secret-{row}" for row in ROWS[:450]], traded)
    audit(tmp_path, is_member, run[2]["target"], **{"report.ids": True})
    after = amm_jax.load_run(tmp_path / "run").records
    assert "secret-" in (tmp_path / "run/report.html").read_text()
    assert len(before.scores) > 18
    for name in before.scores.keys() - {"combined"}:  # which learns from the other one's
        one, other = (r.scores[name][np.argsort(r.ids)] for r in (before, after))
        np.testing.assert_array_equal(one, other, name)
