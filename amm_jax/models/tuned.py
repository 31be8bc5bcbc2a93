"""Gives any JAX function the tuned convolution and pooling of `conv.py`.

The function takes its weights first, and then any pytrees of arrays. In training:

    logits, state = tuned(apply_training)(variables, images, key)

For queries, the work on the weights can be done once, outside the forging loop:

    ready = jax.jit(lambda variables: prepare(apply, variables, one_image))(variables)
    logits = tuned(apply, ready)(variables, images)

`ready` is a dictionary of arrays, to be kept beside the variables and passed into `jit` with them.
It serves batches of any size, and what it lacks is computed afresh. Leave it out where the gradient
in the weights is wanted, as that does not pass through it. Call all this under `jit`, since each
call traces the function, and do not wrap it in `rowwise`, which it uses itself.
"""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from amm_jax.models.backend import on_cpu
from amm_jax.models.graph import Graph, Node, Value, evaluate, trace
from amm_jax.models.interpreter import run, with_tuned_bodies
from amm_jax.models.layout import ROWS, Laid
from amm_jax.models.rewrite import rewrite
from amm_jax.models.rowwise import rowwise

Function = Callable[..., PyTree]
Ready = dict[str, list[Array]]


def tuned(function: Function, ready: Ready | None = None) -> Function:
    """`function(weights, *arguments)`, with the same values and reverse-mode derivatives.

    On a CPU its 2-D convolutions and its poolings take the tuned path, also under `vmap`. Its rows
    may depend on each other, as they do through batch statistics. Its `remat` is ignored, and
    saves no memory. On other back ends the function is returned as it is.
    """
    if not on_cpu():
        return function

    def call(weights: PyTree, *arguments: PyTree) -> PyTree:
        once, each, structure = _split(function, weights, arguments)
        known = _from_weights(once, weights, ready or {})
        rows = [jax.lax.expand_dims(leaf, [0]) for leaf in jax.tree.leaves(arguments)]
        results = rowwise(functools.partial(_run_rows, each))(
            [known[v] for v in once.outputs], rows
        )
        return structure.unflatten(result[0] for result in results)

    return call


def prepare(function: Function, weights: PyTree, *arguments: PyTree) -> Ready:
    """The convolutions' weights, folded and transformed. Only the arguments' shapes matter."""
    if not on_cpu():
        return {}
    once, _, _ = _split(function, weights, arguments)
    known = _from_weights(once, weights, {})
    return {name: [known[value] for value in node.outputs] for node, name in _names(once).items()}


def _split(function: Function, weights: PyTree, arguments: PyTree) -> tuple[Graph, Graph, Any]:
    """The part that reads the weights alone, the rest, and the tree of the result.

    The inputs of the rest are the outputs of the first part, and then the arguments' leaves.
    """
    graph, structure = trace(function, weights, *arguments)
    count = len(jax.tree.leaves(weights))
    graph = rewrite(graph, graph.depending_on(graph.inputs[count:]))
    varying = graph.depending_on(graph.inputs[count:])
    early = [node for node in graph.nodes if not varying.intersection(node.inputs)]
    late = [node for node in graph.nodes if varying.intersection(node.inputs)]
    read = dict.fromkeys([*(value for node in late for value in node.inputs), *graph.outputs])
    numbers = {v: a for v, a in graph.constants.items() if not isinstance(a, jax.Array)}
    passed = [value for value in read if value not in varying and value not in numbers]
    return (
        Graph(graph.inputs[:count], graph.constants, early, passed),
        Graph([*passed, *graph.inputs[count:]], numbers, late, graph.outputs),
        structure,
    )


def _from_weights(graph: Graph, weights: PyTree, ready: Ready) -> dict[Value, Any]:
    names = _names(graph) if ready else {}

    def apply(node: Node, *arrays: Array) -> Any:
        return ready[names[node]] if names.get(node) in ready else with_tuned_bodies(node)(*arrays)

    inputs = dict(zip(graph.inputs, jax.tree.leaves(weights), strict=True))
    return evaluate(graph.nodes, graph.constants | inputs, apply)


def _names(graph: Graph) -> dict[Node, str]:
    """Names each preparation by the digest of all that it is computed from."""
    makers = {value: node for node in graph.nodes for value in node.outputs}
    places = {value: place for place, value in enumerate(graph.inputs)}

    @functools.cache
    def digest(value: Value) -> str | None:
        """None if it comes from a traced array that the function closes over."""
        if value in places:
            return f"weight {places[value]}"
        if value in makers:
            node = makers[value]
            sources = [digest(source) for source in node.inputs]
            text = repr((node.name, node.params, sources, node.outputs.index(value)))
            return None if None in sources else hashlib.sha256(text.encode()).hexdigest()
        constant = graph.constants[value]
        if isinstance(constant, jax.core.Tracer) or jax.dtypes.issubdtype(
            value.dtype, jax.dtypes.extended
        ):
            return None
        return f"{value} {hashlib.sha256(np.asarray(constant).tobytes()).hexdigest()}"

    names = {node: digest(node.outputs[0]) for node in graph.nodes if node.name == "prepare"}
    return {node: name for node, name in names.items() if name is not None}


def _run_rows(graph: Graph, weights: list[Array], rows: list[Array]) -> list[Array]:
    """The graph, mapped over the first axis of `rows`. A row is a whole call of the function."""
    count = len(rows[0]) if rows else 1
    inputs = [Laid.plain(row, mapped=True) if count > 1 else Laid.plain(row[0]) for row in rows]
    results = run(graph, [*map(Laid.plain, weights), *inputs])
    return [y.filled(sorted({ROWS, *y.axes}), count) for y in results]
