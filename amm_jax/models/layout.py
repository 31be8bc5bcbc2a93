"""Runs one operation on arrays whose axes lie in another order than its author wrote.

A convolution leaves its map as [height, width, batch, channels]. The operations after it work on
the map as it lies, so that the next convolution need not transpose it. An array may also have the
axis ROWS, along which the whole function is mapped as by `vmap`; convolutions join it to the batch.

Sums and dense layers are `kept` apart from their neighbours. Left alone, XLA gives a whole layer
norm and its product to one library call, which first writes out every broadcast.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from amm_jax.models import rewrite
from amm_jax.models.barrier import kept
from amm_jax.models.graph import Node

ROWS = -1
ELEMENTWISE = frozenset(
    """abs add add_any and atan2 cbrt ceil clamp convert_element_type copy cos div eq erf erfc exp
    exp2 expm1 floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne neg not or
    pow rem round rsqrt select_n sign sin sqrt square stop_gradient sub tanh xor""".split()  # noqa: SIM905
)


class Laid(flax.struct.PyTreeNode):
    """An array, and for each of its axes the number that the function knows it by, or ROWS."""

    array: Array
    axes: tuple[int, ...] = flax.struct.field(pytree_node=False)

    @classmethod
    def plain(cls, array: Array, mapped: bool = False) -> "Laid":
        return cls(array, tuple(range(-mapped, jnp.ndim(array) - mapped)))

    @property
    def mapped(self) -> bool:
        return ROWS in self.axes

    @property
    def sizes(self) -> dict[int, int]:
        return dict(zip(self.axes, jnp.shape(self.array), strict=True))

    def places(self, axes: Iterable[int]) -> tuple[int, ...]:
        return tuple(self.axes.index(axis) for axis in axes)

    def arranged(self, axes: Sequence[int]) -> Array:
        """The array with its axes in this order. Those that it lacks get size 1."""
        order = self.places(axis for axis in axes if axis in self.axes)
        array = self.array if order == tuple(sorted(order)) else lax.transpose(self.array, order)
        new = [place for place, axis in enumerate(axes) if axis not in self.axes]
        return lax.expand_dims(array, new) if new else array

    def filled(self, axes: Sequence[int], rows: int) -> Array:
        """As `arranged`, with a copy for each row if it has none of its own."""
        sizes = {ROWS: rows} | self.sizes
        array = self.arranged(axes)
        shape = tuple(sizes[axis] for axis in axes)
        return array if jnp.shape(array) == shape else jnp.broadcast_to(array, shape)


def apply(node: Node, *inputs: Laid) -> list[Laid]:
    rule = _elementwise if node.name in ELEMENTWISE else _RULES.get(node.name)
    return (rule and rule(node, *inputs)) or _as_written(node, *inputs)


def _as_written(node: Node, *inputs: Laid) -> list[Laid]:
    arrays = [x.arranged(sorted(x.axes)) for x in inputs]
    if not any(x.mapped for x in inputs):
        return [Laid.plain(y) for y in node(*arrays)]
    results = jax.vmap(node, [0 if x.mapped else None for x in inputs])(*arrays)
    return [Laid.plain(y, mapped=True) for y in results]


def _shared_axes(inputs: Sequence[Laid]) -> tuple[int, ...]:
    """The order of the largest input, and among equals of one that a convolution has laid."""

    def rank(x: Laid) -> tuple[bool, int, bool, bool]:
        return (
            x.axes not in ((), (ROWS,)),
            jnp.size(x.array),
            x.mapped,
            list(x.axes) != sorted(x.axes),
        )

    axes = max(inputs, key=rank).axes
    return (ROWS, *axes) if ROWS not in axes and any(x.mapped for x in inputs) else axes


def _count_rows(inputs: Sequence[Laid]) -> int:
    return max(x.sizes.get(ROWS, 1) for x in inputs)


def _without(axes: Sequence[int], gone: Sequence[int]) -> tuple[int, ...]:
    """The axes that stay, numbered anew."""
    return tuple(axis - sum(g < axis for g in gone) for axis in axes if axis not in gone)


def _elementwise(node: Node, *inputs: Laid) -> list[Laid]:
    axes = _shared_axes(inputs)
    arrays = [x.arranged(axes) if x.axes else x.array for x in inputs]
    if node.name in (
        "add_any",
        "clamp",
        "select_n",
    ):  # the others broadcast axes of size 1 themselves
        arrays = jnp.broadcast_arrays(*arrays)
    return [Laid(y, axes) for y in node(*arrays)]


def _transpose(node: Node, x: Laid) -> list[Laid]:
    new = {old: new for new, old in enumerate(node.params["permutation"])} | {ROWS: ROWS}
    return [Laid(x.array, tuple(new[axis] for axis in x.axes))]


def _reduce(node: Node, x: Laid) -> list[Laid]:
    gone = node.params["axes"]
    (y,) = node.call(x.array, **node.params | {"axes": tuple(sorted(x.places(gone)))})
    return [Laid(kept(y), _without(x.axes, gone))]


def _broadcast(node: Node, x: Laid) -> list[Laid]:
    """The old axes keep their order. A new one goes before the next old one, or last."""
    new = dict(enumerate(node.params["broadcast_dimensions"])) | {ROWS: ROWS}
    old = [new[axis] for axis in x.axes]
    axes = list(old)
    shape = dict(enumerate(node.outputs[0].shape)) | {ROWS: _count_rows([x])}
    for axis in reversed(range(len(node.outputs[0].shape))):
        if axis not in old:
            axes.insert(axes.index(axis + 1) if axis + 1 in axes else len(axes), axis)
    places = [axes.index(axis) for axis in old]
    return [Laid(lax.broadcast_in_dim(x.array, [shape[a] for a in axes], places), tuple(axes))]


def _runs(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes of two shapes that hold the same elements, less those of size 1."""
    sources, targets = ([a for a, size in enumerate(shape) if size > 1] for shape in (old, new))
    runs = []
    while sources:
        source, target = [sources.pop(0)], [targets.pop(0)]
        while excess := math.prod(old[a] for a in source) - math.prod(new[a] for a in target):
            if excess > 0:
                target.append(targets.pop(0))
            else:
                source.append(sources.pop(0))
        runs.append((source, target))
    return runs


