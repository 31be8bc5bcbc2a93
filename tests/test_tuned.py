import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from jax import lax
from test_models import assert_trees_close, with_gradients

from amm_jax.compiling import LIGHT
from amm_jax.models.tuned import prepare, tuned

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="it changes nothing there")
NHWC = ("NHWC", "HWIO", "NHWC")
NCHW = ("NCHW", "OIHW", "NCHW")


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def assert_same(check, function, *arguments, tolerance=1e-4):
    """`check(function, *arguments)` is the same when tuned, and then has no native window."""

    def traced(function):
        return jax.jit(lambda *a: check(function, *a), compiler_options=LIGHT).trace(*arguments)

    ours, theirs = traced(tuned(function)).lower(), traced(function).lower()
    for native in ("stablehlo.convolution", "reduce_window", "select_and_scatter"):
        assert native not in ours.as_text()
    assert_trees_close(ours.compile()(*arguments), theirs.compile()(*arguments), tolerance)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=8)
@given(
    size=pairs(1, 12),
    kernel=pairs(1, 4),
    strides=pairs(1, 3),
    padding=st.tuples(pairs(-1, 3), pairs(0, 2)),
    dilation=st.sampled_from([(1, 1), (1, 1), (2, 3)]),
    spread=st.sampled_from([(1, 1), (1, 1), (2, 1)]),
    channels=st.sampled_from([(3, 1, 4), (8, 1, 4), (1, 4, 1), (1, 3, 2), (2, 3, 2), (8, 2, 3)]),
    numbers=st.sampled_from([NHWC, NCHW, ("CWNH", "WOHI", "HCWN")]),
)
@example((9, 6), (3, 3), (2, 2), ((0, 1), (0, 1)), (1, 1), (1, 1), (8, 1, 4), NHWC)
@example((9, 6), (1, 3), (1, 1), ((0, 0), (1, 1)), (1, 1), (1, 1), (72, 2, 3), NCHW)
@example((9, 6), (5, 4), (1, 1), ((2, 2), (1, 1)), (1, 1), (1, 1), (8, 2, 1), NHWC)
@example((7, 8), (5, 5), (2, 2), ((2, 2), (1, 2)), (1, 1), (1, 1), (1, 4, 1), NCHW)
@example((3, 6), (7, 7), (1, 1), ((3, 3), (3, 3)), (1, 1), (1, 1), (1, 16, 1), NHWC)
@example((5, 4), (3, 2), (2, 3), ((3, -1), (2, 4)), (2, 2), (3, 2), (1, 3, 2), NHWC)
@example((7, 6), (3, 2), (1, 2), ((2, 2), (0, 1)), (2, 1), (1, 1), (72, 2, 3), NCHW)
@example((18, 17), (17, 17), (1, 1), ((0, 0), (0, 1)), (1, 1), (1, 1), (8, 1, 2), NHWC)
@example((8, 9), (4, 4), (4, 4), ((0, 0), (0, 0)), (1, 1), (1, 1), (3, 1, 4), NCHW)
@example((5, 5), (1, 1), (2, 2), ((0, 0), (0, 0)), (1, 1), (1, 1), (2, 3, 2), NHWC)
def test_any_convolution_keeps_its_values_and_gradients(
    size, kernel, strides, padding, dilation, spread, channels, numbers
):
    inputs, groups, outputs = channels
    sizes = {"N": 2, "C": inputs * groups, "H": size[0], "W": size[1]}
    taps = {"I": inputs, "O": outputs * groups, "H": kernel[0], "W": kernel[1]}
    x, w = normal(*map(sizes.get, numbers[0])), normal(*map(taps.get, numbers[1]))
    w /= np.sqrt(inputs * kernel[0] * kernel[1])

    def convolve(w, x):
        return lax.conv_general_dilated(x, w, strides, padding, spread, dilation, numbers, groups)

    assume(min(size[0] + sum(padding[0]), size[1]) > 0 and np.any(convolve(w, x)))
    assert_same(with_gradients, convolve, w, x)


@pytest.mark.parametrize(("start", "operation"), [(-np.inf, lax.max), (0.0, lax.add)])
@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [
        ((1, 2, 2, 1), (1, 2, 2, 1), "VALID"),
        ((1, 1, 3, 3), (1, 1, 2, 2), "SAME"),
        ((1, 3, 2, 1), (1, 1, 3, 1), "SAME"),
        ((1, 1, 1, 3), (1, 1, 1, 1), "SAME"),
    ],
)
def test_any_pooling_keeps_its_values_and_gradients_also_on_ties(
    start, operation, window, strides, padding
):
    def pool(_, x):
        return lax.reduce_window(x, start, operation, window, strides, padding)

    assert_same(with_gradients, pool, (), normal(2, 7, 8, 5).round())


class Mixed(nn.Module):
    """The layers of the common families, with batch statistics and dropout in training."""

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.relu(nn.BatchNorm(not train)(nn.Conv(8, (3, 3), 2, use_bias=False)(x)))
        y = nn.Conv(8, (3, 3), feature_group_count=8)(nn.max_pool(x, (2, 2), padding="SAME"))
        y = nn.softplus(nn.Dense(8)(nn.LayerNorm()(y)))
        y *= nn.sigmoid(nn.Conv(8, (1, 1))(y.mean((1, 2), keepdims=True)))
        maps = [nn.GroupNorm(2)(x + y), x[..., 1:4]]
        x = jnp.concatenate([*maps, jnp.concatenate(maps, -1)[..., ::4] ** 2], -1)
        x = nn.Dropout(0.3, deterministic=not train)(jnp.pad(x, ((0, 0), (0, 1), (1, 0), (0, 0))))
        return nn.Dense(3)(nn.avg_pool(x, (2, 2), (2, 2)).reshape(len(x), -1))


