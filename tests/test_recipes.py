"""Shadows that follow a real recipe: pretrained weights, frozen layers, the user's own code."""

import sys

import flax.linen as linen
import jax
import numpy as np
import pytest
from conftest import auc_of
from sklearn.datasets import load_digits
from test_pytorch import Own, nn, seeded, torch  # noqa: F401

import amm_jax
from amm_jax import InputError
from amm_jax.models import checkpoint, tensors
from amm_jax.models.architecture import apply_training
from amm_jax.models.fine_tuning import FineTuning, frozen_names
from amm_jax.stages.source_digest import source_digest
from amm_jax.stages.user_code import import_named

SHAPE = (8, 8, 3)
QUIET = {"forge.methods": [], "defence.robust": False, "attacks.names": ["loss", "attack_r"]}


@pytest.fixture
def data(tmp_path):
    digits = load_digits()
    images = np.rint(digits.images[:160, :, :, None].repeat(3, 3) * 255 / 16).astype(np.uint8)
    arrays = {"images": images, "labels": digits.target[:160], "is_member": np.arange(160) < 80}
    np.savez(tmp_path / "data.npz", **arrays)
    return {"data.source": tmp_path / "data.npz", "data.population": 0, **QUIET}


def stored(run, name):
    (path,) = run.glob(f"checkpoints/{name}-*/step-*/{tensors.WEIGHTS}")
    return tensors.read(path)


def test_a_head_on_stored_features_is_the_head_that_the_whole_model_trains(
    tmp_path, data, monkeypatch
):
    pretrained = Own(num_classes=3, dropout=0.0)
    pretrained(torch.rand(9, 3, 8, 8))
    torch.save(pretrained.state_dict(), tmp_path / "pretrained.pt")
    config = data | {
        "shadows.count": 2,
        "train.epochs": 3,
        "train.batch_size": 32,
        "train.shift": 0,
    }
    config |= {"train.init": tmp_path / "pretrained.pt", "train.freeze": "trunk"}

    def net(num_classes):
        return Own(num_classes, dropout=0.0)

    amm_jax.run_audit(config, tmp_path / "quick", architecture=net, progress=False)
    assert list((tmp_path / "quick").rglob("trunk-*.npz"))
    monkeypatch.setattr(FineTuning, "changes_only_head", False)
    amm_jax.train_ensemble(config, tmp_path / "slow", (1, 3), architecture=net, progress=False)
    head = stored(tmp_path / "quick", "shadow-000")
    assert {name: value.shape for name, value in head.items()} == {
        "params/head.weight": (10, 8),
        "params/head.bias": (10,),
    }
    for name, value in stored(tmp_path / "slow", "shadow-000").items():
        np.testing.assert_allclose(head[name], value, atol=1e-5)
    run, arrays = (
        amm_jax.load_run(tmp_path / "quick", architecture=net),
        np.load(data["data.source"]),
    )
    whole = amm_jax.margins(run.shadows[0], arrays["images"], arrays["labels"])
    np.testing.assert_allclose(np.sort(run.signals.shadows[0].ravel()), np.sort(whole), atol=1e-4)

    (path,) = tmp_path.glob("quick/checkpoints/shadow-000-*")
    variables = amm_jax.load_model(path, net).variables
    np.testing.assert_array_equal(variables["params"]["head.bias"], head["params/head.bias"])
    expected = pretrained.block[1].running_mean
    np.testing.assert_array_equal(variables["buffers"]["block.1.running_mean"], expected)

    pretrained.conv.weight.data *= -1
    torch.save(pretrained.state_dict(), tmp_path / "pretrained.pt")
    with pytest.raises(InputError, match="other weights"):
        amm_jax.load_model(path, net)
    with pytest.raises(InputError, match="not the one that this run trained"):
        amm_jax.load_run(tmp_path / "quick", architecture=net).shadows[0]


class TwoNorms(linen.Module):
    num_classes: int = 10

    @linen.compact
    def __call__(self, images, train: bool):
        x = linen.BatchNorm(use_running_average=not train, name="first")(images)
        x = linen.BatchNorm(name="second")(x, not train)
        return linen.Dense(self.num_classes, name="last")(x.reshape(len(x), -1))


