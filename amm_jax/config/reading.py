"""Reads a config: a preset or a file, what it is based on, and the overrides."""

import difflib
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import pydantic
import tomli_w

from amm_jax import storage
from amm_jax.config.schema import Config
from amm_jax.config.section import Section
from amm_jax.errors import InputError, require_utf_8

Table = dict[str, Any]
ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]

_PACKAGE = Path(__file__).parent.parent
# In a wheel the presets lie inside the package, and in a checkout beside it.
PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_MAX_BYTES = 2**20
_PATH_KEYS = {"data.source", "data.members", "data.non_members", "data.classes"}
_CODE_KEYS = re.compile(r"model\.name|target\.factory|train\.(optimizer|function)|\w+\.custom\..*")


def presets(folder: Path = PRESETS) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.toml"))


def read_toml(source: str | os.PathLike[str], folder: Path = PRESETS) -> tuple[Table, Path]:
    """A file, or a preset from `folder`; and the folder that its relative paths start from."""
    if storage.is_remote(source):
        raise InputError(f"{source}: a config is read from a disk. Copy it here.")
    path = Path(source).expanduser()
    is_preset = not path.is_file() and os.fspath(source) in presets(folder)
    path = folder / f"{path}.toml" if is_preset else path
    if not path.is_file():
        raise InputError(
            f"{source} is neither a file nor a preset. The presets are "
            f"{', '.join(presets(folder))}."
        )
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is over 1 MiB, the limit for a config.")
    try:
        return tomllib.loads(
            path.read_text(encoding="utf-8-sig")
        ), Path.cwd() if is_preset else path.parent
    except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(
            f"Cannot read {path} as TOML in UTF-8: {error}. Text goes in quotes, and Windows "
            "paths in single quotes."
        ) from error


def flatten(table: Mapping[str, Any], prefix: str = "") -> Table:
    """Dotted keys. An empty table stays, since `[train]` alone asks for the default recipe."""
    flat: Table = {}
    for key, value in table.items():
        flat |= (
            flatten(value, f"{prefix}{key}.")
            if isinstance(value, Mapping) and value
            else {f"{prefix}{key}": value}
        )
    return flat


def _nest(flat: Table) -> Table:
    nested: Table = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        table = nested
        for section in sections:
            table = table.setdefault(section, {})
            if not isinstance(table, dict):
                raise InputError(
                    f"{key}: {section} has been given a value, so it cannot hold keys too."
                )
        if isinstance(value, Mapping):
            table.setdefault(name, {})
        else:
            table[name] = value
    return nested


def anchored(flat: Table, folder: Path) -> Table:
    """Paths made absolute, so that the settings mean the same from any working directory."""

    def anchor(key: str, value: Any) -> Any:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not isinstance(value, str) or "://" in value:
            return value
        path = (folder / os.path.expanduser(value)).absolute()
        if (
            key in _PATH_KEYS
            and value not in ("digits", "numbers")
            and not value.startswith("tfds:")
        ):
            return str(path)
        if key == "model.name" and "/" in value and os.path.isdir(path):
            return str(path)
        if key in ("target.path", "train.init") and (
            os.path.exists(path) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+(?<!\.safetensors)", value)
        ):
            return str(path)
        module, colon, name = value.rpartition(":")
        file = folder / (module if module.endswith(".py") else module.replace(".", "/") + ".py")
        return (
            f"{file.absolute()}:{name}"
            if colon and _CODE_KEYS.fullmatch(key) and file.is_file()
            else value
        )

    return {key: anchor(key, value) for key, value in flat.items()}


def merged(flat: Table, changes: Table) -> Table:
    """`changes` over `flat`. Given sides replace a source and its split, and vice versa."""
    replaced: tuple[str, ...] = ()
    if "data.members" in changes:
        replaced = ("data.source", "data.train_size")
    elif "data.source" in changes:
        replaced = ("data.members", "data.non_members")
    return {key: value for key, value in flat.items() if key not in replaced} | changes


def settings(source: ConfigSource, folder: Path | None = None, depth: int = 0) -> Table:
    """The dotted keys of a config, over those of its `base`."""
    if isinstance(source, Config):
        source = source.model_dump(exclude_none=True)
    if isinstance(source, Mapping):
        table, folder = dict(source), folder or Path.cwd()
    else:
        table, folder = read_toml(
            folder / source if folder and (folder / source).is_file() else source
        )
    base = table.pop("base", None)
    if depth > 8 or not isinstance(base, str | None):
        raise InputError("base must name one preset or file, and may not lead back to itself.")
    return merged(
        settings(base, folder, depth + 1) if base else {}, anchored(flatten(table), folder)
    )


def parse_overrides(overrides: Sequence[str] | Mapping[str, Any]) -> Table:
    """`KEY=VALUE` with a TOML value. Text needs no quotes, also in a list."""
    if isinstance(overrides, Mapping):
        return anchored(flatten(overrides), Path.cwd())

    def value(text: str) -> Any:
        try:
            return tomllib.loads(f"v = {text}")["v"]
        except tomllib.TOMLDecodeError:
            return (
                [value(item.strip()) for item in text[1:-1].split(",")]
                if re.fullmatch(r"\[.*\]", text)
                else text
            )

    for override in overrides:
        if "=" not in override:
            raise InputError(f"--set {override}: write KEY=VALUE, such as train.epochs=10.")
    pairs = (override.split("=", 1) for override in overrides)
    return parse_overrides({key.strip(): value(text.strip()) for key, text in pairs})


def known_keys(section: type[Section] = Config, prefix: str = "") -> list[str]:
    keys = []
    for name, field in section.model_fields.items():
        keys.append(prefix + (field.alias or name))
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                keys += known_keys(kind, f"{name}.")
    return keys


def _explain(problem: Any) -> str:
    known = known_keys()
    key = ".".join(map(str, problem["loc"][:2]))
    if problem["type"] == "extra_forbidden":
        close = [
            k for k in known if k.endswith("." + key.split(".")[-1])
        ] or difflib.get_close_matches(key, known, 1)
        section = key.rpartition(".")[0]
        beside = [k for k in known if k.rpartition(".")[0] == section]
        return f"{key} is no setting. " + (
            f"Did you mean {' or '.join(sorted(close))}?"
            if close
            else f"Choose from {', '.join(beside)}."
        )
    if problem["type"] == "missing":
        return "Give data.source, or else data.members and data.non_members."
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}."
    message = (
        "it is a section, with keys of its own"
        if problem["type"] == "model_type"
        else problem["msg"]
    )
    return f"{key} = {problem['input']!r}: {message}."


def validate(flat: Table) -> Config:
    for text in (value for value in flat.values() if isinstance(value, str)):
        require_utf_8(text)
    try:
        return Config.model_validate(_nest(flat))
    except pydantic.ValidationError as error:
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise InputError(_explain(problems[0])) from None


def load_config(
    source: ConfigSource = "digits", overrides: Sequence[str] | Mapping[str, Any] = ()
) -> Config:
    """A validated config from a preset's name, a TOML file or a mapping."""
    return validate(merged(settings(source), parse_overrides(overrides)))


def to_toml(config: Config) -> str:
    return tomli_w.dumps(config.model_dump(exclude_none=True))
