"""Members and non-members, with one meaning for each label on both sides."""

import dataclasses

import numpy as np

from amm_jax.data import names
from amm_jax.data.dataset import Dataset, Rows
from amm_jax.errors import InputError


def spelled_alike(data: Dataset, source: object) -> Dataset:
    """`data` with the members' spelling of each class, where the non-members have another."""
    if data.is_member is None or data.labels.dtype.kind != "U":
        return data
    found, inverse = np.unique(data.labels, return_inverse=True)
    labels = np.array([names.composed(name) for name in found.tolist()])[inverse]
    sides = [labels[data.is_member].tolist(), labels[~data.is_member].tolist()]
    spelling = names.unified(sides, source)
    inside, outside = (sorted({spelling[name] for name in side}) for side in sides)
    if min(len(inside), len(outside)) > 1 and set(inside).isdisjoint(outside):
        raise InputError(
            f"{source}: the members ({', '.join(inside[:4])}) and the non-members "
            f"({', '.join(outside[:4])}) have no class in common. Name the classes alike on both "
            "sides."
        )
    return dataclasses.replace(data, labels=np.array([spelling[name] for name in labels.tolist()]))


def _named(side: Dataset) -> np.ndarray:
    if side.classes and side.labels.max() < len(side.classes):
        return np.array(side.classes)[side.labels]
    return side.labels.astype(str)


def _labels(inside: Dataset, outside: Dataset) -> tuple[np.ndarray, tuple[str, ...]]:
    """The labels of both, and the classes in order if a side lists them: the members' first."""
    by_name = inside.labels.dtype.kind == "U" and not np.char.isdecimal(inside.labels).all()
    classes = () if by_name else inside.classes or outside.classes
    has_names = "U" in (inside.labels.dtype.kind, outside.labels.dtype.kind)
    if not has_names and outside.classes in (classes, ()):
        return np.concatenate([inside.labels, outside.labels]), classes
    labels = np.concatenate([_named(inside), _named(outside)])
    if not classes:
        return labels, ()
    found, inverse = np.unique(labels, return_inverse=True)
    places = names.places(found.tolist(), classes)
    for name in found.tolist():
        if name not in places and not (name.isdecimal() and int(name) < len(classes)):
            raise InputError(
                f"One side has the class {name!r}, which is not among those of the other: "
                f"{', '.join(classes[:20])}. Name the classes alike on both sides."
            )
    numbers = [places[name] if name in places else int(name) for name in found.tolist()]
    return np.array(numbers)[inverse], classes


def join(inside: Dataset, outside: Dataset) -> Dataset:
    """Two sources as one. Where their ids would clash, each gets its side in front."""
    for side, is_member in ((inside, True), (outside, False)):
        if side.is_member is not None and (side.is_member != is_member).any():
            raise InputError(
                "A source that says itself who is a member goes in data.source, without "
                "data.members and data.non_members."
            )
    ids = [inside.ids, outside.ids]
    if set(inside.ids) & set(outside.ids):
        ids = [np.char.add("members/", inside.ids), np.char.add("non_members/", outside.ids)]
    labels, classes = _labels(inside, outside)
    data = Dataset(
        Rows([*inside.images.parts, *outside.images.parts]),
        labels,
        np.concatenate(ids),
        np.arange(len(inside) + len(outside)) < len(inside),
        classes,
        notes=(*inside.notes, *outside.notes),
        turned=inside.turned + outside.turned,
    )
    return spelled_alike(data, "data.members and data.non_members")
