"""The ATen operators that a converted module may use, by name or by name and overload.

Each takes the arguments of its schema in order, less those on types, devices and memory. The
caller casts the result to the type that PyTorch gives it. Where a function has a corner, the
gradient there is PyTorch's. `torch.export` decomposes most other operators into these.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from amm_jax.models.pytorch import layers
from amm_jax.models.pytorch.layers import Ints

Operator = Callable[..., Any]


def _axes(dims: int | Ints | None) -> tuple[int, ...] | None:
    """ATen reads no axes as all of them."""
    return (dims,) if isinstance(dims, int) else tuple(dims or ()) or None


def _reduction(function: Operator) -> Operator:
    return lambda x, dims=None, keepdim=False: function(x, _axes(dims), keepdims=keepdim)


def _with_index(find: Operator) -> Operator:
    def extreme(x: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
        index = find(x, dim, keepdims=True)
        value = jnp.take_along_axis(x, index, dim)
        return (value, index) if keepdim else (value.squeeze(dim), index.squeeze(dim))

    return extreme


def _variance(x: Array, dims: Ints | None, correction: int | None, keepdim: bool) -> Array:
    return jnp.var(x, _axes(dims), ddof=1 if correction is None else correction, keepdims=keepdim)


def _vector_norm(x: Array, order: int, dims: Ints | None, keepdim: bool) -> Array:
    """Its gradient at the origin is 0."""
    axes = _axes(dims)
    zero = (x == 0).all(axes, keepdims=True)
    norm = jnp.linalg.vector_norm(jnp.where(zero, 1, x), axis=axes, keepdims=True, ord=order)
    norm = jnp.where(zero, 0, norm)
    return norm if keepdim else norm.squeeze(axes)


def _clamp(x: Array, low: ArrayLike | None, high: ArrayLike | None) -> Array:
    if low is not None:
        x = jnp.where(x < low, low, x)
    return x if high is None else jnp.where(x > high, high, x)


def _hardtanh(x: Array, low: float, high: float) -> Array:
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


def _gelu(x: Array, approximate: str) -> Array:
    """By erf, which a CPU computes faster than the erfc that `jax.nn.gelu` takes."""
    return jax.nn.gelu(x) if approximate == "tanh" else x * (1 + lax.erf(x * 0.5**0.5)) / 2


def _hardsigmoid(x: Array) -> Array:
    return _hardtanh(x + 3, 0, 6) / 6


def _elu(x: Array, alpha: float, scale: float, input_scale: float) -> Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(input_scale * _clamp(x, None, 0)))


def _softplus(x: Array, beta: float, threshold: float) -> Array:
    return jnp.where(beta * x > threshold, x, jax.nn.softplus(beta * x) / beta)


def _divide(x: ArrayLike, y: ArrayLike, rounding: str | None = None) -> Array:
    if rounding == "floor":
        return jnp.floor_divide(x, y)
    return jnp.trunc(jnp.divide(x, y)) if rounding else jnp.divide(x, y)


def _scaled(x: ArrayLike, factor: float) -> ArrayLike:
    return x if factor == 1 else jnp.multiply(x, factor)


def _along(x: Array, dim: int, index: int | slice) -> tuple[int | slice, ...]:
    return (*[slice(None)] * (dim % x.ndim), index)


def _slice(x: Array, dim: int, start: int | None, end: int | None, step: int) -> Array:
    return lax.slice_in_dim(x, *slice(start, end, step).indices(x.shape[dim]), dim % x.ndim)


def _expand(x: Array, shape: Ints) -> Array:
    x = lax.broadcast_to_rank(x, len(shape))
    sizes = zip(x.shape, shape, strict=True)
    return jnp.broadcast_to(x, [old if new == -1 else new for old, new in sizes])


def _squeeze(x: Array, dims: Ints) -> Array:
    return x.squeeze([dim for dim in dims if x.ndim and x.shape[dim] == 1])


def _pad(x: Array, widths: Ints, value: float) -> Array:
    """`widths` are pairs, from the last axis backwards."""
    pairs = [(widths[i], widths[i + 1], 0) for i in reversed(range(0, len(widths), 2))]
    return lax.pad(x, np.asarray(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(pairs)) + pairs)


def _mode_pad(mode: str, x: Array, widths: Ints) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [tuple(widths[2:]), tuple(widths[:2])], mode)


def _indices(indices: Sequence[Array | None]) -> tuple[Array | slice, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _index_put(x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool) -> Array:
    first = indices[0]
    if len(indices) == 1 and first is not None and first.dtype == jnp.bool_ and values.ndim == 0:
        mask = jnp.expand_dims(first, range(first.ndim, x.ndim))
        return jnp.where(mask, x + values if accumulate else values, x)
    place = x.at[_indices(indices)]
    return place.add(values) if accumulate else place.set(values)


def _slice_scatter(
    x: Array, values: Array, dim: int, start: int | None, end: int | None, step: int
) -> Array:
    return x.at[_along(x, dim, slice(start, end, step))].set(values)


def _concatenate(parts: Sequence[Array], dim: int) -> Array:
    return jnp.concatenate([part for part in parts if part.shape != (0,)], dim)


_AS_IN_NUMPY = (
    "acos asin atan atan2 bitwise_and bitwise_not bitwise_or bitwise_xor ceil cos cosh cumsum exp "
    "expm1 flip floor floor_divide fmod full_like isinf isnan log log10 log1p log2 logical_and "
    "logical_not logical_or logical_xor matmul maximum minimum pow reciprocal remainder round sign "
    "sin sinh sqrt tan tanh trunc where"
)
_AS_IN_PYTHON = "eq ge gt le lt mul ne neg"

ELEMENTWISE: dict[str, Operator] = {
    **{name: getattr(jnp, name) for name in _AS_IN_NUMPY.split()},
    **{name: getattr(operator, name) for name in _AS_IN_PYTHON.split()},
    "abs": lambda x: x * jnp.sign(x),
    "add": lambda x, y, alpha: x + _scaled(y, alpha),
    "sub": lambda x, y, alpha: x - _scaled(y, alpha),
    "div": _divide,
    "clamp": _clamp,
    "erf": lax.erf,
    "rsqrt": lax.rsqrt,
    "elu": _elu,
    "gelu": _gelu,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "hardtanh": _hardtanh,
    "leaky_relu": lambda x, slope: jnp.where(x > 0, x, slope * x),
    "mish": jax.nn.mish,
    "relu": jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "softplus": _softplus,
    "detach": lax.stop_gradient,
}
REDUCTIONS: dict[str, Operator] = {
    "amax": _reduction(jnp.max),
    "amin": _reduction(jnp.min),
    "any": _reduction(jnp.any),
    "mean": _reduction(jnp.mean),
    "prod": _reduction(jnp.prod),
    "sum": _reduction(jnp.sum),
    "argmax": lambda x, dim, keepdim: jnp.argmax(x, dim, keepdims=keepdim),
    "argmin": lambda x, dim, keepdim: jnp.argmin(x, dim, keepdims=keepdim),
    "max.default": jnp.max,
    "min.default": jnp.min,
    "max.dim": _with_index(jnp.argmax),
    "min.dim": _with_index(jnp.argmin),
    "var.correction": _variance,
    "linalg_vector_norm": _vector_norm,
    "softmax": jax.nn.softmax,
    "log_softmax": jax.nn.log_softmax,
    "_softmax": lambda x, dim, _: jax.nn.softmax(x, dim),
    "_log_softmax": lambda x, dim, _: jax.nn.log_softmax(x, dim),
}
# These keep the values and their order.
RESHAPES: dict[str, Operator] = {
    "_to_copy": lambda x: x,
    "alias": lambda x: x,
    "clone": lambda x: x,
    "squeeze.dims": _squeeze,
    "unsqueeze": jnp.expand_dims,
    "view.default": jnp.reshape,
}
MOVES: dict[str, Operator] = {
    "cat": _concatenate,
    "constant_pad_nd": _pad,
    "copy": lambda x, source: jnp.broadcast_to(source, x.shape),
    "embedding": lambda table, index, *_: table[index],
    "expand": _expand,
    "gather": lambda x, dim, index, _: jnp.take_along_axis(x, index, dim),
    "index.Tensor": lambda x, indices: x[_indices(indices)],
    "index_put": _index_put,
    "index_select": lambda x, dim, index: jnp.take(x, index, dim),
    "permute": jnp.transpose,
    "reflection_pad2d": functools.partial(_mode_pad, "reflect"),
    "repeat": jnp.tile,
    "replication_pad2d": functools.partial(_mode_pad, "edge"),
    "roll": lambda x, shifts, dims: jnp.roll(x, shifts, dims or None),
    "select": lambda x, dim, index: x[_along(x, dim, index)],
    "select_scatter": lambda x, values, dim, index: x.at[_along(x, dim, index)].set(values),
    "slice": _slice,
    "slice_scatter": _slice_scatter,
    "split_with_sizes": lambda x, sizes, dim: lax.split(x, sizes, dim % x.ndim),
}
CONSTANTS: dict[str, Operator] = {
    "arange.start_step": np.arange,
    "empty": jnp.zeros,
    "full": jnp.full,
    "scalar_tensor": jnp.asarray,
    "sym_size": lambda x, dim: x.shape[dim],
}
LAYERS: dict[str, Operator] = {
    "addmm": lambda bias, x, y, beta, alpha: _scaled(bias, beta) + _scaled(x @ y, alpha),
    "bmm": jnp.matmul,
    "mm": jnp.matmul,
    "linear": layers.linear,
    "convolution": layers.convolution,
    "_adaptive_avg_pool2d": layers.adaptive_avg_pool2d,
    "adaptive_avg_pool2d": layers.adaptive_avg_pool2d,
    "adaptive_max_pool2d": layers.adaptive_max_pool2d,
    "avg_pool2d": layers.avg_pool2d,
    "max_pool2d": layers.max_pool2d,
    "upsample_bilinear2d.vec": layers.upsample_bilinear2d,
    "upsample_nearest2d.vec": layers.upsample_nearest2d,
    "_upsample_bicubic2d_aa.default": functools.partial(layers.resize_with_antialiasing, "cubic"),
    "_upsample_bilinear2d_aa.default": functools.partial(layers.resize_with_antialiasing, "linear"),
    "_native_batch_norm_legit.no_stats": layers.batch_norm_without_state,
    "_native_batch_norm_legit_functional": layers.batch_norm,
    "_native_batch_norm_legit_no_training": layers.batch_norm_inference,
    "group_norm": layers.group_norm,
    "layer_norm": layers.layer_norm,
}
# These take a key first.
RANDOM: dict[str, Operator] = {
    "bernoulli.default": lambda key, chances: jax.random.bernoulli(key, chances),
    "bernoulli.p": lambda key, x, chance: jax.random.bernoulli(key, float(chance), x.shape),
    "native_dropout": layers.dropout,
    "rand": jax.random.uniform,
    "rand_like": lambda key, x: jax.random.uniform(key, x.shape),
    "randn": jax.random.normal,
    "randn_like": lambda key, x: jax.random.normal(key, x.shape),
    "scaled_dot_product_attention": layers.attention,
}
# Python's own, on sizes and on tuples of results.
PYTHON: dict[str, Operator] = {
    f"python.{name}": getattr(operator, name)
    for name in ("add", "floordiv", "getitem", "mod", "mul", "neg", "sub", "truediv")
}
OPERATORS = ELEMENTWISE | REDUCTIONS | RESHAPES | MOVES | CONSTANTS | LAYERS | RANDOM | PYTHON
