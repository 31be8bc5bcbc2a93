"""What the folders of other tools share: models that are peers, one of which is the target."""

from pathlib import Path

import numpy as np
from jaxtyping import Bool, Shaped

from amm_jax.data.signal_files.giveaways import same_split
from amm_jax.data.signal_files.stored import Stored
from amm_jax.errors import InputError


def read_npy(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"Cannot read {path} as a plain array: {error}") from error


def single_out(
    target: str,
    names: list[str],
    values: Shaped[np.ndarray, "models n *views"],
    trained_on: Bool[np.ndarray, "models n"],
    root: Path,
    population: Shaped[np.ndarray, "models p"] | None = None,
) -> Stored:
    """The other models are the shadows, but for those with the target's split of the records."""
    chosen = names.index(target)
    is_member = trained_on[chosen]
    others = [k for k, row in enumerate(trained_on) if not same_split(row, is_member)]
    arrays = {
        "target": values[chosen],
        "shadows": values[others],
        "in_mask": trained_on[others],
        "is_member": is_member,
    }
    notes = [
        f"Model {target} is the target, and {len(others)} of the {len(names) - 1} other models "
        "are its shadows."
    ]
    usable = ~trained_on[others].all(0)
    if others and not usable.any():
        raise InputError(f"{root}: every shadow trained on every record. Add shadows that did not.")
    if others and not usable.all():
        notes.append(f"{(~usable).sum()} record(s) have no OUT shadow and are left out.")
        arrays = {
            "target": arrays["target"][usable],
            "shadows": arrays["shadows"][:, usable],
            "in_mask": arrays["in_mask"][:, usable],
            "is_member": is_member[usable],
            "ids": np.flatnonzero(usable),
        }
    if population is not None:
        arrays["population_target"] = population[chosen]
        arrays["population_shadows"] = population[others]
    return Stored(arrays, notes=tuple(notes))
