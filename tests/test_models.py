import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import lax

import amm_jax
from amm_jax.models.conv import Convolution, max_pool
from amm_jax.models.layers import GroupNorm
from amm_jax.models.model import Model, for_queries
from amm_jax.models.networks import NETWORKS, network, with_group_norm
from amm_jax.views import to_unit


def with_gradients(function, *arguments):
    """The value, and the gradients of a fixed nonlinear function of it."""
    value = lambda *a: jnp.sin(function(*a)).sum()  # noqa: E731
    return jax.jit(lambda *a: (function(*a), jax.grad(value, range(len(a)))(*a)))(*arguments)


def assert_trees_close(actual, expected, tolerance):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance * np.abs(theirs).max())


@settings(max_examples=10)
@given(
    st.integers(1, 40),
    st.integers(1, 40),
    st.sampled_from([1, 3, 5, 7]),
    st.integers(1, 2),
    st.sampled_from([1, 3, 8]),
)
@example(2, 2, 3, 1, 8)
@example(2, 1, 3, 2, 8)
@example(1, 1, 3, 1, 8)
@example(8, 7, 3, 1, 8)
@example(35, 6, 3, 1, 8)
@example(37, 36, 3, 2, 8)
@example(32, 32, 7, 2, 3)
@example(7, 8, 1, 2, 8)
@example(8, 3, 3, 1, 8)
def test_the_convolution_is_lax_s_with_its_gradients(height, width, kernel, stride, channels):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(height, width, 2, channels)).astype(np.float32)
    w = rng.normal(size=(kernel, kernel, channels, 4)).astype(np.float32) / (kernel * channels**0.5)
    plan = Convolution.plan(x.shape, kernel, stride)

    def reference(x, w):
        return lax.conv_general_dilated(
            x,
            w,
            (stride, stride),
            [(kernel // 2,) * 2] * 2,
            dimension_numbers=("HWNC", "HWIO", "HWNC"),
            precision="highest",
        )

    with jax.default_matmul_precision("highest"):
        expected = with_gradients(reference, x, w)
        for method in (plan, Convolution(plan.rows, plan.columns, "native")):
            ours = lambda x, w, m=method: m.apply(x, m.prepare(w[m.rows.live, m.columns.live]))  # noqa: E731
            assert_trees_close(with_gradients(ours, x, w), expected, 5e-5)


@pytest.mark.parametrize(
    ("method", "kernel", "channels"),
    [("patches", 5, 3), ("pointwise", 1, 8), ("taps", 3, 8), ("winograd", 3, 8)],
)
def test_bfloat16_rounds_the_operands_alone(rng, method, kernel, channels):
    x = rng.normal(size=(8, 7, 2, channels)).astype(np.float32)
    w = rng.normal(size=(kernel, kernel, channels, 4)).astype(np.float32) / (kernel * channels)
    plan = dataclasses.replace(Convolution.plan(x.shape, kernel, 1), method=method)
    exact, rough = (
        with_gradients(lambda x, w, t=dtype: plan.apply(x, plan.prepare(w).astype(t)), x, w)
        for dtype in (jnp.float32, jnp.bfloat16)
    )
    assert_trees_close(rough, exact, 0.08 if method == "winograd" else 0.02)
    assert np.abs(rough[0] - exact[0]).max() > 1e-4
    assert (rough[0] != rough[0].astype(jnp.bfloat16)).mean() > 0.9


@pytest.mark.parametrize("shape", [(1, 2), (8, 8), (7, 10)])
def test_pooling_is_lax_s_also_on_ties(rng, shape):
    def reference(x):
        return lax.reduce_window(
            x, -jnp.inf, lax.max, (3, 3, 1, 1), (2, 2, 1, 1), ((1, 1), (1, 1), (0, 0), (0, 0))
        )

    x = rng.integers(-2, 1, (*shape, 2, 3)).astype(np.float32)
    assert_trees_close(with_gradients(max_pool, x), with_gradients(reference, x), 1e-6)


@pytest.mark.parametrize("name", NETWORKS)
def test_every_network_takes_odd_shapes(name):
    images = jnp.zeros((3, 28, 19, 1))
    logits, variables = jax.eval_shape(network(name, 7).init_with_output, jax.random.key(0), images)
    assert logits.shape == (3, 7)
    assert ("batch_stats" in variables) == (name not in ("mlp", "vit") and "groupnorm" not in name)


def test_group_norm_is_flax_s(rng):
    x = rng.normal(3, 2, (5, 4, 3, 32)).astype(np.float32)
    variables = {"params": {name: rng.random(32, np.float32) for name in ("scale", "bias")}}
    expected = nn.GroupNorm(8, epsilon=1e-5).apply(variables, x.transpose(2, 0, 1, 3))
    ours = jax.jit(GroupNorm().apply)(variables, x)
    np.testing.assert_allclose(ours.transpose(2, 0, 1, 3), expected, atol=1e-5)


def test_with_group_norm_the_examples_gradients_add_up_to_the_batch_s(rng):
    model = amm_jax.init_model(with_group_norm("cnn"), jax.random.key(0), (12, 12, 3), 5)
    x = rng.random((3, 12, 12, 3), np.float32)
    gradient = jax.grad(lambda v, x: jnp.sin(model.architecture.apply(v, x, train=True)).sum())
    each = jax.jit(jax.vmap(gradient, (None, 0)))(model.variables, x[:, None])
    total = jax.tree.map(lambda leaf: np.sum(leaf, 0), jax.device_get(each))
    assert_trees_close(total, jax.jit(gradient)(model.variables, x), 1e-4)
    np.testing.assert_allclose(for_queries(model, (12, 12, 3))(x), model(x), atol=1e-4)


def test_resnet18_has_torchvision_s_weights_less_those_that_see_only_padding():
    def count(trim):
        module = network("resnet18", 1000, trim=trim)
        shapes = jax.eval_shape(module.init, jax.random.key(0), jnp.zeros((1, 32, 32, 3)))
        return sum(leaf.size for leaf in jax.tree.leaves(shapes["params"]))

    assert count(False) == 11_689_512
    assert count(False) - count(True) == 5 * 256 * 512 + 3 * 8 * 512 * 512


@pytest.fixture(scope="module")
def cnn():
    return amm_jax.init_model("cnn", jax.random.key(0), (12, 12, 3), 5)


def test_rows_do_not_depend_on_their_batch_or_on_folding(cnn, rng):
    x = rng.random((4, 12, 12, 3), np.float32)
    np.testing.assert_allclose(cnn(x)[:1], cnn(x[:1]), atol=1e-4)
    np.testing.assert_allclose(for_queries(cnn, (12, 12, 3))(x), cnn(x), atol=1e-4)
    rough = for_queries(cnn, (12, 12, 3), "bfloat16")(x)
    assert 0 < np.abs(rough - cnn(x)).max() < 0.1 * np.abs(cnn(x)).max()


def test_the_batching_rule_keeps_first_second_and_weight_derivatives(cnn, rng):
    x = rng.random((3, 12, 12, 3), np.float32)

    def derivatives(apply):
        def value(image, variables=cnn.variables):
            return jax.nn.logsumexp(apply(variables, image[None]))

        second = jax.grad(lambda image: jnp.square(jax.grad(value)(image)).sum())
        return (
            jax.vmap(jax.grad(value))(x),
            jax.vmap(second)(x),
            jax.grad(value, 1)(x[0], cnn.variables),
        )

    ours = jax.jit(lambda: derivatives(lambda v, images: Model(cnn.architecture, v)(images)))()
    assert_trees_close(ours, jax.jit(lambda: derivatives(cnn.architecture.apply))(), 1e-3)


def test_images_that_do_not_fit_are_refused(cnn):
    with pytest.raises(amm_jax.InputError, match="Divide 8-bit"):
        cnn(np.zeros((1, 12, 12, 3), np.uint8))
    with pytest.raises(amm_jax.InputError, match="do not fit"):
        cnn(np.zeros((1, 20, 20, 3), np.float32))


@pytest.mark.parametrize(("name", "dtype"), [("resnet18", "bfloat16"), ("wrn28_2", "float32")])
def test_an_input_gradient_runs_the_forward_pass_once(name, dtype):
    """`rowwise` names it twice, and counts on XLA to merge the two, in a loop too."""
    shape = (8, 8, 3)
    model = jax.eval_shape(
        lambda key: for_queries(amm_jax.init_model(name, key, shape), shape, dtype),
        jax.random.key(0),
    )

    def products(step):
        loop = jax.jit(lambda m, x, n: lax.fori_loop(0, n, lambda _, x: x + step(m, x), x))
        return loop.lower(model, jnp.zeros((4, *shape)), 2).compile().as_text().count(" dot(")

    def gradient(model, images):
        return jax.vmap(jax.grad(lambda x: jax.nn.logsumexp(model(x[None]))))(images)

    if jax.default_backend() != "cpu":
        pytest.skip("other back ends name their products otherwise")
    forward = products(lambda model, x: model(x).sum())
    assert forward < products(gradient) <= 2 * forward


def test_every_8_bit_level_becomes_its_nearest_float():
    levels = np.arange(256, dtype=np.uint8)
    for convert in (to_unit, jax.jit(to_unit)):
        np.testing.assert_array_equal(convert(levels), levels.astype(np.float32) / 255)
