"""A wrong set-up is refused with its mend, and a model that is merely weak is not."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy
import torchvision_like
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import amm_jax
from amm_jax import InputError
from amm_jax.data.dataset import Dataset, Rows
from amm_jax.data.decoding import Format
from amm_jax.data.split import make_split
from amm_jax.stages.setup_checks import check_model

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
IMAGES = np.random.default_rng(0).integers(0, 256, (400, 12, 12, 3), np.uint8)
LABELS = np.arange(400) % 4
IS_MEMBER = np.arange(400) < 200


def _linear(weights, bias, images):
    return images.reshape(len(images), -1) @ weights + bias[None]


def memoriser(inputs):
    """A linear model that fits the members exactly."""
    flat = inputs[IS_MEMBER].reshape(200, -1)
    weights = np.linalg.lstsq(flat, 8 * np.eye(4)[LABELS[IS_MEMBER]], rcond=None)[0]
    return jax.tree_util.Partial(_linear, weights.astype(np.float32), np.zeros(4, np.float32))


def check(target, images=IMAGES, labels=LABELS, is_member=IS_MEMBER):
    classes = tuple(f"class {k}" for k in range(labels.max() + 1))
    data = Dataset(Rows([images]), labels, np.arange(len(labels)).astype(str), is_member, classes)
    return check_model(target, data, make_split(data, 0, None, 0), Format(), pytest.fail)


RIGHT = memoriser(IMAGES / 255 - 0.5)


def centred(images):
    return RIGHT(images - 0.5)


def in_training_mode(images):
    logits = centred(images)
    return (logits - logits.mean(0)) / (logits.var(0) + 1e-5) ** 0.5


def with_dropout(images):
    return centred(images) * jax.random.bernoulli(jax.random.key(0), 0.8, (len(images), 4))


def test_the_right_set_up_gives_its_accuracy():
    assert check(centred) == (1.0, pytest.approx(0.25, abs=0.1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"is_member": ~IS_MEMBER}, "sides are swapped"),
        ({"labels": (LABELS + 1) % 4}, "out of order.*on 100%"),
        ({"labels": np.array([0, 2, 1, 3])[LABELS]}, "right on 50%.*data.classes"),
        ({"target": lambda x: jax.nn.softmax(centred(x))}, "Remove its softmax"),
        ({"target": lambda x: jax.nn.sigmoid(centred(x))}, "Remove its sigmoid"),
        ({"target": in_training_mode}, "inference mode"),
        ({"target": with_dropout}, "inference mode"),
        ({"target": memoriser((IMAGES / 255 - MEAN) / STD)}, "on 100% with .*target.mean"),
        ({"images": IMAGES[..., ::-1]}, "red and blue"),
    ],
)
def test_a_wrong_set_up_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        check(**{"target": centred} | change)


@pytest.mark.parametrize("seed", range(6))
def test_weak_models_are_not_refused(seed):
    digits, rng = load_digits(), np.random.default_rng(seed)
    images = np.rint(digits.images[..., None] * 255 / 16).astype(np.uint8)
    is_member = rng.random(len(images)) < 0.5
    labels = np.where(
        rng.random(len(images)) < seed / 8, rng.permutation(digits.target), digits.target
    )
    pixels = images.reshape(-1, 64) / 255 * (rng.random(64) < (0.08, 0.2, 1)[seed % 3])
    fitted = LogisticRegression(C=0.05).fit(pixels[is_member], labels[is_member])
    target = jax.tree_util.Partial(_linear, *map(np.float32, (fitted.coef_.T, fitted.intercept_)))
    assert check(target, images, labels, is_member)[0] < 0.85


def audit(tmp_path, data, **options):
    config = {"data": data, "forge": {"methods": []}} | options.pop("config", {})
    return amm_jax.run_audit(config, tmp_path / "run", progress=False, **options)


def test_exif_turns_that_the_model_never_saw(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    for i, image in enumerate(IMAGES):
        folder = (
            tmp_path / "data" / ("members" if IS_MEMBER[i] else "non_members") / "abcd"[LABELS[i]]
        )
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{i}.png", **({"exif": exif} if i % 3 else {}))
    with pytest.raises(InputError, match=r"on 100% with data\.exif = false"):
        audit(tmp_path, {"source": tmp_path / "data"}, target=centred)
    results = audit(tmp_path, {"source": tmp_path / "data", "exif": False}, target=centred)
    assert results["leakage"]["shown"] and results["leakage"]["auc"] > 0.95


def test_a_small_stem_that_keeps_its_pooling(tmp_path, rng):
    state, _ = torchvision_like.resnet("resnet18", np.zeros((1, 3, 8, 8)), classes=4)
    state["conv1.weight"] = rng.normal(0, 0.2, (64, 3, 3, 3)).astype(np.float32)
    path = tmp_path / "model.safetensors"
    safetensors.numpy.save_file(state, path)
    (tmp_path / "config.json").write_text(json.dumps({"mean": [0.5], "std": [0.25]}))
    images = IMAGES[:, :6, :6]
    features = amm_jax.load_model(path, "resnet18_3x3_pool").features(
        images[:100] / np.float32(255)
    )
    head = np.linalg.lstsq(np.asarray(features), 8 * np.eye(4)[LABELS[:100]], rcond=None)[0]
    safetensors.numpy.save_file(state | {"fc.weight": np.float32(head.T.copy())}, path)
    np.savez(
        tmp_path / "d.npz", images=images[:200], labels=LABELS[:200], is_member=IS_MEMBER[100:300]
    )
    config = {"target": {"path": path}, "model": {"name": "resnet18_3x3"}}
    with pytest.raises(InputError, match=r'model\.name = "resnet18_3x3_pool"'):
        audit(tmp_path, {"source": tmp_path / "d.npz"}, config=config)
