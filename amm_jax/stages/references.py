"""Makes reference models from the target. They train on halves of the pool, as shadows do."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from amm_jax import measurements, references
from amm_jax.config import Config
from amm_jax.config.training import Train
from amm_jax.data.dataset import Dataset
from amm_jax.data.split import Index, Split
from amm_jax.digest import digest, seed_from
from amm_jax.models import heads, tensors
from amm_jax.models.architecture import Architecture, Variables, with_precision
from amm_jax.models.functions import Function
from amm_jax.models.model import Model, for_queries, map_pixels
from amm_jax.models.networks import network
from amm_jax.runtime import ensemble
from amm_jax.runtime.checkpoints import Checkpoints
from amm_jax.runtime.folder import RunFolder
from amm_jax.runtime.mapping import map_arrays
from amm_jax.runtime.runner import ModelHandle, Runner, code_digest
from amm_jax.runtime.train import Job, kept_in
from amm_jax.scores import attacks
from amm_jax.scores.detectors import FEATURES
from amm_jax.stages.load import Inputs
from amm_jax.stages.measure import ask
from amm_jax.stages.queries import Queries
from amm_jax.stages.train import Ensemble, References, stored_model
from amm_jax.training import Recipe, Trainer
from amm_jax.views import Augmentation, Moves

_DEFAULT_STEPS, _MOST_EPOCHS = 1000, 25
_FIRST = 10_000  # the halves of shadows so far up are no real shadow's
_FEWEST_UNSEEN, _FEWEST_RECORDS = 30, 100
_TRIED = 512
_FAMILIAR = 0.87  # the share of its accuracy that a model keeps under a view that it trained with
_HEADS, _MOST_FOR_HEADS = 8, 20_000


def augmentation(config: Config, inputs: Inputs) -> Augmentation:
    """The recipe's. Without one, the flip and the largest shift that the target is used to."""
    if inputs.target is None or (config.train and not config.train.function):
        recipe = config.train or Train()
        return Augmentation(recipe.flip, recipe.shift)
    shape = inputs.data.input_shape
    sizes = sorted({1, max(1, min(shape[:2]) // 16), max(1, min(shape[:2]) // 8)})
    offsets = [(0, 0), (0, 0), *((sign * size, size) for size in sizes for sign in (1, -1))]
    moves = Moves(np.arange(len(offsets)) == 1, np.array(offsets, np.int32))
    rows = np.random.default_rng(0).permutation(inputs.split.pool)[:_TRIED]
    columns = (inputs.data.images.take(rows), inputs.data.labels[rows])
    shared = (for_queries(inputs.target, shape), moves)
    program = measurements.predictions("views", moves).program
    found = map_arrays(map_pixels(inputs.target, shape), None, program, shared, columns)
    plain, mirrored, *shifted = found["correct"].mean(0)
    by_size = dict(zip(sizes, np.reshape(shifted, (-1, 2)).mean(1), strict=True))
    familiar = [size for size, accuracy in by_size.items() if accuracy >= _FAMILIAR * plain]
    return Augmentation(bool(mirrored >= _FAMILIAR * plain), max(familiar, default=0))


@dataclasses.dataclass(frozen=True)
class Maker:
    config: Config
    folder: RunFolder
    runner: Runner
    data: Dataset
    split: Split
    augmentation: Augmentation

    def _halves(self, count: int) -> list[Index]:
        return [self.split.shadow(_FIRST + k) for k in range(count)]

    def _trainer(
        self, architecture: Architecture, optimizer: references.Reheating | str
    ) -> Trainer:
        height, width, _ = self.data.input_shape
        records = len(self._halves(1)[0])
        batch = min(int(np.clip(2**19 // (height * width), 16, 128)), records)
        per_epoch = -(-records // batch)
        steps = self.config.references.steps
        if steps is None:
            steps = min(_DEFAULT_STEPS, max(2 * _MOST_EPOCHS * per_epoch, _DEFAULT_STEPS // 10))
        recipe = Recipe(
            epochs=1,
            batch_size=batch,
            optimizer=optimizer,
            learning_rate=0.005,
            momentum=0.9,
            weight_decay=0.05,
            warmup=0.1,
            flip=self.augmentation.flip,
            shift=self.augmentation.shift,
        )
        architecture = with_precision(architecture, self.config.run.training_precision)
        return Trainer(
            architecture, recipe, self.data.input_shape, per_epoch, step_count=steps // 2
        )

    def _reheating(self, target: ModelHandle) -> references.Reheating:
        """Without a population, half of the pool is taken to be unseen."""
        known = len(self.split.population) >= _FEWEST_UNSEEN
        queries = Queries.of(
            self.data, self.split.population if known else self._halves(1)[0][:2000]
        )
        margins = ask(self.runner, attacks.queries(1, False, 0), target, queries)["margins"][:, 0]
        loss = references.calibrated_loss(margins) * (1 if known else 1.5)
        return references.Reheating(round(max(loss, 0.02), 2))

    def _pair(
        self, kind: str, target: ModelHandle, architecture: Architecture, start: Variables | None
    ) -> References:
        trainer = self._trainer(architecture, "adamw" if start is None else self._reheating(target))
        recipe = repr(trainer.recipe)
        made_by = [
            code_digest(),
            target.digest,
            recipe,
            trainer.steps,
            self.config.run.training_precision,
        ]
        halves = self._halves(2)
        say = self.runner.progress.say
        at = [
            Checkpoints(
                self.folder,
                f"{kind}-{k}-{digest(made_by, self.data.digest(rows))}",
                say,
                "artifacts",
            )
            for k, rows in enumerate(halves)
        ]

        def job(k: int) -> Job:
            resume, save = kept_in(at[k], trainer.steps, {})
            seed = seed_from(self.config.seed, kind, k)
            images, labels = self.data.images.take(halves[k]), self.data.labels[halves[k]]
            return Job(f"{kind}-{k}", trainer, seed, images, labels, resume, save, start)

        def jobs(missing: Sequence[int]) -> list[Job]:
            say(
                f"References: {len(missing)} {kind} model(s) of {trainer.steps} steps on "
                f"{trainer.recipe.batch_size} images each. references.steps bounds the sum, and 0 "
                "leaves them out."
            )
            return list(map(job, missing))

        wanted = [ensemble.Wanted(checkpoints, trainer.steps) for checkpoints in at]
        seconds = self.config.run.checkpoint_seconds
        contents = ensemble.obtain(wanted, jobs, seconds, self.runner.progress, "references")
        models = [
            stored_model(
                f"{kind}-{k}", at[k], contents[k], architecture, self.data.input_shape, rows
            )
            for k, rows in enumerate(halves)
        ]
        return References(kind, halves, models, steps=2 * trainer.steps)

    def _heads(self, target: ModelHandle, model: Model) -> References | None:
        head = heads.find_head(model.architecture, self.data.input_shape)
        halves = self._halves(_HEADS)
        rows = np.unique(np.concatenate(halves[:2]))
        if head is None or len(rows) > _MOST_FOR_HEADS:
            return None
        weights = np.asarray(tensors.by_name(model.variables)[head.weight])
        weights = weights.reshape(len(weights), -1).T if head.classes_first else weights
        inputs = ask(self.runner, FEATURES, target, Queries.of(self.data, rows))["features"]
        if inputs.shape[1] != len(weights):
            return None
        if weights.shape[1] == 1:  # one logit z stands for [0, z]
            weights = np.pad(weights, ((0, 0), (1, 0)))
        radius = np.linalg.norm(weights - weights.mean(1, keepdims=True)).astype(np.float32)
        places = np.stack([np.resize(np.searchsorted(rows, h), len(halves[0])) for h in halves])
        key = jax.random.key(seed_from(self.config.seed, "heads"))
        labels = self.data.labels[rows]
        fitted = references.refit_heads(key, inputs, labels, places, radius, weights.shape[1])
        return References("refitted", halves, heads=jax.device_get(fitted))

    def make(self, models: Ensemble) -> list[References]:
        """Copies that are reheated and new last layers, or else new models of a plain kind.

        By default there are none beside true shadows that were themselves quick to train.
        """
        steps = self.config.references.steps
        recipe = self.config.train or Train()
        each = recipe.epochs * len(self.split.members) / recipe.batch_size
        has_true_shadows = len(models.shadows) >= 2 and models.target.checkpoint is not None
        small_addition = each * len(models.shadows) >= 10 * _DEFAULT_STEPS
        wanted = (small_addition or not has_true_shadows) if steps is None else steps >= 2
        if not wanted or len(self.split.pool) < _FEWEST_RECORDS:
            return []
        target = models.target
        model = target.load()
        if not isinstance(model, Model) or isinstance(model.architecture, Function):
            name = "cnn" if min(self.data.input_shape[:2]) >= 16 else "mlp"
            return [self._pair("student", target, network(name, len(self.data.classes)), None)]
        reheated = self._pair("reheated", target, model.architecture, model.variables)
        return list(filter(None, [reheated, self._heads(target, model)]))
