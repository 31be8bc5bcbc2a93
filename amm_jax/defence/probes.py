"""The questions that the robust score puts to a model about one image.

A model knows a member under flips and shifts, while a forger must spread its budget over them.
And a forger leaves an imprint: its perturbation follows the sign of the model's gradient, whose
edges then show in the image's faintest detail. A real image's detail has no such alignment.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
from jaxtyping import Array, ArrayLike, Float, Int

from amm_jax.signals import Predict, example_margin
from amm_jax.views import Image, Moves, move

# The two bands of detail: a blur's width in pixels, and the amplitude that counts as faint.
_BANDS = ((0.8, 1 / 255), (1.5, 2 / 255))


class Answers(NamedTuple):
    """Axis "2" is the image as it lies, and then the mean over the moves."""

    target: Float[ArrayLike, "*n 2"]  # margins
    reference: Float[ArrayLike, "*n shadows 2"]  # the OUT shadows' margins
    denoised: Float[ArrayLike, "*n 2"]  # the target's margins without the faint detail
    imprint: Float[ArrayLike, "*n 2 bands"]  # the only answer that needs gradients


def still_and_moved(values: Float[Array, "moves *rest"]) -> Float[Array, "2 *rest"]:
    return values.__array_namespace__().stack([values[0], values[1:].mean(0)])


def cleaned(pixels: Any, dead_zone: Any) -> Any:
    """Without what lies within `dead_zone` of black or white. From twice that on, unchanged.

    A blank background holds nothing of a member, and would be a forger's largest canvas.
    """
    xp = pixels.__array_namespace__()
    dark = xp.minimum(pixels, xp.maximum(2 * (pixels - dead_zone), 0))
    return xp.maximum(dark, xp.minimum(2 * (dark + dead_zone) - 1, 1))


def _blur(image: Image, sigma: float) -> Image:
    def matrix(size: int) -> np.ndarray:
        weights = np.exp(-np.square(np.arange(size)[:, None] - np.arange(size)) / (2 * sigma**2))
        return (weights / weights.sum(1, keepdims=True)).astype(np.float32)

    return jnp.einsum("ah,chw,bw->cab", matrix(image.shape[1]), image, matrix(image.shape[2]))


def faint_detail(image: Image) -> Float[Array, "bands h w c"]:
    """Detail of low local variance, in opponent colours: what a Wiener filter would remove."""
    colours = scipy.fft.dct(np.eye(image.shape[2], dtype=np.float32), axis=0, norm="ortho")
    planes = jnp.einsum("dc,hwc->dhw", colours, image)

    def band(sigma: float, faint: float) -> Array:
        detail = planes - _blur(planes, sigma)
        kept = detail * faint**2 / (_blur(jnp.square(detail), 1.0) + faint**2)
        return kept - _blur(kept, sigma)

    return jnp.einsum("dc,bdhw->bhwc", colours, jnp.stack([band(*b) for b in _BANDS]))


def imprint(
    detail: Float[Array, "bands h w c"], slopes: Float[Array, "2 h w c"]
) -> Float[Array, "2 bands"]:
    """The correlation of each band with the sign of each gradient, in standard deviations."""
    length = jnp.sqrt(jnp.square(detail).sum((1, 2, 3)) + 1e-10)
    return jnp.einsum("bhwc,shwc->sb", detail, jnp.sign(slopes)) / length[None]


def moved_margin(
    image: Image, predict: Predict, label: Int[Array, ""], one: Moves, shift: int
) -> Float[Array, ""]:
    return example_margin(predict, move(image, *one, shift), label)


def probe(
    predict: Predict,
    moves: Moves,
    shift: int,
    dead_zone: float,
    image: Image,
    label: Int[Array, ""],
) -> dict[str, Array]:
    """The target's part of the answers."""
    detail = faint_detail(image)
    image = cleaned(image, dead_zone)

    def ask(one: Moves) -> tuple[Array, Array, Array]:
        question = (predict, label, one, shift)
        value, slope = jax.value_and_grad(moved_margin)(image, *question)
        return value, slope, moved_margin(image - detail[-1], *question)

    views, slopes, denoised = jax.lax.map(ask, moves)
    return {
        "views": views,
        "denoised": still_and_moved(denoised),
        "imprint": imprint(detail, still_and_moved(slopes)),
    }
