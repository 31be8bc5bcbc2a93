"""The models of an audit: which they are, how each is keyed, and their training."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from amm_jax.config import Config
from amm_jax.config.schema import Train
from amm_jax.data.dataset import Rows
from amm_jax.data.split import Index
from amm_jax.digest import digest, seed_from
from amm_jax.errors import RunError
from amm_jax.models import tensors
from amm_jax.models.identity import fingerprint, model_digest
from amm_jax.models.model import Architecture, Model, apply_training, init_variables, with_precision
from amm_jax.progress import Progress
from amm_jax.runtime import ensemble
from amm_jax.runtime.checkpoints import Checkpoints
from amm_jax.runtime.folder import RunFolder
from amm_jax.runtime.runner import ModelHandle
from amm_jax.runtime.train import Job
from amm_jax.stages.load import Inputs
from amm_jax.stages.plan import Plan
from amm_jax.stages.queries import Queries
from amm_jax.stages.user_code import UserCode
from amm_jax.training import Recipe, State, Trainer

# Raise it when a built-in architecture, or what a recipe means, changes.
_TRAINING_VERSION = 1


class Order(NamedTuple):
    """A model to train."""

    name: str
    rows: Index
    forged: Queries | None = None  # that stand in for their originals


class Orders(NamedTuple):
    target: list[Order]  # empty if it is given
    shadows: list[Order]
    forger: list[Order]
    stand_in_forger: list[Order]  # empty if the forger's own will do

    def all(self) -> list[Order]:
        return [order for group in self for order in group]


class Ensemble(NamedTuple):
    target: ModelHandle
    shadows: Sequence[ModelHandle]  # in complementary pairs
    forger_shadows: Sequence[ModelHandle] = ()
    stand_in_forger_shadows: Sequence[ModelHandle] = ()

    def stand_in(self) -> "Ensemble":
        """Shadow 0 as the target. Shadow 1 trained on its complement, so it is no reference."""
        own = self.stand_in_forger_shadows or self.forger_shadows
        return Ensemble(self.shadows[0], self.shadows[2:], own)


def orders(inputs: Inputs, plan: Plan) -> Orders:
    """A forger's shadow has seen none of the records that are forged with it."""
    split = inputs.split
    own = range(plan.forger_shadows)
    needs_second = plan.secret is not None and len(split.spare) < len(split.members)
    return Orders(
        [Order("target", split.members)] if inputs.target is None else [],
        [Order(f"shadow-{k:03d}", split.shadow(k)) for k in range(inputs.shadows)],
        [Order(f"forger-{k}", split.forger_shadow(k, split.members)) for k in own],
        [
            Order(f"stand-in-forger-{k}", split.forger_shadow(k, split.shadow(0)))
            for k in (own if needs_second else ())
        ],
    )


@functools.cache
def _template(architecture: Architecture, input_shape: tuple[int, ...]) -> Any:
    return jax.eval_shape(lambda: init_variables(architecture, jax.random.key(0), input_shape))


def stored_model(
    name: str,
    checkpoints: Checkpoints,
    content: str,
    architecture: Architecture,
    input_shape: tuple[int, ...],
    rows: Index,
) -> ModelHandle:
    def load() -> Model:
        found = checkpoints.latest()
        if found is None or found[1] != content:
            raise RunError(
                f"The checkpoint in {checkpoints.path} is gone or has changed. Run the audit again."
            )
        variables = tensors.unflatten(_template(architecture, input_shape), found[2])
        return Model(architecture, variables)

    key = checkpoints.path.name
    return ModelHandle(name, digest(key, content), load, rows, key, content)


def _recipe(config: Config, optimizer: Any) -> Recipe:
    recipe = Recipe(**(config.train or Train()).model_dump())
    if isinstance(optimizer, optax.GradientTransformation):
        return dataclasses.replace(recipe, optimizer=lambda _: optimizer)
    return dataclasses.replace(recipe, optimizer=optimizer or recipe.optimizer)


