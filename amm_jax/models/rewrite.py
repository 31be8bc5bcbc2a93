"""Puts the tuned convolution and pooling in place of a graph's own.

A convolution becomes two nodes. `prepare` reads the weights alone, and takes in the scales and
shifts that follow the convolution, as batch norm's do in a query. `convolve` reads the map.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from amm_jax.models.axis import Axis
from amm_jax.models.conv import Convolution, window_max, window_sum
from amm_jax.models.graph import Graph, Node, Value

_POOLS = {"reduce_window_max": window_max, "reduce_window_sum": window_sum}
_FOLDED = ("add", "sub", "mul", "div")
# Up to this width, one product that is full of zeros is faster than a thin one for each group.
_MAX_DENSE_CHANNELS = 128


class _Affine(NamedTuple):
    """A step `map <operation> operand`, with one operand for each channel."""

    node: Node
    operand: Value


def rewrite(graph: Graph, varying: set[Value]) -> Graph:
    """`varying` holds the values that depend on the images: those are never folded."""
    readers = graph.readers()
    makers = {value: node for node in graph.nodes for value in node.outputs}
    replaced = _extended_concatenations(graph)
    for node in graph.nodes:
        if node.name in _POOLS and (pool := _pool(node)):
            replaced[node] = [pool]
        elif node.name == "conv_general_dilated" and (plan := _plan(node)):
            channel = node.params["dimension_numbers"].out_spec[1]
            steps: list[_Affine] = []
            last = node
            while step := _affine(last.outputs[0], channel, readers, makers, varying):
                steps.append(step)
                replaced[last] = []
                last = step.node
            replaced[last] = _convolution(node, plan, steps, last.outputs)
    nodes = [new for node in graph.nodes for new in replaced.get(node, [node])]
    return dataclasses.replace(graph, nodes=nodes)


def _extended_concatenations(graph: Graph) -> dict[Node, list[Node]]:
    """Each layer of a DenseNet joins all the earlier maps. Here it adds one to the last result."""
    results: dict[tuple[Any, ...], Value] = {}
    replaced: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if node.name == "concatenate":
            parts = (node.params["dimension"], *node.inputs)
            if parts[:-1] in results:
                inputs = [results[parts[:-1]], parts[-1]]
                replaced[node] = [dataclasses.replace(node, inputs=inputs)]
            results[parts] = node.outputs[0]
    return replaced


def _floats_of_one_type(node: Node) -> bool:
    values = [*node.inputs, *node.outputs]
    dtypes = {value.dtype for value in values}
    filled = all(0 not in value.shape for value in values)
    return filled and len(dtypes) == 1 and jnp.issubdtype(dtypes.pop(), jnp.floating)


def _plan(node: Node) -> Convolution | None:
    (x, kernel), params = node.inputs, node.params
    if len(x.shape) != 4 or params["batch_group_count"] > 1 or not _floats_of_one_type(node):
        return None
    x_spec, kernel_spec, _ = params["dimension_numbers"]
    rows, columns = (
        Axis(
            x.shape[x_spec[2 + i]],
            kernel.shape[kernel_spec[2 + i]],
            params["window_strides"][i],
            params["padding"][i][0],
            params["padding"][i][1],
            params["rhs_dilation"][i],
            params["lhs_dilation"][i],
        )
        for i in range(2)
    )
    if rows.is_empty or columns.is_empty:
        return None
    channels = x.shape[x_spec[1]]
    groups = params["feature_group_count"]
    dense = groups < channels <= _MAX_DENSE_CHANNELS
    return Convolution.choose(rows, columns, channels, 1 if dense else groups)


def _block_diagonal(
    kernel: Float[Array, "kh kw cin cout"], groups: int
) -> Float[Array, "kh kw groups*cin cout"]:
    """The kernel of a grouped convolution, as that of a plain one."""
    own = np.repeat(np.eye(groups, dtype=bool), kernel.shape[-1] // groups, axis=1)
    return jax.lax.collapse(jnp.where(own[None, None, :, None], kernel[:, :, None], 0), 2, 4)


def _affine(
    value: Value,
    channel: int,
    readers: dict[Value, list[Node | None]],
    makers: dict[Value, Node],
    varying: set[Value],
) -> _Affine | None:
    """The one reader of a map, if it scales or shifts each channel."""
    node = readers[value][0] if len(readers[value]) == 1 else None
    if node is None or node.name not in _FOLDED or not _floats_of_one_type(node):
        return None
    first, operand = node.inputs[::-1] if node.inputs[1] is value else node.inputs
    if node.inputs[0] is not value and node.name in ("sub", "div"):
        return None
    if operand is first or operand in varying or node.outputs[0].shape != value.shape:
        return None
    sizes = dict(enumerate(operand.shape))
    if operand in makers and makers[operand].name == "broadcast_in_dim":
        places = makers[operand].params["broadcast_dimensions"]
        (operand,) = makers[operand].inputs
        sizes = dict(zip(places, operand.shape, strict=True))
    per_channel = all(size == 1 for dim, size in sizes.items() if dim != channel)
    return _Affine(node, operand) if per_channel else None


def _convolution(
    node: Node, plan: Convolution, steps: list[_Affine], outputs: list[Value]
) -> list[Node]:
    x, kernel = node.inputs
    x_spec, kernel_spec, out_spec = node.params["dimension_numbers"]
    prepared = [Value((), None), Value((), None)]  # only `convolve` reads them
    preparing = {
        "plan": plan,
        "order": (*kernel_spec[2:], kernel_spec[1], kernel_spec[0]),
        "groups": node.params["feature_group_count"],
        "steps": tuple(step.node.name for step in steps),
    }
    applying = {
        "plan": plan,
        "order": (*x_spec[2:], *x_spec[:2]),
        "out_order": (*out_spec[2:], *out_spec[:2]),
    }
    return [
        Node("prepare", preparing, [kernel, *(s.operand for s in steps)], prepared, _prepare),
        Node("convolve", applying, [x, *prepared], outputs, _convolve),
    ]


@jax.jit(static_argnames=("plan", "order", "groups", "steps"))
def _prepare(
    kernel: Array,
    *operands: Array,
    plan: Convolution,
    order: tuple[int, ...],
    groups: int,
    steps: tuple[str, ...],
) -> tuple[Array, Float[Array, " cout"]]:
    """Weights and a shift, in float32 at least: Winograd's transforms need its precision."""
    dtype = jnp.promote_types(kernel.dtype, jnp.float32)
    kernel = kernel.transpose(order)[plan.rows.live, plan.columns.live].astype(dtype)
    scale, shift = jnp.ones(kernel.shape[-1], dtype), jnp.zeros(kernel.shape[-1], dtype)
    for name, operand in zip(steps, operands, strict=True):
        operation = getattr(jax.lax, name)
        vector = jnp.broadcast_to(jnp.ravel(operand).astype(dtype), shift.shape)
        shift = operation(shift, vector)
        if name in ("mul", "div"):
            scale = operation(scale, vector)
    kernel *= scale.reshape(1, 1, 1, -1)
    if plan.groups < groups:
        kernel = _block_diagonal(kernel, groups)
    if order[2] < order[3] or plan.joins_taps:
        return plan.prepare(kernel), shift
    # The outputs come first, as in PyTorch. Swapped last, the axes cost a product nothing.
    return plan.prepare(kernel.swapaxes(2, 3)).swapaxes(-1, -2), shift


