"""A model alone, with no recipe and no shadows."""

import jax
import numpy as np
import pytest
from conftest import auc_of
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import amm_jax

DIGITS = load_digits()
PIXELS = np.rint(DIGITS.images[..., None] * 255 / 16).astype(np.uint8)
ORDER = np.random.default_rng(0).permutation(len(PIXELS))
# A fifth of the labels are wrong, so that there is something to memorise.
LABELS = np.where(ORDER % 5 == 0, ORDER // 5 % 10, DIGITS.target)
MEMBERS, NON_MEMBERS, OTHERS = np.split(np.random.default_rng(1).permutation(1300), [400, 900])


def audit(folder, target, members=MEMBERS, progress=False, **changes):
    rows = np.r_[members, NON_MEMBERS]
    np.savez(
        folder / "d.npz", images=PIXELS[rows], labels=LABELS[rows], is_member=np.arange(900) < 400
    )
    config = {"data.source": folder / "d.npz", "forge.methods": []} | changes
    return amm_jax.run_audit(config, folder / "run", target=target, progress=progress)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    recipe = {"epochs": 60, "batch_size": 50, "learning_rate": 0.05, "flip": False, "shift": 0}
    audit(
        folder,
        None,
        train=recipe,
        model={"name": "mlp"},
        shadows={"count": 0},
        references={"steps": 0},
    )
    return amm_jax.load_run(folder / "run").target


def test_references_from_the_target_find_far_more_than_its_loss(target, tmp_path, capsys):
    results = audit(tmp_path, target, progress=True)
    setting = results["setting"]
    assert setting["references"] == {"reheated": 2, "refitted": 8}
    assert auc_of(results, "combined") > auc_of(results, "loss") + 0.05
    loss = amm_jax.load_run(tmp_path / "run").results.row("loss").tpr_at_fpr["0.01"]
    assert results["leakage"]["tpr_at_fpr"]["0.01"] > max(0.1, 2 * loss)
    said = capsys.readouterr().err
    cost = f"2 reheated model(s) of {setting['reference_steps'] // 2} steps"
    assert said.index(cost) < said.index("Training 2 of 2 references")


def test_one_key_bounds_their_training(target, tmp_path):
    assert audit(tmp_path, target, references={"steps": 41})["setting"]["reference_steps"] == 40
    assert audit(tmp_path, target, references={"steps": 0})["setting"]["references"] == {}


def test_a_black_box_is_compared_with_new_models(target, tmp_path):
    weights = jax.device_get(target.variables["params"])

    def service(images):
        x = (np.asarray(images).reshape(len(images), -1) - 0.5) / 0.25
        for name in ("Dense_0", "Dense_1"):
            x = np.maximum(x @ weights[name]["kernel"] + weights[name]["bias"], 0)
        return x @ weights["fc"]["kernel"] + weights["fc"]["bias"]

    results = audit(tmp_path, service)
    assert results["setting"]["references"] == {"student": 2}
    assert auc_of(results, "combined") > auc_of(results, "loss") + 0.03


def test_a_target_that_has_seen_neither_side_shows_no_leak(target, tmp_path):
    leakage = audit(tmp_path, target, members=OTHERS)["leakage"]
    assert leakage["shown"] is False and leakage["auc_ci"][0] < 0.5 < leakage["auc_ci"][1]


def test_label_only_sees_nothing_but_labels(tmp_path):
    fit = LogisticRegression(C=100, max_iter=300).fit(
        PIXELS[MEMBERS].reshape(400, -1) / 255, LABELS[MEMBERS]
    )

    def scores(stretch):
        def predict(images):
            return stretch(
                images.reshape(len(images), -1) @ np.float32(fit.coef_.T) + fit.intercept_
            )

        audit(tmp_path, predict, references={"steps": 0})
        return amm_jax.load_run(tmp_path / "run").scores

    plain, stretched = scores(lambda z: z), scores(lambda z: z**3)
    np.testing.assert_array_equal(plain["label_only"], stretched["label_only"])
    assert len(set(plain["label_only"])) > 3 and (plain["loss"] != stretched["loss"]).all()
