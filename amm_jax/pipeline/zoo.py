"""The models of a study: which exist already, and the training of the others."""

import dataclasses
import functools
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from amm_jax.data.dataset import Rows
from amm_jax.digest import digest, seed_from
from amm_jax.errors import RunError
from amm_jax.models import tensors
from amm_jax.models.architecture import apply_training
from amm_jax.models.model import Architecture, Model, init_variables, with_precision
from amm_jax.pipeline.extensions import fingerprint
from amm_jax.pipeline.lab import Queries, Subject
from amm_jax.pipeline.study import Study
from amm_jax.runtime import devices
from amm_jax.runtime.checkpoints import Checkpoints
from amm_jax.runtime.train import Job, train
from amm_jax.training import State, Trainer

# Raise it when a built-in architecture, or what a recipe means, changes.
_TRAINING_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Order:
    """A model to train."""

    name: str
    rows: np.ndarray
    forged: Queries | None = None  # that stand in for their originals


@dataclasses.dataclass(frozen=True)
class Zoo:
    target: Subject
    shadows: list[Subject]
    forger_shadows: list[Subject]


def shadow_orders(study: Study, forged: Queries | None = None) -> list[Order]:
    return [
        Order(f"shadow-{k:03d}", study.split.shadow(k), forged) for k in range(study.plan.shadows)
    ]


def orders(study: Study) -> list[Order]:
    target = [] if study.given else [Order("target", study.split.members)]
    own = [
        Order(f"forger-{k}", study.split.forger_shadow(k)) for k in range(study.plan.forger_shadows)
    ]
    return [*target, *shadow_orders(study), *own]


@functools.cache
def _template(architecture: Architecture, input_shape: tuple[int, ...]) -> Any:
    return jax.eval_shape(lambda: init_variables(architecture, jax.random.key(0), input_shape))


def stored_subject(
    name: str,
    checkpoints: Checkpoints,
    content: str,
    architecture: Architecture,
    input_shape: tuple[int, ...],
    rows: np.ndarray,
) -> Subject:
    def load() -> Model:
        found = checkpoints.latest()
        if found is None or found[1] != content:
            raise RunError(
                f"The checkpoint in {checkpoints.path} is gone or has changed. Run the audit again."
            )
        return Model(
            architecture, tensors.unflatten(_template(architecture, input_shape), found[2])
        )

    return Subject(
        name, digest(checkpoints.path.name, content), load, rows, checkpoints.path.name, content
    )


class _Workshop:
    def __init__(self, study: Study) -> None:
        assert study.architecture is not None
        self.study, self.architecture = study, study.architecture
        custom = study.extensions.architecture is not None
        self.description = {
            "architecture": None if custom else study.model_name,
            "input_shape": study.data.input_shape,
        }
        self.identity = functools.cache(self._identity)

    def trainer(self, order: Order) -> Trainer:
        recipe = self.study.recipe
        architecture = with_precision(self.architecture, self.study.config.run.precision)
        return Trainer(
            architecture,
            recipe,
            self.study.data.input_shape,
            -(-len(order.rows) // recipe.batch_size),
        )

    def _identity(self, trainer: Trainer) -> str:
        """Built-in parts count by name, so tuning them retrains nothing; a user's, by program."""
        study, shape, recipe = self.study, trainer.input_shape, vars(trainer.recipe)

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

        model = study.model_name
        if study.extensions.architecture is not None:
            model = fingerprint(learn, jax.random.key(0), np.ones((2, *shape), np.float32))
        if study.extensions.optimizer is not None:
            params = _template(self.architecture, shape)["params"]
            recipe = {**recipe, "optimizer": fingerprint(update, params, params)}
        return digest(_TRAINING_VERSION, model, recipe, study.config.run.precision)

    def checkpoints(self, order: Order) -> Checkpoints:
        data = self.study.data
        content = [data.digest(order.rows), len(data.classes), order.forged and order.forged.digest]
        key = digest(self.identity(self.trainer(order)), self.study.config.seed, content)
        return Checkpoints(self.study.folder, f"{order.name}-{key}", self.study.lab.progress.say)

    def finished(self, order: Order) -> Subject | None:
        checkpoints = self.checkpoints(order)
        found = checkpoints.latest(self.trainer(order).steps)
        if found is None:
            return None
        return stored_subject(
            order.name,
            checkpoints,
            found[1],
            self.architecture,
            self.study.data.input_shape,
            order.rows,
        )

    def job(self, order: Order) -> Job:
        data, trainer, checkpoints = self.study.data, self.trainer(order), self.checkpoints(order)
        images = data.images
        if order.forged is not None:
            index = np.arange(len(data))
            index[order.forged.rows] = len(data) + np.arange(len(order.forged))
            images = Rows([*images.parts, order.forged.images[:]], index)

        def resume(template: State) -> tuple[int, State] | None:
            found = checkpoints.latest(below=trainer.steps)
            return found and (found[0], tensors.unflatten(template, found[2]))

        def save(step: int, state: State) -> None:
            checkpoints.save(
                step,
                tensors.flatten(state.variables if step == trainer.steps else state),
                self.description,
            )

        seed = seed_from(self.study.config.seed, order.name)
        return Job(
            order.name,
            trainer,
            seed,
            images.take(order.rows),
            data.labels[order.rows],
            resume,
            save,
        )


def obtain(study: Study, wanted: Sequence[Order]) -> list[Subject]:
    """Trains those that have no whole checkpoint, each host its share."""
    if not wanted:
        return []
    workshop, (host, hosts) = _Workshop(study), devices.place()
    subjects = [workshop.finished(order) for order in wanted]
    missing: list[int] = np.flatnonzero(
        ~devices.agree([subject is not None for subject in subjects])
    ).tolist()
    if missing:
        jobs = [workshop.job(wanted[i]) for i in missing[host::hosts]]
        with study.lab.progress.task(
            f"Training {len(missing)} of {len(wanted)} models",
            sum(job.trainer.steps for job in jobs),
        ) as advance:
            train(jobs, study.config.run.checkpoint_seconds, advance)
    for i in missing:
        # A collective could time out while another host trains, so hosts meet through the folder.
        while hosts > 1 and not workshop.checkpoints(wanted[i]).reached(
            workshop.trainer(wanted[i]).steps
        ):
            time.sleep(0.5)
    devices.agree(True)
    for i in missing:
        subjects[i] = workshop.finished(wanted[i])
        if subjects[i] is None:
            raise RunError(
                f"The checkpoint of {wanted[i].name} does not read back. Check the disk, and run "
                "again."
            )
    return [subject for subject in subjects if subject]


def build_zoo(study: Study) -> Zoo:
    subjects = [*([study.given] if study.given else []), *obtain(study, orders(study))]
    return Zoo(
        subjects[0], subjects[1 : 1 + study.plan.shadows], subjects[1 + study.plan.shadows :]
    )
