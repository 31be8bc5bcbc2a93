"""What `precision` means in the programs that an accelerator gets."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import amm_jax
from amm_jax.config.run import Run
from amm_jax.config.training import Train
from amm_jax.models import precision
from amm_jax.models.architecture import PureFunctions, template, with_precision
from amm_jax.models.backend import traced_for
from amm_jax.models.model import Model
from amm_jax.models.networks import network
from amm_jax.runtime.mapping import map_arrays
from amm_jax.scores import detectors
from amm_jax.training import Recipe, Trainer

SHAPE = (8, 8, 1)
IMAGES, LABELS = np.zeros((2, *SHAPE), np.uint8), np.zeros(2, np.int32)
OWN = PureFunctions(
    lambda key, _: jax.random.normal(key, (64, 3)), lambda w, x: x.reshape(len(x), -1) @ w
)


def blank(architecture):
    return Model(architecture, template(architecture, SHAPE))


def products(function, *arguments, platform="cuda"):
    """Each product's operand type in the lowered program, or "rounded" if XLA may round them."""
    with traced_for("cpu" if platform == "cpu" else "gpu"):
        text = jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
    found = set()
    for line in re.findall(r"stablehlo\.(?:dot_general|convolution).*", text):
        dtype = re.findall(r": \(tensor<(?:\d+x)*(\w+)>", line)[0]
        found.add("rounded" if dtype == "f32" and line.count("HIGHEST") < 2 else dtype)
    return found


def test_a_plain_call_would_be_rounded():
    assert products(lambda model: model(IMAGES / np.float32(255)), blank(OWN)) == {"rounded"}


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    ("architecture", "setting", "expected"),
    [
        (network("cnn", 3), "float32", {"f32"}),
        (network("cnn", 3), "auto", {"f32"}),
        (network("cnn", 3), "bfloat16", {"bf16", "f32"}),  # the last layer stays float32
        (OWN, "bfloat16", {"f32"}),
    ],
)
def test_training_and_forging_multiply_as_they_are_told(architecture, setting, expected, platform):
    rounded = with_precision(architecture, Run(precision=setting).training_precision)
    trainer = Trainer(rounded, Recipe(**Train(batch_size=2).recipe()), SHAPE, 1)

    def train(seed):
        return trainer.run(trainer.init(seed), seed, 0, 1, jnp.array([[0, 1]]), *data)

    def forge(model, images, labels):
        return amm_jax.forge(model, images, labels, precision=setting).images

    data = jnp.asarray(IMAGES), jnp.asarray(LABELS)
    assert products(train, np.uint32(0), platform=platform) == expected
    assert products(forge, blank(architecture), *data, platform=platform) == expected


def test_a_user_s_detector_multiplies_in_float32():
    score = detectors.custom("own", lambda predict, x, _: predict(x) @ jnp.ones(3))

    def detect(model, *columns):
        return map_arrays(64, None, score.needs[0].program, (model, None), columns)

    assert products(detect, blank(OWN), IMAGES, LABELS) == {"f32"}


@pytest.mark.parametrize(
    ("name", "backend", "instructions", "expected"),
    [
        ("resnet18", "cpu", True, "bfloat16"),
        ("resnet18", "cpu", False, "float32"),
        ("resnet18", "gpu", True, "float32"),
        ("resnet50", "cpu", True, "float32"),
        ("cnn", "cpu", True, "float32"),
    ],
)
def test_auto_forges_in_bfloat16_only_where_that_was_measured(
    monkeypatch, name, backend, instructions, expected
):
    monkeypatch.setattr(precision, "_has_bfloat16_products", lambda: instructions)
    model = Model(network(name, 3), {})
    with traced_for(backend):
        assert precision.for_forging("auto", model) == expected
        assert precision.for_forging("float32", model) == "float32"
        said = precision.summary("auto", model, model, forges=True)
        assert precision.summary("auto", model, model, forges=False) == "float32"
    assert said == ("float32, but bfloat16 for forging" if expected == "bfloat16" else "float32")


def test_the_summary_says_which_models_bfloat16_reached():
    built_in, own = Model(network("cnn", 3), {}), Model(OWN, {})
    both = "float32, but bfloat16 for training and forging"
    assert precision.summary("bfloat16", built_in, built_in, True) == both
    assert precision.summary("bfloat16", own, built_in, True).endswith("built-in networks only")
    assert precision.summary("bfloat16", own, own, True) == "float32"
