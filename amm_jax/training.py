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

PADDING = -1  # the position, and the label, of a place in a batch that holds no record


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


@dataclasses.dataclass(frozen=True)
class Softening:
    """Of the labels, so that a model fits its members less closely."""

    label_smoothing: float = 0.0  # the share of a label that is spread over all classes
    mixup: float = 0.0  # the alpha of Zhang et al. 2018; an image's partner is its neighbour

    def losses(
        self, logits: Float[Array, "b classes"], labels: Int[Array, " b"]
    ) -> Float[Array, " b"]:
        plain = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        if not self.label_smoothing:
            return plain
        uniform = -jax.nn.log_softmax(logits).mean(1)
        return (1 - self.label_smoothing) * plain + self.label_smoothing * uniform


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
    softening: Softening = Softening()

    @property
    def batch_width(self) -> int:
        return self.recipe.batch_size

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

    def loss(
        self,
        params: PyTree,
        variables: Variables,
        key: PRNGKeyArray,
        images: Float[Array, "b h w c"],
        labels: Int[Array, " b"],
    ) -> tuple[Float[Array, ""], Variables]:
        """The mean, and the new state of the variables that are no parameters."""
        if self.softening.mixup:
            mixing_key, key = jax.random.split(key)
            share = jax.random.beta(mixing_key, self.softening.mixup, self.softening.mixup)
            images = kept(share * images + (1 - share) * jnp.roll(images, 1, 0))
        logits, changed = apply_training_tuned(
            self.architecture, self._with_trained(variables, params), images, key, self.frozen
        )
        logits = logits.astype(jnp.float32)
        losses = self.softening.losses(logits, labels)
        if self.softening.mixup:
            partners = self.softening.losses(logits, jnp.roll(labels, 1))
            losses = share * losses + (1 - share) * partners
        return losses.mean(), changed

    def gradients(
        self,
        variables: Variables,
        key: PRNGKeyArray,
        images: Float[Array, "b h w c"],
        labels: Int[Array, " b"],
    ) -> tuple[tuple[Float[Array, ""], Variables], PyTree]:
        """What `loss` gives, and its gradient."""
        params = self.trained(variables)
        return jax.value_and_grad(self.loss, has_aux=True)(params, variables, key, images, labels)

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
        params = self.trained(state.variables)
        (value, changed), gradients = self.gradients(state.variables, dropout_key, x, labels)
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
            own = jnp.where(rows == PADDING, PADDING, labels[rows])
            return self.step(state, jax.random.fold_in(key, start + i), images[rows], own)

        with jax.default_matmul_precision("highest"):  # accelerators default to less than float32
            return jax.lax.fori_loop(0, count, body, state)
