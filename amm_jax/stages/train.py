"""The models of an audit: which they are, how each is keyed, and their training."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import optax

from amm_jax.config import Config
from amm_jax.config.training import Train
from amm_jax.data.dataset import Rows
from amm_jax.data.split import Index
from amm_jax.digest import digest, seed_from
from amm_jax.models import portable, tensors
from amm_jax.models.architecture import Architecture, Variables, with_precision
from amm_jax.models.fine_tuning import FineTuning, HeadAlone
from amm_jax.models.identity import training_digest
from amm_jax.models.sources import Settings
from amm_jax.progress import Progress
from amm_jax.references import Heads
from amm_jax.results import Mitigations
from amm_jax.runtime import ensemble
from amm_jax.runtime.checkpoints import Checkpoints
from amm_jax.runtime.folder import RunFolder
from amm_jax.runtime.runner import ModelHandle, Runner
from amm_jax.runtime.train import Job, Records, kept_in
from amm_jax.signals import Predict
from amm_jax.stages import private_training
from amm_jax.stages.handles import Restorer, given_model, reader, trunk_of
from amm_jax.stages.load import Inputs
from amm_jax.stages.making import Making
from amm_jax.stages.own_training import BlackBoxes, OwnTraining
from amm_jax.stages.plan import Plan
from amm_jax.stages.queries import Images, Queries
from amm_jax.stages.shared_trunk import trunk_features
from amm_jax.stages.user_code import UserCode
from amm_jax.training import Recipe, Softening, Trainer
from amm_jax.views import Moves


class Order(NamedTuple):
    """A model to train."""

    name: str
    rows: Index
    forged: Queries | None = None  # that stand in for their originals
    canaries: Index = np.zeros(0, int)  # that it trains on too. Only `stages/canaries.py` asks
    secret: tuple[str, ...] = ()  # that seeds it too, so that nobody else can train it again

    @property
    def all_rows(self) -> Index:
        return np.concatenate([self.rows, self.canaries])


class Orders(NamedTuple):
    target: list[Order]  # empty if it is given
    shadows: list[Order]
    forger: list[Order]
    stand_in_forger: list[Order]  # empty if the forger's own will do

    def all(self) -> list[Order]:
        return [order for group in self for order in group]


class References(NamedTuple):
    """Models of one kind that were made from the target: whole ones, or new last layers."""

    kind: str
    trained_on: Sequence[Index]
    models: Sequence[ModelHandle] = ()
    heads: Heads | None = None
    steps: int = 0  # of training, for all the whole ones together


class Ensemble(NamedTuple):
    target: ModelHandle
    shadows: Sequence[ModelHandle]  # in complementary pairs
    forger_shadows: Sequence[ModelHandle] = ()
    stand_in_forger_shadows: Sequence[ModelHandle] = ()
    references: Sequence[References] = ()

    def stand_in(self) -> "Ensemble":
        """Shadow 0 as the target. Shadow 1 trained on its complement, so it is no reference."""
        own = self.stand_in_forger_shadows or self.forger_shadows
        return Ensemble(self.shadows[0], self.shadows[2:], own)


def orders(inputs: Inputs, plan: Plan) -> Orders:
    """A forger's shadow has seen none of the records that are forged with it."""
    split = inputs.split
    own = range(plan.forger_shadows)
    needs_second = plan.secret is not None and len(split.spare) < len(split.members)

    secret = (inputs.secret,) if inputs.secret else ()

    def order(name: str, rows: Index) -> Order:
        return Order(name, rows, canaries=split.planted(name))

    def shadow(k: int) -> Order:
        canaries = split.planted_in_shadow(k)
        return Order(f"shadow-{k:03d}", split.shadow(k), canaries=canaries, secret=secret)

    return Orders(
        [order("target", split.members)] if inputs.target is None else [],
        [shadow(k) for k in range(inputs.shadows)],
        [order(f"forger-{k}", split.forger_shadow(k, split.members)) for k in own],
        [
            order(f"stand-in-forger-{k}", split.forger_shadow(k, split.shadow(0)))
            for k in (own if needs_second else ())
        ],
    )


def stored_model(
    name: str,
    checkpoints: Checkpoints,
    content: str,
    architecture: Architecture,
    input_shape: tuple[int, ...],
    rows: Index,
) -> ModelHandle:
    """Of a checkpoint that holds all the variables of `architecture`."""
    whole = Restorer(Making(architecture, input_shape, Settings()))
    return whole.handle(name, checkpoints, content, rows)


