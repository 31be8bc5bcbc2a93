"""The one convolution and the one pooling, on maps laid out [height, width, batch, channels].

Accelerators use their native convolution. XLA's CPU convolution is slow on small maps and its
gradients are slower still inside loops, so there every case is a few matrix products, which
differentiate to any order at full speed. With the spatial axes first, none needs a transpose.

`prepare` does all the work that depends on the kernel alone, so that a query does it once.
"""

import dataclasses
import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax
from jaxtyping import Array, Float

from amm_jax.models.sparse import Sparse
from amm_jax.models.winograd import Axis, algorithm

Method = Literal["native", "pointwise", "patches", "winograd"]
# With fewer input channels the products are too thin to pay for the transforms.
_MIN_CHANNELS = 8


@dataclasses.dataclass(frozen=True)
class Convolution:
    rows: Axis
    columns: Axis
    method: Method

    @classmethod
    def plan(cls, shape: tuple[int, ...], kernel: int, stride: int) -> "Convolution":
        """The fastest method for maps of `shape`, padded by kernel // 2 as in torchvision."""
        rows, columns = (Axis(size, kernel, stride, kernel // 2) for size in shape[:2])
        method: Method = "patches"
        if jax.default_backend() != "cpu":
            method = "native"
        elif all(a.live.stop - a.live.start == 1 for a in (rows, columns)):
            method = "pointwise"
        elif kernel == 3 and shape[3] >= _MIN_CHANNELS:
            method = "winograd"
        return cls(rows, columns, method)

    def prepare(self, kernel: Float[Array, "kh kw cin cout"]) -> Float[Array, "..."]:
        """What `apply` needs of the kernel's live taps."""
        if self.method != "winograd":
            return kernel
        taps = np.kron(algorithm(self.rows).taps, algorithm(self.columns).taps)
        flat = jnp.asarray(taps, kernel.dtype) @ kernel.reshape(taps.shape[1], -1)
        return flat.reshape(-1, *kernel.shape[2:])

    def apply(
        self, x: Float[Array, "h w b cin"], weights: Float[Array, "..."]
    ) -> Float[Array, "oh ow b cout"]:
        """Multiplies in the precision of `weights`; all else, the result too, has that of `x`."""
        if self.method == "native":
            return lax.conv_general_dilated(
                x.astype(weights.dtype),
                weights,
                (self.rows.stride, self.columns.stride),
                [_live_padding(self.rows), _live_padding(self.columns)],
                dimension_numbers=("HWNC", "HWIO", "HWNC"),
            ).astype(x.dtype)
        if self.method == "pointwise":
            x = _phase(_phase(x, 0, self.rows.stride), 1, self.columns.stride)
            y = _product("nc,cd->nd", x.reshape(-1, x.shape[-1]), weights[0, 0])
            return y.reshape(*x.shape[:3], -1)
        if self.method == "patches":
            return _patches(x, weights, self.rows, self.columns)
        return _winograd(x, weights, self.rows, self.columns)


def kept(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """For a map with several readers: XLA's CPU back end would compute it again for each."""
    return lax.optimization_barrier(x) if jax.default_backend() == "cpu" else x


@jax.custom_jvp
def relu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Its gradient reads the output, which the next layer needs anyway, so the input can go."""
    return kept(jnp.maximum(x, 0))


relu.defjvps(lambda tangent, y, _: jnp.where(y > 0, kept(tangent), 0))


def max_pool(x: Float[Array, "h w b c"]) -> Float[Array, "oh ow b c"]:
    """3x3 windows at stride 2, padded by 1. The first of a tie gets the gradient."""
    if jax.default_backend() != "cpu":
        padding = ((1, 1), (1, 1), (0, 0), (0, 0))
        return lax.reduce_window(x, -jnp.inf, lax.max, (3, 3, 1, 1), (2, 2, 1, 1), padding)
    for dim in (1, 0):
        out = (x.shape[dim] + 1) // 2
        even, odd = jnp.unstack(_split(_pad(x, dim, 0, 2 * out, -np.inf), dim, 2), axis=dim + 1)
        before = _pad(odd, dim, 1, out, -np.inf)
        x = jnp.where(even >= odd, even, odd)
        x = jnp.where(before >= x, before, x)
    return x


def _product(formula: str, x: Array, weights: Array) -> Array:
    return jnp.einsum(formula, x.astype(weights.dtype), weights).astype(x.dtype)


def _live_padding(axis: Axis) -> tuple[int, int]:
    return axis.pad - axis.live.start, axis.pad - (axis.kernel - axis.live.stop)


def _pad(x: Array, dim: int, before: int, length: int, fill: float = 0) -> Array:
    """`before` fills in front of axis `dim`, then padded or cut to `length`."""
    widths = [(0, 0, 0)] * x.ndim
    widths[dim] = (before, length - before - x.shape[dim], 0)
    return lax.pad(x, jnp.asarray(fill, x.dtype), widths)


def _split(x: Array, dim: int, step: int) -> Array:
    return x.reshape(*x.shape[:dim], -1, step, *x.shape[dim + 1 :])


def _phase(x: Array, dim: int, stride: int) -> Array:
    """x[::stride] along `dim`, in a form whose gradient needs no interior padding."""
    x = _pad(x, dim, 0, -(-x.shape[dim] // stride) * stride)
    return lax.index_in_dim(_split(x, dim, stride), 0, dim + 1, keepdims=False)


@functools.cache
def _taps(axis: Axis, planes: int = 1) -> Sparse:
    """Rows [planes, size] to rows [taps, planes, out]: what each live tap sees."""
    each_plane = scipy.sparse.eye_array(planes)
    shifts = (
        np.eye(axis.size, k=tap - axis.pad)[:: axis.stride] for tap in range(axis.kernel)[axis.live]
    )
    return Sparse(scipy.sparse.vstack([scipy.sparse.kron(each_plane, s) for s in shifts]))


def _flat(matrix: Sparse, x: Array) -> Float[Array, "m rest"]:
    """Long rows vectorise best, as long as no reshape joins their loop."""
    return kept(matrix @ kept(x.reshape(matrix.matrix.shape[1], -1)))


def _patches(x: Array, kernel: Array, rows: Axis, columns: Axis) -> Array:
    """Patches times matrix, with the batch innermost: the channels are too few to copy fast."""
    (batch, channels), width = x.shape[2:], kernel.shape[1]
    x = _flat(_taps(columns), x.transpose(1, 3, 0, 2))
    x = x.reshape(width, columns.out, -1, batch).swapaxes(1, 2)
    kernel = kernel.reshape(-1, kernel.shape[-1])
    x = _flat(_taps(rows, width * channels), x).reshape(len(kernel), -1)
    return _product("kn,kc->nc", x, kernel).reshape(rows.out, columns.out, batch, -1)


@functools.cache
def _transforms(rows: Axis, columns: Axis) -> tuple[Sparse, Sparse, Sparse, Sparse]:
    """Into tiles down the map and across it, and out of them across and down."""
    down, across = algorithm(rows), algorithm(columns)
    shape = (*down.data.shape[:2], *across.data.shape[:2])
    # Tiles that share a product's weights lie together.
    by_product = np.arange(np.prod(shape)).reshape(shape).swapaxes(1, 2).ravel()
    each_row = scipy.sparse.eye_array(shape[0] * shape[1])
    data, output = (
        scipy.sparse.kron(each_row, matrix, "csr")
        for matrix in (
            across.data.reshape(-1, columns.size),
            across.output.reshape(columns.out, -1),
        )
    )
    return (
        Sparse(down.data.reshape(-1, rows.size)),
        Sparse(data[by_product]),
        Sparse(output[:, by_product]),
        Sparse(down.output.reshape(rows.out, -1)),
    )


def _winograd(x: Array, weights: Array, rows: Axis, columns: Axis) -> Array:
    down, across, back_across, back_down = _transforms(rows, columns)
    batch, channels = x.shape[2:]

    x = _flat(across, down @ x).reshape(len(weights), -1, channels)
    y = _flat(back_across, _product("pnc,pcd->pnd", x, weights))
    return back_down @ y.reshape(-1, columns.out, batch, weights.shape[-1])
