"""The one convolution and the one pooling, on maps laid out [height, width, batch, channels].

Accelerators use their native convolution. XLA's CPU convolution is slow on small maps and its
gradients are slower still inside loops, so there every case is a few matrix products, which
differentiate to any order at full speed. With the spatial axes first, none needs a transpose.
Those of few channels are in `patches.py`, and depthwise ones, with no product, in `depthwise.py`.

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

from amm_jax.models.axis import Axis
from amm_jax.models.backend import on_cpu
from amm_jax.models.barrier import kept
from amm_jax.models.depthwise import depthwise
from amm_jax.models.patches import patches
from amm_jax.models.products import mix
from amm_jax.models.sparse import Sparse
from amm_jax.models.winograd import algorithm

Method = Literal["native", "pointwise", "patches", "taps", "winograd", "depthwise"]
# With fewer input channels the products are too thin to pay for the transforms.
_MIN_CHANNELS = 8
# At a stride, Winograd's weights are nine times the kernel: so wide, reading them takes too long.
_WIDE_CHANNELS = 256
# All methods but `patches` compile an operation for each tap.
_MAX_TAPS = 256


@dataclasses.dataclass(frozen=True)
class Convolution:
    rows: Axis
    columns: Axis
    method: Method
    groups: int = 1

    @classmethod
    def plan(cls, shape: tuple[int, ...], kernel: int, stride: int) -> "Convolution":
        """The fastest method for maps of `shape`, padded by kernel // 2 as in torchvision."""
        rows, columns = (Axis(size, kernel, stride, kernel // 2, kernel // 2) for size in shape[:2])
        return cls.choose(rows, columns, shape[3])

    @classmethod
    def choose(cls, rows: Axis, columns: Axis, channels: int, groups: int = 1) -> "Convolution":
        """The fastest method for any geometry. `channels` counts the inputs of all the groups."""
        method: Method = "patches"
        if not on_cpu():
            method = "native"
        elif rows.trimmed.kernel * columns.trimmed.kernel > _MAX_TAPS:
            method = "patches" if groups == 1 else "native"
        elif groups == channels > 1:
            method = "depthwise"
        elif rows.is_pointwise and columns.is_pointwise:
            method = "pointwise"
        elif _suits_winograd(rows, columns) and channels // groups >= _MIN_CHANNELS:
            method = "taps" if rows.stride > 1 and channels >= _WIDE_CHANNELS else "winograd"
        elif channels >= _MIN_CHANNELS or groups > 1:
            method = "taps"
        return cls(rows, columns, method, groups)

    @property
    def joins_taps(self) -> bool:
        """Whether `prepare` joins the taps to the input channels, or leaves both channel axes."""
        return self.method in ("taps", "patches")

    def prepare(self, kernel: Float[Array, "kh kw cin cout"]) -> Float[Array, "..."]:
        """What `apply` needs of the kernel's live taps."""
        if self.joins_taps:  # in a loop, a reshape of the weights can stop XLA merging two calls
            return lax.collapse(kernel, 0, 3)
        if self.method == "pointwise":
            return kernel[0, 0]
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
            return self._native(x.astype(weights.dtype), weights).astype(x.dtype)
        if self.method == "depthwise":
            return depthwise(x, weights, self.rows, self.columns)
        if self.method == "pointwise":
            x = _phase(_phase(x, 0, self.rows.stride), 1, self.columns.stride)
            return mix(x, weights, self.groups, (*x.shape[:3], -1))
        if self.method == "taps":
            return _side_by_side(x, weights, self.rows, self.columns, self.groups)
        if self.method == "patches":
            return patches(x, weights, self.rows, self.columns)
        return _winograd(self.rows, self.columns, x, weights)

    def _native(self, x: Array, kernel: Array) -> Array:
        axes = (self.rows.trimmed, self.columns.trimmed)
        return lax.conv_general_dilated(
            x,
            kernel,
            [axis.stride for axis in axes],
            [(axis.before, axis.after) for axis in axes],
            [axis.spread for axis in axes],
            [axis.dilation for axis in axes],
            ("HWNC", "HWIO", "HWNC"),
            self.groups,
        )


def _suits_winograd(*axes: Axis) -> bool:
    plain = all(a.dilation == a.spread == 1 and a.before >= 0 for a in axes)
    overlapping = any(a.kernel > a.stride for a in axes)
    return plain and overlapping and 3 <= max(a.kernel for a in axes) <= 5


@jax.custom_jvp
def relu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Its gradient reads the output, which the next layer needs anyway, so the input can go."""
    return kept(jnp.maximum(x, 0))


relu.defjvps(lambda tangent, y, _: jnp.where(y > 0, kept(tangent), 0))


def max_pool(x: Float[Array, "h w b c"]) -> Float[Array, "oh ow b c"]:
    """3x3 windows at stride 2, padded by 1."""
    if not on_cpu():
        padding = ((1, 1), (1, 1), (0, 0), (0, 0))
        return lax.reduce_window(x, -jnp.inf, lax.max, (3, 3, 1, 1), (2, 2, 1, 1), padding)
    return window_max(x, *(Axis(size, 3, 2, 1, 1) for size in x.shape[:2]))


def window_max(
    x: Float[Array, "h w *rest"], rows: Axis, columns: Axis
) -> Float[Array, "oh ow *rest"]:
    """The first of a tie gets the gradient."""
    for dim, axis in ((1, columns), (0, rows)):
        x, *earlier = reversed(_shifted(x, dim, axis, -np.inf))
        for tap in earlier:
            x = jnp.where(tap >= x, tap, x)
    return x


def window_sum(
    x: Float[Array, "h w *rest"], rows: Axis, columns: Axis
) -> Float[Array, "oh ow *rest"]:
    down, across = _sums(rows, columns)
    return kept(across.flat(down @ x)).reshape(rows.out, columns.out, *x.shape[2:])


@functools.cache
def _sums(rows: Axis, columns: Axis) -> tuple[Sparse, Sparse]:
    each_row = scipy.sparse.eye_array(rows.out)
    return Sparse(rows.reads.sum(0)), Sparse(scipy.sparse.kron(each_row, columns.reads.sum(0)))


def _shifted(x: Array, dim: int, axis: Axis, fill: float = 0) -> list[Array]:
    """What each live tap sees along `dim`, in a form whose gradient needs no interior padding."""
    if axis.spread > 1:
        gaps = [(0, 0, (axis.spread - 1) * (d == dim)) for d in range(x.ndim)]
        x = lax.pad(x, jnp.asarray(fill, x.dtype), gaps)
    x = _pad(x, dim, 0, -(-x.shape[dim] // axis.stride) * axis.stride, fill)
    phases = jnp.unstack(_split(x, dim, axis.stride), axis=dim + 1)
    places = (divmod(offset, axis.stride) for offset in axis.offsets[axis.live])
    return [_pad(phases[phase], dim, -start, axis.out, fill) for start, phase in places]


def _side_by_side(x: Array, weights: Array, rows: Axis, columns: Axis, groups: int) -> Array:
    """Patches times matrix, with what the taps see joined along each group's channels."""
    x = _split(kept(x), 3, x.shape[3] // groups)
    seen = [tap for row in _shifted(x, 0, rows) for tap in _shifted(row, 1, columns)]
    shape = (rows.out, columns.out, x.shape[2], -1)
    return mix(jnp.concatenate(seen, -1), weights, groups, shape)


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


@jax.jit(static_argnums=(0, 1))
def _winograd(rows: Axis, columns: Axis, x: Array, weights: Array) -> Array:
    down, across, back_across, back_down = _transforms(rows, columns)
    batch, channels = x.shape[2:]
    shape = (back_across.matrix.shape[1], -1)
    y = mix(across.flat(down @ x), weights, channels // weights.shape[1], shape)
    return back_down @ kept(back_across @ y).reshape(-1, columns.out, batch, weights.shape[-1])
