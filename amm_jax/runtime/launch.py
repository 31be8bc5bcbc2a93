"""The process that a command runs in. JAX is imported only after any fork."""

import os
import signal
import sys
import threading
from typing import NoReturn

_INTERRUPTED = 130
_SHOW_CURSOR = b"\x1b[?25h"


def stop_on_interrupt() -> None:
    """Python drops a KeyboardInterrupt that lands in a callback of the garbage collector.

    So Ctrl-C ends the process on the spot, which loses nothing: every write is atomic.
    """

    def stop(*_: object) -> None:
        if os.isatty(2):
            os.write(2, _SHOW_CURSOR)
        os.write(2, b"\nInterrupted. Finished work is kept: the same command goes on from there.\n")
        os._exit(_INTERRUPTED)

    signal.signal(signal.SIGINT, stop)


def _supervise() -> None:
    """Goes on in a child process. JAX aborts when a host is lost, and the parent then says why."""
    lifeline, held = os.pipe()
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code not in (0, 2):
            print(
                "Error: this host stopped early. If the lines above say that a task died or a "
                "connection closed, another host was lost. Finished work is kept: start the same "
                "command again.",
                file=sys.stderr,
            )
        sys.exit(code if code in (0, 2) else 1)
    os.close(held)

    def end_with_parent() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def join(distributed: bool, coordinator: str | None, hosts: int | None, host: int | None) -> bool:
    """Joins the other hosts if there are any, and says whether this process is to report."""
    joins = distributed or (coordinator, hosts, host) != (None, None, None)
    if joins:
        _supervise()
    from amm_jax.runtime import devices
    from amm_jax.runtime import hosts as job

    devices.configure()
    if joins:
        job.join(coordinator, hosts, host)
    return job.is_leader()


def leave(code: int) -> NoReturn:
    if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        os._exit(code)  # an orderly exit would wait for hosts that will never come
    sys.exit(code)