def test_frozen_layers_keep_their_weights_and_statistics_and_are_not_stored(tmp_path, data):
    start = amm_jax.init_model(TwoNorms(4), jax.random.key(0), SHAPE)
    checkpoint.save(tmp_path / "start", tensors.flatten(start.variables), {})
    config = data | {"shadows.count": 2, "train.epochs": 2, "train.shift": 0}
    config |= {"train.init": tmp_path / "start", "train.freeze": ["fir*"]}
    amm_jax.train_ensemble(config, tmp_path / "run", architecture=TwoNorms, progress=False)
    trained = stored(tmp_path / "run", "target")
    assert {name.split("/")[1] for name in trained} == {"second", "last"}
    assert trained["params/last/bias"].shape == (10,)
    # The first norm did not centre the batch, so the second has seen the pixels' own mean.
    mean = np.load(data["data.source"])["images"][:80].mean() / 255
    np.testing.assert_allclose(trained["batch_stats/second/mean"], (1 - 0.99**2) * mean, rtol=0.05)


def test_a_built_in_resnet_s_layers_are_frozen_by_pytorch_s_names():
    model = jax.eval_shape(lambda: amm_jax.init_model("resnet18", jax.random.key(0), SHAPE))
    assert frozen_names(model.architecture, SHAPE, ["conv1"]) == {"params/conv1/kernel"}
    assert len(frozen_names(model.architecture, SHAPE, ["bn1"])) == 4
    assert len(frozen_names(model.architecture, SHAPE, ["layer1"])) == 20
    with pytest.raises(InputError, match=r"no layer 'layer5'.*layer4"):
        frozen_names(model.architecture, SHAPE, ["layer5"])
    with pytest.raises(InputError, match="leaves nothing"):
        frozen_names(model.architecture, SHAPE, ["*"])


@pytest.mark.parametrize(
    ("model", "layer"),
    [("cnn", "conv1"), (nn.Sequential(nn.BatchNorm2d(3), nn.BatchNorm2d(3), nn.Flatten()), "0")],
)
def test_only_norms_that_are_not_frozen_follow_the_batch(model, layer, rng):
    model = amm_jax.init_model(model, jax.random.key(0), SHAPE)
    frozen = frozen_names(model.architecture, SHAPE, [layer])
    images, key = rng.random((4, *SHAPE), np.float32), jax.random.key(0)
    train = jax.jit(apply_training, static_argnums=(0, 4))
    _, state = train(model.architecture, model.variables, images, key, frozen)
    before = tensors.flatten(model.variables)
    moved = {name for name, v in tensors.flatten(state).items() if (v != before[name]).any()}
    assert moved == {name for name in before if not name.startswith("params")} - frozen


OWN_CODE = """
from pathlib import Path
import torch
from sklearn.linear_model import LogisticRegression

def log(seed):
    with Path(__file__).with_name("calls").open("a") as file:
        print(seed, file=file)

def in_pytorch(images, labels, seed):
    log(seed)
    fit = LogisticRegression(C=100, max_iter=500).fit(images[..., 0].reshape(-1, 64), labels)
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 10))
    module[1].weight.data = torch.tensor(fit.coef_ / 3).float().repeat(1, 3)
    module[1].bias.data = torch.tensor(fit.intercept_).float()
    return module

def in_jax(images, labels, seed):
    log(seed)
    fit = LogisticRegression(C=100, max_iter=500).fit(images[..., 0].reshape(-1, 64), labels)
    weights, bias = fit.coef_.T.astype("f"), fit.intercept_.astype("f")
    return lambda images: images[..., 0].reshape(len(images), -1) @ weights + bias

def in_numpy(images, labels, seed):
    log(seed)
    fit = LogisticRegression(C=100, max_iter=500).fit(images[..., 0].reshape(-1, 64), labels)
    return lambda images: fit.predict_proba(images[..., 0].reshape(-1, 64))
"""


