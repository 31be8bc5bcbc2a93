"""Measures what marks prove, what they cost in accuracy, and how often they prove falsely.

    python scripts/check_marks.py power cifar10-cpu CIFAR10/train runs/marks-cifar
    python scripts/check_marks.py power fashion-mnist FASHION runs/marks-fashion
    python scripts/check_marks.py power whole CIFAR10/train runs/marks-whole   # or head
    python scripts/check_marks.py null fashion-mnist FASHION runs/marks-fashion
    python scripts/check_marks.py picture docs/mark.jpg

`power` trains one model whose members hold several marked collections, and one on the same members
unmarked. `null` asks the second of them about collections that it never saw. `whole` and `head`
are the recipes of check_fine_tuning.py.
"""

import argparse
import io
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from jaxtyping import Int, UInt8
from PIL import Image

import amm_jax
from amm_jax.data import labels as label_numbers
from amm_jax.data import pixels, sources
from amm_jax.marks import collection, manifest
from amm_jax.marks.collection import Marked
from amm_jax.marks.photos import as_image
from amm_jax.models.model import for_queries

Images = UInt8[np.ndarray, "n h w c"]
Labels = Int[np.ndarray, " n"]

MEMBERS = {"cifar10-cpu": 10_000, "fashion-mnist": 2500, "whole": 2500, "head": 2500}
FINE_TUNED_SIZE = 64
HELD_OUT = 4000
PHOTO_SIZE = (320, 240)
NULL_IMAGES = 100


class Sides(NamedTuple):
    images: Images
    labels: Labels
    other_images: Images
    other_labels: Labels


def draw_sides(source: str, count: int, out: Path, seed: int) -> Sides:
    data = label_numbers.resolve(sources.load(source, pixels.Format(), out.parent / "decoded"))
    rows = np.random.default_rng(seed).permutation(len(data))
    members, others = rows[:count], rows[count : count + HELD_OUT]
    return Sides(
        data.images[members], data.labels[members], data.images[others], data.labels[others]
    )


def as_jpeg(image: Image.Image) -> Image.Image:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return Image.open(buffer)


def plain(images: Images, labels: Labels | None, out: Path, seed: int) -> Images:
    marked = amm_jax.mark(images, labels, seed=seed)
    marked.save(out)
    return np.asarray(marked.images)


def unlabelled(images: Images, labels: Labels, out: Path, seed: int) -> Images:
    return plain(images, None, out, seed)


def jpeg(images: Images, labels: Labels, out: Path, seed: int) -> Images:
    published = plain(images, labels, out, seed)
    return np.stack([np.atleast_3d(as_jpeg(as_image(image))) for image in published])


def photos(images: Images, labels: Labels, out: Path, seed: int) -> Images:
    """Enlarged JPEG files. The trainer saves them again, and crops more than `prove` is told."""
    given = out.with_name("originals")
    names = [f"{label}/{i}.jpg" for i, label in enumerate(labels)]
    for name, image in zip(names, images, strict=True):
        (given / name).parent.mkdir(parents=True, exist_ok=True)
        as_image(image).resize(PHOTO_SIZE, Image.Resampling.BICUBIC).save(given / name, quality=92)
    amm_jax.mark_images(given, out, seed=seed, progress=False)
    height, width, channels = images.shape[1:]
    copies = (as_jpeg(Image.open(out / "publish" / name)) for name in names)
    reading = pixels.Format(crop=0.875)
    return np.stack([pixels.fit(copy, (height, width), channels, reading) for copy in copies])


COLLECTIONS = {
    "500": (500, plain),
    "500 JPEG 85": (500, jpeg),
    "500 without labels": (500, unlabelled),
    "500 photos": (500, photos),
    **{f"100 {letter}": (100, plain) for letter in "abc"},
}


def with_marks(sides: Sides, out: Path, seed: int) -> Sides:
    shutil.rmtree(out, ignore_errors=True)
    images = sides.images.copy()
    start = 0
    for name, (count, publish) in COLLECTIONS.items():
        rows = slice(start, start + count)
        images[rows] = publish(images[rows], sides.labels[rows], out / name, seed)
        start += count
    return sides._replace(images=images)


def train_preset(preset: str, sides: Sides, out: Path, seed: int) -> Any:
    out.mkdir(parents=True, exist_ok=True)
    np.savez(out / "members.npz", images=sides.images, labels=sides.labels)
    np.savez(out / "others.npz", images=sides.other_images, labels=sides.other_labels)
    config = {
        "base": preset,
        "seed": seed,
        "data": {"members": out / "members.npz", "non_members": out / "others.npz"},
        "shadows": {"count": 0},
        "forge": {"methods": []},
        "defence": {"robust": False},
    }
    amm_jax.train_ensemble(config, out / "run")
    (checkpoint,) = (out / "run" / "checkpoints").glob("target-*")
    return amm_jax.load_model(checkpoint)


def resized(images: Images, size: int) -> Images:
    shape = ((size, size), images.shape[3], pixels.Format())
    return np.stack([pixels.fit(as_image(image), *shape) for image in images])


def fine_tuned(recipe: str, sides: Sides, out: Path, seed: int) -> Any:
    import check_fine_tuning as tuning
    from safetensors.torch import save_file

    file = out.with_suffix(".safetensors")
    if not file.exists():
        images = resized(sides.images, FINE_TUNED_SIZE) / np.float32(255)
        model = tuning.fine_tune(tuning.RECIPES[recipe], images, sides.labels.astype(int), seed)
        save_file({name: x.contiguous() for name, x in model[1].state_dict().items()}, file)
    return amm_jax.load_model(file, "resnet18", mean=tuning.MEAN, std=tuning.STD)


