"""Measures each attack's power against the training that it took, and prints a table.

    python scripts/power.py fashion-mnist --out DIR --seeds 1 2 --shadows 2 4 8 16 --plot FILE

With no shadows the target is audited as a user's would be: from its weights, without its recipe.
"""

import argparse
import csv
from collections import defaultdict
from pathlib import Path

import matplotlib as mpl
import numpy as np

import amm_jax
from amm_jax.config import Config
from amm_jax.data import labels
from amm_jax.data.pixels import Format
from amm_jax.report import figures
from amm_jax.results import Results
from amm_jax.stages.load import read_data

LEAKAGE_ONLY = {"forge.methods": [], "defence.robust": False, "defence.lambda": 20.0}
SHOWN = {"combined": "Combined", "rmia_online": "RMIA online", "lira_online": "LiRA online"}
SHOWN |= {"rmia": "RMIA", "loss": "Loss"}
Point = tuple[int, int]  # shadows, and training steps


def write_sides(config: Config, run: Path) -> Path:
    """The run's members, and its non-members and population, as a file."""
    data = labels.resolve(read_data(config.data, Format()))
    with (run / "split.csv").open() as file:
        roles = np.array([row["role"] for row in csv.DictReader(file)])
    rows = np.flatnonzero(np.isin(roles, ["member", "non-member", "population"]))
    path = run.with_suffix(".npz")
    is_member = roles[rows] == "member"
    np.savez(path, images=data.images[rows], labels=data.labels[rows], is_member=is_member)
    return path


def audits(options: argparse.Namespace, seed: int) -> dict[Point, Results]:
    run = options.out / f"seed-{seed}"
    base = amm_jax.load_config(options.config, options.set)
    found = {}
    for count in options.shadows:
        names = [name for name in SHOWN if count >= 4 or name != "lira_online"]
        changes = {"seed": seed, "shadows.count": count, "attacks.names": names}
        config = amm_jax.load_config(base, LEAKAGE_ONLY | changes)
        amm_jax.run_audit(config, run)
        steps = config.train.epochs * -(-config.data.train_size // config.train.batch_size)
        found[count, count * steps] = amm_jax.load_run(run).results
    sides = {"data.source": write_sides(config, run), "data.population": config.data.population}
    sides |= {"seed": seed, "data.evaluate": config.data.evaluate}
    for steps in options.reference_steps:
        alone = run.with_name(f"{run.name}-alone")
        settings = LEAKAGE_ONLY | sides | {"references.steps": steps}
        amm_jax.run_audit(settings, alone, target=amm_jax.load_run(run).target)
        found[0, steps] = amm_jax.load_run(alone).results
    return found


def plot(power: dict[str, dict[Point, np.ndarray]], path: Path) -> None:
    with mpl.rc_context(figures.STYLE):
        figure, panels = figures.canvas(9, 3.6, 2)
        for column, (axes, label) in enumerate(zip(panels, ("AUC", "TPR at 1% FPR"), strict=True)):
            for name in (name for name in SHOWN if name != "loss"):
                points = sorted(power[name], key=lambda point: point[1])
                values = [power[name][point][column] for point in points]
                axes.plot([steps for _, steps in points], values, "o-", label=SHOWN[name])
            loss = np.mean([values[column] for values in power["loss"].values()])
            axes.axhline(loss, color="0.3", linestyle=":", label="Loss, with no training")
            axes.set(xscale="log", xlabel="Training steps for the attack", title=label)
            axes.xaxis.set_major_formatter("{x:,.0f}")
        panels[0].legend(loc="center left")
        path.write_bytes(figures.encode(figure, "png"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--shadows", type=int, nargs="+", default=[2, 4, 8, 16])
    parser.add_argument("--reference-steps", type=int, nargs="*", default=[1000])
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    samples = defaultdict(lambda: defaultdict(list))
    for seed in options.seeds:
        for point, results in audits(options, seed).items():
            for row in (results.row(name) for name in SHOWN if name in results.attacks):
                samples[row.score][point].append((row.auc, row.tpr_at_fpr["0.01"]))
    power = {
        name: {point: np.mean(values, 0) for point, values in samples[name].items()}
        for name in SHOWN
    }
    print("| shadows | steps | " + " | ".join(SHOWN.values()) + " |")
    print("| --- " * (2 + len(SHOWN)) + "|")
    for point in sorted(power["combined"]):
        found = (power[name].get(point) for name in SHOWN)
        cells = ["" if pair is None else "{:.3f}, {:.1%}".format(*pair) for pair in found]
        print(f"| {point[0]} | {point[1]:,} | " + " | ".join(cells) + " |")
    if options.plot:
        plot(power, options.plot)


if __name__ == "__main__":
    main()
