"""Forging and signals for any `predict`, on arrays of any length, across all the devices."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from amm_jax import signals
from amm_jax.config.schema import parse_epsilon
from amm_jax.errors import InputError
from amm_jax.forgery import forgers, objectives
from amm_jax.models.model import count_outputs, for_queries, is_traced, map_pixels
from amm_jax.runtime import devices
from amm_jax.runtime.mapping import BATCHES_PER_CALL, map_records
from amm_jax.signals import Predict
from amm_jax.views import to_unit

Images = Float[ArrayLike, "n h w c"]
Labels = Int[ArrayLike, " n"]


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
    if precision not in ("float32", "bfloat16"):
        raise InputError(f"The precision is float32 or bfloat16, not {precision!r}.")
    predict = for_queries(predict, images.shape[1:], precision)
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


def checked_epsilon(epsilon: float | str) -> float:
    try:
        return parse_epsilon(epsilon)
    except ValueError as error:
        raise InputError(f"epsilon: {error}.") from None


def check_steps(steps: int) -> None:
    if steps < 1:
        raise InputError(f"steps must be 1 or more, not {steps}.")


def _over(
    predict: Predict,
    function: Callable[..., PyTree],
    static: tuple[Hashable, ...],
    shared: PyTree,
    columns: Sequence[Any],
    batch_size: int | None,
    per_call: int = BATCHES_PER_CALL,
) -> PyTree:
    if is_traced((shared, columns)):  # inside the caller's own jit or vmap
        return function(*static, shared, *columns)
    if batch_size is None:
        batch_size = devices.default_batch_size(map_pixels(predict, columns[0].shape[1:]))
        each = max(2, -(-len(columns[0]) // jax.local_device_count()))  # one row multiplies slowly
        if 2 * each <= batch_size:  # a handful of images is not padded to whole batches
            batch_size, per_call = 1 << (each - 1).bit_length(), 1
    return map_records(function, static, shared, columns, batch_size, per_call)


def _log_norms(ord: float, predict: Predict, images: Array, labels: Array) -> Array:
    return signals.log_gradient_norms(predict, images, labels, ord)


def margins(
    predict: Predict, images: Images, labels: Labels, *, batch_size: int | None = None
) -> Float[Array, " n"]:
    """z_y - logsumexp(z_j, j != y) for each image: the signal that all the attacks read."""
    predict, *columns = _checked(predict, images, labels)
    return jax.device_put(_over(predict, signals.margins, (), predict, columns, batch_size))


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
    predict, *columns = _checked(predict, images, labels)
    log_norms = _over(predict, _log_norms, (ord,), predict, columns, batch_size)
    return jax.device_put(log_norms) if log else jnp.exp(log_norms)


def forge(
    predict: Predict,
    images: Images,
    labels: Labels,
    epsilon: float | str = 4 / 255,
    steps: int = 100,
    method: str | Callable[[Predict, Array, Array], Array] = "mfa",
    *,
    members: tuple[Images, Labels] | None = None,
    shadows: Sequence[Predict] = (),
    weight: float = 2.0,
    flip: bool = True,
    shift: int = 4,
    seed: int = 0,
    precision: str = "float32",
    batch_size: int | None = None,
) -> Forgery:
    """Perturbs each image, by `epsilon` at most, so that it passes for a member.

    `method` is a forger's name or an objective `(predict, image, label) -> scalar` to raise.
    `steps` is MFA's number: the cheaper forgers take a fixed share of it. `adaptive` (with its
    `weight`), `matched` and `eot_matched` imitate `members`; `transfer` needs `shadows`; `flip`
    and `shift` give the views of `eot` and `transfer`.
    """
    target, images, labels = _checked(predict, images, labels, precision)
    if not is_traced((epsilon, steps)) and (isinstance(epsilon, str) or epsilon != 0):
        epsilon = checked_epsilon(epsilon)
    check_steps(steps)
    base, over_views = (
        forgers.MATCHED.get(method, (method, None)) if isinstance(method, str) else (None, None)
    )
    if base is not None and base not in forgers.FORGERS:
        raise InputError(
            f"There is no forger {method!r} for a lone model. Choose from "
            f"{', '.join([*forgers.FORGERS, *forgers.MATCHED])}. score_aware needs an audit: use "
            "forge_images."
        )
    if members is None and (over_views is not None or method == "adaptive"):
        raise InputError(f"{method} imitates members: give members=(images, labels).")
    if method == "transfer" and not shadows:
        raise InputError("transfer forges on other models: give shadows=[predict, ...].")

    knowledge = objectives.Knowledge(
        target,
        tuple(for_queries(shadow, images.shape[1:], precision) for shadow in shadows),
        0.0 if members is None else margins(predict, *members),
        0.0 if members is None else jnp.median(input_gradient_norm(predict, *members, log=True)),
        float(weight),
        flip=flip,
        shift=shift,
    )
    forger = forgers.custom(method) if callable(method) else forgers.FORGERS[base or method]
    shared = (knowledge, forger.budget(epsilon, steps))
    seeds = np.random.default_rng(seed).integers(2**32, size=len(images), dtype=np.uint32)
    forged, finite = _over(
        target,
        forgers.forge_batch,
        (forger.ascent,),
        shared,
        (images, labels, seeds),
        batch_size,
        1,
    )
    if not is_traced(finite) and not finite.all():
        raise InputError(
            f"The gradient for image {int(finite.argmin())} is not finite. Check the model and "
            "the objective."
        )
    if over_views is not None:
        forged = _over(
            target,
            forgers.match_batch,
            (over_views,),
            shared,
            (images, forged, labels, seeds),
            batch_size,
            1,
        )
    return Forgery(jax.device_put(to_unit(forged)), forger.steps_for(steps))