def power(name: str, sides: Sides, out: Path, seed: int) -> None:
    pretrained = name in ("whole", "head")
    train = fine_tuned if pretrained else train_preset
    size = FINE_TUNED_SIZE if pretrained else sides.images.shape[1]
    held_out = resized(sides.other_images, size)

    def accuracy(model: Any) -> str:
        right = 0
        for image_rows in np.array_split(np.arange(HELD_OUT), HELD_OUT // 125):
            logits = model(held_out[image_rows] / np.float32(255))
            right += int((np.argmax(logits, 1) == sides.other_labels[image_rows]).sum())
        return f"{right / HELD_OUT:.1%}"

    model = train(name, with_marks(sides, out / "marks", seed), out / "marked", seed)
    for title in COLLECTIONS:
        proof = amm_jax.prove(model, out / "marks" / title, settings={"data.size": size})
        print(f"{title:20} z {proof.z:5.1f}  p {proof.p_value:.0e}", flush=True)
    print("accuracy with marks", accuracy(model), flush=True)
    print("accuracy without   ", accuracy(train(name, sides, out / "unmarked", seed)))


def null(name: str, sides: Sides, out: Path, seed: int, count: int) -> None:
    model = train_preset(name, sides, out / "unmarked", seed)
    model = for_queries(model, sides.images.shape[1:])
    images, labels = sides.other_images, sides.other_labels
    rng = np.random.default_rng(seed)
    margins = np.asarray(amm_jax.margins(model, images, labels))
    digits = sources.load("digits", pixels.Format(images.shape[1:3], images.shape[3]), out)
    foreign = np.concatenate([digits.images[:1000], images[:1000, ::-1]])
    own_labels = np.argmax(model(foreign / np.float32(255)), 1)
    forged = amm_jax.forge(model, images[:1000], labels[:1000], 8 / 255, steps=20).images
    forged = np.rint(np.asarray(forged) * 255).astype(np.uint8)

    def marked_from(pool: Images, names: Labels, rows: np.ndarray) -> Marked:
        return amm_jax.mark(pool[rows], names[rows], seed=int(rng.integers(2**62)))

    def drawn(size: int, many: int = NULL_IMAGES) -> np.ndarray:
        return rng.choice(size, many, replace=False)

    def picked() -> Marked:
        rows = drawn(len(images), 10 * NULL_IMAGES)
        return marked_from(images, labels, rows[np.argsort(-margins[rows])[:NULL_IMAGES]])

    def with_the_weights() -> Marked:
        """It sees the coins, and replaces each forgery that they went against. The key stays."""
        rows, spare = drawn(len(forged), 2 * NULL_IMAGES).reshape(2, -1)
        first = marked_from(forged, labels, rows)
        before, after = (
            amm_jax.margins(model, x, labels[rows]) for x in (forged[rows], first.images)
        )
        with mock.patch.object(collection, "_key", return_value=first.manifest.key):
            return marked_from(forged, labels, np.where(after > before, rows, spare))

    kinds: dict[str, Callable[[], Marked]] = {
        "honest": lambda: marked_from(images, labels, drawn(len(images))),
        "foreign": lambda: marked_from(foreign, own_labels, drawn(len(foreign))),
        "picked": picked,
        "forged": with_the_weights,
    }
    with mock.patch.object(manifest, "_SCRYPT_COST", 2):  # a fair coin needs no slow hash
        for kind, make in kinds.items():
            proofs = [amm_jax.prove(model, make()) for _ in range(count)]
            z = np.array([proof.z for proof in proofs])
            shown = sum(proof.shown for proof in proofs)
            print(f"{kind:8} {shown} of {count}, z {z.mean():.2f} +- {z.std():.2f}", flush=True)


def picture(path: Path) -> None:
    """matplotlib's public-domain photograph of Grace Hopper, both twins, and the mark."""
    from matplotlib import cbook

    original = np.asarray(Image.open(cbook.get_sample_data("grace_hopper.jpg")).reduce(3))
    marked = amm_jax.mark(original[None], seed=0)
    first, second = marked.twins(0, marked.photo(0))
    mark = (128 + 4 * (first.astype(int) - second)).astype(np.uint8)
    gaps = ((0, 0), (3, 3), (0, 0))
    panels = [np.pad(one, gaps, constant_values=255) for one in (original, first, second, mark)]
    Image.fromarray(np.hstack(panels)).save(path, quality=92, subsampling=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("picture").add_argument("file", type=Path)
    for name in ("power", "null"):
        command = commands.add_parser(name)
        command.add_argument("model", choices=MEMBERS)
        command.add_argument("images")
        command.add_argument("out", type=Path)
        command.add_argument("--seed", type=int, default=7)
    command.add_argument("--collections", type=int, default=250, help="of each kind")
    given = parser.parse_args()
    if given.command == "picture":
        return picture(given.file)
    sides = draw_sides(given.images, MEMBERS[given.model], given.out, given.seed)
    if given.command == "power":
        return power(given.model, sides, given.out, given.seed)
    return null(given.model, sides, given.out, given.seed, given.collections)


if __name__ == "__main__":
    main()
