"""The image classifiers that transformers has built in. Code from a model's folder never runs."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from amm_jax.errors import InputError
from amm_jax.models import extras
from amm_jax.models.description import Description, Library, Normalisation
from amm_jax.models.pytorch.blueprint import Blueprint
from amm_jax.models.sources import Source
from amm_jax.models.tensors import Tensors

_LARGEST_CROPPED_SIDE = 384  # ConvNeXt's processor squashes to this side and to larger ones


@contextlib.contextmanager
def _library(source: Source) -> Iterator[Any]:
    """transformers, without its progress bars and its reports on loading."""
    transformers = extras.require("transformers", source.name)
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except InputError:
        raise
    except Exception as error:  # transformers and the hub client have no common error type
        raise InputError(f"transformers cannot load {source.name}: {error}") from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _config(source: Source) -> Any:
    with _library(source) as transformers:
        known = transformers.models.auto.modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
        if source.settings.model_type not in known:
            raise InputError(
                f"{source.name} is a {source.settings.model_type} model, for which transformers "
                "has no image classifier built in, and remote code is never run. If it is a "
                "classifier, load it yourself and name that function in target.factory."
            )
        return transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)


def _processor(source: Source) -> Any:
    """None for a model that was saved without one."""
    with _library(source) as transformers, contextlib.suppress(OSError):
        return transformers.AutoImageProcessor.from_pretrained(
            source.folder, trust_remote_code=False
        )
    return None


def _measured(processor: Any, channels: int) -> tuple[tuple[int, int], Normalisation]:
    """The size and the normalisation of its output, since processors have many ways to set them."""

    def output(colour: tuple[int, ...]) -> np.ndarray:
        image = Image.new("RGB" if channels == 3 else "L", (256, 256), colour[:channels])
        return np.asarray(processor(image, return_tensors="np")["pixel_values"][0], np.float64)

    height, width = output((0, 0, 0)).shape[1:]
    black, white, red = (
        output(colour)[:, height // 2, width // 2] for colour in ((0,) * 3, (255,) * 3, (255, 0, 0))
    )
    std = 1 / (white - black)
    normalisation = Normalisation(
        tuple((-black * std).round(6).tolist()),
        tuple(std.round(6).tolist()),
        reversed_channels=bool(np.abs(red - black).argmax() > 0),
    )
    return (height, width), normalisation


def _with_resizing(description: Description, processor: Any, side: int) -> Description:
    size = dict(getattr(processor, "size", None) or {})
    resized = size.get("shortest_edge") or size.get("height") or side
    crop_pct = getattr(processor, "crop_pct", None)
    squash = not size.get("shortest_edge")
    if crop_pct is None:
        crop_pct = min(side / resized, 1.0)
    elif resized >= _LARGEST_CROPPED_SIDE:
        crop_pct, squash = 1.0, True
    resample = getattr(processor, "resample", None)
    if isinstance(resample, int):
        resample = Image.Resampling(resample)
    interpolation = resample and resample.name.lower()
    return dataclasses.replace(
        description, crop_pct=crop_pct, squash=squash, interpolation=interpolation or "nearest"
    )


def describe(source: Source) -> Description:
    config = _config(source)
    names = tuple(str(config.id2label[number]) for number in sorted(config.id2label))
    unnamed = names == tuple(f"LABEL_{number}" for number in range(len(names)))
    side = getattr(config, "image_size", None)
    described = source.settings.described(Library.TRANSFORMERS)  # a wrapped timm model has these
    description = dataclasses.replace(
        described,
        architecture=None,
        size=described.size or ((side, side) if isinstance(side, int) else None),
        channels=described.channels or getattr(config, "num_channels", 3),
        classes=None if unnamed else names,
    )
    processor = None if described.normalisation else _processor(source)
    if processor is None:
        return description
    with _library(source):
        size, normalisation = _measured(processor, description.channels or 3)
    description = dataclasses.replace(description, size=size, normalisation=normalisation)
    return _with_resizing(description, processor, size[0])


def blueprint(source: Source) -> Blueprint:
    config = _config(source)

    def build(classes: int) -> Any:
        resized = copy.deepcopy(config)
        resized.num_labels = classes
        with _library(source) as transformers:
            classifier = transformers.AutoModelForImageClassification
            return classifier.from_config(resized, trust_remote_code=False)

    return Blueprint(build, describe(source))


def require_head(source: Source) -> None:
    saved_as = _config(source).architectures or []
    if saved_as and not any("ImageClassification" in name for name in saved_as):
        raise InputError(
            f"{source.name} is a {saved_as[0]}, which has no classes. It can be train.init, but "
            "not a target."
        )


def read(source: Source) -> Tensors:
    """The weights that its files hold, under the names that this release gives them."""
    from amm_jax.models.pytorch.modules import seeded, to_numpy

    with _library(source) as transformers, seeded(0):
        module, report = transformers.AutoModelForImageClassification.from_pretrained(
            source.folder, trust_remote_code=False, weights_only=True, output_loading_info=True
        )
    state = module.state_dict().items()
    return {name: to_numpy(value) for name, value in state if name not in report["missing_keys"]}
