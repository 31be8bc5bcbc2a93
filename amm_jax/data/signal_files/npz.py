"""The arrays of a signals file, by name."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from amm_jax.data.arrays import as_text, open_npz
from amm_jax.data.signal_files.stored import Stored
from amm_jax.errors import InputError
from amm_jax.signals import Signals

_NAMES = (
    *Signals._fields,
    "is_member",
    "labels",
    "population_labels",
    "ids",
    "kind",
    "references",
    "reference_in_mask",
)
_MEMBER_KEYS = ("member", "members", "membership", "is_members", "in_train", "is_train")


def _name(key: str) -> str:
    return "is_member" if key.lower() in _MEMBER_KEYS else key.lower()


def _keys_by_name(keys: Iterable[str], path: Path) -> dict[str, str]:
    found: dict[str, str] = {}
    for key in keys:
        name = _name(key)
        if name in found:
            raise InputError(f"{path}: {found[name]} and {key} both stand for {name}. Keep one.")
        if name in _NAMES:
            found[name] = key
    return found


def _check_complete(keys: dict[str, str], held: list[str], path: Path) -> None:
    needed = {"target"}
    for group in (("shadows", "in_mask"), ("references", "reference_in_mask")):
        if any(name in keys for name in group):
            needed.update(group)
    if "population_shadows" in keys:
        needed.add("population_target")
    if missing := sorted(needed - set(keys)):
        raise InputError(f"{path} lacks {', '.join(missing)}. It holds {', '.join(held)}.")


def read_npz(path: Path) -> Stored:
    with open_npz(path) as archive:
        held = list(archive)
        keys = _keys_by_name(held, path)
        _check_complete(keys, held, path)
        arrays = {name: np.asarray(archive[key]) for name, key in keys.items()}
        kind = ", ".join(as_text(arrays.pop("kind"))) if "kind" in arrays else None
    notes = [f"{key} is read as {name}." for name, key in keys.items() if key != name]
    if unknown := sorted(set(held) - set(keys.values())):
        notes.append(f"Not read from {path.name}: {', '.join(unknown)}.")
    return Stored(arrays, kind, tuple(notes))
