"""Margins from any framework: a signals file, or an experiment folder of the LiRA release."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from amm_jax.data.arrays import as_flags, as_labels, as_text, open_npz
from amm_jax.data.dataset import check_count
from amm_jax.errors import InputError
from amm_jax.signals import Signals

_OPTIONAL = ("is_member", "population_target", "population_shadows", "labels", "ids")


class SignalFile(NamedTuple):
    signals: Signals
    ids: np.ndarray
    is_member: np.ndarray | None
    labels: np.ndarray | None
    notes: tuple[str, ...] = ()


def _margins(array: np.ndarray, name: str, source: Path) -> np.ndarray:
    if array.dtype.kind not in "fiu":
        raise InputError(f"{source}: {name} holds {array.dtype}, not numbers.")
    bad = ~(np.abs(array) < 1e15)
    if bad.any():
        raise InputError(
            f"{source}: {name}{np.argwhere(bad)[0].tolist()} is {array[bad][0]}. Compute margins "
            "from the logits, not from probabilities."
        )
    return array.astype(np.float32)


def _check_shape(array: np.ndarray, name: str, shape: tuple[int, ...], source: Path) -> None:
    if array.shape != shape:
        transposed = len(shape) > 1 and array.shape[:2] == shape[1::-1]
        hint = " It looks transposed: shadows go first, then records." if transposed else ""
        raise InputError(f"{source}: {name} has shape {array.shape} and should have {shape}.{hint}")


def _validated(arrays: dict[str, np.ndarray], source: Path) -> SignalFile:
    missing = [name for name in Signals._fields[:3] if name not in arrays]
    unknown = sorted(set(arrays) - {*Signals._fields, *_OPTIONAL})
    if missing:
        raise InputError(f"{source} lacks {', '.join(missing)}. It holds {', '.join(arrays)}.")
    if ("population_target" in arrays) != ("population_shadows" in arrays):
        raise InputError(
            f"{source} needs population_target and population_shadows together, or neither."
        )
    values = {
        name: _margins(arrays[name], name, source)
        for name in Signals._fields
        if name in arrays and name != "in_mask"
    }
    shadows = values["shadows"]
    if shadows.ndim == 2:  # a column is a vector
        values |= {
            name: v[:, 0]
            for name, v in values.items()
            if name.endswith("target") and v.shape[1:] == (1,)
        }
    target = values["target"]
    if target.ndim not in (1, 2) or shadows.ndim != target.ndim + 1 or not len(shadows):
        raise InputError(
            f"{source}: target has shape {target.shape} and shadows {shadows.shape}. They should "
            "be [N] and [M, N]."
        )
    check_count(len(target), source)
    (count, *views), models = target.shape, len(shadows)
    in_mask = as_flags(arrays["in_mask"], f"in_mask in {source}")
    population = values.get("population_target", np.zeros((0, *views), np.float32))
    population_shadows = values.get("population_shadows", np.zeros((models, 0, *views), np.float32))
    _check_shape(
        shadows,
        "shadows",
        (shadows.shape[1] if len(shadows) == count != shadows.shape[1] else models, count, *views),
        source,
    )
    _check_shape(in_mask, "in_mask", (models, count), source)
    _check_shape(population, "population_target", (*population.shape[:1], *views), source)
    _check_shape(population_shadows, "population_shadows", (models, *population.shape), source)
    if (
        target.size >= 100
        and min(target.min(), shadows.min()) >= 0
        and max(target.max(), shadows.max()) <= 1
    ):
        raise InputError(
            f"{source}: all values lie in [0, 1], so they look like probabilities. Give margins: "
            "log p - log(1 - p), computed from the logits."
        )

    ids = as_text(arrays["ids"]) if "ids" in arrays else np.arange(count).astype(str)
    is_member = (
        as_flags(arrays["is_member"], f"is_member in {source}").reshape(-1)
        if "is_member" in arrays
        else None
    )
    labels = as_labels(arrays["labels"], source) if "labels" in arrays else None
    for name, column in (("ids", ids), ("is_member", is_member), ("labels", labels)):
        if column is not None:
            _check_shape(column, name, (count,), source)
    if in_mask.all(0).any():
        raise InputError(
            f"{source}: the record {ids[in_mask.all(0).argmax()]} has no OUT shadow "
            f"({in_mask.all(0).sum()} such in all). Add shadows, or leave those records out."
        )
    if is_member is not None and is_member.all() == is_member.any():
        raise InputError(
            f"{source}: is_member is the same for every record, so there is nothing to compare. "
            "Leave it out to get the scores alone."
        )
    for k in range(models):
        if np.array_equal(shadows[k], target) or (
            is_member is not None and count >= 32 and np.ptp(1 * (in_mask[k] == is_member)) == 0
        ):
            raise InputError(
                f"{source}: shadow {k} is the target, or trained on its members or their "
                "complement, which gives the answers away. Leave it out."
            )
    notes = (f"Not read from {source.name}: {', '.join(unknown)}.",) if unknown else ()
    return SignalFile(
        Signals(target, shadows, in_mask, population, population_shadows),
        ids,
        is_member,
        labels,
        notes,
    )


def _npy(path: Path) -> np.ndarray:
    try:
        return np.load(path, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def _read_lira(root: Path, target_name: str | None) -> SignalFile:
    """`EXPERIMENT/keep.npy` and the last epoch in `EXPERIMENT/scores/`, for each model."""
    folders = sorted(path.parent for path in root.glob("[!.]*/keep.npy"))
    names = [folder.name for folder in folders]
    if len(folders) < 2 or target_name not in (None, *names):
        raise InputError(
            f"{root} needs a folder with keep.npy and scores/ for the target and for each shadow. "
            f"It has: {', '.join(names) or 'none'}."
        )
    keeps, margins = [], []
    for folder in folders:
        epochs = sorted(
            (folder / "scores").glob("[!.]*.npy"), key=lambda path: (len(path.name), path.name)
        )
        if not epochs:
            raise InputError(
                f"{folder} has no scores/*.npy. Run the LiRA release's score.py first."
            )
        keeps.append(as_flags(_npy(folder / "keep.npy"), folder / "keep.npy"))
        margins.append(_margins(_npy(epochs[-1]), "scores", epochs[-1]))
        _check_shape(keeps[-1], "keep.npy", margins[0].shape[:1], folder)
        _check_shape(margins[-1], epochs[-1].name, margins[0].shape, folder)
    t = names.index(target_name or names[0])
    others = [k for k in range(len(names)) if np.ptp(1 * (keeps[k] == keeps[t]))]
    if not others:
        raise InputError(
            f"{root}: every model trained on the records of {names[t]} or on their complement. "
            "Add shadows."
        )
    stacked = np.stack(margins).reshape(len(names), len(keeps[0]), -1)
    arrays = {
        "target": stacked[t],
        "shadows": stacked[others],
        "in_mask": np.stack(keeps)[others],
        "is_member": keeps[t],
    }
    note = (
        f"{names[t]} is the target, and {len(others)} of the {len(names) - 1} other models are "
        "its shadows."
    )
    return _validated(arrays, root)._replace(notes=(note,))


def read_signals(path: Path, target: str | None = None) -> SignalFile:
    if path.is_dir():
        return _read_lira(path, target)
    with open_npz(path) as arrays:
        return _validated(dict(arrays), path)