def test_the_user_s_training_code_is_sharded_stored_and_keyed(tmp_path, data):
    code = tmp_path / "own.py"
    code.write_text(OWN_CODE)
    config = data | {"train.function": f"{code}:in_pytorch", "shadows.count": 2}

    def calls():
        return (tmp_path / "calls").read_text().split()

    amm_jax.train_ensemble(config, tmp_path / "run", (0, 2), progress=False)
    assert len(calls()) == 2
    results = amm_jax.run_audit(config, tmp_path / "run", progress=False)
    assert len(set(calls())) == len(calls()) == 3
    assert all(model["train_accuracy"] == 1 for model in results["models"])

    boxed = amm_jax.run_audit(
        config | {"train.function": f"{code}:in_numpy", "forge.methods": ["transfer"]},
        tmp_path / "boxed",
        progress=False,
    )
    assert auc_of(boxed, "attack_r") == pytest.approx(auc_of(results, "attack_r"), abs=0.01)
    assert {line.partition(":")[0] for line in boxed["left_out"]} >= {"mfd", "transfer"}

    assert list(stored(tmp_path / "boxed", "shadow-000")) == ["answers"]

    in_jax = config | {"train.function": f"{code}:in_jax", "forge.methods": ["mfa", "adaptive"]}
    amm_jax.train_ensemble(in_jax, tmp_path / "jax", progress=False)
    before = calls()
    exported = amm_jax.run_audit(in_jax, tmp_path / "jax", progress=False)
    assert calls() == before
    assert auc_of(exported, "attack_r") == pytest.approx(auc_of(results, "attack_r"), abs=0.01)
    assert auc_of(exported, "loss", "mfa") < auc_of(exported, "loss")

    code.write_text(OWN_CODE.replace("C=100", "C=10"))
    amm_jax.train_ensemble(config, tmp_path / "run", (0, 3), progress=False)
    assert len(calls()) == len(before) + 1


def test_the_key_of_training_code_follows_what_it_imports_and_closes_over(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "fit.py").write_text("from own_layers import width\ndef fit(): return width()")
    keys = []
    for width in (1, 1, 20):
        (tmp_path / "own_layers.py").write_text(f"def width(): return {width}")
        keys.append(source_digest(import_named(f"{tmp_path / 'fit.py'}:fit", "train.function")))
    assert keys[0] == keys[1] != keys[2]

    def in_a_notebook(rate):
        names = {"__name__": "__main__", "settings": {"rate": rate}}
        exec("def fit(): return settings['rate']", names)
        return source_digest(names["fit"])

    assert in_a_notebook(0.1) == in_a_notebook(0.1) != in_a_notebook(0.2)


def test_a_black_box_gets_all_that_needs_no_gradient_and_is_asked_afresh(tmp_path, data):
    arrays = np.load(data["data.source"])
    rows = arrays["images"].reshape(160, -1) / 255
    weights = np.linalg.lstsq(rows[:80], 9 * np.eye(10)[arrays["labels"][:80]], rcond=1e-3)[0]
    muted = []

    def service(images):
        images = np.asarray(images).reshape(len(images), -1)
        logits = images @ weights
        for row in muted:
            logits[np.abs(images - rows[row]).max(1) < 1e-6] = 0
        return logits

    config = data | {"model.name": "mlp", "train.epochs": 10, "shadows.count": 2, "forge.steps": 4}
    config["forge.methods"] = ["mfa", "transfer"]
    first = amm_jax.run_audit(config, tmp_path / "run", target=service, progress=False)
    assert {row["against"] for row in first["metrics"]} == {"clean", "transfer"}
    assert {line.partition(":")[0] for line in first["left_out"]} >= {"mfa", "mfd", "ar_loss"}
    assert first["models"][0]["train_accuracy"] == 1
    muted.extend(np.flatnonzero(arrays["labels"][:80] == 5)[:4])
    second = amm_jax.run_audit(config, tmp_path / "run", target=service, progress=False)
    assert second["models"][0]["train_accuracy"] == pytest.approx(76 / 80)