@jax.jit(static_argnums=0)
def convolve(
    plan: Convolution, x: Float[Array, "h w b cin"], weights: Array, shift: Float[Array, " cout"]
) -> Float[Array, "oh ow b cout"]:
    y = plan.apply(x.astype(weights.dtype), weights) + shift.reshape(1, 1, 1, -1)
    return y.astype(x.dtype)


def _convolve(
    x: Array, *prepared: Array, plan: Convolution, order: Sequence[int], out_order: Sequence[int]
) -> list[Array]:
    y = convolve(plan, jnp.transpose(x, order), *prepared)
    return [jnp.moveaxis(y, range(4), out_order)]


def _pool(node: Node) -> Node | None:
    params, shape = node.params, node.inputs[0].shape
    axes = [
        Axis(size, window, stride, before, after, dilation, spread)
        for size, window, stride, (before, after), dilation, spread in zip(
            shape,
            params["window_dimensions"],
            params["window_strides"],
            params["padding"],
            params["window_dilation"],
            params["base_dilation"],
            strict=True,
        )
    ]
    pooled = [dim for dim, axis in enumerate(axes) if axis != Axis(axis.size, 1, 1, 0, 0)]
    if len(shape) < 2 or len(pooled) > 2 or not _floats_of_one_type(node):
        return None
    others = [dim for dim in range(len(shape)) if dim not in pooled]
    dims = tuple(sorted([*pooled, *others][:2]))
    if any(axes[dim].is_empty for dim in dims):
        return None
    pooling = {"kind": node.name, "dims": dims, "axes": tuple(axes[dim] for dim in dims)}
    return Node("pool", pooling, node.inputs, node.outputs, _pool_in_place)


@jax.jit(static_argnums=(0, 1))
def pool(kind: str, axes: Any, x: Float[Array, "h w *rest"]) -> Float[Array, "oh ow *rest"]:
    return _POOLS[kind](x, *axes)


def _pool_in_place(x: Array, kind: str, dims: tuple[int, int], axes: Any) -> list[Array]:
    return [jnp.moveaxis(pool(kind, axes, jnp.moveaxis(x, dims, (0, 1))), (0, 1), dims)]
