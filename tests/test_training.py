"""What a job may start from."""

import jax
import jax.numpy as jnp
import numpy as np

from amm_jax import PureFunctions
from amm_jax.config.training import Train
from amm_jax.runtime.train import Job, train
from amm_jax.training import Recipe, Softening, Trainer

BIAS_ONLY = PureFunctions(
    lambda key, images: jnp.zeros(3), lambda bias, images: jnp.tile(bias, (len(images), 1))
)
IMAGES = np.zeros((8, 2, 2, 1), np.uint8)


def recipe_with(**changes):
    return Recipe(**Train().recipe() | changes)


def trained(trainer, images, labels, start=None, seed=0):
    """The variables that one job ends with."""
    saved = []
    job = Job(
        "model", trainer, seed, images, labels, lambda _: None, lambda _, s: saved.append(s), start
    )
    train([job], 1e9, lambda _: None)
    return saved[-1].variables


def test_a_job_starts_from_given_variables():
    recipe = recipe_with(epochs=1, batch_size=8, learning_rate=1.0, weight_decay=0)
    bias = np.log(np.array([0.5, 0.25, 0.25], np.float32))
    trainer = Trainer(BIAS_ONLY, recipe, (2, 2, 1), 1)
    variables = trained(trainer, IMAGES, np.zeros(8, int), start={"params": bias})
    np.testing.assert_allclose(variables["params"] - bias, [0.5, -0.25, -0.25], atol=1e-6)


def test_label_smoothing_spreads_its_share_over_all_classes():
    recipe = recipe_with(epochs=1, batch_size=8, learning_rate=1.0, weight_decay=0)
    trainer = Trainer(BIAS_ONLY, recipe, (2, 2, 1), 1, softening=Softening(label_smoothing=0.3))
    variables = trained(trainer, IMAGES, np.zeros(8, int))
    np.testing.assert_allclose(variables["params"], np.array([0.8, 0.1, 0.1]) - 1 / 3, atol=1e-6)


def test_mixup_mixes_images_and_labels_alike():
    """A model that answers with the image, as shares of the classes, has nothing left to learn."""
    reads = PureFunctions(lambda key, x: jnp.ones(()), lambda w, x: w * jnp.log(x[:, 0, 0] + 1e-9))
    trainer = Trainer(reads, recipe_with(), (1, 1, 3), 1, softening=Softening(mixup=1.0))
    batch = (jnp.eye(3).reshape(3, 1, 1, 3), jnp.arange(3))
    gradients = jax.jit(jax.vmap(lambda key: trainer.gradients({"params": 1.0}, key, *batch)))
    (losses, _), slopes = gradients(jax.random.split(jax.random.key(0), 500))
    np.testing.assert_allclose(slopes, 0, atol=1e-5)
    assert abs(losses.mean() - 0.5) < 0.03  # the mean entropy of a uniform share
