"""Pixels and their transformations, shared by training, queries and forgers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, Shaped

Image = Float[Array, "h w c"]
# XLA divides by multiplying, which misses float32's k / 255 in the last place. k times the first
# part of 1 / 255 is exact, so the sum of the two products rounds as the quotient does.
_HEAD, _TAIL = np.float32(257 / 2**16), np.float32(1 / 255 - 257 / 2**16)


class Augmentation(NamedTuple):
    flip: bool
    shift: int


class Moves(NamedTuple):
    flips: Bool[ArrayLike, " moves"]
    offsets: Int[ArrayLike, "moves 2"]

    @property
    def reach(self) -> int:
        return int(np.abs(self.offsets).max())


def draw_moves(seed: int, count: int, flip: bool, shift: int) -> Moves:
    """No move, and then `count` moves: half of them mirrored if any is, and each shifted anew."""
    reach = range(-shift, shift + 1)
    shifts = np.array([(i, j) for i in reach for j in reach if i or j] or [(0, 0)])
    chosen = shifts[np.resize(np.random.default_rng(seed).permutation(len(shifts)), count)]
    return Moves(
        flip & (np.arange(count + 1) % 2 == 1), np.vstack([[0, 0], chosen]).astype(np.int32)
    )


def distinct_moves(count: int, flip: bool, shift: int, seed: int = 0) -> Moves:
    """At most `count`: no move, the mirror image if `flip`, and then random others."""
    reach = range(-shift, shift + 1)
    mirrors = (0, 1) if flip else (0,)
    shifted = np.array([(m, i, j) for m in mirrors for i in reach for j in reach if i or j], int)
    in_place = [(m, 0, 0) for m in mirrors]
    others = np.random.default_rng(seed).permutation(shifted.reshape(-1, 3))
    chosen = np.vstack([in_place, others])[:count]
    return Moves(chosen[:, 0].astype(bool), chosen[:, 1:].astype(np.int32))


def to_unit(images: Shaped[Array, "*shape"]) -> Float[Array, "*shape"]:
    """8-bit pixels as floats in [0, 1]. Floats pass through."""
    if images.dtype != jnp.uint8:
        return images
    levels = images.astype(np.float32)
    return levels * _HEAD + levels * _TAIL


def move(
    image: Shaped[Array, "h w c"],
    flip: Bool[ArrayLike, ""],
    offset: Int[ArrayLike, " 2"],
    reach: int,
) -> Shaped[Array, "h w c"]:
    """A mirror image if `flip`, then a crop `offset` from the centre of a zero-padded copy."""
    image = jnp.where(flip, image[:, ::-1], image)
    if not reach:
        return image
    padded = jnp.pad(image, ((reach, reach), (reach, reach), (0, 0)))
    return jax.lax.dynamic_slice(padded, (*(reach + jnp.asarray(offset)), 0), image.shape)


def draw(
    key: PRNGKeyArray, count: int, flip: bool, shift: int
) -> tuple[Bool[Array, " count"], Int[Array, "count 2"]]:
    draws = jax.random.uniform(key, (count, 3))
    return flip & (draws[:, 0] < 0.5), (draws[:, 1:] * (2 * shift + 1)).astype(jnp.int32) - shift


def flip_and_shift(
    key: PRNGKeyArray, images: Shaped[Array, "b h w c"], flip: bool, shift: int
) -> Shaped[Array, "b h w c"]:
    """The usual augmentation: each image gets a random flip and shift of its own."""
    if not flip and not shift:
        return images
    return jax.vmap(move, (0, 0, 0, None))(images, *draw(key, len(images), flip, shift), shift)
