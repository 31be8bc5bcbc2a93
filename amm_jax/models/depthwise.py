"""A depthwise convolution on a CPU: one vectorised pass that adds up shifted copies of the map.

JAX's own derivative of that pass would write a padded map for every tap. Here the gradient in the
map is a depthwise convolution again, and the gradient in the kernel is one loop over tiles.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from amm_jax.models.axis import Axis
from amm_jax.models.barrier import kept

_TILE = 4  # outputs along each axis, in one step of the kernel's gradient


def depthwise(
    x: Float[Array, "h w b c"], kernel: Float[Array, "kh kw 1 cout"], rows: Axis, columns: Axis
) -> Float[Array, "oh ow b cout"]:
    """`kernel` holds the live taps."""
    if kernel.shape[-1] > x.shape[-1]:
        x = jnp.repeat(x, kernel.shape[-1] // x.shape[-1], axis=-1)
    return _convolve(rows.trimmed, columns.trimmed, x, kernel)


def _add_products(pairs: Iterable[tuple[Array, Array]]) -> Array:
    return functools.reduce(lax.add, itertools.starmap(lax.mul, pairs))


def _padded(x: Array, *widths: tuple[int, int, int]) -> Array:
    x = lax.pad(x, jnp.zeros((), x.dtype), [*widths, (0, 0, 0), (0, 0, 0)])
    return kept(x)  # or every tap would compute the map again


def _grid(
    x: Array, first: tuple[int, int], shape: tuple[int, int], steps: tuple[int, int]
) -> Array:
    """The points of a map that lie `steps` apart, from `first` on."""
    stops = [a + (n - 1) * step + 1 for a, n, step in zip(first, shape, steps, strict=True)]
    return lax.slice(x, (*first, 0, 0), (*stops, *x.shape[2:]), (*steps, 1, 1))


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
def _shift_and_add(rows: Axis, columns: Axis, x: Array, kernel: Array) -> Array:
    height, row_padding, row_phases = _phases(rows)
    width, column_padding, column_phases = _phases(columns)
    x = _padded(x, row_padding, column_padding)

    def phase(down: dict[int, int], across: dict[int, int]) -> Array:
        if not down or not across:
            return jnp.zeros((height, width, *x.shape[2:]), x.dtype)
        y = _add_products(
            (
                _grid(x, (down[i], across[j]), (height, width), (rows.stride, columns.stride)),
                _grid(kernel, (i, j), (1, 1), (1, 1)),
            )
            for i, j in itertools.product(down, across)
        )
        return kept(y)

    lines = [jnp.stack([phase(down, across) for across in column_phases], 2) for down in row_phases]
    y = jnp.stack(lines, 1).reshape(height * rows.spread, width * columns.spread, *x.shape[2:])
    return y[: rows.out, : columns.out]


@jax.jit(static_argnums=(0, 1))
def _kernel_gradient(rows: Axis, columns: Axis, x: Array, cotangent: Array) -> Array:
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
    taps, dilations = (rows.kernel, columns.kernel), (rows.dilation, columns.dilation)
    span = [
        (size - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1
        for axis, size in zip(axes, tile, strict=True)
    ]

    def add_tile(number: Array, total: Array) -> Array:
        top, left = lax.div(number, tiles[1]) * tile[0], lax.rem(number, tiles[1]) * tile[1]
        outputs = lax.dynamic_slice(cotangent, (top, left, 0, 0), (*tile, *x.shape[2:]))
        corner = (top * rows.stride, left * columns.stride, 0, 0)
        inputs = lax.dynamic_slice(x, corner, (*span, *x.shape[2:]))
        return total + _add_products(
            (
                _grid(inputs, (i * rows.stride, j * columns.stride), taps, dilations),
                _grid(outputs, (i, j), (1, 1), (1, 1)),
            )
            for i, j in itertools.product(*map(range, tile))
        )

    zeros = jnp.zeros((*taps, *x.shape[2:]), x.dtype)
    return lax.fori_loop(0, tiles[0] * tiles[1], add_tile, zeros).sum(2, keepdims=True)


def _forward(rows: Axis, columns: Axis, x: Any, kernel: Any) -> tuple[Array, Any]:
    y = _convolve(rows, columns, x.value, kernel.value)
    return y, (x.value if kernel.perturbed else None, kernel.value)


def _backward(
    rows: Axis, columns: Axis, saved: Any, cotangent: Array
) -> tuple[Array, Array | None]:
    x, kernel = saved
    in_map = _convolve(rows.transposed, columns.transposed, cotangent, kernel[::-1, ::-1])
    return in_map, None if x is None else _kernel_gradient(rows, columns, x, cotangent)


_convolve = jax.custom_vjp(_shift_and_add, nondiff_argnums=(0, 1))
_convolve.defvjp(_forward, _backward, symbolic_zeros=True)
