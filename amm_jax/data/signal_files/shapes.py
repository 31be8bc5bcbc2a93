"""Checks the arrays' types and shapes, and fills in those that may be absent."""

from pathlib import Path

import numpy as np

from amm_jax.data.arrays import as_flags, as_labels, as_text
from amm_jax.data.dataset import check_count
from amm_jax.data.signal_files.stored import Arrays
from amm_jax.errors import InputError

VALUES = ("target", "shadows", "population_target", "population_shadows")


def check_shape(array: np.ndarray, name: str, shape: tuple[int, ...], source: Path) -> None:
    if array.shape != shape:
        transposed = len(shape) > 1 and array.shape[:2] == shape[1::-1]
        hint = " It looks transposed: models go first, then records." if transposed else ""
        raise InputError(f"{source}: {name} has shape {array.shape} and should have {shape}.{hint}")


def check_numbers(array: np.ndarray, name: str, source: Path) -> None:
    if array.dtype.kind not in "fiu":
        raise InputError(f"{source}: {name} holds {array.dtype}, not numbers.")
    if not array.ndim:
        raise InputError(f"{source}: {name} is one number. Give one for each record.")
    missing = np.isnan(array)
    if missing.any():
        raise InputError(
            f"{source}: {name}{np.argwhere(missing)[0].tolist()} is nan. Compute it again, or "
            "leave that record or model out."
        )


def _count_models(values: np.ndarray, records: int) -> int:
    """Also of a transposed array, so that its message shows the right shape."""
    if values.ndim > 1 and len(values) == records != values.shape[1]:
        return values.shape[1]
    return len(values)


def _values(arrays: Arrays, source: Path) -> Arrays:
    target = arrays["target"]
    population = arrays.get("population_target", np.zeros(0))
    shadows = arrays.get("shadows", np.zeros(0))
    if shadows.ndim == 2 and len(shadows):  # a column is a vector
        target = target[:, 0] if target.shape[1:] == (1,) else target
        population = population[:, 0] if population.shape[1:] == (1,) else population
    if not target.size or target.ndim > 3:
        raise InputError(f"{source}: target has shape {target.shape}. Give a value a record.")
    check_count(len(target), source)
    models = _count_models(shadows, len(target))
    if not models:
        shadows = np.zeros((0, *target.shape), np.float32)
    if not len(population):
        population = np.zeros((0, *target.shape[1:]), np.float32)
    population_shadows = arrays.get("population_shadows", np.zeros(0))
    if not population_shadows.size:
        if models and len(population):
            raise InputError(
                f"{source} needs population_target and population_shadows together, or neither."
            )
        population_shadows = np.zeros((models, *population.shape), np.float32)
    check_shape(shadows, "shadows", (models, *target.shape), source)
    check_shape(population, "population_target", (len(population), *target.shape[1:]), source)
    check_shape(population_shadows, "population_shadows", (models, *population.shape), source)
    return dict(zip(VALUES, (target, shadows, population, population_shadows), strict=True))


def _mask(array: np.ndarray, name: str, shape: tuple[int, int], source: Path) -> np.ndarray:
    if not array.size and not shape[0]:
        return np.zeros(shape, bool)
    check_shape(array, name, shape, source)
    return as_flags(array, f"{name} in {source}")


def _columns(arrays: Arrays, records: int, population: int, source: Path) -> Arrays:
    columns = {"ids": as_text(arrays.get("ids", np.arange(records)))}
    if "is_member" in arrays:
        columns["is_member"] = as_flags(arrays["is_member"], f"is_member in {source}").reshape(-1)
    for name in ("labels", "population_labels"):
        if name in arrays:
            columns[name] = as_labels(arrays[name], source)
    for name, column in columns.items():
        check_shape(column, name, (population if name == "population_labels" else records,), source)
    return columns


def complete(arrays: Arrays, source: Path) -> Arrays:
    """With `VALUES`, `in_mask` and `ids` all present, and of shapes that agree."""
    for name in (*VALUES, "references"):
        if name in arrays:
            check_numbers(arrays[name], name, source)
    values = _values(arrays, source)
    records = len(values["target"])
    shape = (len(values["shadows"]), records)
    in_mask = _mask(arrays.get("in_mask", np.zeros(0)), "in_mask", shape, source)
    columns = _columns(arrays, records, len(values["population_target"]), source)
    return arrays | values | columns | {"in_mask": in_mask}


def references(arrays: Arrays, shape: tuple[int, ...], source: Path) -> Arrays:
    """The reference models' arrays, if any. `shape` is that of the target's margins."""
    if "references" not in arrays:
        return {}
    values = arrays["references"]
    models = _count_models(values, shape[0])
    if not models:
        values = np.zeros((0, *shape), np.float32)
    check_shape(values, "references", (models, *shape), source)
    mask = _mask(arrays["reference_in_mask"], "reference_in_mask", (models, shape[0]), source)
    return {"references": values, "reference_in_mask": mask}
