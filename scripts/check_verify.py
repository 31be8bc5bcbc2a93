"""Measures `verify`'s error rates on a finished run, and prints a table.

    python scripts/check_verify.py RUN [--records 1000] [--fpr 0.01] [--methods ...] [--steps N]

The false claims are spare records of the run, which take no part in calibration where there
are 25,000 or more.
Those that a claimant chooses carry the target's own label. Of their alterations, only the first is
among those that `verify` was calibrated on.
"""

import argparse
import tempfile
from pathlib import Path

import jax
import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter, rotate
from scipy.stats import binomtest
from sklearn.datasets import load_digits

import amm_jax
from amm_jax import metrics
from amm_jax.config.schema import DEFAULT_FORGERS
from amm_jax.data import labels, pixels
from amm_jax.data.split import make_split
from amm_jax.stages.claims import EVIDENCE, FORGED, UNLIKE
from amm_jax.stages.load import read_data

ALTERATIONS = {
    "upside down": lambda x, _: x[:, ::-1],
    "transposed": lambda x, _: x.swapaxes(1, 2),
    "rotated by 25°": lambda x, _: rotate(x, 25, (1, 2), reshape=False, order=1),
    "blurred": lambda x, _: gaussian_filter(x, (0, 1, 1, 0)),
    "darkened": lambda x, _: x // 2,
    "noise": lambda x, rng: rng.integers(0, 256, x.shape, np.uint8),
}


def unmodified_claims(run: Path, count: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The images and the labels' names of each kind."""
    config = amm_jax.load_config(run / "config.resolved.toml")
    data = labels.resolve(read_data(config.data, pixels.Format()))
    split = make_split(data, config.seed, config.data.train_size, config.data.population)
    target = jax.jit(amm_jax.load_run(run).target.__call__)

    def own_labels(images: np.ndarray) -> np.ndarray:
        parts = np.array_split(images / np.float32(255), -(-len(images) // 500))
        return np.concatenate([np.argmax(target(part), 1) for part in parts])

    spare = split.spare[2000 : 2000 + 10 * count] if len(split.spare) > 4000 else split.spare
    honest = data.images[spare[:count]]
    wrong = spare[own_labels(data.images[spare]) != data.labels[spare]][:count]
    chosen = {"misclassified": data.images[wrong]}
    chosen |= {name: alter(honest, np.random.default_rng(0)) for name, alter in ALTERATIONS.items()}
    if config.data.source != "digits":
        size, channels = data.input_shape[:2], data.input_shape[2]
        digits = np.rint(load_digits().images[:count] * 255 / 16).astype(np.uint8)
        chosen["handwritten digits"] = np.stack(
            [pixels.fit(Image.fromarray(x), size, channels, pixels.Format()) for x in digits]
        )
    members = split.members[-count:]
    claims = {"members": (data.images[members], data.labels[members])}
    claims["honest"] = (honest, data.labels[spare[:count]])
    claims |= {name: (images, own_labels(images)) for name, images in chosen.items()}
    return {name: (x, np.array(data.classes)[y]) for name, (x, y) in claims.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--records", type=int, default=1000)
    parser.add_argument("--fpr", type=float, default=0.01)
    parser.add_argument("--methods", nargs="+", default=DEFAULT_FORGERS)
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()
    print("| claims | evidence | 95% interval | looks forged | unlike | AUC of `robust` |")
    print("| --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        files = {}
        for name, (images, names) in unmodified_claims(options.run, options.records).items():
            files[name] = folder / f"{name}.npz"
            np.savez(files[name], images=images, labels=names)
        for name in options.methods:
            files[name] = folder / name
            amm_jax.forge_images(
                options.run, files["honest"], files[name], name, steps=options.steps
            )
        scores = {}
        for name, file in files.items():
            found = amm_jax.verify_claims(options.run, file, folder / "verdicts", options.fpr)
            scores[name] = np.array([claim["robust"] for claim in found["claims"]])
            passed = binomtest(found["counts"][EVIDENCE], len(scores[name]))
            interval = "{:.1%} to {:.1%}".format(*passed.proportion_ci())
            forged, unlike = (found["counts"][key] / passed.n for key in (FORGED, UNLIKE))
            auc = metrics.auc(scores["members"], scores[name])
            row = f"{passed.statistic:.1%} | {interval} | {forged:.1%} | {unlike:.1%} | {auc:.3f}"
            print(f"| {name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
