"""The kinds of signal, and the margins that each stands for."""

from pathlib import Path
from typing import Literal, cast, get_args

import numpy as np
from jaxtyping import Float, Int, Shaped

from amm_jax.data.signal_files.class_axis import follows_labels, is_distribution
from amm_jax.data.signal_files.shapes import VALUES
from amm_jax.data.signal_files.stored import Arrays
from amm_jax.errors import InputError

Kind = Literal["margins", "losses", "probabilities", "log_probabilities", "logits"]
KINDS: tuple[Kind, ...] = get_args(Kind)
ROUNDING = 1e-5  # by which a value may leave its range

_RANGES = {"losses": (0, np.inf), "probabilities": (0, 1), "log_probabilities": (-np.inf, 0)}


def how_to_name(kind: Kind) -> str:
    return f'--kind {kind} (kind="{kind}" in Python, or in the .npz)'


def named_kind(given: str | None, stored: str | None, source: Path) -> Kind | None:
    for kind in (given, stored):
        if kind not in (None, *KINDS):
            raise InputError(f"{source}: {kind!r} is no kind. Name one of: {', '.join(KINDS)}.")
    if given and stored and given != stored:
        raise InputError(
            f"{source} says that it holds {stored}, and the kind given is {given}. Leave the "
            "kind out, or mend the file."
        )
    return cast(Kind | None, given or stored)


def _check_range(values: np.ndarray, name: str, kind: Kind, source: Path) -> None:
    low, high = _RANGES.get(kind, (-np.inf, np.inf))
    outside = (values < low - ROUNDING) | (values > high + ROUNDING)
    if outside.any():
        raise InputError(
            f"{source}: {name}{np.argwhere(outside)[0].tolist()} is {values[outside][0]:g}, and "
            f"{kind} lie in [{low}, {high}]. Name the kind that these are: {', '.join(KINDS)}."
        )


def _has_classes(arrays: Arrays, kind: Kind, source: Path) -> bool:
    target = arrays["target"]
    if kind == "logits":
        if target.ndim == 1 or target.shape[-1] == 1:
            raise InputError(
                f"{source}: logits need a last axis of classes, and target has shape "
                f"{target.shape}. For the logit of the true class's probability, give "
                f"{how_to_name('margins')}. Store a binary model's one logit z as [0, z]."
            )
        return True
    if kind in ("probabilities", "log_probabilities") and is_distribution(target):
        return True
    if target.ndim == 3 or (kind != "margins" and follows_labels(target, arrays.get("labels"))):
        raise InputError(
            f"{source}: target, of shape {target.shape}, looks like a value for each class. Give "
            f"{kind} of the true class alone, or logits with {how_to_name('logits')}."
        )
    return False


def _class_numbers(arrays: Arrays, name: str, source: Path) -> Int[np.ndarray, " n"]:
    classes = arrays["target"].shape[-1]
    mend = f"Give {name}: the place of each record's true class, from 0 to {classes - 1}."
    if name not in arrays:
        raise InputError(f"{source} holds a value for each class, and no {name}. {mend}")
    labels = arrays[name]
    if labels.dtype.kind == "U" or labels.max() >= classes:
        raise InputError(f"{source}: {name} holds {max(labels.tolist())!r}. {mend}")
    return labels


def _logs(values: Shaped[np.ndarray, "*shape"], kind: Kind) -> Float[np.ndarray, "*shape"]:
    """Log-probabilities in float64. Logits stay as they are: a margin ignores their offset."""
    values = values.astype(np.float64)
    if kind == "probabilities":
        return np.log(np.clip(values, 0, 1))
    return -values if kind == "losses" else values


def _from_true_class(log_p: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    log_p = np.minimum(log_p, 0)
    return log_p - np.log(-np.expm1(log_p))


def _from_classes(
    logits: Float[np.ndarray, "n *views classes"], labels: Int[np.ndarray, " n"]
) -> Float[np.ndarray, "n *views"]:
    true = np.arange(logits.shape[-1]) == labels.reshape(-1, *[1] * (logits.ndim - 1))
    own = np.where(true, logits, 0).sum(-1)
    return own - np.logaddexp.reduce(np.where(true, -np.inf, logits), -1)


def _convert(
    models: Shaped[np.ndarray, "m n ..."], kind: Kind, labels: Int[np.ndarray, " n"] | None
) -> Float[np.ndarray, "m n *views"]:
    """One model at a time, so that only one is held in float64."""
    margins = np.empty(models.shape if labels is None else models.shape[:-1], np.float32)
    with np.errstate(all="ignore"):  # saturated values become infinite
        for k, values in enumerate(models):
            if kind == "margins":
                margins[k] = values
            elif labels is None:
                margins[k] = _from_true_class(_logs(values, kind))
            else:
                margins[k] = _from_classes(_logs(values, kind), labels)
    return margins


def to_margins(arrays: Arrays, kind: Kind, source: Path) -> Arrays:
    """The margins of each of `VALUES`, infinite where a value is saturated."""
    for name in VALUES:
        _check_range(arrays[name], name, kind, source)
    has_classes = _has_classes(arrays, kind, source)
    margins = {}
    for prefix in ("", "population_"):
        target = arrays[f"{prefix}target"]
        labels = None
        if has_classes and len(target):
            labels = _class_numbers(arrays, f"{prefix}labels", source)
        elif has_classes:
            labels = np.zeros(0, int)
        margins[f"{prefix}target"] = _convert(target[None], kind, labels)[0]
        margins[f"{prefix}shadows"] = _convert(arrays[f"{prefix}shadows"], kind, labels)
    for name in VALUES:
        if has_classes and np.isnan(margins[name]).any():
            raise InputError(
                f"{source}: {name} has a record whose {kind} give no class a probability, since "
                "they overflowed. Compute them again in float32."
            )
    return margins
