"""Runs one piece of work on both sides, checks that they agree, and times them in turn."""

import functools
import itertools
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import amm_jax
from amm_jax.compiling import LIGHT
from amm_jax.config.run import Run
from amm_jax.config.training import Train
from amm_jax.data.dataset import Rows
from amm_jax.models import tensors
from amm_jax.models.architecture import Variables, with_precision
from amm_jax.models.model import Model, adopt, map_pixels
from amm_jax.runtime import devices
from amm_jax.runtime.train import Job, train
from amm_jax.training import Recipe, State, Trainer

Shape = tuple[int, int, int]
Runs = dict[str, Callable[[], Any]]
Marks = list[tuple[int, float]]  # the steps that a call took, and when it ended
OURS, OURS_BFLOAT16, OURS_DEFAULT = "ours float32", "ours bfloat16", "ours default"
CIFAR = (32, 32, 3)
KINDS = ("training", "forging step", "signals", "gradient norms")
FLAX, CONVERTED = "resnet18 in nn.Conv", "resnet18 from PyTorch"
REPEATS = 2
_SLOW_RATE = 3e-6  # so that rounding does not grow from step to step
_SLOW_SECONDS = 4  # one timed run of so long will do
EPSILON = 8 / 255  # a few steps at 4/255 end between two levels, where rounding may go either way


class Timing(NamedTuple):
    ms: dict[str, float]  # of each contender, for 128 images and one step
    compiling: float  # amm-jax's, in seconds


def race(
    runs: Runs, repeats: int = REPEATS
) -> tuple[dict[str, float], dict[str, float], dict[str, Any]]:
    """Each contender's best time, what its first call cost on top of that, and its result."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    results = {}
    for turn in range(1 + repeats):
        for name, run in runs.items():
            if turn > 1 and min(times[name]) > _SLOW_SECONDS:
                continue
            began = time.perf_counter()
            results[name] = jax.block_until_ready(run())
            times[name].append(time.perf_counter() - began)
    best = {name: min(values[1:] or values) for name, values in times.items()}
    return best, {name: values[0] - best[name] for name, values in times.items()}, results


def require(close: bool, what: str) -> None:
    if not close:
        sys.exit(f"amm-jax and PyTorch disagree on {what}, so their times cannot be compared.")


def _train(
    trainer: Trainer,
    images: np.ndarray,
    labels: np.ndarray,
    count: int,
    start: Variables | None = None,
    advance: Callable[[int], None] = lambda _: None,
) -> State:
    done = []
    jobs = [
        Job(
            str(k),
            trainer,
            k,
            Rows([images]),
            labels,
            lambda _: None,
            lambda _, state: done.append(state),
            start=start,
        )
        for k in range(count)
    ]
    train(jobs, 1e9, advance)
    return done[0]


def _marked_training(
    trainer: Trainer, images: np.ndarray, labels: np.ndarray, start: Variables | None = None
) -> tuple[State, Marks]:
    """One model on each device."""
    marks: Marks = []
    state = _train(
        trainer,
        images,
        labels,
        jax.local_device_count(),
        start,
        lambda count: marks.append((count, time.perf_counter())),
    )
    return state, marks


def recipe_with(**changes: object) -> Recipe:
    return Recipe(**Train().recipe() | changes)


def train_models(
    model: Model,
    images: np.ndarray,
    labels: np.ndarray,
    recipe: Recipe,
    count: int,
) -> State:
    """The audit's training path, from initialisation to weights on the host, without the disk."""
    trainer = Trainer(
        model.architecture,
        recipe,
        images.shape[1:],
        len(images) // recipe.batch_size,
    )
    return _train(trainer, images, labels, count)


def _slow_sgd(steps: int) -> optax.GradientTransformation:
    return optax.chain(optax.add_decayed_weights(5e-4), optax.sgd(_SLOW_RATE, 0.9))


