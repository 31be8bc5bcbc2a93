"""Checks that the audit's numbers mean what they seem to. Each gives warnings for the report."""

from typing import Any

import numpy as np

from amm_jax import metrics
from amm_jax.data.dataset import Dataset
from amm_jax.data.split import Split
from amm_jax.pipeline.observing import Observation

_ACCURACY_GAP, _MARGIN_RATIO = 0.1, 1.5
_BLIND_RECORDS, _BLIND_AUC = 1000, 0.55
_THUMBNAIL = 6


def model_table(
    names: list[str], members: Observation, non_members: Observation
) -> list[dict[str, Any]]:
    """Each model's accuracy and median margin, on scored records that it did and did not see."""
    is_member = np.arange(len(members.target) + len(non_members.target)) < len(members.target)
    saw = np.vstack([is_member, np.concatenate([members.in_mask, non_members.in_mask], 1)])
    correct = np.concatenate([members.correct, non_members.correct], 1)
    margins = np.concatenate(
        [np.concatenate([s.target[None], s.shadows])[..., 0] for s in (members, non_members)], 1
    )
    return [
        {
            "name": name,
            "train_accuracy": float(right[seen].mean()) if seen.any() else None,
            "test_accuracy": float(right[~seen].mean()) if not seen.all() else None,
            "train_margin": float(np.median(margin[seen])) if seen.any() else None,
        }
        for name, seen, right, margin in zip(names, saw, correct, margins, strict=True)
    ]


def model_warnings(models: list[dict[str, Any]], classes: int) -> list[str]:
    warnings, (target, *shadows) = [], models
    lost = [
        m["name"]
        for m in models
        if m["train_accuracy"] is not None and m["train_accuracy"] < 1 / classes + 0.05
    ]
    if lost:
        warnings.append(
            f"No better than chance on its own training set: {', '.join(lost)}. Training failed, "
            "or the class order or the "
            "input normalisation is wrong. The figures below say nothing about leakage."
        )
    for key, title in (
        ("train_accuracy", "training accuracy"),
        ("test_accuracy", "test accuracy"),
        ("train_margin", "median margin on members"),
    ):
        values = [shadow[key] for shadow in shadows if shadow[key] is not None]
        if not values:
            continue
        own, typical = target[key], float(np.median(values))
        apart = (
            max(own, typical) > _MARGIN_RATIO * min(own, typical) + 0.5
            if key == "train_margin"
            else abs(own - typical) > _ACCURACY_GAP
        )
        if apart:
            warnings.append(
                f"The shadows differ from the target in {title}: {typical:.2f} against {own:.2f}. "
                "Attacks that use shadows "
                "may misjudge the leakage. Match [train] to the target's recipe."
            )
    return warnings


def _look(image: np.ndarray) -> np.ndarray:
    """A thumbnail, and statistics that show another camera, scaling or compression."""
    x = image.astype(np.float32)
    rows, columns = (np.unique(np.arange(_THUMBNAIL) * size // _THUMBNAIL) for size in x.shape[:2])
    thumbnail = np.add.reduceat(np.add.reduceat(x, rows, 0), columns, 1)
    detail = [np.abs(np.diff(x, axis=axis)).mean((0, 1)) for axis in (0, 1)]
    return np.concatenate(
        [thumbnail.ravel(), x.mean((0, 1)), x.std((0, 1)), x.min((0, 1)), x.max((0, 1)), *detail]
    )


def blind_warnings(data: Dataset, split: Split) -> list[str]:
    """An attack that never asks the model, for sides that the user chose."""
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.model_selection import cross_val_predict

    count = min(_BLIND_RECORDS, len(split.members), len(split.non_members))
    rows, is_member = (
        np.r_[split.members[:count], split.non_members[:count]],
        np.arange(2 * count) < count,
    )
    looks = np.column_stack(
        [[_look(data.images[row : row + 1][0]) for row in rows], data.labels[rows]]
    )
    forest = RandomForestClassifier(50, min_samples_leaf=3, random_state=0)
    guesses = cross_val_predict(forest, looks, is_member, cv=2, method="predict_proba")[:, 1]
    sides = guesses[is_member], guesses[~is_member]
    if metrics.auc_interval(*sides)[0] < _BLIND_AUC:
        return []
    return [
        "Members and non-members can be told apart without the model (AUC "
        f"{metrics.auc(*sides):.2f} from pixels and labels "
        "alone), so the AUCs below do not measure leakage. Draw both sides at random from the "
        "same data."
    ]


def repeats(data: Dataset, split: Split) -> tuple[list[str], list[str]]:
    """Warnings of images on both sides, and a note on other repeats."""
    both = split.repeats[:0]
    if data.is_member is not None:
        outside = split.repeats[~data.is_member[split.repeats]]
        both = outside[np.isin(data.fingerprints[outside], data.fingerprints[split.members])]
    warning = (
        f"{len(both)} image(s) occur on both sides, such as "
        f"{data.ids[both[0]] if len(both) else ''}. The model has seen them, "
        "so they count as members only. split.csv marks the copies as repeats."
    )
    others = len(split.repeats) - len(both)
    note = f"{others} image(s) repeat another and count once. split.csv marks them as repeats."
    return [warning] * bool(len(both)), [note] * bool(others)
