"""The user's own code: from Python, or named in the config as `module:attribute`."""

import dataclasses
import functools
import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from amm_jax.config import Config
from amm_jax.digest import digest
from amm_jax.errors import InputError
from amm_jax.forgery.forger import Forger


@functools.cache
def _run_file(path: Path, content: bytes) -> ModuleType:
    module = ModuleType(f"_amm_jax_user_{digest(str(path), content.hex())}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    # Not through an import, whose bytecode cache could lag.
    exec(compile(content, path, "exec"), module.__dict__)
    return module


def import_named(name: str, key: str) -> Any:
    module_name, _, attribute = name.rpartition(":")
    file = Path(module_name) if module_name.endswith(".py") else None
    folder = str(file.parent) if file else os.getcwd()
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        module = (
            _run_file(file, file.read_bytes()) if file else importlib.import_module(module_name)
        )
        return getattr(module, attribute)
    except (ImportError, OSError, AttributeError, ValueError, SyntaxError) as error:
        raise InputError(f"{key}: cannot load {name!r} as module:attribute ({error}).") from error


def _named(section: str, listed: Mapping[str, str], passed: Mapping[str, Any]) -> dict[str, Any]:
    found = {
        name: import_named(where, f"{section}.custom.{name}") for name, where in listed.items()
    }
    found |= passed
    for name, function in found.items():
        usable = callable(function) or (section == "forge" and isinstance(function, Forger))
        if not usable or not re.fullmatch(r"[A-Za-z][\w-]*", name):
            raise InputError(
                f"{name!r} must be a function with a plain name of letters, digits and _."
            )
    return found


def _train_function(name: str | None) -> Callable[..., Any] | None:
    if name is None:
        return None
    function = import_named(name, "train.function")
    try:
        inspect.signature(function).bind("images", "labels", "seed")
    except TypeError as error:
        raise InputError(
            f"train.function must be a function of (images, labels, seed): {error}."
        ) from error
    return function


def _passed_or_named(passed: Any, name: str | None, key: str) -> Any:
    names_code = name is not None and re.fullmatch(r".+:\w+", name)
    return import_named(str(name), key) if passed is None and names_code else passed


@dataclasses.dataclass(frozen=True)
class UserCode:
    target: Any = None  # a PyTorch module, or a function from images to logits or probabilities
    architecture: Any = None  # a PyTorch or Flax module, PureFunctions, or num_classes -> one
    optimizer: Any = None  # an optax transformation, or total steps -> one
    attacks: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    forgers: Mapping[str, Callable[..., Any] | Forger] = dataclasses.field(default_factory=dict)
    detectors: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    train_function: Callable[..., Any] | None = None

    def with_config(self, config: Config) -> "UserCode":
        """Adds what the config names. What was passed in comes first."""
        target = self.target
        if target is None and config.target and config.target.factory:
            target = import_named(config.target.factory, "target.factory")()
            if target is None:
                raise InputError("target.factory returned None. It must return the model.")
        optimizer = config.train.optimizer if config.train else None
        return UserCode(
            target,
            _passed_or_named(self.architecture, config.model.name, "model.name"),
            _passed_or_named(self.optimizer, optimizer, "train.optimizer"),
            _named("attacks", config.attacks.custom, self.attacks),
            _named("forge", config.forge.custom, self.forgers),
            _named("defence", config.defence.custom, self.detectors),
            _train_function(config.train.function if config.train else None),
        )
