"""Functions and files that can only be asked, and JAX models in the forms that users write."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import amm_jax
from amm_jax import InputError
from amm_jax.models.architecture import apply_training
from amm_jax.models.identity import model_digest
from amm_jax.models.model import adopt, count_outputs, for_queries, has_gradients
from amm_jax.models.sources import describe

SHAPE = (4, 5, 3)
WEIGHTS = np.random.default_rng(1).normal(size=(60, 3)).astype(np.float32)
IMAGES = np.random.default_rng(2).integers(0, 256, (7, *SHAPE)) / np.float32(255)
LABELS = np.arange(7) % 3


def linear(images, weights=WEIGHTS):
    return (images.reshape(len(images), -1) - 0.5) @ weights


def exact_margins(logits, labels):
    others = np.where(np.eye(logits.shape[1])[labels], -np.inf, logits)
    return logits[np.arange(len(labels)), labels] - scipy.special.logsumexp(others, 1)


def callback(images):
    result = jax.ShapeDtypeStruct((len(images), 3), jnp.float32)
    return jax.pure_callback(lambda x: linear(np.asarray(x)), result, images)


BLACK_BOXES = {
    "numpy": lambda images: linear(np.asarray(images)),
    "probabilities": lambda images: scipy.special.softmax(linear(np.asarray(images)), 1),
    "a callback": callback,
    "a callback and a softmax": lambda images: jax.nn.softmax(callback(images)),
    "jax inside": lambda images: np.asarray(linear(jnp.asarray(np.asarray(images)))),
}


@pytest.mark.parametrize("name", BLACK_BOXES)
def test_a_black_box_gives_the_margins_of_its_logits(name):
    model = for_queries(BLACK_BOXES[name], SHAPE)
    assert not has_gradients(model)
    expected = exact_margins(linear(IMAGES), LABELS)
    np.testing.assert_allclose(amm_jax.margins(model, IMAGES, LABELS), expected, atol=1e-4)
    one_by_one = jax.vmap(lambda image: model(image[None])[0])(IMAGES)
    np.testing.assert_allclose(one_by_one, model(IMAGES), atol=1e-5)


def test_a_black_box_that_asks_jax_does_not_wait_for_ever_on_large_batches():
    images = np.random.default_rng(0).integers(0, 256, (600, 64, 64, 1), np.uint8)
    corner = jax.jit(lambda images: images[:, 0, :2, 0] * 3)
    found = amm_jax.margins(lambda x: np.asarray(corner(x)), images, np.zeros(600, int))
    np.testing.assert_allclose(found, -np.diff(images[:, 0, :2, 0] / 85)[:, 0], atol=1e-5)


ONE_LOGIT = {
    "a column": lambda images: linear(images)[:, :1],
    "a vector": lambda images: linear(images)[:, 0],
    "a sigmoid": lambda images: jax.nn.sigmoid(linear(images)[:, 0]),
    "a sigmoid in numpy": lambda images: scipy.special.expit(
        linear(np.asarray(images, float))[:, 0]
    ),
}


@pytest.mark.parametrize("name", ONE_LOGIT)
def test_one_logit_is_the_second_of_two(name):
    labels = LABELS % 2
    assert count_outputs(ONE_LOGIT[name], SHAPE) == 2
    found = amm_jax.margins(ONE_LOGIT[name], IMAGES, labels)
    np.testing.assert_allclose(found, (2 * labels - 1) * linear(IMAGES)[:, 0], atol=1e-3)


def test_a_lone_logit_that_stays_between_0_and_1_on_images_is_no_probability():
    def weak(images):
        return 0.5 + linear(images)[:, 0] / 100

    np.testing.assert_allclose(adopt(weak, SHAPE, IMAGES)(IMAGES)[:, 1], weak(IMAGES), atol=1e-6)


def test_saturated_probabilities_are_pointed_out():
    def sure(images):
        return scipy.special.softmax(1e4 * linear(np.asarray(images)), 1)

    with pytest.warns(match="exactly 0 and 1 for 7 of 7"):
        assert np.isfinite(for_queries(sure, SHAPE, images=IMAGES)(IMAGES)).all()


def test_a_black_box_s_digest_follows_its_answers():
    weights = WEIGHTS.copy()

    def service(images):
        return linear(np.asarray(images), weights)

    first = model_digest(service, SHAPE)
    assert model_digest(service, SHAPE) == first
    weights[3, 1] += 0.01
    assert model_digest(service, SHAPE) != first


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda images: linear(np.asarray(images)).argmax(1), "returns int64"),
        (lambda images: np.asarray(images) @ WEIGHTS, "does not take images of shape"),
        (lambda images: np.asarray(images)[:, 0, 0] * np.nan, "NaN"),
        ("model.pt", "This is str"),
    ],
)
def test_what_is_no_model_is_refused(function, message):
    with pytest.raises(InputError, match=message):
        adopt(function, SHAPE)


@pytest.mark.parametrize(
    ("dims", "order"), [([2, 3, 4, 5], (0, 3, 1, 2)), (["n", 4, 5, 3], (0, 1, 2, 3))]
)
def test_an_onnx_file_gets_its_own_layout_and_batch_size(tmp_path, dims, order):
    onnx = pytest.importorskip("onnx")
    helper, real = onnx.helper, onnx.TensorProto.FLOAT
    nodes = [
        helper.make_node("Flatten", ["x"], ["rows"]),
        helper.make_node("MatMul", ["rows", "w"], ["z"]),
        helper.make_node("Softmax", ["z"], ["p"]),
    ]
    inputs = [helper.make_tensor_value_info("x", real, dims)]
    outputs = [helper.make_tensor_value_info("p", real, [dims[0], 3])]
    graph = helper.make_graph(
        nodes, "g", inputs, outputs, [onnx.numpy_helper.from_array(WEIGHTS, "w")]
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, tmp_path / "model.onnx")

    assert describe(tmp_path / "model.onnx").input_shape == SHAPE
    mean = [0.4, 0.5, 0.6]
    loaded = amm_jax.load_model(tmp_path / "model.onnx", mean=mean, std=[0.5])
    logits = ((IMAGES - mean) / 0.5).transpose(order).reshape(7, -1) @ WEIGHTS
    found = amm_jax.margins(loaded, IMAGES, LABELS)
    np.testing.assert_allclose(found, exact_margins(logits, LABELS), atol=1e-4)


class ModeInAField(nn.Module):
    training: bool = True

    @nn.compact
    def __call__(self, images):
        x = nn.Dropout(0.5, deterministic=not self.training)(images.reshape(len(images), -1))
        return x[:, :10] * self.param("scale", nn.initializers.ones, ())


@pytest.mark.parametrize("training", [True, False])
def test_a_mode_that_is_a_field_is_set(training):
    model = amm_jax.init_model(ModeInAField(training), jax.random.key(0), SHAPE)
    ones = jnp.ones((5, *SHAPE))
    assert (model(ones) == 1).all()
    dropped, _ = apply_training(model.architecture, model.variables, ones, jax.random.key(0))
    assert np.unique(dropped).tolist() == [0, 2]


def test_an_nnx_target_runs_in_inference_mode_and_is_left_as_it_was():
    try:
        from flax import nnx
    except (ImportError, AttributeError):
        pytest.skip("This release of Flax does not import NNX on this JAX.")

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.norm = nnx.BatchNorm(60, rngs=rngs, epsilon=0.0)
            self.dropout = nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, images):
            return linear(self.dropout(self.norm(images.reshape(len(images), -1))))

    module = Net(nnx.Rngs(0))
    found = amm_jax.margins(module, IMAGES, LABELS)
    np.testing.assert_allclose(found, exact_margins(linear(IMAGES), LABELS), atol=1e-4)
    assert not module.dropout.deterministic
    first = model_digest(module, SHAPE)
    module.eval()
    assert model_digest(module, SHAPE) == first
