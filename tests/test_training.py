"""What a job may start from."""

import jax.numpy as jnp
import numpy as np

from amm_jax import PureFunctions
from amm_jax.config.training import Train
from amm_jax.runtime.train import Job, train
from amm_jax.training import Recipe, Trainer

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