def _both_sides(name: str, images: np.ndarray) -> tuple[Model, Any]:
    """A model for amm-jax and a PyTorch module, with the same weights."""
    import torch
    from baselines.families import FAMILIES, settled
    from baselines.flax_resnet import ResNet18
    from baselines.networks import Network, copy_weights

    shape = images.shape[1:]
    if name in FAMILIES or name == CONVERTED:
        torch.manual_seed(0)
        module = Network("resnet18", shape) if name == CONVERTED else FAMILIES[name]()
        module = settled(module, torch.from_numpy(images).permute(0, 3, 1, 2))
        return adopt(module, shape), module
    model = amm_jax.init_model(ResNet18() if name == FLAX else name, jax.random.key(0), shape, 10)
    # Untrained, the deeper networks give logits so large that PyTorch's loss has no gradient.
    head = model.variables["params"]["fc"]
    head["kernel"] /= model(images[:1]).std()
    network = Network("resnet18" if name == FLAX else name, shape)
    return model, copy_weights(network, tensors.flatten(model.variables))


class Contest:
    """One architecture with the same weights on both sides, and one batch of random images."""

    def __init__(
        self, name: str, shape: Shape, batch: int, styles: dict[str, Any], batches: int = 1
    ) -> None:
        from baselines.work import Baseline

        rng, self.batch, self.shape = np.random.default_rng(0), batch, shape
        self.pixels = rng.integers(0, 256, (batch * batches, *shape), np.uint8)
        self.images, self.labels = (
            self.pixels / np.float32(255),
            rng.integers(0, 10, batch * batches),
        )
        self.model, self.network = _both_sides(name, self.images[:batch])
        self.theirs = {
            title: Baseline(self.network, shape, style, batch) for title, style in styles.items()
        }
        self.all_precisions = "authors" in styles

    def time_steps(self, steps: int) -> Timing:
        """As `time("training")`, without augmentation, and with the check in the timed run.

        Both sides descend from the same weights on one batch, and must lower its loss alike.
        """
        import torch
        from baselines.work import Baseline, Style

        x, y = self.pixels[: self.batch], self.labels[: self.batch]
        recipe = recipe_with(
            epochs=steps, batch_size=self.batch, optimizer=_slow_sgd, flip=False, shift=0
        )
        trainer = Trainer(self.model.architecture, recipe, self.shape, 1)
        state, ours = _marked_training(trainer, x, y, self.model.variables)

        other = Baseline(self.network, self.shape, Style(True), self.batch, _SLOW_RATE)
        theirs, losses = [(0, time.perf_counter())], []
        for _ in range(steps):
            losses.append(other.descend(torch.from_numpy(x), torch.from_numpy(y)).item())
            theirs.append((1, time.perf_counter()))
        fall = losses[0] - losses[-1]
        require(np.isclose(losses[0] - state.loss, fall, rtol=0.1, atol=0), "the training loss")

        ms = {OURS: self._step_ms(ours), "float32": self._step_ms(theirs)}
        return Timing(ms, ours[1][1] - ours[0][1])

    def time_forging(self, steps: int, repeats: int) -> Timing:
        """As `time("forging step")`, with one step to compile and to compare, pixel by pixel.

        In a deep random network, one step's rounding changes the direction of all the later ones.
        """

        def runs(steps: int) -> Runs:
            x, y = self.images, self.labels
            return {
                OURS: lambda: amm_jax.forge(self.model, x, y, EPSILON, steps).images,
                "float32": lambda: self.theirs["float32"].forge(x, y, steps, EPSILON),
            }

        first, _, forged = race(runs(1), 0)
        require(np.isclose(*forged.values(), rtol=0, atol=1e-3).mean() > 0.95, "forging")
        best = race(runs(steps), repeats)[0]
        ms = {name: 128e3 * seconds / steps / len(self.images) for name, seconds in best.items()}
        return Timing(ms, first[OURS])

    def time(self, kind: str, steps: int) -> Timing:
        """`steps` is for training and forging."""
        if kind == "training":
            return self._time_training(steps)
        model, x, y = self.model, self.images, self.labels
        ours: Runs
        if kind == "forging step":
            each = devices.default_batch_size(map_pixels(model, self.shape))
            count = max(self.batch, each * jax.local_device_count())
            x, y = x[:count], y[:count]
            forge = functools.partial(amm_jax.forge, model, x, y, EPSILON, steps)
            ours = {OURS: functools.partial(forge, precision="float32")}
            ours |= {OURS_DEFAULT: forge} if self.all_precisions else {}
            theirs = {
                title: functools.partial(b.forge, x, y, steps, EPSILON)
                for title, b in self.theirs.items()
            }
            work = dict.fromkeys(ours | theirs, steps * len(x))
        else:
            function = amm_jax.margins if kind == "signals" else amm_jax.input_gradient_norm
            ours = {OURS: functools.partial(function, model, x, y)}
            theirs = {
                title: functools.partial(b.margins if kind == "signals" else b.norms, x, y)
                for title, b in self.theirs.items()
            }
            work = dict.fromkeys(ours | theirs, len(x))
            if "authors" in theirs:  # one image at a time, so fewer of them
                theirs["authors"] = functools.partial(theirs["authors"].func, x[:32], y[:32])
                work["authors"] = 32
        best, first, results = race(ours | theirs)
        for own, title in itertools.product(ours, {"float32", "compiled"} & results.keys()):
            self._check(kind, results[own], results[title], x, y)
        return Timing({name: 128e3 * best[name] / work[name] for name in best}, first[OURS])

    def _time_training(self, steps: int) -> Timing:
        """With augmentation, and without what a run does once: drawing and moving the weights."""
        self.check_training()
        x, y = self.pixels[: self.batch], self.labels[: self.batch]
        recipe = recipe_with(epochs=steps, batch_size=self.batch, learning_rate=0.01)

        def ours(precision: str) -> tuple[float, float]:
            trainer = Trainer(
                with_precision(self.model.architecture, precision), recipe, self.shape, 1
            )
            marks = _marked_training(trainer, x, y)[1]
            return self._step_ms(marks), marks[1][1] - marks[0][1]

        few = max(2, steps // 8)  # PyTorch's steps cost the same however many follow
        best = race({t: functools.partial(b.train, x, y, few) for t, b in self.theirs.items()})[0]
        ms = {title: 128e3 * seconds / few / self.batch for title, seconds in best.items()}
        ms[OURS], compiling = ours("float32")
        if self.all_precisions:
            ms[OURS_BFLOAT16] = ours("bfloat16")[0]
            ms[OURS_DEFAULT] = ms[f"ours {Run().training_precision}"]
        return Timing(ms, compiling)

    def _step_ms(self, marks: Marks) -> float:
        calls = itertools.pairwise(marks[1:])  # the first call compiles
        seconds = min((end - began) / count for (_, began), (count, end) in calls)
        return 128e3 * seconds / self.batch

    def check_training(self) -> None:
        """The timed runs draw their own batches. Here both sides take three steps on the same."""
        import torch
        from baselines.work import RATE, Baseline, Style

        x, y = self.pixels[:16], self.labels[:16]
        steady = recipe_with(epochs=10**6, learning_rate=RATE, warmup=0, flip=False, shift=0)
        trainer = Trainer(self.model.architecture, steady, self.shape, 1)
        variables = self.model.variables
        step = jax.jit(trainer.step, compiler_options=LIGHT)
        optimizer = steady.transformation(trainer.steps).init(variables["params"])
        state, other = (
            State(variables, optimizer, np.float32(0)),
            Baseline(self.network, self.shape, Style(True), 16),
        )
        for _ in range(3):
            state = step(state, jax.random.key(0), x, y)
            theirs = other.descend(torch.from_numpy(x), torch.from_numpy(y)).item()
            require(np.isclose(state.loss, theirs, rtol=0.02), "the training loss")

    def _check(
        self, kind: str, ours: Any, theirs: np.ndarray, images: np.ndarray, labels: np.ndarray
    ) -> None:
        if kind == "forging step":
            gains = [
                np.mean(
                    amm_jax.margins(self.model, x, labels)
                    - amm_jax.margins(self.model, images, labels)
                )
                for x in (ours.images, theirs)
            ]
            require(np.isclose(*gains, rtol=0.05), kind)
        else:
            require(np.median(np.abs(ours - theirs) / (np.abs(theirs) + 1e-3)) < 0.01, kind)
