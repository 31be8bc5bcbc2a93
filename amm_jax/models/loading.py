"""Trained models from files: Orbax checkpoints, and safetensors with torchvision's names."""

import json
import os
import re
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from etils import epath

from amm_jax.errors import InputError
from amm_jax.models import tensors
from amm_jax.models.model import Architecture, Model, init_variables
from amm_jax.models.networks import Network, ResNet, network
from amm_jax.models.tensors import Tensors

_CONVERT = (
    "{path} is a pickle, and loading one can run code, so amm-jax does not. Convert it:\n"
    "    import torch, safetensors.torch\n"
    "    safetensors.torch.save_file({{k: v.contiguous() for k, v in torch.load({path!r}, "
    'map_location="cpu", weights_only=True).items()}}, "model.safetensors")'
)
_NORM_NAMES = {
    "weight": "params/{}/scale",
    "bias": "params/{}/bias",
    "running_mean": "batch_stats/{}/mean",
    "running_var": "batch_stats/{}/var",
}


def locate(source: str | os.PathLike[str]) -> tuple[epath.Path, dict[str, Any]]:
    """The weights' file or Orbax folder, and the description that lies beside them."""
    name = os.fspath(source)
    path = epath.Path(name if "://" in name else os.path.abspath(os.path.expanduser(name)))
    if path.suffix.lower() in (".pt", ".pth", ".bin", ".pkl", ".ckpt") and not path.is_dir():
        raise InputError(_CONVERT.format(path=name))
    if not path.exists():
        if path.suffix == ".safetensors" or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
            raise InputError(f"There is no model at {path}.")
        path = _download(name)
    if path.is_dir():
        steps = sorted(p for p in path.glob("step-*") if "tmp" not in p.name)
        path = steps[-1] if steps else path
        path = next(
            (path / f for f in (tensors.WEIGHTS, "model.safetensors") if (path / f).exists()), path
        )
    beside = path.parent / (tensors.DESCRIPTION if path.name == tensors.WEIGHTS else "config.json")
    if path.is_dir() or not beside.exists():
        return path, {}
    try:
        description = json.loads(beside.read_bytes())
        return path, {**description.get("pretrained_cfg", {}), **description}
    except (ValueError, AttributeError) as error:
        raise InputError(f"{beside} is no JSON object: {error}") from error


def _download(name: str) -> epath.Path:
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download(name, "config.json")
        return epath.Path(huggingface_hub.hf_hub_download(name, "model.safetensors"))
    except Exception as error:  # the hub client raises its HTTP library's own errors too
        raise InputError(
            f"{name} is neither a local path nor a Hugging Face model with model.safetensors: "
            f"{error}"
        ) from error


def _from_torchvision(weights: Tensors) -> Tensors:
    """PyTorch's names and axis orders as ours. A batch norm lives inside its convolution."""
    converted = {}
    for name, value in weights.items():
        layer, _, leaf = re.sub(r"^(module\.|_orig_mod\.|model\.)+", "", name).rpartition(".")
        conv = re.sub(r"bn(\d)$", r"conv\1", re.sub(r"downsample\.\d$", "downsample", layer))
        if leaf == "num_batches_tracked":
            continue
        if layer == "fc":
            converted["params/fc/" + leaf.replace("weight", "kernel")] = value.T
        elif value.ndim == 4:
            converted[f"params/{conv}/kernel"] = value.transpose(2, 3, 1, 0)
        else:
            converted[_NORM_NAMES.get(leaf, name).format(f"{conv}/norm")] = value
    return converted