def _reshape(node: Node, x: Laid) -> list[Laid] | None:
    """Axes that merge are brought together, where the innermost lies. The others stay."""
    old, new = node.inputs[0].shape, node.outputs[0].shape
    if 0 in old or (node.name == "reshape" and node.params["dimensions"] is not None):
        return None
    runs = _runs(old, new) + ([([ROWS], [ROWS])] if x.mapped else [])
    runs.sort(key=lambda run: max(x.places(run[0])))
    sources = [axis for source, _ in runs for axis in source]
    targets = [axis for _, target in runs for axis in target]
    sources = [axis for axis in x.axes if axis not in sources] + sources
    targets = [axis for axis, size in enumerate(new) if size == 1] + targets
    shape = dict(enumerate(new)) | {ROWS: _count_rows([x])}
    return [Laid(lax.reshape(x.arranged(sources), [shape[a] for a in targets]), tuple(targets))]


def _concatenate(node: Node, *inputs: Laid) -> list[Laid]:
    axes, rows = _shared_axes(inputs), _count_rows(inputs)
    arrays = [x.filled(axes, rows) for x in inputs]
    return [Laid(lax.concatenate(arrays, axes.index(node.params["dimension"])), axes)]


def _split(node: Node, x: Laid) -> list[Laid]:
    parts = lax.split(x.array, node.params["sizes"], x.axes.index(node.params["axis"]))
    return [Laid(part, x.axes) for part in parts]


def _in_order(x: Laid, values: Sequence[Any], for_rows: Any) -> list[Any]:
    return [for_rows if axis == ROWS else values[axis] for axis in x.axes]


def _slice(node: Node, x: Laid) -> list[Laid]:
    starts = _in_order(x, node.params["start_indices"], 0)
    limits = _in_order(x, node.params["limit_indices"], _count_rows([x]))
    strides = node.params["strides"] and _in_order(x, node.params["strides"], 1)
    return [Laid(lax.slice(x.array, starts, limits, strides), x.axes)]


def _pad(node: Node, x: Laid, fill: Laid) -> list[Laid] | None:
    if fill.mapped:
        return None
    widths = _in_order(x, node.params["padding_config"], (0, 0, 0))
    return [Laid(lax.pad(x.array, fill.array, widths), x.axes)]


def _dot(node: Node, x: Laid, weights: Laid) -> list[Laid] | None:
    """A dense layer. The map's other axes keep their order, and join: XLA would loop over them."""
    (summed, weights_summed), (paired, _) = node.params["dimension_numbers"]
    if paired or weights.mapped:
        return None
    free = [axis for axis in x.axes if axis not in summed]
    matrix = lax.collapse(x.arranged((*free, *summed)), 0, len(free))
    numbers = ((tuple(range(1, matrix.ndim)), weights.places(weights_summed)), ((), ()))
    (y,) = node.call(kept(matrix), weights.array, **node.params | {"dimension_numbers": numbers})
    y = lax.reshape(kept(y), (*(x.sizes[axis] for axis in free), *y.shape[1:]))
    first = len(node.inputs[0].shape) - len(summed)
    last = (first + axis for axis in _without(weights.axes, weights_summed))
    return [Laid(y, (*_without(x.axes, summed), *last))]


def _convolve(node: Node, x: Laid, weights: Laid, shift: Laid) -> list[Laid] | None:
    if weights.mapped or shift.mapped:
        return None
    order, out_order = node.params["order"], node.params["out_order"]
    maps = x.arranged((*order[:2], ROWS, *order[2:]))
    y = rewrite.convolve(node.params["plan"], lax.collapse(maps, 2, 4), weights.array, shift.array)
    if not x.mapped:
        return [Laid(y, out_order)]
    y = y.reshape(*y.shape[:2], *maps.shape[2:4], -1)
    return [Laid(y, (*out_order[:2], ROWS, *out_order[2:]))]


def _pool(node: Node, x: Laid) -> list[Laid]:
    dims = node.params["dims"]
    axes = (*dims, *(axis for axis in x.axes if axis not in dims))
    return [Laid(rewrite.pool(node.params["kind"], node.params["axes"], x.arranged(axes)), axes)]


_RULES: dict[str, Callable[..., list[Laid] | None]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "convolve": _convolve,
    "dot_general": _dot,
    "pad": _pad,
    "pool": _pool,
    "reduce_max": _reduce,
    "reduce_min": _reduce,
    "reduce_sum": _reduce,
    "reshape": _reshape,
    "slice": _slice,
    "split": _split,
    "squeeze": _reshape,
    "transpose": _transpose,
}
