"""This process's devices, and its place among the hosts of a job."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from amm_jax.errors import InputError, RunError

_MAX_CPU_DEVICES = 8
_HEARTBEAT_SECONDS = 30
QUICK_COMPILE = {"xla_backend_optimization_level": 1}


def configure() -> None:
    """One CPU device a core and a persistent compilation cache, unless the user has chosen."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(cache / "amm-jax" / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if cores == 1:  # a model that runs outside JAX needs a second thread in the CPU's client
        os.environ.setdefault("PJRT_NPROC", "2")
    if jax.config.values["jax_num_cpu_devices"] < 0 and "device_count" not in os.environ.get(
        "XLA_FLAGS", ""
    ):
        with contextlib.suppress(RuntimeError):  # JAX has started already: its devices stay
            jax.config.update("jax_num_cpu_devices", min(cores or 1, _MAX_CPU_DEVICES))


def join_hosts(coordinator: str | None, hosts: int | None, host: int | None) -> None:
    """Joins a job. Without a coordinator, JAX reads the job from a TPU pod, SLURM or Open MPI."""
    explicit = (coordinator, hosts, host)
    if None in explicit and explicit != (None, None, None):
        raise InputError("Give --coordinator, --hosts and --host together, or none of them.")
    try:
        jax.distributed.initialize(
            coordinator,
            hosts,
            host,
            cluster_detection_method="deactivate" if coordinator else None,
            coordinator_bind_address=coordinator,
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


def place() -> tuple[int, int]:
    """This host's number, and how many there are."""
    return jax.process_index(), jax.process_count()


@contextlib.contextmanager
def _collective() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise RunError(
            f"The connection to another host closed ({str(error).splitlines()[0]})"
        ) from error


def gather(values: PyTree) -> PyTree:
    """Every host's arrays, stacked along a new first axis. All hosts must call it."""
    if jax.process_count() == 1:
        return jax.tree.map(lambda value: np.asarray(value)[None], values)
    with _collective():
        return multihost_utils.process_allgather(values)


def agree(flags: bool | list[bool]) -> np.ndarray:
    """Where every host says yes. Hosts must take the same turn wherever they meet again."""
    return gather(np.asarray(flags, bool)).all(0)


def data_allowance() -> int:
    """The bytes of training images that may stay on each device; larger sets are streamed."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 2**31) // 4


def default_batch_size(pixels: int) -> int:
    """Images a device takes at once in a query: on a CPU, few enough to stay in its cache."""
    budget, most = (2**17, 128) if jax.default_backend() == "cpu" else (2**21, 1024)
    fewest = 8 if pixels <= budget else 2
    return min(1 << (max(fewest, budget // pixels).bit_length() - 1), most)


def describe() -> str:
    return (
        f"{jax.device_count()} x {jax.devices()[0].device_kind} on {jax.process_count()} host(s), "
        f"jax {jax.__version__}"
    )
