"""Numbers the classes. A wrong numbering would audit the wrong output, so doubt is refused."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int, Shaped

from amm_jax.data.dataset import MAX_CLASSES, Dataset
from amm_jax.data.names import composed, folded, places, valid
from amm_jax.errors import InputError

NUMBERS = "numbers"


def _has_two_readings(folders: list[str], outputs: int) -> bool:
    """Whether a model that numbered its folders in sorted order may disagree with their names."""
    numbers = [int(name) for name in folders]
    if len(folders) >= outputs:
        return len(folders) == outputs and numbers != list(range(outputs))
    if max(numbers) > outputs:
        return False
    padded = len(set(map(len, folders))) == 1 and any(name != str(int(name)) for name in folders)
    # The absent classes count too: `10` sorts before `2`, and without `0` they may start at 1.
    return 0 not in numbers or (outputs > 10 and not padded and max(numbers) > 1)


def _order(names: list[str], outputs: int | None) -> Sequence[str] | None:
    """The classes that sorted folder names stand for, or None if each is its own number."""
    if outputs is None:
        return names
    if all(name.isdecimal() for name in names):
        if _has_two_readings(names, outputs):
            raise InputError(
                f"The classes {', '.join(names[:4])}, ... may be numbered by their names or, as "
                "torchvision does, in the sorted order of all the model's classes. "
                f'Set data.classes to "{NUMBERS}", or list the names in the order of the model\'s '
                "outputs."
            )
        return None
    if len(names) != outputs:
        raise InputError(
            f"The data has {len(names)} classes and the model has {outputs} outputs. Set "
            "data.classes to the names of all its classes, in order."
        )
    return names


def _as_listed(
    labels: Int[np.ndarray, " n"], known: Sequence[str], listed: Sequence[str]
) -> Shaped[np.ndarray, " n"]:
    """Names in place of class numbers, where `listed` gives the same classes other places."""
    own = places(known, listed)
    if any(own.get(name, i) != i for i, name in enumerate(known)) and labels.max() < len(known):
        return np.array(known)[labels]
    keys = [folded(name) for name in listed]
    if keys == [str(i) for i in range(len(keys))]:
        return labels
    present = {str(label) for label in np.unique(labels)}
    numbers_are_names = all(key.isdecimal() for key in keys) or (not known and present <= set(keys))
    return labels.astype(str) if numbers_are_names else labels


def resolve(
    data: Dataset, classes: Sequence[str] | None = None, outputs: int | None = None
) -> Dataset:
    """`data` with numbers for labels. `outputs` is the class count of a model that exists."""
    labels, known = data.labels, data.classes
    listed = None if classes in (None, NUMBERS) else [composed(valid(c)) for c in classes or ()]
    if listed and (len(set(listed)) < len(listed) or outputs not in (None, len(listed))):
        raise InputError(
            f"data.classes lists {len(listed)} names, {len(set(listed))} of them distinct. Name "
            f"each of the model's {outputs or ''} outputs once."
        )
    if labels.dtype.kind != "U" and listed:
        labels = _as_listed(labels, known, listed)
    if labels.dtype.kind == "U":
        names, inverse = np.unique(labels, return_inverse=True)
        order = listed or (None if classes == NUMBERS else _order(names.tolist(), outputs))
        numbers = (
            places(names.tolist(), order)
            if order
            else {name: int(name) for name in names if name.isdecimal()}
        )
        for name in names:
            if name not in numbers:
                choices = ", ".join(order[:20]) if order else "0, 1, 2, ..."
                raise InputError(
                    f"The class {str(name)!r} of {data.ids[labels == name][0]} is not one of the "
                    f"model's: {choices}."
                )
        labels = np.array([numbers[name] for name in names])[inverse]
        known = tuple(order or ())
    known = tuple(listed or known)
    count = outputs or len(known) or int(labels.max()) + 1
    if labels.max() >= min(count, MAX_CLASSES):
        raise InputError(
            f"The label {labels.max()} of {data.ids[labels.argmax()]} is beyond the model's "
            f"classes, 0 to {min(count, MAX_CLASSES) - 1}."
        )
    if count < 2:
        raise InputError(
            "There is only one class. A classifier has at least two: put each in a folder of its "
            "own."
        )
    return dataclasses.replace(
        data,
        labels=labels.astype(np.int32),
        classes=known if len(known) == count else tuple(map(str, range(count))),
    )
