"""Runs one piece of work on both sides, checks that they agree, and times them in turn."""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import amm_jax
from amm_jax.data.dataset import Rows
from amm_jax.models import tensors
from amm_jax.models.model import Model, with_precision
from amm_jax.runtime.train import Job, train
from amm_jax.training import Recipe, State, Trainer

Shape = tuple[int, int, int]
Runs = dict[str, Callable[[], Any]]
CIFAR = (32, 32, 3)
KINDS = ("training", "forging step", "signals", "gradient norms")
REPEATS = 3
_SLOW_SECONDS = 4  # one timed run of so long will do
EPSILON = 8 / 255  # a few steps at 4/255 end between two levels, where rounding may go either way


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


def train_models(
    model: Model,
    images: np.ndarray,
    labels: np.ndarray,
    recipe: Recipe,
    count: int,
    precision: str = "float32",
) -> State:
    """The audit's training path, from initialisation to weights on the host, without the disk."""
    trainer = Trainer(
        with_precision(model.architecture, precision),
        recipe,
        images.shape[1:],
        len(images) // recipe.batch_size,
    )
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
        )
        for k in range(count)
    ]
    train(jobs, 1e9, lambda _: None)
    return done[0]


class Contest:
    """One architecture with the same weights on both sides, and one batch of random images."""

    def __init__(
        self, name: str, shape: Shape, batch: int, styles: dict[str, Any], batches: int = 1
    ) -> None:
        from baselines.networks import Network, copy_weights
        from baselines.work import Baseline

        rng, self.batch, self.shape = np.random.default_rng(0), batch, shape
        self.pixels = rng.integers(0, 256, (batch * batches, *shape), np.uint8)
        self.images, self.labels = (
            self.pixels / np.float32(255),
            rng.integers(0, 10, batch * batches),
        )
        self.model = amm_jax.init_model(name, jax.random.key(0), shape, 10)
        # Untrained, the deeper networks give logits so large that PyTorch's loss has no gradient.
        head = self.model.variables["params"]["fc"]
        head["kernel"] /= self.model(self.images[:1]).std()
        self.network = copy_weights(Network(name, shape), tensors.flatten(self.model.variables))
        self.theirs = {
            title: Baseline(self.network, style, batch) for title, style in styles.items()
        }
        self.precisions = ("float32", "bfloat16") if "authors" in styles else ("float32",)

    def time(self, kind: str, steps: int) -> tuple[dict[str, float], float]:
        """Milliseconds for 128 images and one step, and amm-jax's compile time in seconds."""
        model, x, y, models = self.model, self.images, self.labels, jax.local_device_count()
        if kind == "training":
            pixels, y = self.pixels[: steps * self.batch], y[: steps * self.batch]
            epochs = steps * self.batch // len(y)
            recipe, work = Recipe(epochs, self.batch, learning_rate=0.01), epochs * len(y)
            ours = {
                p: functools.partial(train_models, model, pixels, y, recipe, models, p)
                for p in self.precisions
            }
            theirs = {
                title: functools.partial(b.train, pixels, y, epochs)
                for title, b in self.theirs.items()
            }
        elif kind == "forging step":
            x, y = x[:256], y[:256]
            work = steps * len(x)
            ours = {
                p: functools.partial(amm_jax.forge, model, x, y, EPSILON, steps, precision=p)
                for p in self.precisions
            }
            theirs = {
                title: functools.partial(b.forge, x, y, steps, EPSILON)
                for title, b in self.theirs.items()
            }
        else:
            function, work = (
                amm_jax.margins if kind == "signals" else amm_jax.input_gradient_norm,
                len(x),
            )
            ours = {"float32": functools.partial(function, model, x, y)}
            theirs = {
                title: functools.partial(b.margins if kind == "signals" else b.norms, x, y)
                for title, b in self.theirs.items()
            }
            if "authors" in theirs:  # one image at a time, so fewer of them
                theirs["authors"] = functools.partial(theirs["authors"].func, x[:32], y[:32])
        best, first, results = race({f"ours {p}": run for p, run in ours.items()} | theirs)
        if kind == "training":
            self.check_training()
        else:
            for title in {"float32", "compiled"} & results.keys():
                self._check(kind, results["ours float32"], results[title], x, y)
        amounts = dict.fromkeys(best, work) | {
            f"ours {p}": work * (models if kind == "training" else 1) for p in ours
        }
        amounts |= {"authors": 32} if kind in KINDS[2:] else {}
        return {name: 128e3 * seconds / amounts[name] for name, seconds in best.items()}, first[
            "ours float32"
        ]

    def check_training(self) -> None:
        """The timed runs draw their own batches. Here both sides take three steps on the same."""
        import torch
        from baselines.work import RATE, Baseline, Style

        x, y = self.pixels[:16], self.labels[:16]
        steady = Recipe(10**6, learning_rate=RATE, warmup=0, flip=False, shift=0)
        trainer = Trainer(self.model.architecture, steady, self.shape, 1)
        variables, step = self.model.variables, jax.jit(trainer.step)
        optimizer = steady.transformation(trainer.steps).init(variables["params"])
        state, other = (
            State(variables, optimizer, np.float32(0)),
            Baseline(self.network, Style(True), 16),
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
