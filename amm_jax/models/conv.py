"""The one convolution and the one pooling, on maps laid out [height, width, batch, channels].

Accelerators use their native convolution. XLA's CPU convolution is slow on small maps and its
gradients are slower still inside loops, so there every case is a few matrix products, which
differentiate to any order at full speed. With the spatial axes first, none needs a transpose.

`prepare` does all the work that depends on the kernel alone, so that a query does it once.
"""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from amm_jax.models.winograd import TILE, Axis, algorithm

Method = Literal["native", "pointwise", "patches", "winograd"]
# Winograd's transforms are dense over an axis; past this many outputs it is cut into blocks.
_WHOLE_AXIS = 16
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
        rows, columns = (algorithm(_block(a)).taps for a in (self.rows, self.columns))
        flat = _leading(np.kron(rows, columns), kernel.reshape(-1, np.prod(kernel.shape[2:])))
        return flat.reshape(len(rows), len(columns), *kernel.shape[2:])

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
        # The barriers keep per-channel arithmetic from fusing with reshapes, which unvectorises it.
        y = _blocked_winograd(lax.optimization_barrier(x), weights, self.rows, self.columns)
        return lax.optimization_barrier(y)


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


def _windows(x: Array, dim: int, before: int, span: int, step: int, count: int) -> Array:
    """Axis `dim` becomes [count, span]: overlapping windows that start `step` apart."""
    reach = -(-span // step)
    x = _split(_pad(x, dim, before, (count + reach - 1) * step), dim, step)
    shifted = [lax.slice_in_dim(x, i, i + count, axis=dim) for i in range(reach)]
    shifted[-1] = lax.slice_in_dim(shifted[-1], 0, span - (reach - 1) * step, axis=dim + 1)
    return jnp.concatenate(shifted, dim + 1)


def _leading(matrix: np.ndarray, x: Float[Array, "*group n rest"]) -> Float[Array, "*group m rest"]:
    if matrix.shape[0] == matrix.shape[1] and (matrix == np.eye(len(matrix))).all():
        return x
    return jnp.broadcast_to(jnp.asarray(matrix, x.dtype), (*x.shape[:-2], *matrix.shape)) @ x


def _separable(rows: np.ndarray, columns: np.ndarray, x: Array) -> Array:
    """One matrix along each of the two leading axes of x; the others are flattened."""
    x = _leading(rows, x.reshape(rows.shape[1], -1))
    return _leading(columns, x.reshape(len(rows), columns.shape[1], -1))


def _patches(x: Array, kernel: Array, rows: Axis, columns: Axis) -> Array:
    """Patches times matrix, with the batch innermost: the channels are too few to copy fast."""
    batch, channels = x.shape[2:]
    kh, kw = kernel.shape[:2]
    x = lax.optimization_barrier(x.transpose(3, 0, 1, 2))
    for dim, axis, taps in ((2, columns, kw), (2, rows, kh)):
        reach = -(-taps // axis.stride)
        x = _split(
            _pad(x, dim, _live_padding(axis)[0], (axis.out + reach - 1) * axis.stride),
            dim,
            axis.stride,
        )
        phases = jnp.unstack(x, axis=dim + 1)
        x = jnp.stack(
            [
                lax.slice_in_dim(
                    phases[t % axis.stride], t // axis.stride, t // axis.stride + axis.out, axis=dim
                )
                for t in range(taps)
            ]
        )
        x = lax.optimization_barrier(x)
    x = x.reshape(kh * kw * channels, -1)
    y = _product("kn,kc->nc", x, kernel.reshape(len(x), -1))
    return y.reshape(rows.out, columns.out, batch, -1)


def _block(axis: Axis) -> Axis:
    """The axis that the transforms see: all of it, or one unpadded block."""
    if axis.out <= _WHOLE_AXIS:
        return axis
    return Axis((TILE - 1) * axis.stride + axis.kernel, axis.kernel, axis.stride, 0)


def _blocked_winograd(x: Array, weights: Array, rows: Axis, columns: Axis) -> Array:
    """Cuts long axes into overlapping blocks, which join the batch."""
    batch, channels = x.shape[2:]
    for dim, axis in ((1, columns), (0, rows)):
        block = _block(axis)
        if block == axis:
            x = jnp.expand_dims(x, dim)
        else:
            x = _windows(x, dim, axis.pad, block.size, TILE * axis.stride, -(-axis.out // TILE))
    down, height, across, width = x.shape[:4]
    x = x.transpose(1, 3, 0, 2, 4, 5).reshape(height, width, -1, channels)
    y = _winograd(x, weights, _block(rows), _block(columns))
    y = y.reshape(*y.shape[:2], down, across, batch, -1).transpose(2, 0, 3, 1, 4, 5)
    return y.reshape(down * y.shape[1], -1, *y.shape[4:])[: rows.out, : columns.out]


def _winograd(x: Array, weights: Array, rows: Axis, columns: Axis) -> Array:
    down, across = algorithm(rows), algorithm(columns)
    (products, tiles), channels = down.data.shape[:2], x.shape[-1]
    v = _separable(down.data.reshape(-1, rows.size), across.data.reshape(-1, columns.size), x)
    v = v.reshape(products, tiles, len(across.taps), -1, channels)
    # The tiles down the map share their weights: copy those or move the data, whichever is less.
    if v.shape[3] >= weights.shape[-1]:
        y = _product("aibnc,aibcd->aibnd", v, jnp.repeat(weights[:, None], tiles, axis=1))
    else:
        y = _product("aibnc,abcd->aibnd", v, weights)
    y = _separable(down.output.reshape(rows.out, -1), across.output.reshape(columns.out, -1), y)
    return y.reshape(rows.out, columns.out, x.shape[2], -1)
