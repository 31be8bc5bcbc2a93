"""Runs a rewritten graph, and rewrites the functions nested in it on the way."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.extend import core
from jaxtyping import Array

from amm_jax.models import layout
from amm_jax.models.barrier import kept
from amm_jax.models.conv import relu
from amm_jax.models.graph import Graph, Node, Value, evaluate, flatten, trace
from amm_jax.models.layout import ROWS, Laid
from amm_jax.models.rewrite import rewrite

_BODIES = {"scan": ("jaxpr",), "while": ("cond_jaxpr", "body_jaxpr"), "cond": ("branches",)}


def run(graph: Graph, inputs: Sequence[Laid]) -> list[Laid]:
    readers = graph.readers()

    def apply(node: Node, *operands: Laid) -> list[Laid]:
        results = _apply(node, *operands)
        return [
            y.replace(array=kept(y.array)) if _is_shared(node, value, readers) else y
            for value, y in zip(node.outputs, results, strict=True)
        ]

    known = {value: Laid.plain(array) for value, array in graph.constants.items()}
    known = evaluate(graph.nodes, known | dict(zip(graph.inputs, inputs, strict=True)), apply)
    return [known[value] for value in graph.outputs]


def _is_shared(node: Node, value: Value, readers: dict[Value, list[Node | None]]) -> bool:
    """Whether XLA would compute a map again for each of its readers."""
    cheap = node.name in ("add", "concatenate", "convolve")
    return cheap and len(value.shape) > 2 and len(readers[value]) > 1


def _apply(node: Node, *inputs: Laid) -> list[Laid]:
    if _is_relu(node):
        return [inputs[0].replace(array=relu(inputs[0].array))]
    if node.name in ("custom_jvp_call", "custom_vjp_call"):
        return _with_own_derivative(node, inputs)
    return layout.apply(with_tuned_bodies(node), *inputs)


def _run_nested(graph: Graph, inputs: Sequence[Laid]) -> list[Laid]:
    return run(rewrite(graph, graph.depending_on(graph.inputs)), inputs)


def with_tuned_bodies(node: Node) -> Node:
    """A loop or a branch whose bodies are rewritten. Any other node is returned as it is."""

    def tuned_body(jaxpr: Any) -> core.ClosedJaxpr:
        @jax.jit  # which holds the constants, since a body may have none of its own
        def body(*arrays: Array) -> list[Array]:
            results = _run_nested(flatten(jaxpr), [Laid.plain(array) for array in arrays])
            return [y.arranged(sorted(y.axes)) for y in results]

        return jax.make_jaxpr(body)(*jaxpr.in_avals)

    if node.name not in _BODIES:
        return node
    bodies = {name: jax.tree.map(tuned_body, node.params[name]) for name in _BODIES[node.name]}
    return dataclasses.replace(node, params=node.params | bodies)


def _is_relu(node: Node) -> bool:
    if node.name != "custom_jvp_call":
        return False
    return _source(node.params["call_jaxpr"]) == _source_of_relu()


def _source(jaxpr: Any) -> str:
    return getattr(jaxpr, "jaxpr", jaxpr).debug_info.func_src_info


@functools.cache
def _source_of_relu() -> str:
    return _source(jax.make_jaxpr(jax.nn.relu)(0.0).eqns[0].params["call_jaxpr"])


def _with_own_derivative(node: Node, inputs: Sequence[Laid]) -> list[Laid]:
    """A `custom_jvp` or `custom_vjp`: its body is rewritten, and so is its author's derivative."""

    @jax.custom_vjp
    def call(inputs: list[Laid]) -> list[Laid]:
        return _run_nested(flatten(node.params["call_jaxpr"]), inputs)

    def forward(inputs: list[Any]) -> tuple[list[Laid], Any]:
        values = custom_vjp_primal_tree_values(inputs)
        moved = {place: () for place, x in enumerate(inputs) if x.array.perturbed}
        return call(values), (values, moved)

    def backward(saved: Any, cotangents: list[Laid]) -> tuple[list[Laid | None]]:
        values, moved = saved
        given = {i: c for i, c in enumerate(cotangents) if not isinstance(c.array, SymbolicZero)}
        graph = _pull_back(node, sorted(moved), list(given))
        found = dict(
            zip(sorted(moved), _run_nested(graph, [*values, *given.values()]), strict=True)
        )
        return ([_laid_as(found[i], x) if i in found else None for i, x in enumerate(values)],)

    call.defvjp(forward, backward, symbolic_zeros=True)
    return call(list(inputs))


def _pull_back(node: Node, moved: list[int], given: list[int]) -> Graph:
    """From the inputs and the cotangents of the outputs `given`, to those of the inputs `moved`."""

    def pull_back(arrays: list[Array], cotangents: list[Array]) -> list[Array]:
        def function(*chosen: Array) -> list[Array]:
            changed = dict(enumerate(arrays)) | dict(zip(moved, chosen, strict=True))
            results = node(*changed.values())
            return [results[place] for place in given]

        return list(jax.vjp(function, *(arrays[place] for place in moved))[1](cotangents))

    def shapes(values: Sequence[Value]) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in values]

    return trace(pull_back, shapes(node.inputs), shapes([node.outputs[i] for i in given]))[0]


def _laid_as(cotangent: Laid, x: Laid) -> Laid:
    """What all the rows share gets the sum of their cotangents."""
    if cotangent.mapped and not x.mapped:
        return x.replace(array=jnp.sum(cotangent.arranged((ROWS, *x.axes)), 0))
    return x.replace(array=cotangent.filled(x.axes, x.sizes.get(ROWS, 1)))