class Training:
    """Trains orders by the audit's recipe, unless their checkpoints are there already."""

    def __init__(
        self, config: Config, code: UserCode, inputs: Inputs, folder: RunFolder, progress: Progress
    ) -> None:
        self.config = config
        self.code = code
        self.inputs = inputs
        self.folder = folder
        self.progress = progress
        self.recipe = _recipe(config, code.optimizer)
        self._identity = functools.cache(self._identify)

    def _identify(self, trainer: Trainer) -> str:
        """Built-in parts count by name, so tuning them retrains nothing; a user's, by program."""
        shape = trainer.input_shape

        def learn(key: jax.Array, images: jax.Array) -> Any:
            variables = init_variables(trainer.architecture, key, shape)

            def total(params: Any) -> Any:
                logits, changed = apply_training(
                    trainer.architecture, {**variables, "params": params}, images, key
                )
                return logits.sum(), changed

            return variables, jax.value_and_grad(total, has_aux=True)(variables["params"])

        def update(gradients: Any, params: Any) -> Any:
            optimizer = trainer.recipe.transformation(trainer.steps)
            return optimizer.update(gradients, optimizer.init(params), params)

        model = self.inputs.model_name
        recipe = vars(trainer.recipe)
        if self.code.architecture is not None:
            model = fingerprint(learn, jax.random.key(0), np.ones((2, *shape), np.float32))
        if self.code.optimizer is not None:
            params = _template(self.inputs.architecture, shape)["params"]
            recipe = {**recipe, "optimizer": fingerprint(update, params, params)}
        return digest(_TRAINING_VERSION, model, recipe, self.config.run.precision)

    def _wanted(self, order: Order, architecture: Architecture) -> ensemble.Wanted:
        data = self.inputs.data
        trainer = Trainer(
            with_precision(architecture, self.config.run.precision),
            self.recipe,
            data.input_shape,
            -(-len(order.rows) // self.recipe.batch_size),
        )
        forged = order.forged and order.forged.images.digest
        content = [data.digest(order.rows), len(data.classes), forged]
        key = digest(self._identity(trainer), self.config.seed, content)
        checkpoints = Checkpoints(self.folder, f"{order.name}-{key}", self.progress.say)
        job = functools.partial(self._job, order, trainer, checkpoints)
        return ensemble.Wanted(checkpoints, trainer.steps, job)

    def _job(self, order: Order, trainer: Trainer, checkpoints: Checkpoints) -> Job:
        data = self.inputs.data
        images = data.images
        if order.forged is not None:
            index = np.arange(len(data))
            index[order.forged.rows] = len(data) + np.arange(len(order.forged))
            images = Rows([*images.parts, order.forged.images[:]], index)
        built_in = self.inputs.model_name if self.code.architecture is None else None
        description = {"architecture": built_in, "input_shape": data.input_shape}

        def resume(template: State) -> tuple[int, State] | None:
            found = checkpoints.latest(below=trainer.steps)
            return found and (found[0], tensors.unflatten(template, found[2]))

        def save(step: int, state: State) -> None:
            kept = state.variables if step == trainer.steps else state
            checkpoints.save(step, tensors.flatten(kept), description)

        seed = seed_from(self.config.seed, order.name)
        labels = data.labels[order.rows]
        return Job(order.name, trainer, seed, images.take(order.rows), labels, resume, save)

    def obtain(self, wanted: Sequence[Order]) -> list[ModelHandle]:
        architecture = self.inputs.architecture
        if not wanted or architecture is None:
            return []
        each = [self._wanted(order, architecture) for order in wanted]
        contents = ensemble.obtain(each, self.config.run.checkpoint_seconds, self.progress)
        shape = self.inputs.data.input_shape
        return [
            stored_model(order.name, one.checkpoints, content, architecture, shape, order.rows)
            for order, one, content in zip(wanted, each, contents, strict=True)
        ]

    def ensemble(self, wanted: Orders) -> Ensemble:
        trained = {handle.name: handle for handle in self.obtain(wanted.all())}
        if (given := self.inputs.target) is not None:
            identity = model_digest(given, self.inputs.data.input_shape)
            members = self.inputs.split.members
            trained["target"] = ModelHandle("target", identity, lambda: given, members)
        others = ([trained[order.name] for order in group] for group in wanted[1:])
        return Ensemble(trained["target"], *others)
