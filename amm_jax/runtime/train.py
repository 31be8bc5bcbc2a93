"""Trains any number of models on this host's devices with `pmap`, one model a device."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jaxtyping import Int, PyTree, UInt8

from amm_jax.compiling import LIGHT
from amm_jax.errors import RunError
from amm_jax.models import tensors
from amm_jax.models.architecture import Variables
from amm_jax.runtime import devices
from amm_jax.runtime.checkpoints import Checkpoints
from amm_jax.training import PADDING, State, Trainer

_STEPS_PER_CALL = 256
_SECONDS_PER_CALL = 10.0  # a call allocates its working memory afresh
_STREAM_BYTES = 2**28


class Records(Protocol):
    def __getitem__(self, rows: Int[np.ndarray, " n"], /) -> UInt8[np.ndarray, "n h w c"]: ...


@dataclasses.dataclass(frozen=True)
class Job:
    """One model. Its weights depend on these fields and on nothing about the devices."""

    name: str
    trainer: Trainer
    seed: int
    images: Records
    labels: Int[np.ndarray, " n"]
    resume: Callable[[State], tuple[int, State] | None]  # given a state of the right structure
    save: Callable[[int, State], None]
    start: Variables | None = None  # in place of weights drawn from the seed


def kept_in(
    checkpoints: Checkpoints,
    steps: int,
    description: dict[str, Any],
    unstored: Collection[str] = (),
) -> tuple[Callable[[State], tuple[int, State] | None], Callable[[int, State], None]]:
    """A job's `resume` and `save`. The last checkpoint holds the variables alone."""

    def resume(first: State) -> tuple[int, State] | None:
        found = checkpoints.latest(below=steps)
        return found and (found[0], tensors.unflatten(first, tensors.flatten(first) | found[2]))

    def save(step: int, state: State) -> None:
        trained = tensors.without(state.variables, unstored)
        kept = trained if step == steps else state._replace(variables=trained)
        checkpoints.save(step, tensors.flatten(kept), description)

    return resume, save


_init = jax.jit(Trainer.init, static_argnums=0, compiler_options=LIGHT)
_start = jax.jit(Trainer.start, static_argnums=0, compiler_options=LIGHT)


def _first_state(job: Job) -> State:
    if job.start is None:
        return _init(job.trainer, np.uint32(job.seed))
    return _start(job.trainer, job.start)


@functools.cache
def _pmapped(trainer: Trainer) -> tuple[Callable[..., State], Callable[..., PyTree]]:
    # Without `axis_size`, pmap asserts that every host has as many devices as this one.
    own = jax.local_devices()
    pmap = functools.partial(jax.pmap, devices=own, axis_size=len(own))
    return pmap(trainer.run, donate_argnums=0), pmap(lambda x: x)


def _stack(trees: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def _unstack(state: State, slot: int) -> State:
    return jax.tree.map(
        lambda leaf: np.array(leaf.addressable_shards[slot].data).reshape(leaf.shape[1:]), state
    )


def _train_round(
    jobs: Sequence[Job], records: int, checkpoint_seconds: float, advance: Callable[[int], None]
) -> None:
    """No job has more than `records`."""
    trainer, local = jobs[0].trainer, jax.local_device_count()
    run, place = _pmapped(trainer)
    fresh = jax.device_get([_first_state(job) for job in jobs])
    starts = [job.resume(state) or (0, state) for job, state in zip(jobs, fresh, strict=True)]
    # A spare device gets a copy that counts as finished, so the last round compiles nothing new.
    slots = [*jobs, *[jobs[0]] * (local - len(jobs))]
    starts += [(trainer.steps, fresh[0])] * (local - len(jobs))
    done = np.array([step for step, _ in starts], np.int32)
    state = place(_stack([state for _, state in starts]))
    seeds = np.array([job.seed for job in slots], np.uint32)
    advance(int(done[: len(jobs)].sum()))

    def load(rows: Sequence[np.ndarray]) -> PyTree:
        pairs = zip(slots, rows, strict=True)
        return place(_stack([(job.images[r], job.labels[r].astype(np.int32)) for job, r in pairs]))

    batch, image_bytes = trainer.batch_width, int(np.prod(trainer.input_shape))
    resident = records * image_bytes <= devices.data_allowance()
    capacity = (
        _STEPS_PER_CALL if resident else int(np.clip(_STREAM_BYTES // (batch * image_bytes), 1, 32))
    )
    if resident:
        data = load([np.arange(records) % len(job.labels) for job in slots])

    saved_at = time.monotonic()
    stride = 1  # the first call shows how many steps suit
    while (done < trainer.steps).any():
        began = time.monotonic()
        counts = np.minimum(trainer.steps - done, stride)
        batches = np.stack(
            [
                np.resize(
                    trainer.batches(job.seed, len(job.labels), int(s), int(n)), (capacity, batch)
                )
                for job, s, n in zip(slots, done, counts, strict=True)
            ]
        )
        if not resident:
            data = load(list(batches.reshape(local, -1)))
            places = np.arange(capacity * batch, dtype=np.int32).reshape(capacity, batch)
            batches = np.where(batches == PADDING, batches, places)
        state = run(state, seeds, done, counts, batches, *data)
        losses, done = np.asarray(state.loss), done + counts
        advance(int(counts.sum()))
        now = time.monotonic()
        fitting = counts.max() * min(_SECONDS_PER_CALL, checkpoint_seconds) / (now - began)
        stride = int(np.clip(fitting, 1, capacity))
        due = now - saved_at >= checkpoint_seconds
        saved_at = now if due else saved_at
        for slot, job in enumerate(jobs):
            if counts[slot] and (
                due or done[slot] == trainer.steps or not np.isfinite(losses[slot])
            ):
                _save(job, int(done[slot]), _unstack(state, slot))


def _save(job: Job, step: int, state: State) -> None:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((state.loss, state.variables))):
        raise RunError(
            f"{job.name} diverged by step {step}: its loss or weights are not finite. Lower "
            "train.learning_rate."
        )
    job.save(step, state)


def train(jobs: Sequence[Job], checkpoint_seconds: float, advance: Callable[[int], None]) -> None:
    """Trains each job to its end, saving on the way. `advance` counts the steps."""
    local = jax.local_device_count()
    for trainer, run in itertools.groupby(jobs, lambda job: job.trainer):
        alike = list(run)
        epoch = trainer.steps_per_epoch * trainer.recipe.batch_size
        records = max(epoch, *(len(job.labels) for job in alike))
        for start in range(0, len(alike), local):
            _train_round(alike[start : start + local], records, checkpoint_seconds, advance)