def _recipe(config: Config, optimizer: Any) -> Recipe:
    recipe = Recipe(**(config.train or Train()).recipe())
    if isinstance(optimizer, optax.GradientTransformation):
        return dataclasses.replace(recipe, optimizer=lambda _: optimizer)
    return dataclasses.replace(recipe, optimizer=optimizer or recipe.optimizer)


@dataclasses.dataclass(frozen=True)
class _Features:
    """Some rows of the trunk's features, in the shape that `HeadAlone` takes."""

    features: np.ndarray
    places: Index

    def __getitem__(self, rows: Index) -> np.ndarray:
        return self.features[self.places[rows], None]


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
        train = config.train or Train()
        self.softening = Softening(train.label_smoothing, train.mixup)
        self.promise = private_training.promise(config, inputs.split, inputs.delta)
        self._identity = functools.cache(self._identify)
        self._restorer = None if inputs.making is None else Restorer(inputs.making)
        self._boxes = BlackBoxes(inputs.making) if isinstance(inputs.making, OwnTraining) else None

    @property
    def mitigations(self) -> Mitigations | None:
        """The target's, if the recipe trains it."""
        if self.inputs.target is not None or self._boxes is not None:
            return None
        return Mitigations(
            weight_decay=0.0 if callable(self.recipe.optimizer) else self.recipe.weight_decay,
            dp_sgd=self.promise is not None,
            **vars(self.softening),
        )

    def _identify(self, making: Making, trainer: Trainer) -> str:
        identity = training_digest(trainer, making.built_in, self.config.run.training_precision)
        if making.fine_tuning is not None:
            identity = digest(identity, making.settings.init_digest)
        if self.softening != Softening():
            identity = digest(identity, vars(self.softening))
        if self.promise is not None:
            identity = digest(identity, self.promise.as_dict())
        return identity

    def _checkpoints(self, order: Order, identity: str) -> Checkpoints:
        data = self.inputs.data
        forged = order.forged and order.forged.images.digest
        content = [data.digest(order.all_rows), len(data.classes), forged]
        key = digest(identity, self.config.seed, content, *order.secret)
        return Checkpoints(self.folder, f"{order.name}-{key}", self.progress.say)

    def _images(self, forged: Queries | None) -> Rows:
        """Of all the data's rows."""
        data = self.inputs.data
        if forged is None:
            return data.images
        index = np.arange(len(data))
        index[forged.rows] = len(data) + np.arange(len(forged))
        return Rows([*data.images.parts, forged.images[:]], index)

    def _seed(self, order: Order) -> int:
        return seed_from(self.config.seed, order.name, *order.secret)

    def _trainer(self, making: Making, order: Order) -> Trainer:
        split = self.inputs.split
        rows = order.rows if self.promise is None else split.members
        trainer = Trainer(
            with_precision(making.architecture, self.config.run.training_precision),
            self.recipe,
            making.input_shape,
            -(-split.expected_size(rows) // self.recipe.batch_size),
            making.frozen,
            softening=self.softening,
        )
        if self.promise is None:
            return trainer
        return private_training.made_private(trainer, self.promise, split)

    def _job(
        self,
        making: Making,
        order: Order,
        checkpoints: Checkpoints,
        trainer: Trainer,
        images: Records,
        start: Variables | None,
    ) -> Job:
        description = making.settings.model_dump(exclude_none=True)
        resume, save = kept_in(checkpoints, trainer.steps, description, making.unstored)
        labels = self.inputs.data.labels[order.all_rows]
        return Job(order.name, trainer, self._seed(order), images, labels, resume, save, start)

    def _jobs(
        self, making: Making, wanted: Sequence[Order], at: Sequence[Checkpoints]
    ) -> list[Job]:
        fine_tuning = making.fine_tuning
        same_images = not self.recipe.shift and not self.softening.mixup
        if fine_tuning and same_images and fine_tuning.trains_on_features:
            return self._head_jobs(making, fine_tuning, wanted, at)
        return [
            self._job(
                making,
                order,
                checkpoints,
                self._trainer(making, order),
                self._images(order.forged).take(order.all_rows),
                None if fine_tuning is None else fine_tuning.start(self._seed(order)),
            )
            for order, checkpoints in zip(wanted, at, strict=True)
        ]

    def _head_jobs(
        self,
        making: Making,
        fine_tuning: FineTuning,
        wanted: Sequence[Order],
        at: Sequence[Checkpoints],
    ) -> list[Job]:
        """Each image goes through the trunk once, and once more mirrored if there are flips."""
        rows = np.unique(np.concatenate([order.all_rows for order in wanted]))
        flips = np.array([False, True] if self.recipe.flip else [False])
        moves = Moves(flips, np.zeros((len(flips), 2), np.int32))
        trunk = trunk_of(fine_tuning)
        runner = Runner(None, self.progress, making.input_shape, trunk, self.config.run.batch_size)
        images = Images(self._images(wanted[0].forged).take(rows), "")
        with self.progress.task("Running the frozen trunk", len(rows)) as advance:
            features = trunk_features(runner, trunk, moves, images, advance)
        jobs = []
        for order, checkpoints in zip(wanted, at, strict=True):
            trainer = dataclasses.replace(
                self._trainer(making, order),
                architecture=HeadAlone(fine_tuning.head),
                input_shape=(1, *features.shape[1:]),
            )
            own = _Features(features, np.searchsorted(rows, order.all_rows))
            start = tensors.without(fine_tuning.start(self._seed(order)), making.frozen)
            jobs.append(self._job(making, order, checkpoints, trainer, own, start))
        return jobs

    def _own_model(self, own: OwnTraining, order: Order) -> Predict:
        images = self._images(order.forged).take(order.all_rows)[:]
        return own.train(images, self.inputs.data.labels[order.all_rows], self._seed(order))

    def _own_jobs(
        self, boxes: BlackBoxes, wanted: Sequence[Order], at: Sequence[Checkpoints]
    ) -> list[ensemble.Call]:
        def train(order: Order, checkpoints: Checkpoints) -> None:
            arrays = boxes.keep(checkpoints.path.name, self._own_model(boxes.own, order))
            checkpoints.save(1, arrays, {"input_shape": boxes.own.input_shape})

        return [functools.partial(train, *pair) for pair in zip(wanted, at, strict=True)]

    def _handle(self, order: Order, checkpoints: Checkpoints, content: str) -> ModelHandle:
        assert self._restorer is not None
        handle = self._restorer.handle(order.name, checkpoints, content, order.rows)
        if (boxes := self._boxes) is None:
            return handle
        read = reader(checkpoints, content)
        train = functools.partial(self._own_model, boxes.own, order)
        key = checkpoints.path.name
        exact = order.name == "target"
        return dataclasses.replace(handle, load=lambda: boxes.load(key, read(), train, exact))

    def obtain(self, wanted: Sequence[Order]) -> list[ModelHandle]:
        """The orders must have the same `forged`."""
        making = self.inputs.making
        if not wanted or making is None or self._restorer is None:
            return []
        if isinstance(making, OwnTraining):
            each = [ensemble.Wanted(self._checkpoints(o, making.digest), 1) for o in wanted]
        else:
            trainers = [self._trainer(making, order) for order in wanted]
            each = [
                ensemble.Wanted(self._checkpoints(order, self._identity(making, t)), t.steps)
                for order, t in zip(wanted, trainers, strict=True)
            ]

        def jobs(missing: Sequence[int]) -> Sequence[Job | ensemble.Call]:
            chosen = [wanted[i] for i in missing]
            at = [each[i].checkpoints for i in missing]
            if self._boxes is not None:
                return self._own_jobs(self._boxes, chosen, at)
            assert isinstance(making, Making)
            return self._jobs(making, chosen, at)

        contents = ensemble.obtain(each, jobs, self.config.run.checkpoint_seconds, self.progress)
        return [
            self._handle(order, one.checkpoints, content)
            for order, one, content in zip(wanted, each, contents, strict=True)
        ]

    def examined(self, making: OwnTraining, wanted: Orders) -> Inputs:
        """The inputs, once a first model has shown whether `train.function` gives gradients."""
        inputs = self.inputs
        (first,) = self.obtain(wanted.all()[:1])
        checkpoints = self._checkpoints(wanted.all()[0], making.digest)
        own = portable.ANSWERS not in reader(checkpoints, str(first.content))()
        of_target = own if inputs.target is None else inputs.has_gradients
        return inputs._replace(has_gradients=of_target, shadows_have_gradients=own)

    def ensemble(self, wanted: Orders) -> Ensemble:
        trained = {handle.name: handle for handle in self.obtain(wanted.all())}
        if (given := self.inputs.target) is not None:
            shape = self.inputs.data.input_shape
            trained["target"] = given_model(given, shape, self.inputs.split.members)
        shadows, own, stand_ins = ([trained[order.name] for order in group] for group in wanted[1:])
        return Ensemble(trained["target"], shadows, own, stand_ins)
