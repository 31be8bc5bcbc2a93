"""What the setting `precision` comes to. docs/performance.md gives the measurements behind it."""

import functools
from pathlib import Path

from amm_jax.models.backend import on_cpu
from amm_jax.models.networks import Network, ResNet

SETTINGS = ("auto", "float32", "bfloat16")


@functools.cache
def _has_bfloat16_products() -> bool:
    description = Path("/proc/cpuinfo")
    return description.exists() and "avx512_bf16" in description.read_text()


def _architecture(model: object) -> object:
    return getattr(model, "architecture", None)


def for_forging(setting: str, target: object) -> str:
    """`auto` is bfloat16 where that was measured to be faster, and to forge as strongly."""
    if setting != "auto":
        return setting
    network = _architecture(target)
    measured = type(network) is ResNet and network.blocks == (2, 2, 2, 2)
    return "bfloat16" if measured and on_cpu() and _has_bfloat16_products() else "float32"


def summary(setting: str, target: object, trained: object, forges: bool) -> str:
    """What an audit used. `trained` has the `architecture` of the models that it trained."""
    built_in = [isinstance(_architecture(model), Network) for model in (target, trained)]
    used = {"training": setting, "forging": for_forging(setting, target) if forges else None}
    rounded = [work for work, dtype in used.items() if dtype == "bfloat16"]
    if not rounded or not any(built_in):
        return "float32"
    where = "" if built_in[0] else " with the built-in networks only"
    return f"float32, but bfloat16 for {' and '.join(rounded)}{where}"
