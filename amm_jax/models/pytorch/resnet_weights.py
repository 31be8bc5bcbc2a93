"""The weights of a PyTorch ResNet in the built-in one, which needs no PyTorch."""

import re

from amm_jax.errors import InputError
from amm_jax.models.networks import GROUP_NORM, NETWORKS
from amm_jax.models.pytorch import state_dicts
from amm_jax.models.tensors import Tensors

NAMES = tuple(name for name in NETWORKS if name.startswith("resnet") and GROUP_NORM not in name)
_LANDMARKS = ("conv1.weight", "bn1.weight", "layer1.0.conv1.weight", "layer1.0.bn1.weight")
_NORM_NAMES = {
    "weight": "params/{}/scale",
    "bias": "params/{}/bias",
    "running_mean": "batch_stats/{}/mean",
    "running_var": "batch_stats/{}/var",
}
_HEAD = re.compile(r"(fc|linear|head|classifier)(\.\d+)?")


def converted(weights: Tensors) -> Tensors:
    """PyTorch's names and axis orders as ours. A batch norm lives inside its convolution."""
    weights, outside = state_dicts.under_own_names(weights, _LANDMARKS)
    if "conv1.weight" not in weights:
        raise InputError(
            "These weights do not have a ResNet's names (conv1.weight ... fc.bias). Set model.name "
            "to their architecture: a name of timm's, or your own module as module:attribute."
        )
    state_dicts.refuse_extra(outside)
    heads = {layer for name in weights if _HEAD.fullmatch(layer := name.rpartition(".")[0])}
    ours = {}
    for name, value in weights.items():
        layer, _, leaf = name.rpartition(".")
        conv = re.sub(r"(downsample|shortcut)\.\d$", "downsample", layer)
        conv = re.sub(r"bn(\d)$", r"conv\1", conv)
        if leaf == "num_batches_tracked":
            continue
        if heads == {layer}:
            ours["params/fc/" + leaf.replace("weight", "kernel")] = value.T
        elif value.ndim == 4:
            ours[f"params/{conv}/kernel"] = value.transpose(2, 3, 1, 0)
        else:
            ours[_NORM_NAMES[leaf].format(f"{conv}/norm") if leaf in _NORM_NAMES else name] = value
    return ours


def pytorch_name(name: str) -> str:
    """Of the layer that holds one of the built-in ResNet's variables, and of the variable."""
    return re.sub(r"conv(\d)/norm/", r"bn\1/", name)
