"""Training one model, as pure functions of its seed, its recipe and the step number."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree, UInt8, UInt32

from amm_jax.models import tensors
from amm_jax.models.architecture import Architecture, Variables, init_variables
from amm_jax.models.conv import kept
from amm_jax.models.tuning import apply_training_tuned
from amm_jax.views import flip_and_shift, to_unit


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How every model of an ensemble trains."""

    epochs: int
    batch_size: int
    optimizer: str | Callable[[int], optax.GradientTransformation]
    learning_rate: float
    momentum: float
    weight_decay: float
    warmup: float
    flip: bool
    shift: int

    def transformation(self, steps: int) -> optax.GradientTransformation:
        if callable(self.optimizer):
            return self.optimizer(steps)
        warmup = int(self.warmup * steps)
        rate = optax.warmup_cosine_decay_schedule(
            self.learning_rate / (warmup + 1), self.learning_rate, warmup, steps
        )
        if self.optimizer == "adamw":
            return optax.adamw(rate, weight_decay=self.weight_decay)
        return optax.chain(
            optax.add_decayed_weights(self.weight_decay), optax.sgd(rate, self.momentum)
        )


class State(NamedTuple):
    variables: Variables
    optimizer: PyTree
    loss: Float[Array, ""]  # of the last batch


@dataclasses.dataclass(frozen=True)
class Trainer:
    """Hashable, so that equal trainers share one compilation."""

    architecture: Architecture
    recipe: Recipe
    input_shape: tuple[int, ...]
    steps_per_epoch: int
    frozen: frozenset[str] = frozenset()  # the full names of the variables that stay as they are
    step_count: int | None = None  # in place of the recipe's whole epochs

    @property
    def steps(self) -> int:
        return self.step_count or self.recipe.epochs * self.steps_per_epoch

    def trained(self, variables: Variables) -> PyTree:
        """The parameters, with None in place of those that are frozen."""
        return tensors.without(variables, self.frozen)["params"]

    def _with_trained(self, variables: Variables, params: PyTree) -> Variables:
        return tensors.overlay(variables, tensors.by_name({"params": params}))

    def init(self, seed: UInt32[ArrayLike, ""]) -> State:
        variables = init_variables(
            self.architecture, jax.random.split(jax.random.key(seed))[0], self.input_shape
        )
        return self.start(variables)

    def start(self, variables: Variables) -> State:
        """The state before the first step, from given weights."""
        return State(
            variables,
            self.recipe.transformation(self.steps).init(self.trained(variables)),
            jnp.zeros(()),
        )

    def batches(
        self, seed: int, records: int, start: int, count: int
    ) -> Int[np.ndarray, "count batch"]:
        """Positions in the training set. An epoch's last batch is filled from its first."""
        first, offset = divmod(start, self.steps_per_epoch)
        shape = (self.steps_per_epoch, self.recipe.batch_size)
        epochs = [
            np.resize(np.random.default_rng([seed, epoch]).permutation(records), shape)
            for epoch in range(first, (start + count) // self.steps_per_epoch + 1)
        ]
        return np.concatenate(epochs)[offset : offset + count].astype(np.int32)

    def step(
        self,
        state: State,
        key: PRNGKeyArray,
        images: UInt8[Array, "b h w c"],
        labels: Int[Array, " b"],
    ) -> State:
        view_key, dropout_key = jax.random.split(key)
        x = kept(
            to_unit(flip_and_shift(view_key, kept(images), self.recipe.flip, self.recipe.shift))
        )

        def loss(params: PyTree) -> tuple[Array, Variables]:
            variables = self._with_trained(state.variables, params)
            logits, changed = apply_training_tuned(
                self.architecture, variables, x, dropout_key, self.frozen
            )
            logits = logits.astype(jnp.float32)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), changed

        params = self.trained(state.variables)
        (value, changed), gradients = jax.value_and_grad(loss, has_aux=True)(params)
        transformation = optax.with_extra_args_support(self.recipe.transformation(self.steps))
        updates, optimizer = transformation.update(gradients, state.optimizer, params, value=value)
        variables = tensors.overlay(
            state.variables, tensors.by_name(tensors.without(changed, self.frozen))
        )
        variables = self._with_trained(variables, optax.apply_updates(params, updates))
        return State(variables, optimizer, value)

    def run(
        self,
        state: State,
        seed: UInt32[Array, ""],
        start: Int[Array, ""],
        count: Int[Array, ""],
        batches: Int[Array, "steps batch"],
        images: UInt8[Array, "n h w c"],
        labels: Int[Array, " n"],
    ) -> State:
        """Steps `start` to `start + count`, on the first `count` of `batches`."""
        key = jax.random.split(jax.random.key(seed))[1]

        def body(i: Array, state: State) -> State:
            rows = batches[i]
            return self.step(state, jax.random.fold_in(key, start + i), images[rows], labels[rows])

        return jax.lax.fori_loop(0, count, body, state)
