"""Libraries that only some models need."""

import importlib
import sys
from typing import Any

from amm_jax.errors import InputError

_EXTRAS = {
    "torch": "torch",
    "timm": "torch",
    "transformers": "torch",
    "onnxruntime": "onnx",
    "jax_privacy": "dp",
}


def _import_torchvision() -> None:
    """Beside another build of PyTorch it lacks its compiled operators, which no classifier uses."""
    try:
        importlib.import_module("torchvision")
    except RuntimeError as error:
        if "torchvision::nms" not in str(error):
            raise
        for name in [name for name in sys.modules if name.partition(".")[0] == "torchvision"]:
            del sys.modules[name]
        schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        for operator in ("nms", "qnms"):
            sys.modules["torch"].library.define(f"torchvision::{operator}", schema)
        importlib.import_module("torchvision")


def require(library: str, purpose: str) -> Any:
    """The imported library, or an error that names the extra to install."""
    try:
        if library in ("timm", "transformers"):
            _import_torchvision()
        return importlib.import_module(library)
    except ImportError as error:
        extra = _EXTRAS[library]
        raise InputError(
            f'{purpose} needs the `{extra}` extra: pip install ".[{extra}]" in the clone of '
            f"amm-jax ({error})."
        ) from error
