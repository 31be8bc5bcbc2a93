import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax

import amm_jax
from amm_jax.forgery import catalogue, threat

SHAPE = (6, 6, 3)


def _linear(weights, bias, images):
    return images.reshape(len(images), -1) @ weights + bias[None]


def linear(weights, bias=None):
    bias = np.zeros(weights.shape[1]) if bias is None else bias
    return jax.tree_util.Partial(_linear, weights.astype(np.float32), np.float32(bias))


@pytest.fixture(scope="module")
def problem():
    rng = np.random.default_rng(1)
    images = rng.integers(0, 256, (12, *SHAPE)).astype(np.float32) / 255
    return amm_jax.init_model("mlp", jax.random.key(0), SHAPE, 4), images, rng.integers(0, 4, 12)


@pytest.mark.parametrize("method", sorted(set(catalogue.FORGERS) - {"score_aware", "hide"}))
def test_forgeries_are_8_bit_inside_the_ball_and_more_confident(problem, method):
    predict, images, labels = problem
    members = amm_jax.forge(predict, images, labels, 2 / 255, 10).images, labels
    options = {"members": members, "shadows": [predict], "flip": False, "shift": 0}
    forged = np.asarray(
        amm_jax.forge(predict, images, labels, 4.6 / 255, 40, method, **options).images
    )
    np.testing.assert_array_equal(forged, np.rint(forged * 255) / np.float32(255))
    assert (
        np.abs(forged - images).max() <= 4 / 255 + 1e-7 and 0 <= forged.min() <= forged.max() <= 1
    )
    assert (
        amm_jax.margins(predict, forged, labels).mean()
        > amm_jax.margins(predict, images, labels).mean() + 0.05
    )


@given(st.floats(1 / 255, 0.2), st.integers(0, 1000))
def test_rounding_stays_in_the_ball_of_an_image_off_the_grid(epsilon, seed):
    originals, noise = np.random.default_rng(seed).random((2, 1, *SHAPE), np.float32)
    levels = np.asarray(
        threat.LINF.to_grid(originals + epsilon * np.sign(noise - 0.5), originals, epsilon)
    )
    assert np.abs(levels / 255 - originals).max() <= epsilon + 1e-6


@pytest.mark.parametrize(
    "method", ["mfa", "mfa_fast", "i_fgsm", "i_bim", "i_pgd", "i_cw", "i_apgd", "cosine"]
)
@pytest.mark.parametrize("bias", [0.0, 30.0])  # at 30, float32's cross-entropy has no gradient left
def test_a_linear_model_s_optimum_is_the_corner_of_the_ball(problem, rng, method, bias):
    images, weights = problem[1], rng.normal(0, 0.1, (108, 2))
    forged = amm_jax.forge(
        linear(weights, [0, bias]), images, np.ones(12, int), 4 / 255, 100, method
    ).images
    corner = images + 4 / 255 * np.sign(weights[:, 1] - weights[:, 0]).reshape(SHAPE)
    np.testing.assert_allclose(forged, np.clip(corner, 0, 1), atol=1e-6)


def test_mfa_follows_the_paper_s_recurrence(problem, rng):
    images, labels, weights = problem[1].astype(float), problem[2], rng.normal(0, 3, (108, 4))
    x, momentum, epsilon = images.copy(), 0, 16 / 255
    for k in range(7):
        slope = (softmax(x.reshape(12, -1) @ weights, 1) - np.eye(4)[labels]) @ weights.T
        momentum = 0.75 * momentum + 0.25 * slope.reshape(x.shape)
        x -= epsilon / 4 * (1 + np.cos(np.pi * k / 7)) / 2 * np.sign(momentum)
        x = np.clip(np.clip(x, images - epsilon, images + epsilon), 0, 1)
    forged = amm_jax.forge(linear(weights), problem[1], labels, epsilon, 7).images
    assert (np.abs(forged - x) <= 0.501 / 255).mean() > 0.995


def test_matched_stops_at_the_members_margin(problem, rng):
    images, labels = np.repeat(problem[1][:1], 12, 0), np.ones(12, int)
    predict = linear(rng.normal(0, 1, (108, 2)))
    member = amm_jax.forge(predict, images, labels, 2 / 255).images
    goal = amm_jax.margins(predict, member, labels)
    forged = amm_jax.forge(
        predict, images, labels, 8 / 255, method="matched", members=(member, labels)
    ).images
    excess = amm_jax.margins(predict, forged, labels) - goal
    assert -1e-4 <= excess.min() <= excess.max() < 0.15
    unneeded = amm_jax.forge(
        predict, forged, labels, 8 / 255, method="matched", members=(images, labels)
    )
    np.testing.assert_array_equal(unneeded.images, forged)


