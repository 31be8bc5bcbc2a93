"""Checks a given target against its members before the long work: a wrong set-up reads as safety.

Each check refuses only on strong evidence, so a model that is merely weak passes them all.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.optimize
import scipy.stats
from jaxtyping import Array, Bool, Float, Int

from amm_jax import signals, significance
from amm_jax.config import Config
from amm_jax.data.dataset import Dataset, Rows
from amm_jax.data.decoding import Format
from amm_jax.data.split import Split
from amm_jax.errors import InputError
from amm_jax.models.heads import find_head
from amm_jax.models.model import Model, for_queries, map_pixels
from amm_jax.models.networks import Network, other_stems
from amm_jax.program import Program
from amm_jax.progress import Progress
from amm_jax.runtime.mapping import map_arrays
from amm_jax.signals import Predict
from amm_jax.stages.load import Inputs, read_data
from amm_jax.views import to_unit

_RECORDS, _MISTAKES_TRIED, _COMPANY = 1024, 64, 8
_LEVEL = 1e-4
_NORMALISATIONS = {
    "ImageNet's mean and std": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "CIFAR-10's mean and std": ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
    "MNIST's mean and std": ((0.1307,), (0.3081,)),
    "a mean and std of 0.5": ((0.5,), (0.5,)),
    "a mean of 0.5 and a std of 1": ((0.5,), (1.0,)),
    "pixels from 0 to 255": ((0.0,), (1 / 255,)),
}

Logits = Float[np.ndarray, "n classes"]


class Colours(NamedTuple):
    """Each pixel becomes `pixel @ matrix + offset`."""

    matrix: Float[np.ndarray, "c c"]
    offset: Float[np.ndarray, " c"]

    @classmethod
    def scaled(cls, channels: int, scale: object = 1.0, offset: object = 0.0) -> "Colours":
        factors, shifts = (np.resize(np.float32(v), channels) for v in (scale, offset))  # type: ignore[arg-type]
        return cls(np.diag(factors), shifts)


class Reading(NamedTuple):
    """One way to put the records to the model."""

    mend: str
    target: Predict
    images: Rows
    colours: Colours

    def logits(self, rows: Int[np.ndarray, " n"]) -> Logits:
        shape = self.images.shape[1:]
        shared = (for_queries(self.target, shape), self.colours)
        columns = (self.images.take(rows),)
        batch = map_pixels(self.target, shape)
        return map_arrays(batch, None, Program("logits", _logits), shared, columns)["logits"]


def _logits(shared: tuple[Predict, Colours], images: Array) -> dict[str, Array]:
    predict, (matrix, offset) = shared
    with jax.default_matmul_precision("highest"):
        return {"logits": predict(to_unit(images) @ matrix + offset[None, None, None])}


def _ends_in_linear_layer(given: Reading) -> bool:
    model = given.target
    shape = given.images.shape[1:]
    return isinstance(model, Model) and find_head(model.architecture, shape) is not None


def _require_logits(given: Reading, logits: Logits) -> None:
    if not np.isfinite(logits).all():
        raise InputError("The target gives NaN or infinity on its members, so it cannot be scored.")
    bounded = logits.min() >= 0 and logits.max() <= 1 and np.ptp(logits) > 0
    if bounded and not _ends_in_linear_layer(given):  # a weak model's logits may lie there too
        last = "softmax" if np.allclose(logits.sum(1), 1, atol=1e-2) else "sigmoid"
        raise InputError(
            f"The target returns probabilities. Remove its {last}: an audit needs the logits."
        )


def _require_inference_mode(given: Reading, rows: Int[np.ndarray, " n"]) -> None:
    """The same images, beside others and in other places."""
    few = rows[: min(_COMPANY, len(rows) // 2)]
    first = given.logits(np.column_stack([few, rows[-len(few) :]]).ravel())[::2]
    second = given.logits(np.column_stack([np.full_like(few, few[0]), few]).ravel())[1::2]
    if np.abs(first - second).max() > 0.02 * np.ptp(first) + 1e-4:
        raise InputError(
            "The target's answer for an image depends on the rest of its batch, or on chance, as "
            "with batch norm or dropout in training mode. Give it in inference mode."
        )


def _beats(better: Bool[np.ndarray, " n"], worse: Bool[np.ndarray, " n"]) -> bool:
    """A sign test on the records that only one of the two gets right."""
    gained, lost = (better & ~worse).sum(), (worse & ~better).sum()
    return bool(scipy.stats.binom.sf(gained - 1, gained + lost, 0.5) < _LEVEL)


def _require_class_order(logits: Logits, labels: np.ndarray, classes: tuple[str, ...]) -> None:
    """Each half of the members is judged by the order that suits the other half."""
    predicted = logits.argmax(1)
    used, places = np.unique(np.concatenate([labels, predicted]), return_inverse=True)
    own, answered = np.split(places, 2)
    expected = np.empty_like(own)
    for half in (0, 1):
        counts = 0.5 * np.eye(len(used))  # where the records leave it open, a class stays
        np.add.at(counts, (own[half::2], answered[half::2]), 1)
        order = scipy.optimize.linear_sum_assignment(counts, maximize=True)[1]
        expected[1 - half :: 2] = order[own[1 - half :: 2]]
    moved = expected != own
    right = answered == expected
    bar = max(0.5, 1 / len(np.unique(labels)) + 0.2)
    if moved.any() and right[moved].mean() >= bar and _beats(right, answered == own):
        example = np.bincount(own[moved & right]).argmax()
        output = used[np.bincount(answered[moved & right & (own == example)]).argmax()]
        raise InputError(
            f"The classes are out of order: the target is right on {(answered == own).mean():.0%} "
            f"of its members, and on {right.mean():.0%} in another order. It gives output {output} "
            f"for the class {classes[used[example]]!r}, which is number {used[example]} here. Set "
            "data.classes to the names in the order of its outputs, or mend the labels."
        )


def _require_sides(inside: Logits, outside: Logits, labels: tuple[np.ndarray, np.ndarray]) -> None:
    members, others = (
        np.asarray(jax.jit(jax.vmap(signals.margin))(*side))
        for side in zip((inside, outside), labels, strict=True)
    )
    if significance.rank_p_value(others, members) < 5 * _LEVEL:
        raise InputError(
            "The target fits the non-members better than its members: its median margins are "
            f"{np.median(others):.2f} and {np.median(members):.2f}. The sides are swapped, or "
            "they are not drawn from the same data."
        )


def _other_colours(target: Predict, sample: np.ndarray) -> Iterator[tuple[str, Colours]]:
    channels = sample.shape[3]
    pixels = sample.reshape(-1, channels) / 255
    known = {n: (m, s) for n, (m, s) in _NORMALISATIONS.items() if len(m) in (1, channels)}
    known["the data's own mean and std"] = (pixels.mean(0), np.maximum(pixels.std(0), 1e-3))
    architecture = target.architecture if isinstance(target, Model) else None
    if isinstance(architecture, Network):  # its own normalisation is known, and is replaced
        own_mean, own_std = np.array(architecture.mean), np.array(architecture.std)
        known["no normalisation"] = ((0.0,), (1.0,))
    else:
        own_mean, own_std = np.zeros(1), np.ones(1)
    for name, (mean, std) in known.items():
        scale = own_std / np.array(std)
        mend = f"with {name}. Normalise as in training (target.mean and target.std, for a file)"
        yield mend, Colours.scaled(channels, scale, own_mean - scale * np.array(mean))
        if not isinstance(architecture, Network):
            mend = f"when {name} are undone first. It seems to normalise once too often"
            yield mend, Colours.scaled(channels, std, mean)
    if channels == 3:
        plain = Colours.scaled(3)
        mend = "with red and blue swapped, as OpenCV reads them. Swap them inside the model"
        yield mend, plain._replace(matrix=plain.matrix[::-1].copy())


def _other_readings(
    given: Reading, data: Dataset, split: Split, reading: Format, read: Callable[[Format], Dataset]
) -> Iterator[Reading]:
    for mend, colours in _other_colours(given.target, data.images[split.members[:_MISTAKES_TRIED]]):
        yield given._replace(mend=mend, colours=colours)
    if isinstance(given.target, Model):
        for name, architecture in other_stems(given.target.architecture).items():
            other = Model(architecture, given.target.variables)
            yield given._replace(mend=f'as a {name}. Set model.name = "{name}"', target=other)
    height, width, channels = data.input_shape
    reading = reading._replace(size=(height, width), channels=channels)
    changes: list[dict[str, Any]] = [{"exif": not reading.exif}] if data.turned else []
    if reading.crop < 1:
        changes.append({"crop": 1.0})
    if any("scaled" in note for note in data.notes):
        changes.append({"squash": not reading.squash, "crop": 1.0})
    for change in changes:
        settings = " and ".join(f"data.{key} = {value}".lower() for key, value in change.items())
        images = read(reading._replace(**change)).images
        yield given._replace(mend=f"with {settings}. Set that, if it was trained so", images=images)


def _require_best_reading(
    others: Iterator[Reading],
    labels: np.ndarray,
    sides: tuple[np.ndarray, np.ndarray],
    right: Bool[np.ndarray, " n"],
) -> None:
    """Another reading must mend half of the mistakes, or bring out a fit to the members alone."""
    members, non_members = sides

    def right_under(other: Reading, rows: np.ndarray) -> Bool[np.ndarray, " n"]:
        return other.logits(rows).argmax(1) == labels[rows]

    found = []
    for other in others:
        if right_under(other, members[~right][:_MISTAKES_TRIED]).mean() < 0.25:
            continue
        better = right_under(other, members)
        if not _beats(better, right):
            continue
        halved = 2 * (~better).sum() <= (~right).sum()
        outside = right_under(other, non_members)
        if halved or significance.rank_p_value(1.0 * better, 1.0 * outside) < _LEVEL:
            found.append((better.mean(), other.mend))
    if found:
        accuracy, mend = max(found)
        raise InputError(
            f"The target is right on {right.mean():.0%} of its members, and on {accuracy:.0%} "
            f"{mend}."
        )


def check_model(
    target: Predict, data: Dataset, split: Split, reading: Format, read: Callable[[Format], Dataset]
) -> tuple[float, float]:
    """Its accuracy on some members and some non-members. `read` decodes the data in another way."""
    given = Reading("", target, data.images, Colours.scaled(data.input_shape[2]))
    members, non_members = split.members[:_RECORDS], split.non_members[:_RECORDS]
    inside, outside = given.logits(members), given.logits(non_members)
    labels = data.labels[members], data.labels[non_members]
    _require_logits(given, inside)
    _require_inference_mode(given, members)
    _require_class_order(inside, labels[0], data.classes)
    right = inside.argmax(1) == labels[0]
    if 0.5 ** (~right).sum() < _LEVEL:  # with fewer mistakes no reading could prove better
        others = _other_readings(given, data, split, reading, read)
        _require_best_reading(others, data.labels, (members, non_members), right)
    _require_sides(inside, outside, labels)
    return float(right.mean()), float((outside.argmax(1) == labels[1]).mean())


def check_target(config: Config, inputs: Inputs, progress: Progress) -> None:
    if inputs.target is not None:
        read = functools.partial(read_data, config.data)
        inside, outside = check_model(
            inputs.target, inputs.data, inputs.split, inputs.reading, read
        )
        progress.say(f"The target's accuracy is {inside:.1%} on members, {outside:.1%} on others.")
