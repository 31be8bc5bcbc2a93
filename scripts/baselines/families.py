"""Common PyTorch classifiers as their libraries build them, with random weights."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from amm_jax.models.extras import require

CLASSES = 10


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images).logits


def _timm(name: str, **options: Any) -> nn.Module:
    timm = require("timm", "The table of families")
    return timm.create_model(name, num_classes=CLASSES, **options)


def _transformers(family: str) -> nn.Module:
    """The default configurations are microsoft/resnet-50's and google/vit-base-patch16-224's."""
    transformers = require("transformers", "The table of families")
    config = getattr(transformers, f"{family}Config")(num_labels=CLASSES)
    return _Logits(getattr(transformers, f"{family}ForImageClassification")(config))


FAMILIES: dict[str, Callable[..., nn.Module]] = {
    "resnet-50": functools.partial(_transformers, "ResNet"),
    "vit-base": functools.partial(_transformers, "ViT"),
    "mobilenetv3": functools.partial(_timm, "mobilenetv3_large_100"),
    "efficientnet-b0": functools.partial(_timm, "efficientnet_b0"),
    "convnext": functools.partial(_timm, "convnext_tiny"),
    "densenet": functools.partial(_timm, "densenet121"),
    # Without its stochastic depth, so that the two sides' losses can be compared.
    "swin": functools.partial(_timm, "swin_tiny_patch4_window7_224", drop_path_rate=0.0),
}


def settled(module: nn.Module, images: Tensor) -> nn.Module:
    """With the batch statistics of `images`, without which a deep network's maps fade or grow."""
    norms = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.momentum = 1.0
    with torch.no_grad():
        module.train()(images)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum
    return module.eval()