def _load_torchvision(
    weights: Tensors, name: object, mean: Sequence[float] | None, std: Sequence[float] | None
) -> Model:
    weights = _from_torchvision(weights)
    stem, head = weights.get("params/conv1/kernel"), weights.get("params/fc/bias")
    if stem is None or head is None or not isinstance(name, str) or not name.startswith("resnet"):
        raise InputError(
            "PyTorch weights need torchvision's names (conv1.weight ... fc.bias) and an "
            "architecture: resnet18, resnet18_3x3, resnet34 or resnet50."
        )
    channels = stem.shape[2]
    if mean is None or std is None:
        warnings.warn(
            "No mean and std were given or found: the pixels are not normalised.", stacklevel=3
        )
    mean, std = (0.0,) if mean is None else mean, (1.0,) if std is None else std
    if {len(mean), len(std)} - {1, channels} or min(std) <= 0:
        raise InputError(
            f"The model takes {channels} channel(s): give as many values of mean and of std, with "
            "std above 0."
        )
    architecture = network(
        name, len(head), mean=tuple(map(float, mean)), std=tuple(map(float, std)), trim=False
    )
    return _filled(architecture, weights, (32, 32, channels), exact=True)


def _filled(
    architecture: Architecture, weights: Tensors, input_shape: Sequence[int], exact: bool = False
) -> Model:
    template = jax.eval_shape(
        lambda: init_variables(architecture, jax.random.key(0), tuple(input_shape))
    )
    variables = tensors.unflatten(template, weights)
    used = tensors.flatten(variables)
    # A checkpoint may hold an optimiser's state too, but never layers that the model lacks.
    extra = [
        name for name in weights if name not in used and (exact or name.split("/")[0] in variables)
    ]
    if extra:
        raise InputError(
            f"The weights do not fit the architecture: it has no place for {extra[0]} and "
            f"{len(extra) - 1} more."
        )
    if not all(np.isfinite(value).all() for value in used.values()):
        raise InputError("The weights hold NaN or infinity: that model has diverged.")
    return Model(architecture, jax.device_put(variables))


def input_channels(model: object) -> int | None:
    """The channels that a ResNet takes, where its weights say."""
    if isinstance(model, Model) and isinstance(model.architecture, ResNet):
        return model.variables["params"]["conv1"]["kernel"].shape[2]
    return None


def is_torch(path: epath.Path) -> bool:
    return path.name != tensors.WEIGHTS and not path.is_dir()


def load_model(
    source: str | os.PathLike[str],
    architecture: str | Architecture | None = None,
    *,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    input_shape: Sequence[int] | None = None,
) -> Model:
    """A trained model from an Orbax checkpoint, a safetensors file or a Hugging Face name.

    What is not given is read from the description beside the weights. PyTorch weights with no
    `mean` and `std` from either place take the pixels as they are. A checkpoint that amm-jax did
    not write needs `architecture` and `input_shape`.
    """
    path, description = locate(source)
    architecture = description.get("architecture") if architecture is None else architecture
    if is_torch(path):
        mean, std = (
            description.get("mean") if mean is None else mean,
            description.get("std") if std is None else std,
        )
        return _load_torchvision(tensors.read(path), architecture, mean, std)

    if mean is not None or std is not None:
        raise InputError(
            "mean and std are for PyTorch weights: a Flax model normalises its own input."
        )
    input_shape = description.get("input_shape", input_shape)
    if architecture is None or input_shape is None:
        raise InputError(
            f"{path} does not say what model it holds: give its architecture and input shape."
        )
    weights = _read_orbax(path) if path.is_dir() else tensors.read(path)
    if not any(name.startswith("params/") for name in weights):
        weights = {f"params/{name}": value for name, value in weights.items()}
    if isinstance(architecture, str):
        if "params/fc/bias" not in weights:
            raise InputError(
                f"{path} holds no built-in {architecture}: give the Flax module that it was "
                "trained with."
            )
        built_in: Network = network(architecture, len(weights["params/fc/bias"]))
        return _filled(built_in, weights, input_shape)
    return _filled(architecture, weights, input_shape)


def _read_orbax(path: epath.Path) -> Tensors:
    from amm_jax.models import checkpoint  # Orbax takes seconds to import

    try:
        return tensors.flatten(checkpoint.load_standard(path))
    except Exception as error:  # Orbax has no common error type
        raise InputError(f"Cannot read {path} as an Orbax checkpoint: {error}") from error
