"""A depthwise convolution on a CPU: one vectorised pass that adds up shifted copies of the map.

JAX's own derivative of that pass would write a padded map for every tap. Here the gradient in the
map is a depthwise convolution again, and the gradient in the kernel is one loop over tiles.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from amm_jax.models.axis import Axis
from amm_jax.models.barrier import kept

# The channels come in blocks, and the batch lies either outside the spatial axes or inside them.
Map = Float[Array, "blocks outer h w inner c"]
Kernel = Float[Array, "blocks 1 kh kw 1 c"]

_TILE = 4  # outputs along each axis, in one step of the kernel's gradient
# With more taps, the rows that one output reads leave the cache before the next reads them. A block
# of channels at a time keeps them there, which pays for transposing the map.
_MAX_UNBLOCKED_TAPS = 25
_BLOCK = 8


def depthwise(
    x: Float[Array, "h w b c"], kernel: Float[Array, "kh kw 1 cout"], rows: Axis, columns: Axis
) -> Float[Array, "oh ow b cout"]:
    """`kernel` holds the live taps."""
    channels = kernel.shape[-1]
    if channels > x.shape[-1]:
        x = jnp.repeat(x, channels // x.shape[-1], axis=-1)
    convolve = functools.partial(_convolve, rows.trimmed, columns.trimmed)
    if kernel.size // channels <= _MAX_UNBLOCKED_TAPS or channels % _BLOCK:
        return convolve(x[None, None], kernel[None, None])[0, 0]

    def blocked(array: Array) -> Map:
        return array.reshape(*array.shape[:3], -1, 1, _BLOCK).transpose(3, 2, 0, 1, 4, 5)

    y = convolve(blocked(x), kept(blocked(kernel))).transpose(2, 3, 1, 0, 4, 5)
    return kept(y.reshape(*y.shape[:3], channels))


def _add_products(pairs: Iterable[tuple[Array, Array]]) -> Array:
    return functools.reduce(lax.add, itertools.starmap(lax.mul, pairs))


def _resized(x: Map, size: Sequence[int]) -> tuple[int, ...]:
    return (*x.shape[:2], *size, *x.shape[4:])


def _padded(x: Map, *widths: tuple[int, int, int]) -> Map:
    none = [(0, 0, 0)] * 2
    return kept(lax.pad(x, jnp.zeros((), x.dtype), [*none, *widths, *none]))


def _grid(x: Map, first: Sequence[int], size: Sequence[int], steps: Sequence[int]) -> Map:
    """The points of a map that lie `steps` apart, from `first` on."""
    stops = [a + (n - 1) * step + 1 for a, n, step in zip(first, size, steps, strict=True)]
    return lax.slice(x, (0, 0, *first, 0, 0), _resized(x, stops), (1, 1, *steps, 1, 1))


def _point(x: Map, row: int, column: int) -> Map:
    return _grid(x, (row, column), (1, 1), (1, 1))


def _phases(axis: Axis) -> tuple[int, tuple[int, int, int], list[dict[int, int]]]:
    """The outputs [p::spread] all use the same taps, since the others fall between the inputs.

    Returns the length of such a phase, the padding, and where each phase's taps start to read.
    """
    length = -(-axis.out // axis.spread)
    before = max(0, -(-axis.before // axis.spread))
    starts = [
        {
            tap: before + (phase * axis.stride + offset) // axis.spread
            for tap, offset in enumerate(axis.offsets)
            if (phase * axis.stride + offset) % axis.spread == 0
        }
        for phase in range(axis.spread)
    ]
    last = max(start for phase in starts for start in phase.values()) + (length - 1) * axis.stride
    return length, (before, max(0, last + 1 - before - axis.size), 0), starts


@jax.jit(static_argnums=(0, 1))
def _shift_and_add(rows: Axis, columns: Axis, x: Map, kernel: Kernel) -> Map:
    height, row_padding, row_phases = _phases(rows)
    width, column_padding, column_phases = _phases(columns)
    x = _padded(x, row_padding, column_padding)
    strides = (rows.stride, columns.stride)

    def phase(down: dict[int, int], across: dict[int, int]) -> Map:
        if not down or not across:
            return jnp.zeros(_resized(x, (height, width)), x.dtype)
        pairs = (
            (_grid(x, (down[i], across[j]), (height, width), strides), _point(kernel, i, j))
            for i, j in itertools.product(down, across)
        )
        return kept(_add_products(pairs))

    lines = [jnp.stack([phase(down, across) for across in column_phases], 4) for down in row_phases]
    y = jnp.stack(lines, 3).reshape(_resized(x, (height * rows.spread, width * columns.spread)))
    return y[:, :, : rows.out, : columns.out]


@jax.jit(static_argnums=(0, 1))
def _kernel_gradient(rows: Axis, columns: Axis, x: Map, cotangent: Map) -> Kernel:
    axes = (rows, columns)
    tile = [min(_TILE, axis.out) for axis in axes]
    tiles = [-(-axis.out // size) for axis, size in zip(axes, tile, strict=True)]
    extra = [-axis.out % size for axis, size in zip(axes, tile, strict=True)]
    widths = [
        (axis.before, axis.after + more * axis.stride, axis.spread - 1)
        for axis, more in zip(axes, extra, strict=True)
    ]
    x = _padded(x, *widths)
    cotangent = _padded(cotangent, *((0, more, 0) for more in extra))
    taps = (rows.kernel, columns.kernel)
    dilations = (rows.dilation, columns.dilation)
    span = [
        (size - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1
        for axis, size in zip(axes, tile, strict=True)
    ]

    def add_tile(number: Array, total: Map) -> Map:
        top = lax.div(number, tiles[1]) * tile[0]
        left = lax.rem(number, tiles[1]) * tile[1]
        outputs = lax.dynamic_slice(cotangent, (0, 0, top, left, 0, 0), _resized(x, tile))
        corner = (0, 0, top * rows.stride, left * columns.stride, 0, 0)
        inputs = lax.dynamic_slice(x, corner, _resized(x, span))
        return total + _add_products(
            (
                _grid(inputs, (i * rows.stride, j * columns.stride), taps, dilations),
                _point(outputs, i, j),
            )
            for i, j in itertools.product(*map(range, tile))
        )

    zeros = jnp.zeros(_resized(x, taps), x.dtype)
    return lax.fori_loop(0, tiles[0] * tiles[1], add_tile, zeros).sum((1, 4), keepdims=True)


def _forward(rows: Axis, columns: Axis, x: Any, kernel: Any) -> tuple[Map, Any]:
    y = _convolve(rows, columns, x.value, kernel.value)
    return y, (x.value if kernel.perturbed else None, kernel.value)


def _backward(rows: Axis, columns: Axis, saved: Any, cotangent: Map) -> tuple[Map, Kernel | None]:
    x, kernel = saved
    in_map = _convolve(rows.transposed, columns.transposed, cotangent, lax.rev(kernel, (2, 3)))
    return in_map, None if x is None else _kernel_gradient(rows, columns, x, cotangent)


_convolve = jax.custom_vjp(_shift_and_add, nondiff_argnums=(0, 1))
_convolve.defvjp(_forward, _backward, symbolic_zeros=True)
