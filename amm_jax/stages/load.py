"""Reads the data and any given target, and decides who trains on what."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from amm_jax.config import Config
from amm_jax.config.schema import Data
from amm_jax.data import labels, sources
from amm_jax.data.dataset import Dataset
from amm_jax.data.decoding import Format
from amm_jax.data.split import Split, make_split
from amm_jax.errors import InputError
from amm_jax.models import loading
from amm_jax.models.model import Architecture, count_outputs, init_model
from amm_jax.progress import Progress
from amm_jax.runtime.folder import RunFolder
from amm_jax.signals import Predict
from amm_jax.stages.target import given_target, make_architecture
from amm_jax.stages.user_code import UserCode

_READING_KEYS = {"exif", "white", "crop", "interpolation", "squash"}


class Inputs(NamedTuple):
    data: Dataset
    reading: Format  # how the files became pixels
    split: Split
    shadows: int
    target: Predict | None  # if it is given
    has_gradients: bool  # whether the target does
    architecture: Architecture | None  # of the models that are to be trained
    model_name: str | None


def _class_names(setting: list[str] | str | None) -> list[str] | str | None:
    if not isinstance(setting, str) or setting == labels.NUMBERS:
        return setting
    try:
        lines = Path(setting).read_text(encoding="utf-8-sig").splitlines()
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


def _architecture(code: UserCode, name: str | None, data: Dataset) -> Architecture:
    architecture = make_architecture(code.architecture, name, len(data.classes))
    blank = jax.eval_shape(lambda: init_model(architecture, jax.random.key(0), data.input_shape))
    outputs = count_outputs(blank, data.input_shape)
    if outputs < len(data.classes):
        raise InputError(
            f"The architecture has {outputs} outputs, and the data {len(data.classes)} classes."
        )
    return architecture


def load(config: Config, code: UserCode, folder: RunFolder, progress: Progress) -> Inputs:
    shadows = config.shadow_count(config.target is not None or code.target is not None)
    description: dict[str, Any] = {}
    target = code.target
    size = config.data.size
    channels = config.data.channels
    if target is None and config.target and config.target.path:
        path, description = loading.locate(config.target.path)
        target = given_target(config, code, None, 0) if loading.is_torch(path) else None
        torch_shape = np.roll(description.get("input_size", []), -1).tolist()
        if shape := description.get("input_shape") or torch_shape:
            size = size or shape[:2]
            channels = channels or shape[2]
    reading = Format(
        (size[0], size[1]) if size else None, channels or loading.input_channels(target)
    )
    reading = reading._replace(**config.data.model_dump(include=_READING_KEYS, exclude_none=True))
    names = _class_names(config.data.classes)
    with progress.task("Reading the data", 1):
        data = read_data(config.data, reading, folder)
    if target is None and config.target:
        classes = len(labels.resolve(data, names).classes)
        target = given_target(config, code, data.input_shape, classes)
    outputs = None if target is None else count_outputs(target, data.input_shape)
    data = labels.resolve(data, names, outputs)
    if target is not None and data.is_member is None:
        raise InputError(
            "A given target needs its members: set data.members and data.non_members, or give "
            "the data a member column."
        )
    split = make_split(
        data, config.seed, config.data.train_size, config.data.population, shadows > 0
    )
    name = config.model.name or description.get("architecture") or (None if target else "cnn")
    architecture = _architecture(code, name, data) if target is None or shadows else None
    return Inputs(data, reading, split, shadows, target, True, architecture, name)
