"""Finds who is a member among named columns. A wrong guess would turn the audit over."""

import re
from collections.abc import Callable, Mapping

import numpy as np
from jaxtyping import Bool, Shaped

from amm_jax.data import names
from amm_jax.errors import InputError

_TRAINING = r"train(ing)?(set|data|split)?"
_INSIDE = re.compile(
    rf"(is|was)?(members?(hip)?|(in)?{_TRAINING}|trained(on)?|seen|used(in|for){_TRAINING})"
    r"(flag|mask|label|status)?|in|isin|inmask"
)
_OUTSIDE = re.compile(
    rf"(is|was)?(no[nt]members?|notin{_TRAINING}|(in)?test(set)?|unseen|h[eo]ldout)(flag|mask)?"
)
_SPLIT = re.compile(
    r"(data|dataset|traintest)?(split|set|subset|partition|usage|phase|side)(name)?"
)
_HINTS = re.compile(r"(non)?member.*|train.*|(un)?seen|h[eo]ldout|val|valid|keep|mask|used|out")
_TRUTH = dict.fromkeys(("1", "true", "t", "yes", "y"), True) | dict.fromkeys(
    ("0", "false", "f", "no", "n"), False
)
_SIDES = dict.fromkeys(("member", "members", "in", "train", "training", "seen"), True) | (
    dict.fromkeys(
        ("nonmember", "nonmembers", "out", "test", "testing", "unseen", "holdout", "heldout"), False
    )
)
_VALIDATION = {"val", "valid", "validation", "dev", "eval"}

Column = Shaped[np.ndarray, " n"]
Flags = Bool[np.ndarray, " n"]


def concerns(name: str) -> bool:
    """Whether a column of this name may say who is a member."""
    plain = any(form.fullmatch(names.squeezed(name)) for form in (_INSIDE, _OUTSIDE, _SPLIT))
    return plain or any(map(_HINTS.fullmatch, names.words(name)))


def _values(column: Column) -> list[str]:
    """Lower-case words. A spreadsheet's 1.0 or 1,00E+00 is 1."""
    cells, inverse = np.unique(column, return_inverse=True)
    texts = [cell.decode(errors="replace") if isinstance(cell, bytes) else cell for cell in cells]
    values = [re.sub(r"^([01])[.,]0+(e\+0+)?$", r"\1", str(text).strip().lower()) for text in texts]
    values = [re.sub(r"(?<=[a-z])[-_ ](?=[a-z])", "", value) for value in values]
    return [values[i] for i in inverse]


def _flags(
    name: str, column: Column, meanings: Mapping[str, bool], place: Callable[[int], str]
) -> Flags:
    flags = [meanings.get(value) for value in _values(column)]
    if None in flags:
        row = flags.index(None)
        raise InputError(
            f"{place(row)}: the membership {str(column[row])!r} in {name} is neither true nor "
            "false. Write 1 or 0."
        )
    return np.array(flags, bool)


def _from_split(name: str, column: Column, source: object) -> Flags | None:
    """`train` against one kind of held-out record. None if the column says nothing of training."""
    values = _values(column)
    distinct = set(values)
    meanings = dict(_SIDES)
    if len(distinct) == 2:  # beside a test set, a validation set may or may not be trained on
        meanings |= dict.fromkeys(_VALIDATION, False)
    about_training = "split" in name.lower() or any(
        value in _SIDES or names.mentions_part(value) for value in distinct
    )
    if len(distinct) < 2 or not about_training:
        return None
    if {meanings.get(value) for value in distinct} != {True, False}:
        raise _unclear(f"{name} ({', '.join(map(repr, sorted(distinct)[:6]))})", source)
    return np.array([meanings[value] for value in values])


def _unclear(name: str, source: object) -> InputError:
    return InputError(
        f"{source}: {name} may say who is a member, and could be meant in more than one way. Add "
        "is_member, with 1 for each record that the model was trained on and 0 for the others. "
        "If it says nothing of that, remove it."
    )


def _agreed(found: Mapping[str, Flags], place: Callable[[int], str]) -> Flags:
    (first, flags), *others = found.items()
    for name, other in others:
        if (other != flags).any():
            raise InputError(
                f"{place(int((other != flags).argmax()))}: {first} and {name} disagree on who is "
                "a member. Keep one."
            )
    return flags


def find(
    columns: Mapping[str, np.ndarray], count: int, source: object, place: Callable[[int], str]
) -> tuple[Flags | None, list[str]]:
    """The membership of `count` records, and the columns that gave it. `place` names a record."""
    found: dict[str, Flags] = {}
    whole = {name: column.reshape(-1) for name, column in columns.items() if column.size == count}
    for name, column in columns.items():
        if _INSIDE.fullmatch(names.squeezed(name)):
            if name not in whole:
                raise InputError(
                    f"{source}: {name} has {column.size} entries for {count} images. Give 1 or 0 "
                    "for each."
                )
            found[name] = _flags(name, whole[name], _TRUTH | _SIDES, place)
    for name, column in whole.items():
        if _OUTSIDE.fullmatch(names.squeezed(name)) and set(_values(column)) <= set(_TRUTH):
            found[name] = ~_flags(name, column, _TRUTH, place)
    if not found:
        for name, column in whole.items():
            if _SPLIT.fullmatch(names.squeezed(name)):
                flags = _from_split(name, column, source)
                if flags is not None:
                    found[name] = flags
    if found:
        return _agreed(found, place), list(found)
    for name in filter(concerns, columns):
        values = set(_values(whole[name])) - {""} if name in whole else set()
        two_sided = len(values) > 1 and values <= {*_TRUTH, *_SIDES, *_VALIDATION}
        lists_rows = name not in whole and {"idx", "index", "indices"} & set(names.words(name))
        if lists_rows or (two_sided and not _SPLIT.fullmatch(names.squeezed(name))):
            raise _unclear(name, source)
    return None, []
