"""Makes `vmap(grad(f))` of a network cost what one batched backward pass costs.

Left alone, `vmap` puts its axis in front of the spatial ones, and every matrix product then
transposes. A network in inference mode treats its rows independently, so the mapped axis can join
the batch instead. That holds for its gradient too, and so on to any order.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, PyTree

RowFunction = Callable[[PyTree, PyTree], PyTree]


def folding_vmap(function: RowFunction) -> RowFunction:
    folding = custom_vmap(function)

    @folding.def_vmap
    def rule(
        size: int, mapped: list[PyTree], weights: PyTree, rows: PyTree
    ) -> tuple[PyTree, PyTree]:
        if any(jax.tree.leaves(mapped[0])):  # a stack of models
            axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
            out = jax.vmap(function, axes)(weights, rows)
        else:
            rows = jax.tree.map(
                lambda x, m: x if m else jax.lax.broadcast(x, (size,)), rows, mapped[1]
            )
            out = folding(weights, jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), rows))
            out = jax.tree.map(lambda y: y.reshape(size, -1, *y.shape[1:]), out)
        return out, jax.tree.map(lambda _: True, out)

    return folding


def _is_float(x: Array | SymbolicZero) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _floats(tree: PyTree, like: PyTree) -> PyTree:
    """`tree`, with None wherever `like` has a leaf that has no derivative."""
    return jax.tree.map(lambda x, reference: x if _is_float(reference) else None, tree, like)


def _dense(cotangent: Array | SymbolicZero) -> Array | np.ndarray:
    if not isinstance(cotangent, SymbolicZero):
        return cotangent
    zeros = jnp.zeros if _is_float(cotangent) else np.zeros  # only numpy makes arrays of float0
    return zeros(cotangent.shape, cotangent.dtype)


def rowwise(function: RowFunction) -> RowFunction:
    """`function(weights, rows)`, differentiable in reverse mode, and fast under `vmap`.

    The backward pass names the forward pass again, and XLA merges the two.
    """
    folding = folding_vmap(function)
    wrapped = jax.custom_vjp(folding)

    def forward(weights: PyTree, rows: PyTree) -> tuple[PyTree, Any]:
        moved = any(leaf.perturbed for leaf in jax.tree.leaves(weights))
        weights, rows = jax.custom_derivatives.custom_vjp_primal_tree_values((weights, rows))
        if moved:  # weight gradients sum over rows, so they cannot be folded
            out, pull = jax.vjp(function, weights, rows)
            return out, (pull, None, None)
        return wrapped(weights, rows), (None, weights, rows)

    def pull_back(weights: PyTree, rows_and_cotangent: PyTree) -> PyTree:
        rows, cotangent = rows_and_cotangent
        pull = jax.vjp(lambda r: _floats(out := function(weights, r), out), rows)[1]
        return _floats(pull(cotangent)[0], rows)

    def backward(saved: Any, cotangent: PyTree) -> tuple[PyTree, PyTree]:
        pull, weights, rows = saved
        cotangent = jax.tree.map(_dense, cotangent)
        if pull is not None:
            return pull(cotangent)
        return None, rowwise(pull_back)(weights, (rows, _floats(cotangent, cotangent)))

    wrapped.defvjp(forward, backward, symbolic_zeros=True)
    return wrapped
