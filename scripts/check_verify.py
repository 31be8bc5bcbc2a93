"""Measures `verify`'s error rates on a finished run, through PNG files, and prints a table.

    python scripts/check_verify.py RUN [--records 1000] [--fpr 0.01] [--methods ...] [--steps N]

The non-members are the run's population, which calibrates neither the score nor the p-values.
"""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.stats import binomtest

import amm_jax
from amm_jax import metrics
from amm_jax.config.schema import DEFAULT_FORGERS
from amm_jax.data import labels, sources
from amm_jax.data.decoding import Format
from amm_jax.jobs.verify import EVIDENCE, FORGED


def write_claims(run: Path, count: int, folder: Path) -> None:
    """Random members and population records, as class folders."""
    source = amm_jax.load_config(run / "config.resolved.toml").data.source
    data = labels.resolve(sources.load(source, Format(), run / "artifacts"))
    with (run / "split.csv").open() as file:
        roles = np.array([row["role"] for row in csv.DictReader(file)])
    for role in ("member", "population"):
        rows = np.random.default_rng(0).permutation(np.flatnonzero(roles == role))[:count]
        for row, image in zip(rows, data.images[rows], strict=True):
            path = folder / role / data.classes[data.labels[row]] / f"{row}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image.squeeze()).save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--records", type=int, default=1000)
    parser.add_argument("--fpr", type=float, default=0.01)
    parser.add_argument("--methods", nargs="+", default=DEFAULT_FORGERS)
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()
    print("| claims | evidence of membership | 95% interval | looks forged | AUC of `robust` |")
    print("| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        folder, scores = Path(scratch), {}
        write_claims(options.run, options.records, folder)
        for name in ("member", "population", *options.methods):
            if name in options.methods:
                amm_jax.forge_images(
                    options.run,
                    folder / "population",
                    folder / name,
                    name,
                    steps=options.steps,
                    progress=False,
                )
            found = amm_jax.verify_claims(
                options.run, folder / name, folder / "verdicts", options.fpr, progress=False
            )
            scores[name] = np.array([claim["robust"] for claim in found["claims"]])
            passed = binomtest(found["counts"][EVIDENCE], len(scores[name]))
            low, high = passed.proportion_ci()
            flagged = found["counts"][FORGED] / passed.n
            auc = metrics.auc(scores["member"], scores[name])
            print(
                f"| {name} | {passed.statistic:.1%} | {low:.1%} to {high:.1%} | {flagged:.1%} | "
                f"{auc:.3f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
