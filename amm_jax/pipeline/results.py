"""Scores to the rows of results.json."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import log_expit

from amm_jax import metrics
from amm_jax.report.findings import Trial

Row = dict[str, Any]
# The paper's detection AUC counts margins above this percentile of the non-members'.
_CONFIDENT = 90
_MIN_GROUP = 10


def _rows(trial: Trial, detectors: Sequence[str], confident: float) -> list[Row]:
    rows = []
    for name, positives in trial.members.items():
        row = {"score": name, "against": trial.against, "epsilon": trial.epsilon}
        row |= metrics.summarise(positives, trial.negatives[name])
        if name in detectors and trial.member_margins is not None and trial.margins is not None:
            sides = (
                positives[trial.member_margins > confident],
                trial.negatives[name][trial.margins > confident],
            )
            row["auc_confident"] = (
                metrics.auc(*sides) if min(map(len, sides)) >= _MIN_GROUP else None
            )
        rows.append(row)
    return rows


def mixed(honest: Trial, forged: Trial) -> Trial:
    """Half and half. The first non-members are the forged ones, so the last are the honest half."""
    negatives = {
        name: np.concatenate([values, honest.negatives[name][-len(values) :]])
        for name, values in forged.negatives.items()
    }
    return Trial(f"mix:{forged.against}", forged.epsilon, forged.members, negatives)


def tabulate(trials: Sequence[Trial], detectors: Sequence[str]) -> dict[str, list[Row]]:
    """`metrics`, `variants` and `worst_case`. A forger's row is that of its best variant."""
    confident = (
        0.0 if trials[0].margins is None else float(np.percentile(trials[0].margins, _CONFIDENT))
    )
    chosen: dict[tuple[str, float, str], Row] = {}
    variants = []
    for row in (row for trial in trials for row in _rows(trial, detectors, confident)):
        forger, at, variant = row["against"].partition("@")
        if at:
            variants.append(row)
            row = row | {"against": forger, "variant": variant}
        key = (forger, row["epsilon"], row["score"])
        if key not in chosen or row["auc"] < chosen[key]["auc"]:
            chosen[key] = row
    rows = list(chosen.values())

    worst = []
    for epsilon in sorted({row["epsilon"] for row in rows} - {0}) or [0.0]:
        for name in (name for name in trials[0].members if name not in detectors):
            rivals = [
                r
                for r in rows
                if r["score"] == name
                and r["epsilon"] in (0, epsilon)
                and not r["against"].startswith("mix:")
            ]
            lowest = min(rivals, key=lambda row: row["auc"])
            worst.append(
                {key: lowest[key] for key in ("score", "against", "auc", "auc_ci")}
                | {"epsilon": epsilon}
            )
    return {"metrics": rows, "variants": variants, "worst_case": worst}


def best_attack(rows: Sequence[Row], attacks: Sequence[str]) -> str:
    return max(
        (row for row in rows if row["against"] == "clean" and row["score"] in attacks),
        key=lambda row: row["auc"],
    )["score"]


def by_class(scores: np.ndarray, is_member: np.ndarray, labels: np.ndarray) -> list[Row]:
    rows = []
    for label in np.unique(labels):
        sides = scores[(labels == label) & is_member], scores[(labels == label) & ~is_member]
        if min(map(len, sides)) >= 2:
            rows.append(
                {
                    "class": str(label),
                    "auc": metrics.auc(*sides),
                    "auc_ci": list(metrics.auc_interval(*sides)),
                }
            )
    return rows


def matched_confidence(trial: Trial, bins: int = 6) -> list[Row]:
    """Gradient norms of members and forgeries whose margins fall in the same range.

    The norm has a factor of sigmoid(-margin), and within a range the forgeries' margins are still
    the higher ones. So each norm gets the factor of the range's median margin in place of its own.
    """
    assert trial.member_margins is not None and trial.margins is not None
    margins = np.concatenate([trial.member_margins, trial.margins])
    slopes = np.concatenate([trial.members["mfd"], trial.negatives["mfd"]]) - log_expit(-margins)
    is_member = np.arange(len(margins)) < len(trial.member_margins)
    edges = np.quantile(margins, np.linspace(0, 1, bins + 1))
    places, rows = np.digitize(margins, edges[1:-1]), []
    for i in range(bins):
        members, forged = (slopes[(places == i) & side] for side in (is_member, ~is_member))
        if min(len(members), len(forged)) >= _MIN_GROUP:
            factor = log_expit(-np.median(margins[places == i]))
            rows.append(
                {
                    "margins": edges[i : i + 2].tolist(),
                    "member_log_norm": float(np.median(members) + factor),
                    "forged_log_norm": float(np.median(forged) + factor),
                    "auc": metrics.auc(members, forged),
                }
            )
    return rows
