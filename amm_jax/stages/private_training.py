"""`privacy.epsilon`: what DP-SGD cannot train, what it promises, and its trainer."""

import dataclasses

import jax
import numpy as np

from amm_jax.config import Config
from amm_jax.config.training import Train
from amm_jax.data.split import Split
from amm_jax.errors import InputError
from amm_jax.models import extras, tensors
from amm_jax.models.architecture import apply_training, init_variables, template
from amm_jax.models.probes import probes
from amm_jax.results import Promise
from amm_jax.stages.making import Making
from amm_jax.training import Trainer


def check_settings(config: Config, trains_any: bool) -> None:
    train = config.train or Train()
    if not trains_any:
        raise InputError(
            "privacy.epsilon trains with DP-SGD, and this audit trains nothing. Remove the target "
            "to train a private one. If the target was trained with DP-SGD, give its recipe in "
            "[train], and the shadows will be too."
        )
    if train.function is not None:
        raise InputError(
            "privacy.epsilon cannot clip the gradients inside train.function. Remove one of them. "
            "privacy.canaries tests a function that has DP-SGD of its own."
        )
    if train.mixup:
        raise InputError(
            "train.mixup puts a record into two gradients, so privacy.epsilon would not hold. "
            "Remove one of them."
        )
    extras.require("jax_privacy", "privacy.epsilon")


def check_architecture(making: Making) -> None:
    """In training, no record may reach another's output or a variable that is no parameter."""
    if making.built_in and set(template(making.architecture, making.input_shape)) == {"params"}:
        return
    key = jax.random.key(0)
    if making.fine_tuning is None:
        variables = init_variables(making.architecture, key, making.input_shape)
    else:
        variables = making.fine_tuning.start(0)
    forward = jax.jit(lambda v, x: apply_training(making.architecture, v, x, key, making.frozen))
    images = probes(making.input_shape)
    logits, changed = forward(variables, images[:2])
    beside_another, _ = forward(variables, images[::2])
    before = tensors.by_name(variables)
    after = tensors.by_name(tensors.without(changed, making.frozen))
    moved = [name for name in after if not np.array_equal(before[name], after[name])]
    if moved or not np.allclose(logits[0], beside_another[0], rtol=1e-4, atol=1e-6):
        where = f" ({moved[0]})" if moved else ""
        raise InputError(
            f"The architecture takes statistics of its batches in training{where}, as batch norm "
            "does, and privacy.epsilon does not cover those. Use group norm or layer norm, or "
            'keep pretrained statistics as they are with train.freeze, such as "trunk".'
        )


def promise(config: Config, split: Split, delta: float) -> Promise | None:
    """For every model of the audit, whatever its coins."""
    settings = config.privacy
    if settings.epsilon is None:
        return None
    from amm_jax.privacy import dp_sgd

    train = config.train or Train()
    records = split.expected_size(split.members)
    rate = min(1.0, train.batch_size / records)
    steps = train.epochs * -(-records // train.batch_size)
    return Promise(
        epsilon=settings.epsilon,
        noise_multiplier=dp_sgd.noise_for(settings.epsilon, delta, rate, steps),
        clip_norm=settings.clip_norm,
        sampling_rate=rate,
        steps=steps,
    )


def made_private(trainer: Trainer, promised: Promise, split: Split) -> Trainer:
    from amm_jax.privacy.dp_sgd import PrivateTrainer

    batch = min(trainer.recipe.batch_size, split.expected_size(split.members))
    recipe = dataclasses.replace(trainer.recipe, batch_size=batch)
    return PrivateTrainer(
        **vars(dataclasses.replace(trainer, recipe=recipe, step_count=promised.steps)),
        sampling_rate=promised.sampling_rate,
        clip_norm=promised.clip_norm,
        noise_multiplier=promised.noise_multiplier,
        most_records=max(len(split.members), len(split.shadow(0))) + len(split.canaries),
    )
