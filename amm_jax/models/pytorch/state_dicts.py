"""PyTorch checkpoints as people save them: nested, and under the names of wrappers."""

import argparse
import collections
import io
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from etils import epath

from amm_jax.errors import InputError
from amm_jax.models import extras, tensors
from amm_jax.models.tensors import Tensors

SUFFIXES = (".pt", ".pth", ".tar", ".ckpt", ".bin", ".pkl")
_NESTS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "weights")
_WRAPPERS = ("module", "_module", "_orig_mod")  # DataParallel, Opacus and torch.compile
_NO_PART_OF_THE_MODEL = re.compile(
    r"\w*(criterion|loss|metric|acc)\w*\.|n_averaged$", re.IGNORECASE
)


def _harmless() -> list[Any]:
    """What training scripts store beside the weights: their arguments, and NumPy numbers."""
    builders = [np.float64().__reduce__()[0], np.zeros(0).__reduce__()[0]]
    of_numpy_1 = [(f, f"numpy.core.multiarray.{f.__name__}") for f in builders]  # type: ignore[union-attr]
    types = [type(np.dtype(code)) for code in "?bhilBefd"]
    return [argparse.Namespace, np.dtype, np.ndarray, *builders, *of_numpy_1, *types]


def _unnested(saved: object, tensor: type) -> Mapping[str, Any] | None:
    if not isinstance(saved, Mapping):
        return None
    for key in _NESTS:
        if found := _unnested(saved.get(key), tensor):
            return found
    if sum(isinstance(value, tensor) for value in saved.values()) > len(saved) / 2:
        return {name: v for name, v in saved.items() if isinstance(v, tensor)}
    nests = (value for key, value in saved.items() if "optim" not in str(key).lower())
    candidates = [found for nest in nests if (found := _unnested(nest, tensor))]
    return candidates[0] if len(candidates) == 1 else None


def read(path: epath.Path) -> Tensors:
    """Never runs code from the file."""
    if path.suffix.lower() not in SUFFIXES:
        return tensors.read(path)
    torch = extras.require("torch", f"Reading {path.name}")
    from amm_jax.models.pytorch.modules import to_numpy

    mend = 'Save the weights alone: torch.save(model.state_dict(), "model.pt").'
    try:
        with (
            torch.serialization.safe_globals(_harmless()),
            warnings.catch_warnings(action="ignore"),
        ):
            saved = torch.load(io.BytesIO(path.read_bytes()), map_location="cpu", weights_only=True)
    except Exception as error:  # pickle, zip and PyTorch have no common error type
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            raise InputError(
                f"{path} is a pickle that holds {named[1]}. Loading that can run code, so only "
                f"what torch.load(weights_only=True) allows is read. {mend}"
            ) from error
        raise InputError(f"{path} is damaged, or is no PyTorch checkpoint. {mend}") from error
    state = _unnested(saved, torch.Tensor)
    if state is None:
        raise InputError(f"{path} holds no state dict, or several. {mend}")
    return {str(name): to_numpy(value) for name, value in state.items()}


def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def best_prefix(names: Collection[str], wanted: Collection[str]) -> tuple[str, int]:
    """The prefix under which `names` hold the most of `wanted`, and how many they hold there."""
    counts = collections.Counter({"": 0})
    for name in names:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
        counts.update(name[:start] for start in starts if name[start:] in wanted)
    return max(counts.items(), key=lambda item: (item[1], -len(item[0])))


def under_own_names(weights: Tensors, wanted: Collection[str]) -> tuple[Tensors, list[str]]:
    """Without the prefix that wrappers gave the `wanted` names, and the names outside that prefix.

    The weights of a loss and the state of a metric are dropped.
    """
    weights = {unwrapped(name): value for name, value in weights.items()}
    prefix, _ = best_prefix(weights, wanted)
    inside, outside = {}, []
    for name, value in weights.items():
        own = name.removeprefix(prefix) if name.startswith(prefix) else None
        if own not in wanted and _NO_PART_OF_THE_MODEL.match(own or name):
            continue
        if own is None:
            outside.append(name)
        else:
            inside[own] = value
    return inside, outside


def refuse_extra(names: Collection[str]) -> None:
    if names:
        raise InputError(
            f"The weights do not fit the architecture: it has no place for {min(names)} and "
            f"{len(names) - 1} more. Give the architecture that they were saved from."
        )
