"""Compares converted PyTorch models with PyTorch, in their logits and their input gradients.

    python scripts/check_conversions.py [NAME ...]

Hub names are downloaded. timm's bare names get random weights, and batch statistics that fit them.
"""

import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import torch
from torch import nn

import amm_jax
from amm_jax.models import building
from amm_jax.models.extras import require
from amm_jax.models.model import Model, cautions, for_queries
from amm_jax.models.probes import probes

OWN = "group norm and dropout"
NAMES = [
    "microsoft/resnet-50",
    "google/vit-base-patch16-224",
    "timm/resnet50.a1_in1k",
    "mobilenetv3_large_100",
    "efficientnet_b0",
    "convnext_tiny",
    "densenet121",
    "swin_tiny_patch4_window7_224",
    OWN,
]
SHAPE = (224, 224, 3)


def original(name: str) -> nn.Module:
    torch.manual_seed(0)
    if name == OWN:
        layers = [nn.Conv2d(3, 32, 5, 2), nn.GroupNorm(4, 32), nn.SiLU(), nn.Dropout2d(0.2)]
        layers += [nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Dropout(), nn.Linear(288, 10)]
        return nn.Sequential(*layers)
    if name.startswith("timm/"):
        return require("timm", name).create_model(f"hf-hub:{name}", pretrained=True)
    if "/" in name:
        return require("transformers", name).AutoModelForImageClassification.from_pretrained(name)
    module = require("timm", name).create_model(name)
    with torch.no_grad():
        for key, parameter in module.named_parameters():
            if key.endswith("gamma"):  # ConvNeXt's blocks start switched off
                parameter.fill_(0.3)
    torch.optim.swa_utils.update_bn([torch.randn(4, 3, *SHAPE[:2])], module)
    return module


def compare(name: str) -> bool:
    module = original(name).eval()
    mean, std = torch.zeros(3), torch.ones(3)
    loaded = module
    if name != OWN:
        normalisation = building.describe(name).normalisation
        mean, std = torch.tensor(normalisation.mean), torch.tensor(normalisation.std)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.pt")
            torch.save(module.state_dict(), path)
            loaded = amm_jax.load_model(name) if "/" in name else amm_jax.load_model(path, name)

    images = probes(SHAPE, 6)[4:]  # not those that the conversion checks itself on
    pixels = torch.tensor(images, requires_grad=True)
    out = module(((pixels - mean) / std).permute(0, 3, 1, 2))
    logits = getattr(out, "logits", out)
    gradient = torch.autograd.grad(logits[:, 0].sum(), pixels)[0].numpy()

    def answer(model: Model, image: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = model(image[None])[0]
        return logits[0], logits

    model = for_queries(loaded, SHAPE)
    each = jax.vmap(jax.grad(answer, 1, has_aux=True), (None, 0))
    with jax.default_matmul_precision("highest"):
        found_gradient, found = jax.jit(each)(model, images)
    distance = np.abs(found - logits.detach().numpy()).max()
    relative = np.linalg.norm(found_gradient - gradient) / np.linalg.norm(gradient)
    print(
        f"{name:30} logits {distance:.0e} of {logits.abs().max():.1f}, gradient {relative:.0e}",
        *cautions(model),
        flush=True,
    )
    return distance < 1e-3 and relative < 2e-2 and not cautions(model)


if __name__ == "__main__":
    agreed = [compare(name) for name in sys.argv[1:] or NAMES]
    sys.exit(not all(agreed))
