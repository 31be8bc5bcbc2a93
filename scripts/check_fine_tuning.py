"""Fine-tunes timm's ResNet-18 in PyTorch, and audits it with two kinds of shadow.

One audit trains its shadows by `train.init` and `train.freeze`, the other by this file's own
PyTorch code, as `train.function`. Their AUCs should agree.

    python scripts/check_fine_tuning.py CIFAR10/train runs/fine-tuning head --shadows 16
    python scripts/check_fine_tuning.py CIFAR10/train runs/fine-tuning whole --shadows 8
"""

import argparse
import shutil
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tomli_w
import torch
from jaxtyping import Float, Int
from PIL import Image

import amm_jax
from amm_jax.models.extras import require

PRETRAINED = "timm/resnet18.a1_in1k"
MEMBERS, SIZE, BATCH, WEIGHT_DECAY = 500, 64, 50, 0.01
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
Images = Float[np.ndarray, "n h w c"]
Labels = Int[np.ndarray, " n"]


class Recipe(NamedTuple):
    epochs: int
    learning_rate: float
    head_only: bool


RECIPES = {"head": Recipe(60, 1e-2, head_only=True), "whole": Recipe(5, 1e-3, head_only=False)}


def fine_tune(recipe: Recipe, images: Images, labels: Labels, seed: int) -> torch.nn.Sequential:
    """AdamW under a cosine schedule, with flips. A frozen trunk stays in inference mode."""
    timm = require("timm", "This script")
    from torchvision.transforms import Normalize

    torch.manual_seed(seed)
    network = timm.create_model(f"hf-hub:{PRETRAINED}", pretrained=True, num_classes=10)
    model = torch.nn.Sequential(Normalize(MEAN, STD), network)
    pixels = torch.tensor(images).permute(0, 3, 1, 2)
    views, trained = torch.stack([pixels, pixels.flip(3)]), model
    if recipe.head_only:
        trunk = torch.nn.Sequential(model[0], *list(network.children())[:-1]).eval()
        with torch.no_grad():
            views = torch.stack([torch.cat([trunk(x) for x in v.split(BATCH)]) for v in views])
        trained = network.fc
    optimizer = torch.optim.AdamW(
        trained.parameters(), recipe.learning_rate, weight_decay=WEIGHT_DECAY
    )
    steps = recipe.epochs * -(-len(labels) // BATCH)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(recipe.epochs):
        for rows in torch.randperm(len(labels)).split(BATCH):
            logits = trained(views[torch.randint(2, rows.shape), rows])
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, torch.tensor(labels)[rows]).backward()
            optimizer.step()
            schedule.step()
    return model


def head(images: Images, labels: Labels, seed: int) -> torch.nn.Module:
    return fine_tune(RECIPES["head"], images, labels, seed)


def whole(images: Images, labels: Labels, seed: int) -> torch.nn.Module:
    return fine_tune(RECIPES["whole"], images, labels, seed)


def draw_sides(source: Path, out: Path) -> None:
    files = np.random.default_rng(0).permutation(np.array(sorted(source.glob("*/*"))))
    for side, chosen in (("members", files[:MEMBERS]), ("non_members", files[-2 * MEMBERS :])):
        for file in chosen:
            (out / side / file.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, out / side / file.parent.name)


def read_folders(folder: Path) -> tuple[Images, Labels]:
    files = sorted(folder.glob("*/*"))
    images = [Image.open(file).resize((SIZE, SIZE), Image.Resampling.BILINEAR) for file in files]
    labels = np.unique([file.parent.name for file in files], return_inverse=True)[1]
    return np.stack(images) / np.float32(255), labels


def write_configs(out: Path, name: str, shadows: int) -> list[Path]:
    recipe = RECIPES[name]
    train = {"init": PRETRAINED, "optimizer": "adamw", "epochs": recipe.epochs, "batch_size": BATCH}
    train |= {"learning_rate": recipe.learning_rate, "weight_decay": WEIGHT_DECAY}
    train |= {"warmup": 0, "shift": 0} | ({"freeze": "trunk"} if recipe.head_only else {})
    common = {
        "data": {"members": "members", "non_members": "non_members", "size": SIZE},
        "target": {"path": f"{name}.pt"},
        "shadows": {"count": shadows},
    }
    own_code = {"function": f"{Path(__file__).resolve()}:{name}", "shift": 0}
    configs = {
        out / f"{name}.toml": common | {"train": train},
        out / f"{name}-function.toml": common | {"train": own_code, "model": {"name": PRETRAINED}},
    }
    for path, config in configs.items():
        path.write_text(tomli_w.dumps(config))
    return list(configs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("images", type=Path, help="CIFAR-10 as class folders")
    parser.add_argument("out", type=Path)
    parser.add_argument("recipe", choices=RECIPES)
    parser.add_argument("--shadows", type=int, default=8)
    arguments = parser.parse_args()
    out, name = arguments.out, arguments.recipe
    if not (out / "members").exists():
        draw_sides(arguments.images, out)
    if not (out / f"{name}.pt").exists():
        model = fine_tune(RECIPES[name], *read_folders(out / "members"), seed=0)
        torch.save(model[1].state_dict(), out / f"{name}.pt")

    for path in write_configs(out, name, arguments.shadows):
        config = amm_jax.load_config(path, {"forge.methods": [], "defence.robust": False})
        began = time.monotonic()
        results = amm_jax.run_audit(config, out / "runs" / path.stem)
        print(f"{path.name}: {time.monotonic() - began:.0f} s", *results["warnings"], sep="\n")
        for row in results["metrics"]:
            if row["score"] in results["attacks"]:
                print(f"  {row['score']:14} AUC {row['auc']:.3f}")


if __name__ == "__main__":
    main()
