"""The forward pass of a PyTorch module as plain data, and its interpreter in JAX."""

import dataclasses
import functools
import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from amm_jax.digest import digest
from amm_jax.models import tensors
from amm_jax.models.architecture import Custom, Head, Variables
from amm_jax.models.pytorch.operators import OPERATORS, RANDOM, RESHAPES
from amm_jax.models.tensors import Tensors

IMAGES = "images"
_TEXT = "program"


@dataclasses.dataclass(frozen=True)
class Ref:
    """The images, a variable by its full name, a constant, or the result of a step."""

    name: str


class Step(NamedTuple):
    name: str
    operator: str
    arguments: list[Any]  # references, numbers, strings and lists of them
    dtype: str | None  # of the result, where that is one array


@dataclasses.dataclass(frozen=True, eq=False)
class Program(Custom):
    """Equal to any program with the same steps, so that such programs share a compilation."""

    steps: list[Step]
    constants: Tensors
    output: str
    updates: dict[str, str]  # for each buffer that changes, the step that gives its new value
    batch: int | None  # the only batch size that it takes, if there is only one

    def to_tensors(self) -> Tensors:
        text = json.dumps([self.steps, self.output, self.updates, self.batch], default=vars)
        return {_TEXT: np.frombuffer(text.encode(), np.uint8), **self.constants}

    @classmethod
    def from_tensors(cls, arrays: Tensors) -> "Program":
        constants = dict(arrays)
        steps, output, updates, batch = json.loads(
            constants.pop(_TEXT).tobytes(),
            object_hook=lambda item: Ref(**item) if set(item) == {"name"} else item,
        )
        return cls([Step(*step) for step in steps], constants, output, updates, batch)

    @functools.cached_property
    def digest(self) -> str:
        return digest(tensors.content_digest(self.to_tensors()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def run(
        self, variables: Variables, images: Float[Array, "b h w c"], key: PRNGKeyArray | None = None
    ) -> dict[str, Any]:
        """Every value by its name."""
        values = {name: jnp.asarray(constant) for name, constant in self.constants.items()}
        values |= tensors.by_name(variables)
        values[IMAGES] = images.transpose(0, 3, 1, 2).astype(jnp.float32)

        def resolve(argument: Any) -> Any:
            if isinstance(argument, list):
                return [resolve(item) for item in argument]
            return values[argument.name] if isinstance(argument, Ref) else argument

        for place, step in enumerate(self.steps):
            arguments = resolve(step.arguments)
            if step.operator in RANDOM:
                arguments.insert(0, None if key is None else jax.random.fold_in(key, place))
            with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
                result = OPERATORS[step.operator](*arguments)
            values[step.name] = result if step.dtype is None else jnp.asarray(result, step.dtype)
        return values

    def infer(
        self, variables: Variables, images: Float[Array, "b h w c"], head: bool = True
    ) -> Float[Array, "b out"]:
        last = None if head else self._last_layer()
        wanted = self.output if last is None else last.arguments[0].name

        def rows(batch: Float[Array, "b h w c"]) -> Float[Array, "b out"]:
            return self.run(variables, batch)[wanted].reshape(len(batch), -1)

        if self.batch is None:
            return rows(images)
        padded = jnp.pad(images, [(0, -len(images) % self.batch), (0, 0), (0, 0), (0, 0)])
        groups = jax.vmap(rows)(padded.reshape(-1, self.batch, *images.shape[1:]))
        return jax.lax.collapse(groups, 0, 2)[: len(images)]

    def _last_step(self, *skipped: str) -> Step | None:
        """The step that gives the output its values."""
        steps = {step.name: step for step in self.steps}
        step = steps.get(self.output)
        while step is not None and step.operator in (*RESHAPES, *skipped):
            step = steps.get(step.arguments[0].name)
        return step

    def _last_layer(self) -> Step | None:
        step = self._last_step("log_softmax")
        if step is None or step.operator not in ("linear", "convolution"):
            return None
        own = all(ref is None or ref.name.startswith("params/") for ref in step.arguments[1:3])
        return step if own else None

    def head(self, input_shape: tuple[int, ...]) -> Head | None:
        last = self._last_layer()
        if last is None:
            return None
        weight, bias = last.arguments[1:3]
        return Head(weight.name, bias and bias.name, classes_first=True)

    def without_detaching(self) -> "Program":
        steps = [s._replace(operator="alias") if s.operator == "detach" else s for s in self.steps]
        return dataclasses.replace(self, steps=steps)

    def without_probabilities(self) -> "Program":
        """Returns the logits where this one returns their softmax or their sigmoid."""
        last = self._last_step()
        if last is None or last.operator not in ("softmax", "sigmoid"):
            return self
        if last.operator == "softmax" and last.arguments[1] == 0:  # over the batch
            return self
        bare = last._replace(operator="alias", arguments=last.arguments[:1])
        return dataclasses.replace(self, steps=[bare if s is last else s for s in self.steps])
