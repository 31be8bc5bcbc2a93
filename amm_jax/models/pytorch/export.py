"""Records a module's forward pass with `torch.export`, and writes it as a `Program`."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import torch
from torch.export.graph_signature import InputKind, OutputKind

from amm_jax.errors import InputError
from amm_jax.models.pytorch.modules import Classifier, to_numpy
from amm_jax.models.pytorch.operators import OPERATORS
from amm_jax.models.pytorch.program import IMAGES, Program, Ref, Step
from amm_jax.models.tensors import Tensors

_TRACED_BATCH = 2  # torch.export takes a size of 1 for fixed
_UNUSED_ARGUMENTS = {
    "cudnn_enable",
    "cudnn_enabled",
    "device",
    "dtype",
    "generator",
    "implicit",
    "layout",
    "memory_format",
    "non_blocking",
    "pin_memory",
}


class Unconvertible(InputError):
    """The module runs in PyTorch, and has no faithful translation."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"The PyTorch module cannot be converted to JAX: {reason}.")


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """A failing export prints whole graphs."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _known_name(target: Any) -> str | None:
    """Its key in the table of operators."""
    if isinstance(target, torch._ops.OpOverload):
        names = [target.__name__, target.overloadpacket.__name__]
        names = names if target.namespace == "aten" else []
    else:
        names = [f"python.{target.__name__}"]
    return next((name for name in names if name in OPERATORS), None)


def _record(classifier: Classifier, shape: tuple[int, ...], batch: int | None) -> Any:
    height, width, channels = shape
    example = torch.zeros(batch or _TRACED_BATCH, channels, height, width)
    free = None if batch else ({0: torch.export.Dim.AUTO},)
    table = torch.export.default_decompositions()
    for target in [target for target in table if _known_name(target)]:
        table.pop(target)
    try:
        with _quiet():
            recorded = torch.export.export(classifier, (example,), dynamic_shapes=free)
            return recorded.run_decompositions(table)
    except Exception as error:  # whatever the user's forward raises on symbolic tensors
        first_line = str(error).strip().partition("\n")[0].rstrip(".")
        raise Unconvertible(f"torch.export fails on it ({first_line})") from error


def _takes_any_batch(recorded: Any) -> bool:
    """`len(x)` in a forward pass fixes the size, and a test of the size may bound it."""
    ranges = list(recorded.range_constraints.values())
    return bool(ranges) and all(r.lower <= _TRACED_BATCH and r.upper >= 2**15 for r in ranges)


def _inputs(recorded: Any, classifier: Classifier) -> tuple[dict[str, str], Tensors]:
    """Our name for each of the graph's inputs, and the values of those that are constants."""
    variables = {id(tensor): name for name, tensor in classifier.named_variables().items()}
    held = dict(classifier.named_parameters(remove_duplicate=False))
    held |= dict(classifier.named_buffers(remove_duplicate=False))
    names: dict[str, str] = {}
    constants: Tensors = {}
    for spec in recorded.graph_signature.input_specs:
        tensor = held.get(spec.target, recorded.constants.get(spec.target))
        if spec.kind == InputKind.USER_INPUT:
            names[spec.arg.name] = IMAGES
        elif id(tensor) in variables:
            names[spec.arg.name] = variables[id(tensor)]
        elif isinstance(tensor, torch.Tensor):
            names[spec.arg.name] = f"constants/{len(constants)}"
            constants[names[spec.arg.name]] = to_numpy(tensor)
        else:
            raise Unconvertible(f"it holds {spec.target}, which is no tensor")
    return names, constants


def _step(node: Any, names: dict[str, str]) -> Step:
    operator = _known_name(node.target)
    if operator is None:
        raise Unconvertible(f"it uses {node.target}")

    def plain(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [plain(item) for item in argument]
        return Ref(names[argument.name]) if isinstance(argument, torch.fx.Node) else argument

    arguments = list(node.args)
    if isinstance(node.target, torch._ops.OpOverload):
        arguments = [
            node.args[i] if i < len(node.args) else node.kwargs.get(slot.name, slot.default_value)
            for i, slot in enumerate(node.target._schema.arguments)
            if slot.name not in _UNUSED_ARGUMENTS
        ]
    result, dtype = node.meta.get("val"), None
    if isinstance(result, torch.Tensor):
        dtype = jax.dtypes.canonicalize_dtype(str(result.dtype).removeprefix("torch.")).name
    return Step(names[node.name], operator, plain(arguments), dtype)


def export(classifier: Classifier, shape: tuple[int, ...], batch: int | None = None) -> Program:
    """In the module's present mode. Without `batch`, for any batch size if the module allows."""
    recorded = _record(classifier, shape, batch)
    if batch is None and not _takes_any_batch(recorded):
        batch = _TRACED_BATCH
    names, constants = _inputs(recorded, classifier)
    by_target = {s.target: names[s.arg.name] for s in recorded.graph_signature.input_specs}

    needed = set(recorded.graph.output_node().all_input_nodes)
    for node in reversed(recorded.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    steps: list[Step] = []
    for node in recorded.graph.nodes:
        if node in needed and node.op != "placeholder":
            if node.op != "call_function":
                raise Unconvertible("it holds control flow, or a region with its own autograd mode")
            names[node.name] = str(len(steps))
            steps.append(_step(node, names))

    outputs = recorded.graph_signature.output_specs
    (output,) = (names[s.arg.name] for s in outputs if s.kind == OutputKind.USER_OUTPUT)
    updates = {
        by_target[spec.target]: names[spec.arg.name]
        for spec in outputs
        if spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
    }
    if any(not name.startswith("buffers/") for name in updates):
        raise Unconvertible("its forward pass changes a parameter or an unsaved buffer")
    return Program(steps, constants, output, updates, batch)
