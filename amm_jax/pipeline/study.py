"""The setting of an audit: its data, who trains on what, and the given target if there is one."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

from amm_jax.config import Config
from amm_jax.config.schema import Train
from amm_jax.data import labels, sources
from amm_jax.data.dataset import Dataset
from amm_jax.data.decoding import Format
from amm_jax.data.split import Split, make_split
from amm_jax.digest import digest
from amm_jax.errors import InputError
from amm_jax.models import loading, tensors
from amm_jax.models.architecture import PureFunctions
from amm_jax.models.model import (
    Architecture,
    Model,
    count_outputs,
    for_queries,
    init_model,
    map_pixels,
)
from amm_jax.models.networks import Network, network
from amm_jax.pipeline.extensions import Extensions, fingerprint
from amm_jax.pipeline.lab import Lab, Subject
from amm_jax.pipeline.plan import Plan
from amm_jax.progress import Progress
from amm_jax.runtime import devices
from amm_jax.runtime.folder import RunFolder
from amm_jax.signals import Predict
from amm_jax.training import Recipe
from amm_jax.views import to_unit


@dataclasses.dataclass(frozen=True)
class Study:
    config: Config
    extensions: Extensions
    plan: Plan
    folder: RunFolder
    lab: Lab
    data: Dataset
    split: Split
    given: Subject | None
    architecture: Architecture | None  # of the models that it trains
    model_name: str | None
    recipe: Recipe


def _class_names(setting: list[str] | str | None) -> list[str] | str | None:
    if not isinstance(setting, str) or setting == labels.NUMBERS:
        return setting
    try:
        return [
            line.strip()
            for line in Path(setting).read_text(encoding="utf-8-sig").splitlines()
            if line.strip()
        ]
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(
            'data.classes is a list of names, "numbers", or a UTF-8 file with a name on each '
            f"line: {error}"
        ) from error


def make_architecture(own: Any, name: str | None, classes: int) -> Architecture:
    if own is None:
        if name is None:
            raise InputError("Set model.name: the shadows need the target's architecture.")
        return network(name, classes)
    if callable(own) and not isinstance(own, nn.Module):
        own = own(num_classes=classes)
    if isinstance(own, tuple) and len(own) == 2:
        own = PureFunctions(*own)
    if not isinstance(own, nn.Module | PureFunctions):
        raise InputError(
            "An architecture is a Flax linen module, a pair (init, apply), or a function of "
            f"num_classes that returns one. This is {type(own).__name__}."
        )
    return own


def _recipe(config: Config, optimizer: Any) -> Recipe:
    recipe = Recipe(**(config.train or Train()).model_dump())
    if isinstance(optimizer, optax.GradientTransformation):
        return dataclasses.replace(recipe, optimizer=lambda _: optimizer)
    return dataclasses.replace(recipe, optimizer=optimizer or recipe.optimizer)


def given_target(
    config: Config, extensions: Extensions, input_shape: tuple[int, ...] | None, classes: int
) -> Predict | None:
    if extensions.target is not None or config.target is None or config.target.path is None:
        return extensions.target
    target = config.target
    path, description = loading.locate(config.target.path)
    if loading.is_torch(path) and target.mean is None and "mean" not in description:
        raise InputError(
            f"{path} does not say how its input was normalised. Set target.mean and target.std as "
            "in training: 0 and 1 if it was not."
        )
    own = extensions.architecture and make_architecture(extensions.architecture, None, classes)
    architecture = (
        description.get("architecture")
        if own is None and config.model.name is None
        else own or config.model.name
    )
    return loading.load_model(
        config.target.path, architecture, mean=target.mean, std=target.std, input_shape=input_shape
    )


def model_digest(predict: Predict, input_shape: tuple[int, ...]) -> str:
    if isinstance(predict, Model) and isinstance(predict.architecture, Network):
        settings = {
            field.name: getattr(predict.architecture, field.name)
            for field in dataclasses.fields(predict.architecture)
            if field.name not in ("parent", "name")
        }
        return digest(
            type(predict.architecture).__name__,
            settings,
            tensors.content_digest(tensors.flatten(predict.variables)),
        )
    pytree = for_queries(predict, input_shape)
    images = np.zeros((2, *input_shape), np.float32)
    return digest(
        fingerprint(lambda model, x: model(x), pytree, images),
        tensors.content_digest(tensors.flatten(pytree)),
    )


def _require_logits(target: Predict, data: Dataset) -> None:
    if isinstance(target, Model) and isinstance(target.architecture, Network):
        return
    out = np.asarray(target(to_unit(jax.numpy.asarray(data.images[:2]))), np.float32)
    if (out >= 0).all() and np.allclose(out.sum(1), 1, atol=1e-2):
        raise InputError(
            "The target returns probabilities. Remove its softmax: an audit needs the logits."
        )


def _read(config: Config, wanted: Format, folder: RunFolder) -> Dataset:
    # A mapped file must be on this host's disk; it lives on after its folder has gone.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        cache = Path(folder.shared / "artifacts") if folder.is_local else Path(scratch)
        if config.data.source is not None:
            return sources.load(config.data.source, wanted, cache)
        return sources.load_sides(
            str(config.data.members), str(config.data.non_members), wanted, cache
        )


def prepare(
    config: Config, extensions: Extensions, plan: Plan, folder: RunFolder, progress: Progress
) -> Study:
    description: dict[str, Any] = {}
    target, size, channels = extensions.target, config.data.size, config.data.channels
    if target is None and config.target and config.target.path:
        path, description = loading.locate(config.target.path)
        target = given_target(config, extensions, None, 0) if loading.is_torch(path) else None
        shape = (
            description.get("input_shape")
            or np.roll(description.get("input_size", []), -1).tolist()
        )
        size, channels = size or shape[:2], channels or (shape[2] if shape else None)
    wanted = Format(
        (size[0], size[1]) if size else None, channels or loading.input_channels(target)
    )
    names = _class_names(config.data.classes)
    with progress.task("Reading the data", 1):
        data = _read(config, wanted, folder)
    if target is None and config.target:
        target = given_target(
            config, extensions, data.input_shape, len(labels.resolve(data, names).classes)
        )
    data = labels.resolve(
        data, names, None if target is None else count_outputs(target, data.input_shape)
    )
    if target is not None and data.is_member is None:
        raise InputError(
            "A given target needs its members: set data.members and data.non_members, or give "
            "the data a member column."
        )
    if target is not None:
        _require_logits(target, data)
    split = make_split(data, config.seed, config.data.train_size, config.data.population)
    for name, attack in plan.attacks.items():
        if attack.needs_population and not len(split.population):
            raise InputError(
                f"{name} needs a population, and too few records are left for one. Add records, "
                "or change attacks.names."
            )

    architecture = None
    model_name = config.model.name or description.get("architecture") or (None if target else "cnn")
    if target is None or plan.shadows:
        architecture = make_architecture(extensions.architecture, model_name, len(data.classes))
        template = jax.eval_shape(
            lambda: init_model(architecture, jax.random.key(0), data.input_shape)
        )
        outputs = count_outputs(template, data.input_shape)
        if outputs < len(data.classes):
            raise InputError(
                f"The architecture has {outputs} outputs, and the data {len(data.classes)} classes."
            )
    given = target and Subject(
        "target", model_digest(target, data.input_shape), lambda: target, split.members
    )
    fitting = devices.default_batch_size(map_pixels(target or architecture, data.input_shape))
    lab = Lab(folder, progress, data.input_shape, config.run.batch_size or fitting)
    return Study(
        config,
        extensions,
        plan,
        folder,
        lab,
        data,
        split,
        given,
        architecture,
        model_name,
        _recipe(config, extensions.optimizer),
    )