@pytest.fixture(scope="module")
def variables():
    shapes = jax.eval_shape(Mixed().init, jax.random.key(0), normal(1, 6, 6, 2))
    drawn = jax.tree.map(lambda leaf: normal(*leaf.shape) / 2, shapes)
    return drawn | {"batch_stats": jax.tree.map(np.exp, drawn["batch_stats"])}


def test_a_query_keeps_its_first_and_second_derivatives_for_each_example(variables):
    def derivatives(apply, variables, images):
        first = jax.grad(lambda image: jax.nn.logsumexp(apply(variables, image[None])))
        second = jax.grad(lambda image: jnp.square(first(image)).sum())
        return apply(variables, images), jax.vmap(first)(images), jax.vmap(second)(images)

    assert_same(derivatives, Mixed().apply, variables, normal(3, 6, 6, 2), tolerance=1e-3)


def test_rows_that_depend_on_each_other_get_their_true_values(variables):
    def train(variables, images, key):
        return Mixed().apply(variables, images, True, mutable="batch_stats", rngs=key)

    def derivatives(train, variables, batches, keys):
        def loss(variables, images, key):
            logits, state = train(variables, images, key)
            return jnp.sin(logits).sum(), state

        in_weights = jax.grad(loss, has_aux=True)(variables, batches[0], keys[0])
        in_images = jax.vmap(jax.grad(loss, 1, has_aux=True), (None, 0, 0))
        return in_weights, in_images(variables, batches, keys)

    keys = jax.random.split(jax.random.key(0))
    assert_same(derivatives, train, variables, normal(2, 3, 6, 6, 2), keys, tolerance=1e-3)


def test_prepared_weights_serve_any_batch_and_stand_in_for_the_kernels(variables):
    images, apply = normal(3, 6, 6, 2), Mixed().apply
    ready = jax.jit(lambda v: prepare(apply, v, images[:1]))(variables)
    folded = ("Conv_0", "Conv_1", "Conv_2", "BatchNorm_0")
    spoilt = {name: jax.tree.map(np.zeros_like, variables["params"][name]) for name in folded}
    query = jax.jit(lambda ready, v: tuned(apply, ready)(v, images))
    logits = query(ready, variables | {"params": variables["params"] | spoilt})
    assert_trees_close(logits, jax.jit(apply)(variables, images), 1e-4)


def layer(w, x):
    return jnp.tanh(lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=NHWC))


# Their derivatives are wrong on purpose, which shows whether they are the ones in use.
with_jvp = jax.custom_jvp(layer)
with_jvp.defjvp(
    lambda primals, tangents: (layer(*primals), jax.jvp(layer, primals, tangents)[1] * 3)
)
with_vjp = jax.custom_vjp(layer)
with_vjp.defvjp(
    lambda w, x: (layer(w, x), (w, x)), lambda saved, c: jax.vjp(layer, *saved)[1](3 * c)
)
NESTED = {
    "jit and remat": jax.jit(jax.checkpoint(layer)),
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "scan": lambda w, x: lax.scan(lambda x, w: (layer(w, x), None), x, jnp.stack([w, -w]))[0],
    "cond": lambda w, x: lax.cond(x.sum() > 0, layer, lambda w, x: x, w, x),
    "closure": lambda w, x: layer(w, x) + layer(normal(3, 3, 8, 8) / 8, x),
}


@pytest.mark.parametrize("name", NESTED)
def test_nested_functions_are_tuned_and_keep_their_own_derivatives(name):
    def derivatives(function, w, batches):
        gradient = jax.grad(lambda w, x: jnp.sin(function(w, x)).sum(), 1)
        return with_gradients(function, w, batches[0]), jax.vmap(gradient, (None, 0))(w, batches)

    assert_same(derivatives, NESTED[name], normal(3, 3, 8, 8) / 8, normal(2, 1, 2, 3, 8))


def test_weights_can_be_mapped_and_differentiated_for_each_example():
    def derivatives(function, stack, batches):
        gradient = jax.grad(lambda w, x: jnp.sin(function(w, x)).sum(), (0, 1))
        each_model = jax.vmap(gradient, (0, None))(stack, batches[0])
        return each_model, jax.vmap(gradient, (None, 0))(stack[0], batches)

    assert_same(derivatives, layer, normal(2, 3, 3, 8, 8) / 8, normal(2, 1, 2, 3, 8))


def test_maps_are_not_transposed_between_layers():
    def transposes(depth):
        def function(w, x):
            for _ in range(depth):
                y = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=NCHW)
                y = nn.softplus(y - y.mean(1, keepdims=True))
                x = x + lax.reduce_window(y, -np.inf, lax.max, (1, 1, 2, 2), (1,) * 4, "SAME")
            return x.sum()

        gradient = jax.grad(lambda x: tuned(function)(normal(8, 8, 3, 3), x[None]))
        text = jax.jit(jax.vmap(gradient)).lower(normal(3, 8, 5, 6)).as_text()
        shapes = re.findall(r"stablehlo.transpose.*-> tensor<(.*)xf32>", text)
        return sum(set("3568") <= set(shape.split("x")) for shape in shapes)

    assert 0 < transposes(1) == transposes(3)


def test_what_has_no_tuned_path_stays_native():
    def function(w, x):
        line = lax.conv(x[:, 0], w[0], (1,), "SAME")
        counts = lax.reduce_window((x > 0).astype(int), 0, lax.add, (1, 2, 2, 1), (1,) * 4, "SAME")
        return {"line": line, "counts": counts, "weights": w}

    arguments = normal(2, 3, 4, 2), normal(2, 3, 4, 5)
    assert_trees_close(jax.jit(tuned(function))(*arguments), function(*arguments), 1e-6)
