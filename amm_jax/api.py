"""Forging and signals for any `predict`, on arrays of any length, across all the devices."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from amm_jax import measurements, signals
from amm_jax.config.schema import checked_budget, checked_norm
from amm_jax.errors import InputError
from amm_jax.forgery import aware, catalogue
from amm_jax.forgery.forger import Forger
from amm_jax.forgery.objectives import Knowledge
from amm_jax.forgery.profile import profile_members
from amm_jax.forgery.threat import THREATS
from amm_jax.models.model import count_outputs, for_queries, has_gradients, is_traced, map_pixels
from amm_jax.models.precision import SETTINGS, for_forging
from amm_jax.program import Over, Program
from amm_jax.runtime.mapping import map_arrays
from amm_jax.signals import Predict
from amm_jax.views import to_unit

Images = Float[ArrayLike, "n h w c"]
Labels = Int[ArrayLike, " n"]
_TRIED_IMAGES = 64


class Forgery(NamedTuple):
    images: Float[Array, "n h w c"]  # on the 8-bit grid, inside the ball and [0, 1]
    steps: int  # of gradient ascent, for each image


def _checked(
    predict: Predict, images: Any, labels: Any, precision: str = "float32"
) -> tuple[Predict, Any, Any]:
    traced = is_traced((predict, images, labels))
    images, labels = (jnp.asarray(x) if traced else np.asarray(x) for x in (images, labels))
    try:
        chex.assert_shape(images, (None, None, None, None))
        chex.assert_shape(labels, images.shape[:1])
        chex.assert_type(labels, int if labels.dtype.kind != "u" else labels.dtype)
    except AssertionError as error:
        raise InputError(
            f"Give images [n, height, width, channels] and n integer labels, not {images.shape} "
            f"and {labels.dtype} {labels.shape}."
        ) from error
    if not traced:
        if not len(images):
            raise InputError("There are no images.")
        if images.dtype != np.uint8 and not (
            images.dtype.kind == "f" and images.min() >= -1e-6 and images.max() <= 1 + 1e-6
        ):
            raise InputError(
                "Pixels must be uint8, or floats in [0, 1] before any normalisation. These are "
                f"{images.dtype} from {images.min()} to {images.max()}."
            )
    tried = None if traced else images[:_TRIED_IMAGES]
    predict = for_queries(predict, images.shape[1:], precision, tried)
    if not traced:
        classes = count_outputs(predict, images.shape[1:])
        if labels.min() < 0 or labels.max() >= classes:
            raise InputError(
                f"The labels run from {labels.min()} to {labels.max()}, and the model's classes "
                f"from 0 to {classes - 1}."
            )
    return (
        predict,
        images.astype(np.float32) if images.dtype.kind != "u" and images.itemsize < 4 else images,
        labels.astype(np.int32),
    )


def _require_gradients(models: Sequence[Predict], name: str) -> None:
    if not all(map(has_gradients, models)):
        raise InputError(
            f"{name} needs gradients, which a black box does not give. Give a PyTorch module or a "
            'JAX function, or forge with method="transfer" on shadows that are.'
        )


def _over(predict: Predict, images: Any, batch_size: int | None) -> Over:
    return functools.partial(map_arrays, map_pixels(predict, images.shape[1:]), batch_size)


def _margins(predict: Predict, images: Array, labels: Array) -> dict[str, Array]:
    return {"margins": signals.margins(predict, images, labels)}


def margins(
    predict: Predict, images: Images, labels: Labels, *, batch_size: int | None = None
) -> Float[Array, " n"]:
    """z_y - logsumexp(z_j, j != y) for each image: the signal that all the attacks read."""
    predict, images, labels = _checked(predict, images, labels)
    over = _over(predict, images, batch_size)
    return jax.device_put(over(Program("margins", _margins), predict, (images, labels))["margins"])


def input_gradient_norm(
    predict: Predict,
    images: Images,
    labels: Labels,
    ord: float = 1,
    *,
    log: bool = False,
    batch_size: int | None = None,
) -> Float[Array, " n"]:
    """The norm of the loss's gradient in each image. Past a margin of 87 only its `log` is > 0."""
    predict, images, labels = _checked(predict, images, labels)
    over = _over(predict, images, batch_size)
    _require_gradients([predict], "input_gradient_norm")
    program = measurements.gradient_norms(ord).program
    log_norms = over(program, (predict, None), (images, labels))["log_norm"]
    return jax.device_put(log_norms) if log else jnp.exp(log_norms)


