"""PyTorch's neural-network operators in JAX, on channels-first maps, with ATen's arguments."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

Map = Float[Array, "b c *space"]
Channels = Float[Array, " c"]
Ints = Sequence[int]


def _per_channel(vector: Channels, like: Map) -> Array:
    return vector.reshape(1, -1, *[1] * (like.ndim - 2))


def _affine(x: Map, weight: Channels | None, bias: Channels | None) -> Map:
    if weight is not None:
        x = x * _per_channel(weight, x)
    return x if bias is None else x + _per_channel(bias, x)


def _each(values: Ints, axes: int) -> tuple[int, ...]:
    """ATen takes one value for all the axes."""
    return tuple(values) * axes if len(values) == 1 else tuple(values)


def linear(
    x: Float[Array, "*b cin"], weight: Float[Array, "cout cin"], bias: Channels | None
) -> Float[Array, "*b cout"]:
    y = lax.dot_general(x, weight, (((x.ndim - 1,), (1,)), ((), ())))
    return y if bias is None else y + lax.broadcast_to_rank(bias, y.ndim)


def convolution(
    x: Map,
    weight: Float[Array, "cout cin *taps"],
    bias: Channels | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Map:
    axes = x.ndim - 2
    stride, padding, dilation = (_each(v, axes) for v in (stride, padding, dilation))
    if not transposed:
        edges = [(p, p) for p in padding]
        y = lax.conv_general_dilated(x, weight, stride, edges, None, dilation, None, groups)
        return _affine(y, None, bias)
    taps = weight.shape[2:]
    grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    kernel = jnp.flip(lax.collapse(grouped, 0, 2), range(2, x.ndim))
    sides = zip(taps, dilation, padding, _each(output_padding, axes), strict=True)
    edges = [(d * (k - 1) - p, d * (k - 1) - p + extra) for k, d, p, extra in sides]
    y = lax.conv_general_dilated(x, kernel, (1,) * axes, edges, stride, dilation, None, groups)
    return _affine(y, None, bias)


def _pool_edges(
    sizes: Ints, spans: Ints, stride: Ints, padding: Ints, ceil_mode: bool
) -> list[tuple[int, int]]:
    """With `ceil_mode` a last window may overhang, if it starts before the far padding."""
    edges = []
    for size, span, step, pad in zip(sizes, spans, stride, padding, strict=True):
        overhang = -(size + 2 * pad - span) % step
        last_start = size + 2 * pad + overhang - span
        edges.append((pad, pad + overhang if ceil_mode and last_start < size + pad else pad))
    return edges


def _first_maximum(x: Float[Array, "*b n"]) -> Float[Array, "*b"]:
    """Among equal values the gradient goes to the first, as in PyTorch's pooling."""
    return jnp.where(jax.nn.one_hot(x.argmax(-1), x.shape[-1], dtype=bool), x, 0).sum(-1)


