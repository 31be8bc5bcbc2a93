"""Shares the training of an ensemble between the hosts, and finds what is trained already."""

import time
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import numpy as np

from amm_jax import waiting
from amm_jax.digest import digest
from amm_jax.errors import InputError, RunError
from amm_jax.progress import Progress
from amm_jax.runtime import hosts
from amm_jax.runtime.checkpoints import Checkpoints
from amm_jax.runtime.train import Job, train

Call = Callable[[], None]  # trains and saves one model by other means


class Wanted(NamedTuple):
    checkpoints: Checkpoints
    steps: int

    def finished(self) -> str | None:
        """The digest of its last weights, if they read back whole."""
        found = self.checkpoints.latest(self.steps)
        return None if found is None else found[1]

    def wait(self, earlier: Collection[str], seconds: float) -> None:
        """For a last checkpoint that is none of the `earlier`. Each new one renews the deadline."""
        seen = set(earlier)
        reached = 0

        def has_advanced() -> bool:
            nonlocal reached
            new = {n: step for n, step in self.checkpoints.committed().items() if n not in seen}
            seen.update(new)
            reached = max([reached, *new.values()])
            return bool(new)

        while reached < self.steps:
            if not waiting.until(has_advanced, seconds):
                raise hosts.gave_up(f"new checkpoint in {self.checkpoints.path}", seconds)


def _missing(wanted: Sequence[Wanted], contents: Sequence[str | None]) -> list[int]:
    """The places of those that any host lacks."""
    if len(set(hosts.gather_text(digest([one.checkpoints.path.name for one in wanted])))) > 1:
        raise InputError(
            "The hosts would train different models. Give all the same settings, data and code, "
            "and the same versions of amm-jax and JAX."
        )
    return np.flatnonzero(~hosts.agree([content is not None for content in contents])).tolist()


def obtain(
    wanted: Sequence[Wanted],
    make_jobs: Callable[[Sequence[int]], Sequence[Job | Call]],
    checkpoint_seconds: float,
    progress: Progress,
    what: str = "models",
) -> list[str]:
    """Trains those that have no whole checkpoint, and returns the digests of all the weights.

    Every host calls `make_jobs` with the places of all that are missing, and runs its share.
    """
    contents = [one.finished() for one in wanted]
    missing = _missing(wanted, contents)
    awaited = missing if jax.process_count() > 1 else []
    earlier = [wanted[i].checkpoints.committed() for i in awaited]
    hosts.agree(True)
    began = time.monotonic()
    if missing:
        jobs = hosts.share(make_jobs(missing))
        steps = sum(wanted[i].steps for i in hosts.share(missing))
        with progress.task(f"Training {len(missing)} of {len(wanted)} {what}", steps) as advance:
            train([job for job in jobs if isinstance(job, Job)], checkpoint_seconds, advance)
            for call in (job for job in jobs if not isinstance(job, Job)):
                call()
                advance(1)
    # A collective could time out while another host trains, so hosts meet through the folder.
    # `train.function` saves nothing on the way, so another host gets as long again as this took.
    seconds = waiting.patience() + checkpoint_seconds + time.monotonic() - began
    for i, known in zip(awaited, earlier, strict=True):
        wanted[i].wait(known, seconds)
    hosts.agree(True)
    for i in missing:
        contents[i] = wanted[i].finished()
        if contents[i] is None:
            raise RunError(
                f"The checkpoint in {wanted[i].checkpoints.path} does not read back. Check the "
                "disk, and run again."
            )
    return [content for content in contents if content]
