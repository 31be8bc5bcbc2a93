"""Reads the data and any given target, and decides who trains on what."""

import dataclasses
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8

from amm_jax import storage
from amm_jax.config import Config
from amm_jax.config.schema import Data
from amm_jax.data import labels, sources
from amm_jax.data.dataset import Dataset
from amm_jax.data.names import composed, places, valid
from amm_jax.data.pixels import INTERPOLATIONS, Format
from amm_jax.data.split import Split, make_split, with_canaries_mislabelled
from amm_jax.errors import InputError
from amm_jax.models import loading
from amm_jax.models.description import Description
from amm_jax.models.model import adopt, count_outputs, has_gradients, notes
from amm_jax.models.sources import Settings
from amm_jax.progress import Progress
from amm_jax.runtime.folder import RunFolder
from amm_jax.signals import Predict
from amm_jax.stages import private_training
from amm_jax.stages.making import Making, plan_making
from amm_jax.stages.own_training import OwnTraining
from amm_jax.stages.target import TargetFiles, described_input
from amm_jax.stages.user_code import UserCode

_READING_KEYS = {"exif", "white", "crop", "interpolation", "squash"}
_TRIED_IMAGES = 64


class Inputs(NamedTuple):
    data: Dataset
    reading: Format  # how the files became pixels
    split: Split
    shadows: int
    target: Predict | None  # if it is given
    has_gradients: bool  # whether the target does
    model_name: str | None
    making: Making | OwnTraining | None = None  # of the models that are to be trained
    shadows_have_gradients: bool = True
    delta: float = 0.0  # of differential privacy
    secret: str = ""  # the defender's


def _class_names(setting: list[str] | str | None) -> list[str] | str | None:
    if not isinstance(setting, str) or setting == labels.NUMBERS:
        return setting
    try:
        with storage.on_disk(setting) as file:
            lines = file.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(
            'data.classes is a list of names, "numbers", or a UTF-8 file with a name on each '
            f"line: {error}"
        ) from error
    return [line.strip() for line in lines if line.strip()]


def read_data(settings: Data, reading: Format, folder: RunFolder | None = None) -> Dataset:
    # A mapped file must be on this machine's disk; it lives on after its folder has gone.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        cache = Path(folder.shared / "artifacts") if folder and folder.is_local else Path(scratch)
        if settings.source is not None:
            return sources.load(settings.source, reading, cache)
        return sources.load_sides(str(settings.members), str(settings.non_members), reading, cache)


def reading_of(settings: Data, described: Description) -> Format:
    """As the model's files describe its input, but for what the config sets."""
    size = settings.size or described.size
    reading = Format(
        (size[0], size[1]) if size else None,
        settings.channels or described.channels,
        crop=min(described.crop_pct or 1.0, 1.0),
        squash=described.squash,
    )
    if described.interpolation in INTERPOLATIONS:
        reading = reading._replace(interpolation=described.interpolation)
    return reading._replace(**settings.model_dump(include=_READING_KEYS, exclude_none=True))


def _described_classes(data: Dataset, described: Description) -> list[str] | None:
    """The model's own names, if the data's classes are among them. They may be stale."""
    found = np.unique(data.labels).tolist() if data.labels.dtype.kind == "U" else data.classes
    listed = [composed(valid(name)) for name in described.classes or ()]
    if not found or len(places(found, listed)) < len(found):
        return None
    repeated = {name for name, count in Counter(listed).items() if count > 1}
    if ambiguous := repeated.intersection(found):
        raise InputError(
            f"The model has several classes named {min(ambiguous)!r}. List its classes in "
            "data.classes, each under a name of its own."
        )
    return [f"{name} ({i})" if name in repeated else name for i, name in enumerate(listed)]


def _tried_images(data: Dataset) -> UInt8[np.ndarray, "n h w c"]:
    rows = np.linspace(0, len(data) - 1, min(len(data), _TRIED_IMAGES), dtype=int)
    return data.images.take(rows)[:]


def making_of(
    config: Config, code: UserCode, classes: int, shape: tuple[int, ...], has_target: bool
) -> Making | OwnTraining:
    if code.train_function is not None:
        return OwnTraining(code.train_function, shape, classes)
    return plan_making(config, code, classes, shape, has_target)


def _model_name(config: Config, files: TargetFiles | None, making: object) -> str | None:
    settings = making.settings if isinstance(making, Making) else Settings()
    if files is None and isinstance(making, Making) and making.built_in:
        return making.built_in
    of_target = files and (files.description.architecture or files.source.settings.model_type)
    return config.model.name or of_target or settings.architecture or settings.init


def load(config: Config, code: UserCode, folder: RunFolder, progress: Progress) -> Inputs:
    has_target = config.target is not None or code.target is not None
    shadows = config.shadow_count(has_target)
    trains_any = shadows > 0 or not has_target
    is_private = config.privacy.epsilon is not None
    if is_private:
        private_training.check_settings(config, trains_any)
    files = TargetFiles.of(config, code)
    described = described_input(config, code, files)
    reading = reading_of(config.data, described)
    target = code.target
    if files is not None and not files.needs_data:
        known = reading.size and reading.channels and (*reading.size, reading.channels)
        with progress.task("Loading the target", 1):
            target = files.load(known or None)
    reading = reading._replace(channels=reading.channels or loading.input_channels(target))
    names = _class_names(config.data.classes)
    with progress.task("Reading the data", 1):
        data = read_data(config.data, reading, folder)
    if has_target and data.is_member is None:
        raise InputError(
            "A given target needs its members: set data.members and data.non_members, or give "
            "the data a member column."
        )

    if files is not None and files.needs_data:
        target = files.load(data.input_shape, len(labels.resolve(data, names).classes))
    outputs = None
    if target is not None:
        with progress.task("Trying the target", 1):
            target = adopt(target, data.input_shape, _tried_images(data))
        outputs = count_outputs(target, data.input_shape)
        data = dataclasses.replace(data, notes=(*data.notes, *notes(target)))
    if names is None and len(described.classes or ()) == outputs:
        names = _described_classes(data, described)
    data = labels.resolve(data, names, outputs)
    sizes = (config.data.train_size, config.data.population)
    canaries = 0 if has_target else config.privacy.canaries
    split = make_split(data, config.seed, *sizes, shadows > 0, canaries)
    data = with_canaries_mislabelled(data, split)
    delta = config.privacy.delta_for(split.expected_size(split.members))
    making = None
    if trains_any:
        making = making_of(config, code, len(data.classes), data.input_shape, has_target)
    if is_private and isinstance(making, Making):
        private_training.check_architecture(making)
    return Inputs(
        data,
        reading,
        split,
        shadows,
        target,
        target is None or has_gradients(target),
        _model_name(config, files, making),
        making,
        delta=delta,
        secret=config.defence.secret,
    )
