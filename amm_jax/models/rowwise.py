"""Makes `vmap(grad(f))` of a network cost what one batched backward pass costs.

Left alone, `vmap` puts its axis in front of the spatial ones, and every matrix product then
transposes. A network in inference mode treats its rows independently, so the mapped axis can join
the batch instead. That holds for its gradient too, and so on to any order.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import custom_vmap
from jaxtyping import PyTree

RowFunction = Callable[[PyTree, PyTree], PyTree]


def _folding_vmap(function: RowFunction) -> RowFunction:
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


def rowwise(function: RowFunction) -> RowFunction:
    """`function(weights, rows)`, differentiable in reverse mode, and fast under `vmap`.

    The backward pass names the forward pass again, and XLA merges the two.
    """
    folding = _folding_vmap(function)
    wrapped = jax.custom_vjp(folding)

    def forward(weights: PyTree, rows: PyTree) -> tuple[PyTree, Any]:
        moved = any(leaf.perturbed for leaf in jax.tree.leaves(weights))
        weights, rows = jax.custom_derivatives.custom_vjp_primal_tree_values((weights, rows))
        return wrapped(weights, rows), (weights, rows, () if moved else None)

    def pull_back(weights: PyTree, rows_and_cotangent: PyTree) -> PyTree:
        rows, cotangent = rows_and_cotangent
        return jax.vjp(lambda r: function(weights, r), rows)[1](cotangent)[0]

    def backward(saved: Any, cotangent: PyTree) -> tuple[PyTree, PyTree]:
        weights, rows, weights_moved = saved
        zero = jax.custom_derivatives.SymbolicZero
        cotangent = jax.tree.map(
            lambda c: jax.numpy.zeros(c.shape, c.dtype) if isinstance(c, zero) else c, cotangent
        )
        if weights_moved is not None:  # weight gradients sum over rows, so they cannot be folded
            return jax.vjp(function, weights, rows)[1](cotangent)
        return None, rowwise(pull_back)(weights, (rows, cotangent))

    wrapped.defvjp(forward, backward, symbolic_zeros=True)
    return wrapped
