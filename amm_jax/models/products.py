"""The matrix products of a CPU convolution, in the precision of the weights."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from amm_jax.models.barrier import kept


class Form(NamedTuple):
    """A product's subscripts, as in `einsum`, and the shape in which it reads the map."""

    x: str
    weights: str
    y: str
    shape: tuple[int, ...]


def product(
    form: Form, x: Float[Array, "..."], weights: Float[Array, "..."], shape: tuple[int, ...]
) -> Float[Array, "..."]:
    """The result has `shape` and the type of `x`. Give `x` in the shape of the pass that made it.

    Rounding to the weights' type then joins that pass, here and in the gradient, and costs none of
    its own. Sums and results are not rounded: that is slower as well as less exact.
    """
    if x.dtype == weights.dtype:
        return kept(_multiply(form, kept(x), weights, x.dtype).reshape(shape))
    return _rounded_product(form, shape, x, weights)


def _multiply(form: Form, x: Array, weights: Array, dtype: jnp.dtype) -> Array:
    formula = f"{form.x},{form.weights}->{form.y}"
    return jnp.einsum(formula, x.reshape(form.shape), weights, preferred_element_type=dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _rounded_product(form: Form, shape: tuple[int, ...], x: Array, weights: Array) -> Array:
    return _multiply(form, kept(x.astype(weights.dtype)), weights, x.dtype).reshape(shape)


def _backward(
    form: Form, _: tuple[int, ...], saved: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    x, weights = saved
    sizes = dict(
        zip(form.x + form.weights, x.reshape(form.shape).shape + weights.shape, strict=True)
    )
    back = Form(form.y, form.weights, form.x, tuple(sizes[axis] for axis in form.y))
    x_low, cotangent_low = (kept(a.astype(weights.dtype)) for a in (x, cotangent))
    pair = Form(form.x, form.y, form.weights, form.shape)
    in_weights = _multiply(pair, x_low, cotangent_low.reshape(back.shape), x.dtype)
    return _rounded_product(back, x.shape, cotangent, weights), in_weights.astype(weights.dtype)


_rounded_product.defvjp(
    lambda form, shape, x, weights: (_rounded_product(form, shape, x, weights), (x, weights)),
    _backward,
)


def mix(
    x: Float[Array, "..."], weights: Float[Array, "*p cin d"], groups: int, shape: tuple[int, ...]
) -> Float[Array, "..."]:
    """Rows of `groups * cin` channels times matrices. Each group has its own columns of those."""
    *stack, channels, _ = weights.shape
    p = "p" * len(stack)
    if groups == 1:
        return product(
            Form(f"{p}nc", f"{p}cd", f"{p}nd", (*stack, -1, channels)), x, weights, shape
        )
    form = Form(f"{p}ngc", f"{p}cgd", f"{p}ngd", (*stack, -1, groups, channels))
    return product(form, x, weights.reshape(*stack, channels, groups, -1), shape)
