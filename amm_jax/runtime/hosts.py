"""This process's place among the hosts of a job, and what they tell each other."""

import collections
import contextlib
import functools
import ipaddress
import itertools
import os
import queue
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Int, PyTree

from amm_jax import waiting
from amm_jax.errors import InputError, RunError

_HEARTBEAT_SECONDS = 30
_TEXT_BYTES = 2048
Item = TypeVar("Item")


def _bind_address(coordinator: str | None) -> str | None:
    """None leaves it to JAX: JAX_COORDINATOR_BIND_ADDRESS, or else every interface.

    A host's name may stand for another address on that host than on the others.
    """
    if coordinator is None or "JAX_COORDINATOR_BIND_ADDRESS" in os.environ:
        return None
    name = coordinator.rpartition(":")[0].strip("[]")
    with contextlib.suppress(ValueError):
        if name == "localhost" or ipaddress.ip_address(name).is_loopback:
            return coordinator
    return None


def join(coordinator: str | None, hosts: int | None, host: int | None) -> None:
    """Joins a job. Without a coordinator, JAX reads the job from a TPU pod, SLURM or Open MPI."""
    explicit = (coordinator, hosts, host)
    if None in explicit and explicit != (None, None, None):
        raise InputError("Give --coordinator, --hosts and --host together, or none of them.")
    if coordinator is not None and not re.fullmatch(r"[^/\s]+:\d+", coordinator):
        raise InputError(f"--coordinator {coordinator}: write HOST:PORT, such as node0:1234.")
    if hosts is not None and host is not None and host >= hosts:
        raise InputError(f"--host {host}: the {hosts} host(s) count from 0 to {hosts - 1}.")
    try:
        jax.distributed.initialize(
            coordinator,
            hosts,
            host,
            cluster_detection_method="deactivate" if coordinator else None,
            coordinator_bind_address=_bind_address(coordinator),
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        )
    except ValueError as error:
        raise InputError(
            f"Cannot join a job ({error}). Outside a pod or SLURM, give --coordinator, --hosts "
            "and --host."
        ) from error


def is_leader() -> bool:
    """Whether this is the process that writes all but the checkpoints."""
    return jax.process_index() == 0


def _devices() -> list[list[Any]]:
    """Of each host."""
    by_host = collections.defaultdict(list)
    for device in jax.devices():
        by_host[device.process_index].append(device)
    return [by_host[host] for host in range(jax.process_count())]


def device_counts() -> Int[np.ndarray, " hosts"]:
    return np.array([len(own) for own in _devices()])


def turns(devices: Int[np.ndarray, " hosts"], count: int) -> Int[np.ndarray, " count"]:
    """The host that takes each of so many pieces of work, where each device takes one in turn."""
    one_round = np.nonzero(np.arange(devices.max())[:, None] < devices[None])[1]
    return np.resize(one_round, count)


def share(items: Sequence[Item]) -> list[Item]:
    """Those that fall to this host."""
    owners = turns(device_counts(), len(items))
    return list(itertools.compress(items, owners == jax.process_index()))


@functools.cache
def _exchange() -> Callable[[PyTree], PyTree]:
    """JAX's own `process_allgather` needs as many devices on one host as on another."""
    fewest = device_counts().min()
    mesh = Mesh(np.array([own[:fewest] for own in _devices()]), ("host", "device"))
    by_host = NamedSharding(mesh, PartitionSpec("host"))
    to_all = jax.jit(lambda values: values, out_shardings=NamedSharding(mesh, PartitionSpec()))

    def offer(value: np.ndarray) -> jax.Array:
        shape = (jax.process_count(), *value.shape)
        return jax.make_array_from_callback(shape, by_host, lambda _: value[None])

    def exchange(values: PyTree) -> PyTree:
        gathered = to_all(jax.tree.map(offer, values))
        return jax.tree.map(lambda value: np.asarray(value.addressable_data(0)), gathered)

    return exchange


def gather(values: PyTree) -> PyTree:
    """Every host's arrays, stacked along a new first axis. All hosts must call it."""
    values = jax.tree.map(np.asarray, values)
    if jax.process_count() == 1:
        return jax.tree.map(lambda value: value[None], values)
    outcomes: queue.SimpleQueue[PyTree | Exception] = queue.SimpleQueue()

    def exchange() -> None:
        try:
            outcomes.put(_exchange()(values))
        except Exception as error:
            outcomes.put(error)

    threading.Thread(target=exchange, daemon=True).start()  # a collective cannot be called off
    try:
        outcome = outcomes.get(timeout=waiting.patience())
    except queue.Empty:
        raise gave_up("answer from another host", waiting.patience()) from None
    if isinstance(outcome, Exception):
        reason = str(outcome).partition("\n")[0]
        raise RunError(f"The exchange with the other hosts failed ({reason})") from outcome
    return outcome


def gave_up(awaited: str, seconds: float) -> RunError:
    return RunError(
        f"There was no {awaited} for {seconds:.0f} s. Finished work is kept: start the same "
        f"command again, and if that host is only slow, raise {waiting.PATIENCE}."
    )


def gather_text(text: str) -> list[str]:
    """Every host's, cut short if it is long."""
    encoded = text.encode(errors="backslashreplace")[:_TEXT_BYTES].ljust(_TEXT_BYTES, b"\0")
    rows = gather(np.frombuffer(encoded, np.uint8))
    return [row.tobytes().rstrip(b"\0").decode(errors="replace") for row in rows]


def agree(flags: bool | list[bool]) -> np.ndarray:
    """Where every host says yes. Hosts must take the same turn wherever they meet again."""
    return gather(np.asarray(flags, bool)).all(0)


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Hosts meet at its end, and bad input on one of them stops them all with its message."""
    try:
        yield
    except InputError as error:
        gather_text(str(error))
        raise
    for host, problem in enumerate(gather_text("")):
        if problem:
            raise InputError(f"On host {host}: {problem}")
