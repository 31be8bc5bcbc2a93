"""The log folder of Privacy Meter."""

from pathlib import Path

import numpy as np
from jaxtyping import Shaped

from amm_jax.data.arrays import as_flags
from amm_jax.data.signal_files.folders import read_npy, single_out
from amm_jax.data.signal_files.stored import Stored
from amm_jax.errors import InputError

# What loss_signals.npy holds is not taken from its name: the values or the user must say.
_KIND_OF_FILE = {"rmia_signals": "probabilities", "loss_signals": None}
_MEMBERSHIPS = "models/memberships.npy"


def is_privacy_meter(root: Path) -> bool:
    return (root / _MEMBERSHIPS).exists() or any(root.glob("signals/*_signals.npy"))


def _by_model(path: Path) -> Shaped[np.ndarray, "models n"]:
    values = read_npy(path)
    if values.ndim != 2 or not values.size:
        raise InputError(f"{path} has shape {values.shape} and should have [records, models].")
    return values.T


def read_privacy_meter(root: Path, target: str | None) -> Stored:
    stems = [stem for stem in _KIND_OF_FILE if (root / f"signals/{stem}.npy").exists()]
    if not stems or not (root / _MEMBERSHIPS).exists():
        raise InputError(
            f"{root} needs signals/rmia_signals.npy and {_MEMBERSHIPS}. Run Privacy Meter's "
            "audit to its end first."
        )
    stem = stems[0]
    values = _by_model(root / f"signals/{stem}.npy")
    memberships = as_flags(read_npy(root / _MEMBERSHIPS), root / _MEMBERSHIPS)
    trained_on = np.atleast_2d(memberships)[: len(values)]  # a run may load only the first models
    if trained_on.shape != values.shape:
        raise InputError(
            f"{root}: the signals are of {len(values)} models and {values.shape[1]} records, and "
            f"{_MEMBERSHIPS} has shape {memberships.shape}. Privacy Meter does not save which "
            "records it sampled: run it again without audit.data_size."
        )
    names = [str(number) for number in range(len(values))]
    if target not in (None, *names):
        raise InputError(f"{root} has no model {target}. Give a number from 0 to {names[-1]}.")
    population_file = root / f"signals/{stem}_pop.npy"
    population = _by_model(population_file) if population_file.exists() else None
    if population is not None and len(population) != len(values):
        raise InputError(
            f"{population_file} is of {len(population)} models, and the signals of {len(values)}. "
            "Delete the file of the older run, and run Privacy Meter again."
        )
    stored = single_out(target or names[0], names, values, trained_on, root, population)
    return stored._replace(kind=_KIND_OF_FILE[stem])
