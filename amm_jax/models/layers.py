"""Flax layers over [height, width, batch, channels] maps."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from amm_jax.models.barrier import kept
from amm_jax.models.conv import Convolution

FROZEN = "frozen"
_MOMENTUM, _EPSILON = 0.9, 1e-5  # PyTorch's batch norm
_MAX_GROUPS, _MIN_GROUP_CHANNELS = 16, 4


def _freeze(layer: nn.Module, name: str, value: tuple[Array, Array]) -> None:
    if layer.is_mutable_collection(FROZEN) and not layer.is_initializing():
        layer.put_variable(FROZEN, name, value)


class Norm(nn.Module):
    """Batch norm, returned as the scale and shift that it comes to for each channel."""

    features: int

    @nn.compact
    def __call__(
        self, batch: Float[Array, "h w b c"] | None
    ) -> tuple[Float[Array, " c"], Float[Array, " c"]]:
        """From the statistics of `batch` in training; from the running ones when it is None."""
        if self.has_variable(FROZEN, "affine"):
            stored: tuple[Array, Array] = self.get_variable(FROZEN, "affine")
            return stored
        shape = (self.features,)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        running_var = self.variable("batch_stats", "var", jnp.ones, shape)
        mean, var = running_mean.value, running_var.value
        if batch is not None:
            rows = batch.reshape(-1, self.features)
            mean = rows.mean(0)
            var = jnp.maximum(jnp.square(rows).mean(0) - jnp.square(mean), 0)
            unbiased = var * len(rows) / max(len(rows) - 1, 1)
            running_mean.value = _MOMENTUM * running_mean.value + (1 - _MOMENTUM) * mean
            running_var.value = _MOMENTUM * running_var.value + (1 - _MOMENTUM) * unbiased
        scale = self.param("scale", nn.initializers.ones, shape) * jax.lax.rsqrt(var + _EPSILON)
        shift = self.param("bias", nn.initializers.zeros, shape) - mean * scale
        _freeze(self, "affine", (scale, shift))
        return scale, shift


def per_channel(vector: Float[Array, " c"]) -> Float[Array, "1 1 1 c"]:
    return vector.reshape(1, 1, 1, -1)


class GroupNorm(nn.Module):
    """Wu and He 2018. It uses no statistics of the batch, and is the same in both modes."""

    @nn.compact
    def __call__(self, x: Float[Array, "h w b c"]) -> Float[Array, "h w b c"]:
        batch, features = x.shape[2:]
        groups = min(_MAX_GROUPS, features // _MIN_GROUP_CHANNELS)

        def group_mean(values: Array) -> Float[Array, "1 1 b c"]:
            means = values.mean((0, 1)).reshape(batch, groups, -1).mean(-1)
            return kept(jnp.repeat(means, features // groups, -1)[None, None])

        centred = x - group_mean(x)
        scale = per_channel(self.param("scale", nn.initializers.ones, (features,)))
        bias = per_channel(self.param("bias", nn.initializers.zeros, (features,)))
        scale = kept(scale * jax.lax.rsqrt(group_mean(jnp.square(centred)) + _EPSILON))
        return centred * scale + bias


class Conv(nn.Module):
    """A convolution and, with `norm`, its batch norm, which queries fold into the kernel.

    Applied with the collection FROZEN mutable, it stores its folded and prepared weights there,
    and later queries start from those. With `trim`, taps that only see padding are no parameters.
    """

    features: int
    kernel: int = 3
    stride: int = 1
    norm: bool = True
    trim: bool = True
    dtype: str = "float32"

    @nn.compact
    def __call__(self, x: Float[Array, "h w b cin"], train: bool) -> Float[Array, "oh ow b cout"]:
        plan = Convolution.plan(x.shape, self.kernel, self.stride)
        if train and x.shape[2] == 1 and plan.method == "winograd":
            # For one example's gradient, transforming it back would cost more than the products.
            plan = dataclasses.replace(plan, method="taps")
        if self.has_variable(FROZEN, "weights"):
            stored: tuple[Array, Array] = self.get_variable(FROZEN, "weights")
            return plan.apply(x, stored[0]) + per_channel(stored[1])

        live = (plan.rows.live, plan.columns.live)
        taps = [s.stop - s.start if self.trim else self.kernel for s in live]
        # He's fan-out rule as in torchvision, always for the full kernel.
        init = nn.initializers.normal((2 / (self.kernel**2 * self.features)) ** 0.5)
        kernel = self.param("kernel", init, (*taps, x.shape[-1], self.features))
        kernel = kernel if self.trim else kernel[live]
        dtype = x.dtype if self.dtype == "float32" else self.dtype
        norm = Norm(self.features, name="norm") if self.norm else None
        if train:
            y = kept(plan.apply(x, plan.prepare(kernel).astype(dtype)))
            if norm is None:
                return y
            scale, shift = norm(y)
            return y * per_channel(scale) + per_channel(shift)

        scale, shift = norm(None) if norm else (jnp.ones(self.features), jnp.zeros(self.features))
        weights = plan.prepare(kernel * per_channel(scale)).astype(dtype)
        _freeze(self, "weights", (weights, shift))
        return plan.apply(x, weights) + per_channel(shift)