def _forger(method: str | catalogue.Objective | Forger) -> Forger:
    if not isinstance(method, str):
        return catalogue.custom("custom", method)
    alone = [name for name in catalogue.FORGERS if name != aware.SCORE_AWARE.name]
    if method not in alone:
        raise InputError(
            f"There is no forger {method!r} for a lone model. Choose from {', '.join(alone)}. "
            "score_aware needs an audit: use forge_images."
        )
    return catalogue.FORGERS[method]


def forge(
    predict: Predict,
    images: Images,
    labels: Labels,
    epsilon: float | str = 4 / 255,
    steps: int = 100,
    method: str | catalogue.Objective | Forger = "mfa",
    *,
    norm: float | str = "inf",
    members: tuple[Images, Labels] | None = None,
    shadows: Sequence[Predict] = (),
    weight: float = 2.0,
    flip: bool = True,
    shift: int = 4,
    seed: int = 0,
    precision: str = "auto",
    batch_size: int | None = None,
) -> Forgery:
    """Perturbs each image, by `epsilon` at most in `norm`, so that it passes for a member.

    `method` is a forger's name or an objective `(predict, image, label) -> scalar` to raise.
    `steps` is MFA's number: the cheaper forgers take a fixed share of it. `adaptive` (with its
    `weight`), `matched` and `eot_matched` imitate `members`; `transfer` needs `shadows`; `flip`
    and `shift` give the views of `eot` and `transfer`. `precision` is as `run.precision`.
    """
    if precision not in SETTINGS:
        raise InputError(f"The precision is one of {', '.join(SETTINGS)}, not {precision!r}.")
    precision = for_forging(precision, predict)
    target, images, labels = _checked(predict, images, labels, precision)
    threat = THREATS[checked_norm(norm)]
    if not is_traced((epsilon, steps)) and (isinstance(epsilon, str) or epsilon != 0):
        epsilon = checked_budget(epsilon, steps, threat.norm)
    forger = dataclasses.replace(_forger(method), threat=threat, weight=float(weight))
    if forger.uses_members and members is None:
        raise InputError(f"{forger.name} imitates members: give members=(images, labels).")
    if forger.uses_shadows and not shadows:
        raise InputError(f"{forger.name} forges on other models: give shadows=[predict, ...].")

    over = _over(target, images, batch_size)
    own_shadows = tuple(for_queries(shadow, images.shape[1:], precision) for shadow in shadows)
    _require_gradients(own_shadows if forger.uses_shadows else (), forger.name)
    _require_gradients([target] if forger.uses_target else (), forger.name)
    knowledge = Knowledge(target, own_shadows, flip=flip, shift=shift)
    if forger.uses_members and members is not None:
        profile = profile_members(over, *_checked(predict, *members), flip, shift, norm=1)
        knowledge = dataclasses.replace(knowledge, members=profile)
    seeds = np.random.default_rng(seed).integers(2**32, size=len(images), dtype=np.uint32)
    forged = forger.run(over, knowledge, epsilon, steps, (images, labels, seeds))
    if not is_traced(forged) and not forged["finite"].all():
        raise InputError(
            f"The gradient for image {int(forged['finite'].argmin())} is not finite. Check the "
            "model and the objective."
        )
    return Forgery(jax.device_put(to_unit(forged["images"])), forger.steps_for(steps))
