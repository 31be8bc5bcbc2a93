"""Waiting for other processes, never without a deadline."""

import contextlib
import errno
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from amm_jax.errors import InputError
from amm_jax.storage import writing

PATIENCE = "AMM_JAX_WAIT_SECONDS"
_POLL_SECONDS = 0.25
_LEASE_SECONDS = 90.0  # NFS may show a file's old state for 60
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def patience() -> float:
    """The seconds for which a process waits for another that shows no progress."""
    text = os.environ.get(PATIENCE) or "3600"
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise InputError(f"{PATIENCE} is a number of seconds above 0, not {text!r}.")


def until(condition: Callable[[], bool], seconds: float) -> bool:
    """Whether it came true in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _acquire(path: Path, seconds: float) -> contextlib.AbstractContextManager[object]:
    try:
        return filelock.FileLock(path, fallback_to_soft=False).acquire(seconds)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    # A lease's holder keeps renewing it. That it has stopped shows only to one who watches so long.
    lease = filelock.SoftFileLease(
        path.with_suffix(".lease"),
        lease_duration=_LEASE_SECONDS,
        heartbeat_interval=_LEASE_SECONDS / 9,
    )
    return lease.acquire(seconds + 1.5 * _LEASE_SECONDS, poll_interval=_POLL_SECONDS)


@contextlib.contextmanager
def lock(path: Path, seconds: float = 0) -> Iterator[bool]:
    """Gives whether it was got in time. It ends with its process, or soon after without flock."""
    with contextlib.ExitStack() as stack:
        with writing(path.parent):
            try:
                stack.enter_context(_acquire(path, seconds))
                held = True
            except filelock.Timeout:
                held = False
        yield held
