"""The user's own code: from Python, or named in the config as `module:attribute`."""

import dataclasses
import functools
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import jax

from amm_jax.config import Config
from amm_jax.digest import digest
from amm_jax.errors import InputError
from amm_jax.signals import Predict


@functools.cache
def _run_file(path: Path, content: bytes) -> ModuleType:
    module = ModuleType(f"_amm_jax_user_{digest(str(path), content.hex())}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(
        compile(content, path, "exec"), module.__dict__
    )  # not through a bytecode cache that could lag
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


def fingerprint(function: Callable[..., Any], *arguments: Any) -> str:
    """Of the program that `function` compiles to, constants and all, so any edit changes a key."""
    return digest(jax.jit(lambda *values: function(*values)).lower(*arguments).as_text())


@dataclasses.dataclass(frozen=True)
class Extensions:
    target: Predict | None = None
    architecture: Any = None  # a Flax module, PureFunctions, or num_classes -> either
    optimizer: Any = None  # an optax transformation, or total steps -> one
    attacks: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    forgers: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    detectors: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)

    def with_config(self, config: Config) -> "Extensions":
        """Adds what the config names. What was passed in comes first."""

        def named(section: str, own: Mapping[str, Any]) -> dict[str, Any]:
            listed = getattr(config, section).custom.items()
            found = {
                name: import_named(where, f"{section}.custom.{name}") for name, where in listed
            } | dict(own)
            for name, function in found.items():
                if not re.fullmatch(r"[A-Za-z][\w-]*", name) or not callable(function):
                    raise InputError(
                        f"{name!r} must be a function with a plain name of letters, digits and _."
                    )
            return found

        def one(own: Any, name: str | None, key: str) -> Any:
            return import_named(name, key) if own is None and name and ":" in name else own

        target = self.target
        if target is None and config.target and config.target.factory:
            target = import_named(config.target.factory, "target.factory")()
        return Extensions(
            target,
            one(self.architecture, config.model.name, "model.name"),
            one(
                self.optimizer, config.train.optimizer if config.train else None, "train.optimizer"
            ),
            named("attacks", self.attacks),
            named("forge", self.forgers),
            named("defence", self.detectors),
        )