def max_pool2d(
    x: Map, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> Map:
    kernel, stride, padding, dilation = (
        _each(v, 2) for v in (kernel, stride or kernel, padding, dilation)
    )
    spans = [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]
    edges = [(0, 0), (0, 0), *_pool_edges(x.shape[2:], spans, stride, padding, ceil_mode)]
    if dilation == (1, 1):
        return lax.reduce_window(x, -np.inf, lax.max, (1, 1, *kernel), (1, 1, *stride), edges)
    # JAX has no gradient for a dilated window.
    padded = jnp.pad(x, edges, constant_values=-np.inf)
    height, width = (size - span + 1 for size, span in zip(padded.shape[2:], spans, strict=True))
    taps = [
        padded[..., top : top + height : stride[0], left : left + width : stride[1]]
        for top in range(0, spans[0], dilation[0])
        for left in range(0, spans[1], dilation[1])
    ]
    return _first_maximum(jnp.stack(taps, -1))


def avg_pool2d(
    x: Map,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Map:
    kernel, stride, padding = (_each(v, 2) for v in (kernel, stride or kernel, padding))
    edges = _pool_edges(x.shape[2:], kernel, stride, padding, ceil_mode)
    sums = lax.reduce_window(
        x, 0.0, lax.add, (1, 1, *kernel), (1, 1, *stride), [(0, 0), (0, 0), *edges]
    )

    def counts(axis: int) -> np.ndarray:
        counted = padding[axis] if count_include_pad else 0
        starts = np.arange(sums.shape[2 + axis]) * stride[axis] - padding[axis]
        ends = np.minimum(starts + kernel[axis], x.shape[2 + axis] + counted)
        return ends - np.maximum(starts, -counted)

    return sums / (divisor or np.outer(counts(0), counts(1)).astype(x.dtype)[None, None])


def _bins(size: int, count: int) -> list[slice]:
    return [slice(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]


def _mix_pixels(x: Map, rows: Float[np.ndarray, "oh h"], columns: Float[np.ndarray, "ow w"]) -> Map:
    return jnp.einsum("...hw,ih,jw->...ij", x, rows.astype(x.dtype), columns.astype(x.dtype))


def adaptive_avg_pool2d(x: Map, size: Ints) -> Map:
    if tuple(size) == (1, 1):
        return x.mean((-2, -1), keepdims=True)

    def means(old: int, new: int) -> np.ndarray:
        return np.stack([np.eye(old)[part].mean(0) for part in _bins(old, new)])

    return _mix_pixels(x, *map(means, x.shape[-2:], size))


def adaptive_max_pool2d(x: Map, size: Ints) -> tuple[Map]:
    rows, columns = map(_bins, x.shape[-2:], size)
    cells = [
        _first_maximum(lax.collapse(x[..., row, column], -2)) for row in rows for column in columns
    ]
    return (jnp.stack(cells, -1).reshape(*x.shape[:-2], *size),)


def _resizing(
    x: Map, size: Ints | None, scales: Sequence[float] | None
) -> tuple[Ints, list[float]]:
    """The new size, and the old pixels that each new one spans."""
    old = x.shape[2:]
    if scales is not None:
        return [int(n * s) for n, s in zip(old, scales, strict=True)], [1 / s for s in scales]
    assert size is not None
    return size, [n / m for n, m in zip(old, size, strict=True)]


def upsample_nearest2d(x: Map, size: Ints | None, scales: Sequence[float] | None) -> Map:
    def picks(old: int, new: int, span: float) -> np.ndarray:
        sources = np.arange(new, dtype=np.float32) * np.float32(span)
        return np.eye(old)[np.minimum(sources.astype(int), old - 1)]

    return _mix_pixels(x, *map(picks, x.shape[2:], *_resizing(x, size, scales)))


def upsample_bilinear2d(
    x: Map, size: Ints | None, align_corners: bool, scales: Sequence[float] | None
) -> Map:
    def shares(old: int, new: int, span: float) -> np.ndarray:
        centres = (np.arange(new) + 0.5) * span - 0.5
        places = np.linspace(0, old - 1, new) if align_corners else centres.clip(0, old - 1)
        return np.maximum(1 - np.abs(places[:, None] - np.arange(old)), 0)

    return _mix_pixels(x, *map(shares, x.shape[2:], *_resizing(x, size, scales)))


def resize_with_antialiasing(method: str, x: Map, size: Ints, *_: object) -> Map:
    return jax.image.resize(x, (*x.shape[:2], *size), method)


def batch_norm_inference(
    x: Map,
    weight: Channels | None,
    bias: Channels | None,
    mean: Channels,
    variance: Channels,
    momentum: float,
    epsilon: float,
) -> tuple[Map]:
    scale = lax.rsqrt(variance + epsilon)
    if weight is not None:
        scale = scale * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    return (_affine(x, scale, shift),)


def _batch_statistics(x: Map) -> tuple[Channels, Channels]:
    others = (0, *range(2, x.ndim))
    mean = x.mean(others)
    return mean, jnp.square(x - _per_channel(mean, x)).mean(others)


def batch_norm_without_state(
    x: Map,
    weight: Channels | None,
    bias: Channels | None,
    training: bool,
    momentum: float,
    epsilon: float,
) -> tuple[Map]:
    return batch_norm_inference(x, weight, bias, *_batch_statistics(x), momentum, epsilon)


def batch_norm(
    x: Map,
    weight: Channels | None,
    bias: Channels | None,
    running_mean: Channels,
    running_variance: Channels,
    training: bool,
    momentum: float,
    epsilon: float,
) -> tuple[Map, None, None, Channels, Channels]:
    """The last two results are the new running statistics, whose variance is the unbiased one."""
    mean, variance = running_mean, running_variance
    if training:
        mean, variance = _batch_statistics(x)
        count = x.size // x.shape[1]
        unbiased = variance * count / max(count - 1, 1)
        running_mean = (1 - momentum) * running_mean + momentum * mean
        running_variance = (1 - momentum) * running_variance + momentum * unbiased
    (y,) = batch_norm_inference(x, weight, bias, mean, variance, momentum, epsilon)
    return y, None, None, running_mean, running_variance


def _standardised(x: Array, axes: int, epsilon: float) -> Array:
    last = tuple(range(x.ndim - axes, x.ndim))
    centred = x - x.mean(last, keepdims=True)
    return centred * lax.rsqrt(jnp.square(centred).mean(last, keepdims=True) + epsilon)


def layer_norm(
    x: Array, shape: Ints, weight: Array | None, bias: Array | None, epsilon: float
) -> Array:
    y = _standardised(x, len(shape), epsilon)
    if weight is not None:
        y = y * lax.broadcast_to_rank(weight, x.ndim)
    return y if bias is None else y + lax.broadcast_to_rank(bias, x.ndim)


def group_norm(
    x: Map, groups: int, weight: Channels | None, bias: Channels | None, epsilon: float
) -> Map:
    grouped = x.reshape(len(x), groups, -1, *x.shape[2:])
    return _affine(_standardised(grouped, x.ndim - 1, epsilon).reshape(x.shape), weight, bias)


def dropout(key: PRNGKeyArray, x: Array, rate: float, train: bool | None) -> tuple[Array, Array]:
    kept = jax.random.bernoulli(key, 1.0 - rate, x.shape)
    return jnp.where(kept, x / (1 - rate) if rate < 1 else 0, 0), kept


def attention(
    key: PRNGKeyArray,
    queries: Float[Array, "*b q d"],
    keys: Float[Array, "*b k d"],
    values: Float[Array, "*b k e"],
    mask: Array | None,
    dropout_rate: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Float[Array, "*b q e"]:
    if enable_gqa:
        keys, values = (jnp.repeat(t, queries.shape[-3] // t.shape[-3], -3) for t in (keys, values))
    if scale is None:
        scale = 1 / math.sqrt(queries.shape[-1])
    scores = (queries * scale) @ keys.swapaxes(-1, -2)
    if is_causal:
        mask = jnp.tri(scores.shape[-2], scores.shape[-1], dtype=bool)
    if mask is not None:
        scores = jnp.where(mask, scores, -jnp.inf) if mask.dtype == bool else scores + mask
    weights = jax.nn.softmax(scores)
    if dropout_rate:
        weights = dropout(key, weights, dropout_rate, True)[0]
    return weights @ values