def test_transfer_never_reads_the_target(problem, rng):
    _, images, labels = problem
    shadow, *targets = (linear(rng.normal(0, 1, (108, 4))) for _ in range(3))
    first, second = (
        amm_jax.forge(t, images, labels, method="transfer", shadows=[shadow], shift=1).images
        for t in targets
    )
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("order", [1, 2])
def test_the_gradient_norm_at_a_margin_of_40_is_float64_s(problem, rng, order):
    images, weights, bias = problem[1], rng.normal(0, 0.05, (108, 3)), np.array([41.0, 0, 0])
    logits = images.reshape(12, -1).astype(float) @ weights + bias
    margins = logits[:, 0] - np.logaddexp(logits[:, 1], logits[:, 2])
    slopes = weights[:, 0] - softmax(logits[:, 1:], 1) @ weights[:, 1:].T
    assert 38 < margins.mean() < 42
    norms = amm_jax.input_gradient_norm(linear(weights, bias), images, np.zeros(12, int), order)
    np.testing.assert_allclose(norms, expit(-margins) * np.linalg.norm(slopes, order, 1), rtol=1e-3)


@pytest.mark.parametrize("function", [amm_jax.margins, amm_jax.input_gradient_norm])
def test_signals_do_not_depend_on_batch_size_or_order_or_an_outer_jit(problem, function):
    predict, images, labels = problem
    expected = function(predict, images, labels)
    np.testing.assert_allclose(
        function(predict, images[::-1], labels[::-1], batch_size=5)[::-1], expected, rtol=1e-4
    )
    np.testing.assert_allclose(jax.jit(function)(predict, images, labels), expected, rtol=1e-4)


def test_a_new_epsilon_model_or_length_does_not_compile_again(problem, compilations):
    predict, images, labels = problem
    other = amm_jax.init_model("mlp", jax.random.key(1), SHAPE, 4)
    amm_jax.forge(predict, images, labels, 4 / 255, 3, batch_size=3)
    assert any("on_device" in name for name in compilations)
    compilations.clear()
    amm_jax.forge(other, images[:7], labels[:7], 8 / 255, 5, batch_size=3)
    assert compilations == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epsilon": 4}, '"4/255"'),
        ({"method": "nope"}, "no forger"),
        ({"method": "matched"}, "members="),
        ({"method": "transfer"}, "shadows="),
        ({"labels": np.full(12, 4)}, "classes"),
        ({"labels": np.zeros(5, int)}, "integer labels"),
        ({"images": np.full((12, *SHAPE), 2.0)}, r"\[0, 1\]"),
        ({"method": lambda predict, image, label: jnp.sqrt(image - 2).sum()}, "not finite"),
    ],
)
def test_bad_arguments_are_named(problem, change, message):
    with pytest.raises(amm_jax.InputError, match=message):
        amm_jax.forge(**dict(zip(("predict", "images", "labels"), problem, strict=True)) | change)


@pytest.mark.parametrize("epsilon", [0.02, 0.5, 1.5])  # at 0.02 a pixel's share is half a level
def test_in_the_l2_ball_a_linear_model_s_optimum_lies_along_its_weights(problem, rng, epsilon):
    images = (np.rint(problem[1] * 55 + 100) / 255).astype(np.float32)
    weights = rng.normal(0, 0.1, (108, 2))
    predict, labels = linear(weights, [0, 60]), np.ones(12, int)
    forged = np.asarray(amm_jax.forge(predict, images, labels, epsilon, norm=2).images)
    np.testing.assert_array_equal(forged, np.rint(forged * 255) / np.float32(255))
    changes = (forged - images).reshape(12, -1)
    assert np.linalg.norm(changes, axis=1).max() <= epsilon + 1e-5
    slope = weights[:, 1] - weights[:, 0]
    share = changes @ slope / (epsilon * np.linalg.norm(slope))
    assert share.min() > (0.8 if epsilon < 0.1 else 0.97)


@pytest.mark.parametrize("method", ["i_pgd", "matched", "adaptive"])
def test_every_kind_of_forger_stays_in_the_l2_ball(problem, method):
    predict, images, labels = problem
    members = amm_jax.forge(predict, images, labels, 0.2, 10, norm=2).images, labels
    forged = amm_jax.forge(predict, images, labels, 0.3, 40, method, norm=2, members=members).images
    lengths = np.linalg.norm((forged - images).reshape(12, -1), axis=1)
    assert 0.1 < lengths.max() <= 0.3 + 1e-5
