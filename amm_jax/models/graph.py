"""A traced function as one flat list of operations, which is easier to rewrite than a jaxpr."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend import core
from jaxtyping import PyTree

# Calls that change nothing but how their body is compiled.
_INLINED = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr"}


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    shape: tuple[int, ...]
    dtype: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    name: str
    params: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    call: Callable[..., Sequence[Any]]  # called with the inputs' arrays, and `params` by keyword

    def __call__(self, *arrays: Any) -> Sequence[Any]:
        return self.call(*arrays, **self.params)


@dataclasses.dataclass(frozen=True)
class Graph:
    inputs: list[Value]
    constants: dict[Value, Any]
    nodes: list[Node]
    outputs: list[Value]

    def readers(self) -> dict[Value, list[Node | None]]:
        """The nodes that read each value. None stands for the caller, who reads the outputs."""
        found: dict[Value, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                found[value].append(node)
        for value in self.outputs:
            found[value].append(None)
        return found

    def depending_on(self, sources: Iterable[Value]) -> set[Value]:
        reached = set(sources)
        for node in self.nodes:
            if reached.intersection(node.inputs):
                reached.update(node.outputs)
        return reached


def evaluate(
    nodes: Iterable[Node],
    known: dict[Value, Any],
    apply: Callable[..., Sequence[Any]] = Node.__call__,
) -> dict[Value, Any]:
    """`known`, and all that the nodes make of it."""
    known = dict(known)
    for node in nodes:
        known.update(zip(node.outputs, apply(node, *(known[v] for v in node.inputs)), strict=True))
    return known


def trace(function: Callable[..., PyTree], *arguments: PyTree) -> tuple[Graph, Any]:
    """The graph between the leaves of the arguments and of the result, and the result's tree."""
    jaxpr, result = jax.make_jaxpr(function, return_shape=True)(*arguments)
    return flatten(jaxpr), jax.tree.structure(result)


def flatten(jaxpr: Any) -> Graph:
    graph = Graph([_value(var) for var in _open(jaxpr).invars], {}, [], [])
    graph.outputs.extend(_inline(jaxpr, graph.inputs, graph))
    return graph


def _open(jaxpr: Any) -> core.Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def _value(var: Any) -> Value:
    return Value(getattr(var.aval, "shape", ()), getattr(var.aval, "dtype", None))


def _inline(jaxpr: Any, inputs: list[Value], graph: Graph) -> list[Value]:
    """Adds the jaxpr's operations to `graph`, and returns its outputs."""

    def constant(var: Any, array: Any) -> Value:
        value = _value(var)
        graph.constants[value] = array
        return value

    def read(var: Any) -> Value:
        return constant(var, var.val) if isinstance(var, core.Literal) else values[var]

    body = _open(jaxpr)
    values = dict(zip(body.invars, inputs, strict=True))
    for var, array in zip(body.constvars, getattr(jaxpr, "consts", ()), strict=True):
        values[var] = constant(var, array)
    for equation in body.eqns:
        name, operands = equation.primitive.name, [read(var) for var in equation.invars]
        if name in _INLINED:
            results = _inline(equation.params[_INLINED[name]], operands, graph)
        else:
            results = [_value(var) for var in equation.outvars]
            graph.nodes.append(Node(name, equation.params, operands, results, _binder(equation)))
        values.update(zip(equation.outvars, results, strict=True))
    return [read(var) for var in body.outvars]


def _binder(equation: core.JaxprEqn) -> Callable[..., Sequence[Any]]:
    primitive = equation.primitive

    def bind(*arrays: Any, **params: Any) -> Sequence[Any]:
        with equation.ctx.manager:
            result = primitive.bind(*arrays, **primitive.get_bind_params(params))
        return result if primitive.multiple_results else [result]

    return bind
