"""This process's devices."""

import contextlib
import os
from pathlib import Path

import jax

from amm_jax.errors import InputError
from amm_jax.runtime import accelerators

_MAX_CPU_DEVICES = 8
_CPU_BATCH = 128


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


def require_accelerator() -> None:
    """Refuses the CPU beside an accelerator, unless the user has asked for the CPU."""
    asked = jax.config.values["jax_platforms"] or jax.config.values["jax_platform_name"] or ""
    if jax.default_backend() != "cpu" or asked.startswith("cpu"):
        return
    if idle := accelerators.find():
        raise InputError(
            f"This machine has an accelerator ({idle.name}), but JAX would run on the CPU. Install "
            f"the `{idle.extra}` extra: pip install '.[{idle.extra}]' in amm-jax's folder. To use "
            "the CPU all the same, set JAX_PLATFORMS=cpu."
        )


def data_allowance() -> int:
    """The bytes of training images that may stay on each device; larger sets are streamed."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 2**31) // 4


def default_batch_size(pixels: int) -> int:
    """Images a device takes at once in a query: on a CPU, few enough to stay in its cache."""
    budget, most = (2**17, _CPU_BATCH) if jax.default_backend() == "cpu" else (2**21, 1024)
    fewest = 8 if pixels <= budget else 2
    return min(1 << (max(fewest, budget // pixels).bit_length() - 1), most)


def least_batch_size(batch_size: int) -> int:
    """How far a batch may shrink to keep all devices busy. A CPU's default never does."""
    return min(batch_size, _CPU_BATCH) if jax.default_backend() == "cpu" else -(-batch_size // 16)


def describe() -> str:
    return (
        f"{jax.device_count()} x {jax.devices()[0].device_kind} on {jax.process_count()} host(s), "
        f"jax {jax.__version__}"
    )
