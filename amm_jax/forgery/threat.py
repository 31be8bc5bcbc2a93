"""The sets that a forger may move in."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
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
THREATS = {threat.norm: threat for threat in (LINF,)}
