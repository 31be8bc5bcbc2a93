"""What a job needs of the machine, whatever devices and hosts it has."""

import contextlib
from collections.abc import Iterator, Sequence

from amm_jax.errors import InputError
from amm_jax.runtime import devices
from amm_jax.runtime.devices import configure as start
from amm_jax.runtime.devices import describe as hardware
from amm_jax.runtime.folder import Location, RunFolder

__all__ = ["can_go_on_after", "claimed", "hardware", "start"]


@contextlib.contextmanager
def claimed(
    out: Location, outputs: Sequence[str], lock: str = "run", levels_up: int = 0
) -> Iterator[RunFolder]:
    """The run folder, made and locked, once it is sure that `outputs` replace nobody's files.

    Every host gets it, and only the first one's writes take effect.
    """
    start()
    with contextlib.ExitStack() as stack:
        if devices.is_leader():
            folder = RunFolder.create(out, levels_up)
            stack.enter_context(folder.lock(lock))
            folder.reserve(outputs)
        devices.agree(True)
        yield RunFolder.open(out, writes=devices.is_leader())


def can_go_on_after(error: Exception) -> bool:
    """Bad input stops all hosts at the same place. After anything else they may be out of step."""
    return isinstance(error, InputError) or devices.place()[1] == 1
