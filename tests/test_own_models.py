"""Models that users bring, and the checks on an audit of them."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
import torchvision_like
from conftest import auc_of, small
from orbax.checkpoint import v1 as orbax
from sklearn.datasets import load_digits

import amm_jax
from amm_jax import InputError

MEAN, STD = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.3, 0.25])


@pytest.mark.parametrize("name", torchvision_like.BLOCKS)
def test_pytorch_weights_give_pytorch_s_logits(tmp_path, rng, name):
    images = rng.random((2, 40, 33, 3), np.float32)
    state, expected = torchvision_like.resnet(name, ((images - MEAN) / STD).transpose(0, 3, 1, 2))
    safetensors.numpy.save_file(
        {f"module.{key}": v for key, v in state.items()}, tmp_path / "model.safetensors"
    )
    (tmp_path / "config.json").write_text(
        json.dumps({"architecture": name, "pretrained_cfg": {"mean": [*MEAN], "std": [*STD]}})
    )
    np.testing.assert_allclose(
        amm_jax.load_model(tmp_path)(images), expected, atol=1e-4 * np.abs(expected).max()
    )
    with pytest.raises(InputError, match="do not fit the architecture"):
        amm_jax.load_model(tmp_path, "resnet18" if name != "resnet18" else "resnet34")


@pytest.mark.parametrize(
    "keep", [lambda variables: variables, lambda variables: variables["params"]]
)
def test_an_orbax_checkpoint_from_elsewhere(tmp_path, rng, keep):
    model, images = (
        amm_jax.init_model("mlp", jax.random.key(3), (4, 4, 1), 6),
        rng.random((2, 4, 4, 1), np.float32),
    )
    orbax.save(tmp_path / "checkpoint", keep(model.variables))
    loaded = amm_jax.load_model(tmp_path / "checkpoint", "mlp", input_shape=(4, 4, 1))
    np.testing.assert_array_equal(loaded(images), model(images))


@pytest.fixture
def given(small_run, tmp_path):
    """The small run's target as a given one, with its members and non-members in a file."""
    digits = load_digits()
    roles = np.loadtxt(small_run[0] / "split.csv", str, delimiter=",", skiprows=1)[:, 1]
    rows = np.r_[np.flatnonzero(roles == "member"), np.flatnonzero(roles == "non-member")]
    arrays = {
        "images": np.rint(digits.images[rows] * 255 / 16).astype(np.uint8),
        "labels": digits.target[rows],
        "is_member": np.arange(400) < 200,
    }
    path = next(small_run[0].glob("checkpoints/target-*"))

    def audit(config=None, **options):
        np.savez(tmp_path / "data.npz", **arrays)
        settings = {
            "data.source": tmp_path / "data.npz",
            "forge.methods": "mfa",
            "forge.steps": 16,
        } | (config or {})
        return amm_jax.run_audit(
            settings | ({} if options else {"target.path": path}),
            tmp_path / "run",
            progress=False,
            **options,
        )

    audit.arrays, audit.model = arrays, amm_jax.load_model(path)
    return audit


def test_without_a_recipe_all_that_needs_no_shadows_runs(small_run, given):
    results = given({"data.population": 0})
    assert auc_of(results, "loss") == auc_of(small_run[1], "loss")
    assert {row["score"] for row in results["metrics"]} == {
        "loss",
        "label_only",
        "combined",
        "ar_loss",
        "mfd",
    }
    assert results["warnings"] == [] and all(
        any(name in line for line in results["left_out"]) for name in ("rmia", "robust", "lid")
    )


def test_a_function_s_hidden_weights_are_part_of_the_cache_key(given):
    def closure(sign):
        matrix = sign * np.eye(10, dtype=np.float32)
        return jax.jit(lambda images: given.model(images) @ matrix)

    right, wrong = given(target=closure(1)), given(target=closure(-1))
    assert right["models"][0]["train_accuracy"] > 0.9 > 0.1 > wrong["models"][0]["train_accuracy"]
    assert "No better than chance" in wrong["warnings"][0]


def test_sides_that_differ_without_the_model_and_images_on_both_are_warned_of(given):
    given.arrays["images"][200:] //= 2
    given.arrays["images"][399] = given.arrays["images"][5]
    both, blind = given()["warnings"]
    assert "1 image(s) occur on both sides" in both
    assert "told apart without the model" in blind


def test_shadows_unlike_the_target_are_warned_of(given):
    results = given(
        {
            "train": {"epochs": 1, "flip": False, "shift": 0},
            "shadows.count": 4,
            "defence.robust": False,
        }
    )
    assert any("shadows differ from the target" in warning for warning in results["warnings"])


def test_what_does_not_fit_a_given_target_is_refused(given):
    with pytest.raises(InputError, match=r"add a \[train\]"):
        given({"shadows.count": 4})
    with pytest.raises(InputError, match="Remove its softmax"):
        given(target=lambda images: jax.nn.softmax(given.model(images)))
    given.arrays["labels"][7] = 10
    with pytest.raises(InputError, match="label 10 of 7 is beyond"):
        given()


def test_pure_functions_train_and_an_edit_to_them_trains_again(tmp_path):
    def architecture(scale):
        return amm_jax.PureFunctions(
            lambda key, images: [jnp.zeros((64, 10))],
            lambda p, images: scale * images.reshape(-1, 64) @ p[0],
        )

    config = small(shadows__count=0, forge__methods=[])
    for count, scale in ((1, 3.0), (1, 3.0), (2, 4.0)):
        results = amm_jax.run_audit(
            config, tmp_path, architecture=architecture(scale), progress=False
        )
        assert (
            results["models"][0]["test_accuracy"] > 0.85
            and len(list(tmp_path.glob("checkpoints/*"))) == count
        )


def test_an_edit_to_the_optimizer_trains_again(tmp_path):
    config = small(shadows__count=0, forge__methods=[])
    for count, rate in ((1, 0.01), (1, 0.01), (2, 0.02)):
        amm_jax.train_ensemble(config, tmp_path, optimizer=optax.adam(rate), progress=False)
        assert len(list(tmp_path.glob("checkpoints/*"))) == count
