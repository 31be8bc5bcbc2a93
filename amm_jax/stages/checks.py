"""Checks that the audit's numbers mean what they seem to."""

from typing import NamedTuple

import numpy as np

from amm_jax import metrics, significance
from amm_jax.data.dataset import Dataset
from amm_jax.data.split import Split
from amm_jax.measurements import Measured
from amm_jax.results import ModelRow
from amm_jax.scores.attacks import QUERIES
from amm_jax.stages.queries import Sample
from amm_jax.stages.train import Ensemble
from amm_jax.stages.verdict import Doubts

_ACCURACY_GAP, _MARGIN_SHARE = 0.1, 0.5
_BLIND_RECORDS, _BLIND_LEVEL = 1000, 0.001
_THUMBNAIL = 6


class Checked(NamedTuple):
    models: list[ModelRow]
    doubts: Doubts
    warnings: list[str]
    notes: list[str]


def _model_table(models: Ensemble, sample: Sample, records: Measured) -> list[ModelRow]:
    """Each model's accuracy and median margin, on scored records that it did and did not see."""
    saw = np.vstack([sample.is_member, records.in_mask])
    correct, margins = (
        np.vstack([records.target[QUERIES][key][:, 0], records.shadows[QUERIES][key][..., 0]])
        for key in ("correct", "margins")
    )
    handles = (models.target, *models.shadows)
    return [
        ModelRow(
            name=model.name,
            train_accuracy=right[seen].mean() if seen.any() else None,
            test_accuracy=right[~seen].mean() if not seen.all() else None,
            train_margin=np.median(margin[seen]) if seen.any() else None,
        )
        for model, seen, right, margin in zip(handles, saw, correct, margins, strict=True)
    ]


def _untrained(models: list[ModelRow], labels: np.ndarray) -> list[str]:
    bar = 1 / len(np.unique(labels)) + 0.05
    return [m.name for m in models if m.train_accuracy is not None and m.train_accuracy < bar]


def _unlike(models: list[ModelRow]) -> list[str]:
    """How the shadows differ from the target."""
    differences = []
    for key, title in (
        ("train_accuracy", "training accuracy"),
        ("test_accuracy", "test accuracy"),
        ("train_margin", "median margin on members"),
    ):
        own, *others = (getattr(model, key) for model in models)
        if not (values := [value for value in others if value is not None]):
            continue
        typical = float(np.median(values))
        apart = abs(own - typical) > _ACCURACY_GAP
        if key == "train_margin":
            apart = abs(own - typical) > _MARGIN_SHARE * min(abs(own), abs(typical)) + 0.5
        if apart:
            differences.append(f"{title}: {typical:.2f} against {own:.2f}")
    return differences


def _look(image: np.ndarray) -> np.ndarray:
    """A thumbnail, and statistics that show another camera, scaling or compression."""
    x = image.astype(np.float32)
    rows, columns = (np.unique(np.arange(_THUMBNAIL) * size // _THUMBNAIL) for size in x.shape[:2])
    thumbnail = np.add.reduceat(np.add.reduceat(x, rows, 0), columns, 1)
    detail = [np.abs(np.diff(x, axis=axis)).mean((0, 1)) for axis in (0, 1)]
    return np.concatenate(
        [thumbnail.ravel(), x.mean((0, 1)), x.std((0, 1)), x.min((0, 1)), x.max((0, 1)), *detail]
    )


def _blind_attack(data: Dataset, split: Split) -> metrics.Summary | None:
    """An attack that never asks the model, if it beats chance on sides that the user chose."""
    if data.is_member is None:
        return None
    from sklearn.ensemble import RandomForestClassifier

    count = min(_BLIND_RECORDS, len(split.members), len(split.non_members))
    rows = np.column_stack([split.members[:count], split.non_members[:count]]).ravel()
    is_member = np.arange(2 * count) % 2 == 0
    looks = np.column_stack([[_look(data.images[r : r + 1][0]) for r in rows], data.labels[rows]])
    # It is tested on one half only: the two halves' results would not be independent.
    half = count // 2 * 2
    forest = RandomForestClassifier(50, min_samples_leaf=3, random_state=0)
    guesses = forest.fit(looks[:half], is_member[:half]).predict_proba(looks[half:])[:, 1]
    sides = guesses[::2], guesses[1::2]
    return metrics.summarise(*sides) if significance.rank_p_value(*sides) < _BLIND_LEVEL else None


def _on_both_sides(data: Dataset, split: Split) -> int:
    if data.is_member is None:
        return 0
    outside = split.repeats[~data.is_member[split.repeats]]
    return int(np.isin(data.fingerprints[outside], data.fingerprints[split.members]).sum())


def check(
    data: Dataset, split: Split, models: Ensemble, sample: Sample, records: Measured
) -> Checked:
    table = _model_table(models, sample, records)
    warnings, notes = [], [*data.notes, *split.notes]
    understated = None
    if both := _on_both_sides(data, split):
        warnings.append(
            f"{both} image(s) occur on both sides. The model has seen them, so they count as "
            "members only. split.csv marks the copies as repeats."
        )
    if others := len(split.repeats) - both:
        notes.append(f"{others} image(s) repeat another and count once. split.csv marks them.")
    if untrained := _untrained(table, records.labels):
        understated = "a model is no better than chance on its own training set"
        warnings.append(
            f"No better than chance on its own training set: {', '.join(untrained)}. Training "
            "failed, or the class order or the input normalisation is wrong."
        )
    # Where the audit trained the target too, the recipe is the same and any difference is chance.
    for difference in _unlike(table) if models.target.checkpoint is None else ():
        understated = understated or "the shadows are unlike the target"
        warnings.append(
            f"The shadows differ from the target in {difference}. Attacks that use shadows may "
            "understate the leakage. Match [train] to the target's recipe."
        )
    if blind := _blind_attack(data, split):
        warnings.append(
            f"Members and non-members can be told apart without the model (AUC {blind.auc:.2f} "
            "from pixels and labels alone), so the AUCs below measure more than leakage. Draw both "
            "sides at random from the same data."
        )
    return Checked(table, Doubts(blind, understated), warnings, notes)
