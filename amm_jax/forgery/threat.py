"""The sets that a forger may move in."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

Images = Float[Array, "b h w c"]
Radius = Float[ArrayLike, ""]
_SLACK = 1e-4  # of a level, for float32's rounding of 1/255


class Threat(NamedTuple):
    """A ball around each original, cut to [0, 1]."""

    norm: str
    direction: Callable[[Images], Images]  # the steepest step of length 1 for a gradient
    project: Callable[[Images, Images, Radius], Images]  # (images, originals, radius)
    to_grid: Callable[[Images, Images, Radius], Images]  # 8-bit levels, 0 to 255, inside the ball
    label: Callable[[float], str]  # a radius as people write it
    change: str  # completes "Changing a non-member by at most RADIUS"


def _clip(images: Images, originals: Images, epsilon: Radius) -> Images:
    low = jnp.maximum(originals - epsilon, 0)
    high = jnp.minimum(originals + epsilon, 1)
    return jnp.clip(images, low, high)


def _round_in_box(images: Images, originals: Images, epsilon: Radius) -> Images:
    low = jnp.ceil((originals - epsilon) * 255 - _SLACK)
    high = jnp.floor((originals + epsilon) * 255 + _SLACK)
    return jnp.clip(jnp.clip(jnp.round(images * 255), low, high), 0, 255)


LINF = Threat(
    "inf", jnp.sign, _clip, _round_in_box, lambda radius: f"{radius * 255:.3g}/255", "in each pixel"
)


def _lengths(changes: Images) -> Float[Array, "b 1 1 1"]:
    return jnp.sqrt(jnp.square(changes).sum((1, 2, 3), keepdims=True))


def _unit(slopes: Images) -> Images:
    # A confident record's gradient is so small that its square would underflow.
    peak = jnp.abs(slopes).max((1, 2, 3), keepdims=True)
    scaled = slopes / jnp.where(peak > 0, peak, 1)
    return scaled / jnp.maximum(_lengths(scaled), 1)


def _pull_in(images: Images, originals: Images, epsilon: Radius) -> Images:
    changes = jnp.clip(images, 0, 1) - originals
    return originals + changes * jnp.minimum(1, epsilon / jnp.maximum(_lengths(changes), 1e-12))


def _round_in_sphere(images: Images, originals: Images, epsilon: Radius) -> Images:
    """The longest multiple of the change that is no longer than it once it is rounded.

    Plain rounding may leave the ball, or wipe out a change that is spread under half a level.
    """
    exact = originals * 255
    start = jnp.round(exact)
    changes = images * 255 - start
    radius = jnp.minimum(epsilon * 255, _lengths(images * 255 - exact)) + _SLACK
    # Uneven thresholds let pixels with equal changes step one after the other.
    thresholds = np.random.default_rng(0).uniform(0.4, 0.6, (1, *images.shape[1:]))

    def rounded(scale: Array) -> Images:
        levels = jnp.floor(jnp.abs(scale * changes) + thresholds.astype(np.float32))
        return jnp.clip(start + jnp.sign(changes) * levels, 0, 255)

    def bisect(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = jnp.sqrt(low * high)
        fits = _lengths(rounded(middle) - exact) <= radius
        return jnp.where(fits, middle, low), jnp.where(fits, high, middle)

    ones = jnp.ones_like(radius)
    return rounded(jax.lax.fori_loop(0, 20, bisect, (ones / 4096, ones * 4096))[0])


L2 = Threat(
    "2", _unit, _pull_in, _round_in_sphere, lambda radius: f"{radius:.3g} (L2)", "as a whole"
)
THREATS = {threat.norm: threat for threat in (LINF, L2)}
