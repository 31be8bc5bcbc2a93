"""Where a model's files are, and what they say of it. Finding a model downloads no weights."""

import dataclasses
import json
import os
import re
from typing import Any, Literal

import pydantic
from etils import epath

from amm_jax import storage
from amm_jax.errors import InputError
from amm_jax.models import onnx_files, tensors
from amm_jax.models.description import Description, Library, Normalisation
from amm_jax.models.pytorch import resnet_weights, state_dicts

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
HUB_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_FILE_SUFFIXES = (".safetensors", ".onnx", *state_dicts.SUFFIXES)


class Settings(pydantic.BaseModel):
    """The keys that are read of a `config.json` by timm or transformers, or of our `model.json`."""

    model_config = pydantic.ConfigDict(protected_namespaces=())

    architecture: str | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    # Ours
    input_shape: tuple[int, ...] | None = None
    outputs: int | None = None
    init: str | None = None  # the source of the weights that were frozen, and so are not stored
    init_digest: str | None = None
    reversed_channels: bool | None = None
    # timm's
    input_size: tuple[int, int, int] | None = None
    crop_pct: float | None = None
    crop_mode: Literal["center", "squash", "border"] | None = None
    interpolation: str | None = None
    label_names: list[str] | dict[int, str] | None = None
    num_classes: int | None = None
    global_pool: str | None = None
    model_args: dict[str, Any] | None = None
    # transformers'
    model_type: str | None = None

    @property
    def is_plain_resnet(self) -> bool:
        """Whether a built-in network is this architecture."""
        options = set(self.model_args or ()) - {"in_chans", "num_classes"}
        pools_plainly = self.global_pool in (None, "avg")
        return self.architecture in resnet_weights.NAMES and pools_plainly and not options

    @property
    def normalisation(self) -> Normalisation | None:
        found = Normalisation.of(self.mean, self.std)
        return found and dataclasses.replace(found, reversed_channels=bool(self.reversed_channels))

    def with_normalisation(self, normalisation: Normalisation) -> "Settings":
        return self.model_validate(self.model_dump() | dataclasses.asdict(normalisation))

    def described(self, library: Library | None) -> Description:
        shape = self.input_shape or (self.input_size and (*self.input_size[1:], self.input_size[0]))
        names = self.label_names
        if isinstance(names, dict):
            names = [names[number] for number in sorted(names)]
        return Description(
            library,
            self.architecture,
            size=(shape[0], shape[1]) if shape else None,
            channels=(self.model_args or {}).get("in_chans") or (shape[2] if shape else None),
            normalisation=self.normalisation,
            crop_pct=self.crop_pct,
            interpolation=self.interpolation,
            squash=self.crop_mode == "squash",
            classes=tuple(names) if names else None,
        )


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    path: epath.Path | None  # of the weights' file or folder; None on the hub
    settings: Settings

    @property
    def library(self) -> Library | None:
        """What wrote the files, as far as they tell. Orbax folders count as ours."""
        if self.path is not None and self.path.suffix.lower() == ".onnx":
            return Library.ONNX
        if self.settings.model_type is not None:
            return Library.TRANSFORMERS
        if self.path is not None and (self.path.name == tensors.WEIGHTS or self.path.is_dir()):
            return Library.AMM_JAX
        return Library.TIMM if self.settings.architecture else None

    @property
    def folder(self) -> str:
        """The hub name, or the folder that holds the description."""
        if self.path is None:
            return self.name
        return os.fspath(self.path if self.path.is_dir() else self.path.parent)

    def describe(self) -> Description:
        if self.library is Library.TRANSFORMERS:
            from amm_jax.models.pytorch import transformers_models

            return transformers_models.describe(self)
        described = self.settings.described(self.library)
        if self.library is Library.ONNX and self.path is not None:
            size, channels = onnx_files.input_format(self.path)
            return dataclasses.replace(
                described, size=size or described.size, channels=channels or described.channels
            )
        return described

    def weights(self) -> epath.Path:
        """Downloads them, if they are on the hub."""
        return self.path or _download(self.name, *HUB_WEIGHTS)


def _download(name: str, *files: str) -> epath.Path:
    """The first of `files` that the hub has."""
    import huggingface_hub

    errors = []
    for file in files:
        try:
            return epath.Path(huggingface_hub.hf_hub_download(name, file))
        except Exception as error:  # the hub client raises its HTTP library's own errors too
            errors.append(error)
    raise InputError(
        f"{name} is neither a local path nor a Hugging Face model with {files[0]}: {errors[0]}"
    ) from errors[0]


def _settings(path: epath.Path) -> Settings:
    content = storage.read(path)
    if content is None:
        return Settings()
    try:
        found = json.loads(content)
        return Settings.model_validate({**(found.get("pretrained_cfg") or {}), **found})
    except (ValueError, AttributeError, TypeError) as error:
        raise InputError(f"{path} is no JSON object that describes a model: {error}") from error


def _local(name: str) -> epath.Path:
    if storage.is_remote(name):
        return storage.absolute(name)
    return epath.Path(os.path.abspath(os.path.expanduser(name)))


def names_files(name: str) -> bool:
    """Whether this is a path or a hub name, and not the bare name of an architecture."""
    return "/" in name or os.sep in name or (_local(name) / "config.json").exists()


def find(source: str | os.PathLike[str]) -> Source:
    """A file, a folder that holds a model, or a Hugging Face name."""
    name = os.fspath(source)
    path = _local(name)
    if not storage.exists(path):
        if path.suffix.lower() in _FILE_SUFFIXES or not _HUB_NAME.fullmatch(name):
            raise InputError(f"There is no model at {path}.")
        found = Source(name, None, _settings(_download(name, "config.json")))
        if found.library is None:
            raise InputError(f"{name} is a model of neither timm nor transformers.")
        return found
    with storage.reading(path):
        return _in_files(name, path)


def _in_files(name: str, path: epath.Path) -> Source:
    if path.is_dir():
        steps = sorted(p for p in path.glob("step-*") if "tmp" not in p.name)
        path = steps[-1] if steps else path
        files = (path / file for file in (tensors.WEIGHTS, *HUB_WEIGHTS, "model.onnx"))
        path = next((file for file in files if file.exists()), path)
    folder = path if path.is_dir() else path.parent
    beside = tensors.DESCRIPTION if path.name == tensors.WEIGHTS else "config.json"
    settings = _settings(folder / beside)
    if path.is_dir() and settings.model_type is None:
        settings = Settings()
    return Source(name, path, settings)


def describe(source: str | os.PathLike[str]) -> Description:
    """What a model's files say of its input and its classes."""
    return find(source).describe()
