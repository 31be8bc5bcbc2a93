"""Shares the training of an ensemble between the hosts, and finds what is trained already."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from amm_jax.errors import RunError
from amm_jax.progress import Progress
from amm_jax.runtime import devices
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
    host, hosts = devices.place()
    contents = [one.finished() for one in wanted]
    missing = np.flatnonzero(~devices.agree([content is not None for content in contents])).tolist()
    if missing:
        jobs = make_jobs(missing)[host::hosts]
        steps = sum(wanted[i].steps for i in missing[host::hosts])
        with progress.task(f"Training {len(missing)} of {len(wanted)} {what}", steps) as advance:
            train([job for job in jobs if isinstance(job, Job)], checkpoint_seconds, advance)
            for call in (job for job in jobs if not isinstance(job, Job)):
                call()
                advance(1)
    for i in missing:
        # A collective could time out while another host trains, so hosts meet through the folder.
        while hosts > 1 and not wanted[i].checkpoints.reached(wanted[i].steps):
            time.sleep(0.5)
    devices.agree(True)
    for i in missing:
        contents[i] = wanted[i].finished()
        if contents[i] is None:
            raise RunError(
                f"The checkpoint in {wanted[i].checkpoints.path} does not read back. Check the "
                "disk, and run again."
            )
    return [content for content in contents if content]
