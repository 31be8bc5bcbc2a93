"""Numbers the classes. A wrong numbering would audit the wrong output, so doubt is refused."""

import dataclasses
import unicodedata
from collections.abc import Sequence

import numpy as np

from amm_jax.data.dataset import MAX_CLASSES, Dataset
from amm_jax.errors import InputError

NUMBERS = "numbers"


def _order(names: list[str], outputs: int | None) -> Sequence[str] | None:
    """The classes that sorted folder names stand for, or None if each is its own number."""
    if outputs is None:
        return names
    if all(name.isdecimal() for name in names):
        if len(names) == outputs and [int(name) for name in names] != list(range(outputs)):
            raise InputError(
                f"The classes {', '.join(names[:4])}, ... may be numbered by their names or, as "
                "torchvision does, in this order. "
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


def resolve(
    data: Dataset, classes: Sequence[str] | None = None, outputs: int | None = None
) -> Dataset:
    """`data` with numbers for labels. `outputs` is the class count of a model that exists."""
    labels, known = data.labels, data.classes
    listed = (
        None
        if classes in (None, NUMBERS)
        else [unicodedata.normalize("NFC", c) for c in classes or ()]
    )
    if listed and (len(set(listed)) < len(listed) or outputs not in (None, len(listed))):
        raise InputError(
            f"data.classes lists {len(listed)} names, {len(set(listed))} of them distinct. Name "
            f"each of the model's {outputs or ''} outputs once."
        )
    if (
        labels.dtype.kind != "U"
        and listed
        and all(c.isdecimal() for c in listed)
        and [int(c) for c in listed] != list(range(len(listed)))
    ):
        labels, listed = labels.astype(str), [str(int(c)) for c in listed]  # the numbers are names
    if labels.dtype.kind == "U":
        names, inverse = np.unique(labels, return_inverse=True)
        order = listed or (None if classes == NUMBERS else _order(names.tolist(), outputs))
        numbers = (
            {name: i for i, name in enumerate(order)}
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
        labels, known = np.array([numbers[name] for name in names])[inverse], tuple(order or ())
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
