"""What a job needs of the machine, whatever devices and hosts it has."""

import contextlib
import uuid
from collections.abc import Iterator, Sequence

import jax

from amm_jax import storage, waiting
from amm_jax.errors import InputError
from amm_jax.progress import Progress
from amm_jax.runtime import devices, hosts
from amm_jax.runtime.devices import configure as start
from amm_jax.runtime.devices import describe as hardware
from amm_jax.runtime.folder import Location, RunFolder

__all__ = ["begin", "can_go_on_after", "claimed", "hardware", "start"]
_SHOWS_WITHIN_SECONDS = 90  # NFS may hide a new file for 60


def begin(progress: Progress) -> None:
    """The first step of every long job: names the devices, and leaves no accelerator idle."""
    start()
    with hosts.together():
        waiting.patience()
        devices.require_accelerator()
    progress.say(f"Devices: {hardware()}")


@contextlib.contextmanager
def claimed(
    out: Location, outputs: Sequence[str], lock: str = "run", levels_up: int = 0
) -> Iterator[RunFolder]:
    """The run folder, made and locked, once it is sure that `outputs` replace nobody's files.

    Every host gets it, and only the first one's writes take effect.
    """
    start()
    with contextlib.ExitStack() as stack:
        with hosts.together():
            if hosts.is_leader():
                folder = RunFolder.create(out, levels_up)
                stack.enter_context(folder.lock(lock))
                folder.reserve(outputs)
        if jax.process_count() > 1:
            _require_shared(out, lock)
        yield RunFolder.open(out, writes=hosts.is_leader())


def _require_shared(out: Location, lock: str) -> None:
    token = hosts.gather_text(uuid.uuid4().hex)[0].encode()
    with hosts.together():
        path = storage.absolute(out) / f".{lock}.hosts"
        if hosts.is_leader():
            storage.replace(path, token)
    seconds = min(_SHOWS_WITHIN_SECONDS, waiting.patience() / 2)
    with hosts.together():
        if not waiting.until(lambda: storage.read(path) == token, seconds):
            raise InputError(
                f"{path.parent} does not show what host 0 wrote there. Give a folder that all "
                "hosts share, or one in a bucket."
            )


def can_go_on_after(error: Exception) -> bool:
    """Bad input stops all hosts at the same place. After anything else they may be out of step."""
    return isinstance(error, InputError) or jax.process_count() == 1
