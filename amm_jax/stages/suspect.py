"""The model that `prove` asks, and how images become its input: both as in an audit."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from etils import epath

from amm_jax import storage
from amm_jax.config import Config, load_config
from amm_jax.data.pixels import Format
from amm_jax.errors import InputError
from amm_jax.models import loading
from amm_jax.progress import Progress
from amm_jax.runtime.folder import CALIBRATION, MARKER
from amm_jax.stages.load import reading_of
from amm_jax.stages.stored import FinishedAudit
from amm_jax.stages.target import TargetFiles, described_input
from amm_jax.stages.user_code import UserCode

SETTINGS = (
    *(f"data.{key}" for key in ("size", "channels", "crop", "interpolation", "squash", "exif")),
    "model.name",
    "target.mean",
    "target.std",
)
_UNREAD_DATA = {"source": "digits"}  # a config must name some


class Suspect(NamedTuple):
    reading: Format  # its size and channels may be left to the images
    load: Callable[[tuple[int, ...]], Any]  # given the shape of its input


def _of_audit(folder: str, settings: Mapping[str, Any]) -> Suspect:
    if settings:
        raise InputError(f"An audit brings its own settings: remove {', '.join(settings)}.")
    audit = FinishedAudit(folder, UserCode(), Progress(False))
    return Suspect(audit.reading, lambda _: audit.model(audit.header.subjects.target[0]).load())


def _trained_target(run: epath.Path) -> str:
    """The checkpoint in a folder of `amm-jax train`."""
    found = [one for one in storage.children(run / "checkpoints") if one.name.startswith("target-")]
    if len(found) != 1:
        raise InputError(
            f"{run} holds no finished audit, and {len(found)} trained targets. Give one checkpoint."
        )
    return str(found[0])


def _of_config(config: Config, given: Any = None) -> Suspect:
    code = UserCode(given).with_config(config)
    files = TargetFiles.of(config, code)
    if files is None and code.target is None:
        raise InputError("This config has no [target]. Give the folder of its finished audit.")
    reading = reading_of(config.data, described_input(config, code, files))
    if files is not None and files.needs_data:
        return Suspect(reading, files.load)
    shape = (*reading.size, reading.channels) if reading.size and reading.channels else None
    model = code.target if files is None else files.load(shape)
    channels = reading.channels or loading.input_channels(model)
    return Suspect(reading._replace(channels=channels), lambda _: model)


def find(model: Any, settings: Mapping[str, Any]) -> Suspect:
    """A model itself, a run folder, an audit's config, `module:factory`, or any `target.path`."""
    if unknown := [key for key in settings if key not in SETTINGS]:
        raise InputError(f"prove has no setting {unknown[0]}. It has {', '.join(SETTINGS)}.")
    if not isinstance(model, str | os.PathLike):
        if not callable(model):
            raise InputError(f"Give a model or its path first, not {type(model).__name__}.")
        if unused := [key for key in settings if not key.startswith("data.")]:
            raise InputError(f"{unused[0]} is for a model's files. This model is loaded already.")
        return _of_config(load_config({"data": _UNREAD_DATA}, settings), model)
    name = os.fspath(model)
    if name.endswith(".toml"):
        return _of_config(load_config(name, settings))
    folder = storage.absolute(name)
    if storage.exists(folder / CALIBRATION):
        return _of_audit(name, settings)
    if storage.exists(folder / MARKER):
        name = _trained_target(folder)
    is_code = re.fullmatch(r".+:\w+", name) and not os.path.exists(name)
    target = {"factory" if is_code else "path": name}
    return _of_config(load_config({"data": _UNREAD_DATA, "target": target}, settings))
