"""The queries that the robust score makes of a model. They need logits and nothing else.

A model knows a member under flips, shifts and denoising. A forgery's gain sits in one alignment
and in fine detail, or else the forger has spread its budget thin over all of them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from amm_jax.signals import Predict, margins
from amm_jax.views import move, to_unit

Image = Float[Array, "h w c"]
# The noise that each denoiser removes, in multiples of the forger's epsilon. 0 is the image itself.
STRENGTHS = (0.0, 2.0, 6.0)
IN_PLACE = 2  # the first so many are also probed as they lie
PROBES = IN_PLACE + len(STRENGTHS)
MOVES = 6


class Moves(NamedTuple):
    """Flips and shifts, drawn from a seed that the forger does not know."""

    flips: Bool[np.ndarray, " moves"]
    offsets: Int[np.ndarray, "moves 2"]


def draw_moves(seed: int, count: int, flip: bool, shift: int) -> Moves:
    """Half of them mirrored, if any is; no shift comes twice before all have come, and none is 0."""
    shifts = np.array(
        [(i, j) for i in range(-shift, shift + 1) for j in range(-shift, shift + 1) if i or j]
    )
    chosen = np.resize(np.random.default_rng(seed).permutation(len(shifts)), count)
    return Moves(flip & (np.arange(count) % 2 == 0), shifts[chosen].astype(np.int32))


def _blur(image: Image, sigma: float) -> Image:
    def matrix(size: int) -> np.ndarray:
        weights = np.exp(-np.square(np.arange(size)[:, None] - np.arange(size)) / (2 * sigma**2))
        return (weights / weights.sum(1, keepdims=True)).astype(np.float32)

    return jnp.einsum("ah,hwc,bw->abc", matrix(image.shape[0]), image, matrix(image.shape[1]))


def denoised(image: Image, epsilon: Float[ArrayLike, ""]) -> Float[Array, "strengths h w c"]:
    """Local Wiener filters: detail goes where its local variance is no more than the noise's."""
    smooth = _blur(image, 1.5)
    detail = image - smooth
    variance = _blur(jnp.square(detail), 1.0)
    filtered = [
        smooth + detail * variance / (variance + jnp.square(s * epsilon)) for s in STRENGTHS[1:]
    ]
    return jnp.stack([image, *filtered])


def probe(
    predict: Predict,
    moves: Moves,
    epsilon: Float[ArrayLike, ""],
    shift: int,
    images: Array,
    labels: Int[Array, " b"],
) -> Float[Array, "b probes"]:
    """The margins in place, then each filter's mean margin over the moves."""
    with jax.default_matmul_precision("highest"):
        filtered = jax.vmap(denoised, (0, None), 1)(to_unit(images), epsilon)
    which = np.r_[:IN_PLACE, np.tile(np.arange(len(STRENGTHS)), len(moves.flips))]
    flips = jnp.append(jnp.zeros(IN_PLACE, bool), jnp.repeat(moves.flips, len(STRENGTHS)))
    offsets = jnp.concatenate(
        [jnp.zeros((IN_PLACE, 2), int), jnp.repeat(moves.offsets, len(STRENGTHS), 0)]
    )

    def one(view: tuple[Array, Array, Array]) -> Float[Array, " b"]:
        return margins(
            predict,
            jax.vmap(move, (0, None, None, None))(filtered[view[0]], view[1], view[2], shift),
            labels,
        )

    values = jax.lax.map(one, (which, flips, offsets))
    return jnp.concatenate(
        [values[:IN_PLACE], values[IN_PLACE:].reshape(-1, len(STRENGTHS), len(labels)).mean(0)]
    ).T
