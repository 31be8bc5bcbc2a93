"""One axis of a convolution as three small matrices (Toom-Cook; Lavin and Gray 2016).

With `data` D, `taps` G and `output` A, a tile of outputs is A @ ((G @ kernel) * (D @ input)).
Each row of G is one product of channel matrices, which is where a convolution spends its time:
four outputs of a 3-tap kernel take 6 products and not 12, so a 3x3 kernel takes a quarter.
"""

import functools
from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Float

from amm_jax.models.axis import Axis

TILE = 4
# Pairs of opposite points make the matrices sparse. Near-reciprocal ones keep float32 rounding
# near 1e-6 of the output's scale.
_POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)


class Algorithm(NamedTuple):
    data: Float[np.ndarray, "products tiles inputs"]
    taps: Float[np.ndarray, "products kernel"]
    output: Float[np.ndarray, "outputs products tiles"]


def _toom_cook(outputs: int, taps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(D, G, A) of an unpadded stride-1 correlation, with the last point at infinity."""
    if outputs == 1:
        return np.eye(taps), np.eye(taps), np.ones((1, taps))
    if taps == 1:
        return np.eye(outputs), np.ones((outputs, 1)), np.eye(outputs)
    products = outputs + taps - 1

    def powers(count: int) -> np.ndarray:
        finite = np.vander(_POINTS[: products - 1], count, increasing=True)
        return np.vstack([finite, np.eye(count)[-1]])

    return np.linalg.inv(powers(products)).T.round(14), powers(taps), powers(outputs).T


@functools.cache
def algorithm(axis: Axis) -> Algorithm:
    """The matrices for a whole axis, padding included. `taps` covers the live taps only."""
    if axis == Axis(2, 3, 1, 1, 1):  # a 2x2 Toeplitz matrix, by Karatsuba's three products
        return Algorithm(
            np.array([[1.0, 1], [0, 1], [1, 0]])[:, None],
            np.array([[0.0, 1, 0], [0, -1, 1], [1, -1, 0]]),
            np.array([[1.0, 1, 0], [1, 0, 1]])[..., None],
        )
    longest = -(-axis.kernel // axis.stride)  # of the phases below
    tile = min(TILE, axis.out, len(_POINTS) + 2 - longest)
    tiles = -(-axis.out // tile)
    span = (tile - 1) * axis.stride + axis.kernel
    # A strided convolution is the sum of one stride-1 convolution for each phase.
    phases = range(min(axis.stride, axis.kernel))
    parts = [_toom_cook(tile, len(range(p, axis.kernel, axis.stride))) for p in phases]
    inputs = [np.eye(span)[p :: axis.stride][: len(d)] for p, (d, _, _) in enumerate(parts)]
    window = scipy.linalg.block_diag(*(d for d, _, _ in parts)) @ np.vstack(inputs)
    taps = np.vstack(
        [g @ np.eye(axis.kernel)[p :: axis.stride] for p, (_, g, _) in enumerate(parts)]
    )
    gather = np.hstack([a for _, _, a in parts])

    step = tile * axis.stride
    data = np.zeros((len(window), tiles, tiles * step + span + axis.before + axis.size))
    output = np.zeros((tiles * tile, len(window), tiles))
    for i in range(tiles):
        data[:, i, i * step : i * step + span] = window
        output[i * tile : (i + 1) * tile, :, i] = gather
    data = data[..., axis.before : axis.before + axis.size]
    used = data.any(axis=(1, 2))
    return Algorithm(data[used], taps[used][:, axis.live], output[: axis.out, used])
