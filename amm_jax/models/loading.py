"""Trained models from files and from the hub: PyTorch's, ONNX, Orbax's and our own."""

import dataclasses
import os
import warnings
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import numpy as np
from etils import epath

from amm_jax.errors import InputError
from amm_jax.models import building, functions, sources, tensors
from amm_jax.models.architecture import Architecture, template
from amm_jax.models.building import Design
from amm_jax.models.description import Library, Normalisation
from amm_jax.models.heads import require_head
from amm_jax.models.model import Model
from amm_jax.models.networks import NETWORKS, ResNet, network
from amm_jax.models.onnx_files import OnnxModel
from amm_jax.models.probes import probes
from amm_jax.models.pytorch import resnet_weights, state_dicts, transformers_models
from amm_jax.models.pytorch.blueprint import Blueprint
from amm_jax.models.sources import Source
from amm_jax.models.tensors import Tensors

Shape = tuple[int, ...]
_ANY_CLASSES = 2


class Pretrained(NamedTuple):
    """A model whose trunk is loaded. The values of its `new` variables mean nothing."""

    model: Model
    new: frozenset[str]

    def loaded(self) -> Tensors:
        return tensors.flatten(tensors.without(self.model.variables, self.new))

    def digest(self) -> str:
        return tensors.content_digest(self.loaded())


def _filled(
    architecture: Architecture,
    weights: Tensors,
    input_shape: Shape,
    exact: bool = False,
    new: Collection[str] = (),
) -> Model:
    blank = template(architecture, input_shape)
    zeros = {n: np.zeros(x.shape, x.dtype) for n, x in tensors.by_name(blank).items() if n in new}
    variables = tensors.unflatten(blank, weights | zeros)
    used = tensors.flatten(variables)
    # A checkpoint may hold an optimiser's state too, but never layers that the model lacks.
    state_dicts.refuse_extra(
        [n for n in weights if n not in used and (exact or n.split("/")[0] in variables)]
    )
    tensors.require_finite(used)
    return Model(architecture, jax.device_put(variables))


def _resnet(
    weights: Tensors, name: str, normalisation: Normalisation | None, classes: int | None = None
) -> Pretrained:
    """The built-in ResNet with PyTorch's weights, and a new head if `classes` is given."""
    weights = resnet_weights.converted(weights)
    new = frozenset(["params/fc/kernel", "params/fc/bias"] if classes else [])
    if classes is None and "params/fc/bias" not in weights:
        raise InputError(
            "A built-in ResNet ends in one linear layer with a bias, and these weights do not. Set "
            "model.name to your own module, as module:attribute."
        )
    channels = weights["params/conv1/kernel"].shape[2]
    normalisation = normalisation or Normalisation((0.0,), (1.0,))
    normalisation.require_channels(channels)
    classes = classes or len(weights["params/fc/bias"])
    architecture = network(
        name, classes, mean=normalisation.mean, std=normalisation.std, trim=False
    )
    return Pretrained(_filled(architecture, weights, (32, 32, channels), True, new), new)


def _pytorch_design(found: Source, design: Design | None, shape: Shape | None) -> str | Blueprint:
    """The name of a built-in ResNet, or a blueprint. It comes before any download of weights."""
    if design is None or isinstance(design, str):
        named = found if design is None else building.source_of(design)
        if named.settings.is_plain_resnet and named.library is Library.TIMM:
            return str(named.settings.architecture)
        return building.library_blueprint(named, shape)
    own = building.own_design(design, _ANY_CLASSES)
    if not isinstance(own, Blueprint):
        raise InputError(f"{found.name} holds PyTorch weights, and the architecture is JAX's.")
    return own


def _pytorch_weights(found: Source) -> Tensors:
    whole = found.path is None or found.path.is_dir() or found.path.name in sources.HUB_WEIGHTS
    if found.library is Library.TRANSFORMERS and whole:
        return transformers_models.read(found)
    return state_dicts.read(found.weights())


def _load_pytorch(
    found: Source, design: Design | None, normalisation: Normalisation | None, shape: Shape | None
) -> Model:
    if found.library is Library.TRANSFORMERS:
        transformers_models.require_head(found)
    elif found.settings.num_classes == 0:
        raise InputError(f"{found.name} has no classes. It can be train.init, but not a target.")
    made = _pytorch_design(found, design, shape)
    if isinstance(made, str):
        return _resnet(_pytorch_weights(found), made, normalisation).model
    return made.load(_pytorch_weights(found), normalisation)


def _load_onnx(path: epath.Path, normalisation: Normalisation | None, shape: Shape | None) -> Model:
    if shape is None:
        raise InputError(f"{path} does not fix the size of its images: give their shape.")
    model = OnnxModel(path, normalisation)
    return Model(*functions.on_host(model, probes(shape), model.digest))


def _read_jax(path: epath.Path) -> Tensors:
    weights = _read_orbax(path) if path.is_dir() else tensors.read(path)
    if not any(name.startswith("params/") for name in weights):
        weights = {f"params/{name}": value for name, value in weights.items()}
    return weights


def _read_orbax(path: epath.Path) -> Tensors:
    from amm_jax.models import checkpoint  # Orbax takes seconds to import

    try:
        return tensors.flatten(checkpoint.load_standard(path))
    except Exception as error:  # Orbax has no common error type
        raise InputError(f"Cannot read {path} as an Orbax checkpoint: {error}") from error


def _load_jax(
    found: Source, design: Design | None, shape: Shape | None, classes: int | None
) -> Model:
    """From Orbax's checkpoints, and from those that an audit wrote."""
    settings, path = found.settings, found.weights()
    design = design or settings.architecture
    shape = settings.input_shape or shape
    weights = _read_jax(path)
    if shape is None or not (design or settings.init):
        raise InputError(
            f"{path} does not say what model it holds: give its architecture and input shape."
        )
    classes = settings.outputs or classes
    normalisation = settings.normalisation
    if isinstance(design, str) and design in NETWORKS and settings.init is None:
        if "params/fc/bias" not in weights:
            raise InputError(
                f"{path} holds no built-in {design}: give the Flax module that it was trained with."
            )
        classes = len(weights["params/fc/bias"])
    if classes is None and building.is_factory(design):
        raise InputError(f"{path} does not say how many classes it has: give the module itself.")
    classes = classes or _ANY_CLASSES
    if settings.init is None:
        assert design is not None
        architecture = building.make_architecture(design, classes, shape, normalisation)
        return _filled(architecture, weights, shape)
    start = load_pretrained(settings.init, design, classes, shape, normalisation)
    if start.digest() != settings.init_digest:
        raise InputError(f"{path} was trained from other weights than {settings.init} now holds.")
    return _filled(start.model.architecture, start.loaded() | weights, shape)


def normalisation_of(found: Source, design: Design | None) -> Normalisation | None:
    """As the model's own files give it, or else the files of its architecture."""
    return found.describe().normalisation or building.describe(design).normalisation


def load_model(
    source: str | os.PathLike[str],
    architecture: Design | None = None,
    *,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    input_shape: Sequence[int] | None = None,
) -> Model:
    """A trained model from a checkpoint, an ONNX file, a folder or a Hugging Face name.

    What is not given is read from the description beside the weights. PyTorch and ONNX models with
    no `mean` and `std` from either place take the pixels as they are. An Orbax checkpoint that
    amm-jax did not write needs `architecture` and `input_shape`.
    """
    found = sources.find(source)
    normalisation = Normalisation.of(mean, std)
    if found.library is not Library.AMM_JAX and (mean is None or std is None):
        described = normalisation_of(found, architecture)
        if described is None:
            warnings.warn(
                "No mean and std were given or found: the pixels are not normalised.", stacklevel=2
            )
        else:
            normalisation = dataclasses.replace(
                described,
                mean=described.mean if mean is None else tuple(map(float, mean)),
                std=described.std if std is None else tuple(map(float, std)),
            )
    shape = None if input_shape is None else tuple(input_shape)
    return load_source(found, architecture, normalisation, shape)


def load_source(
    found: Source,
    design: Design | None,
    normalisation: Normalisation | None,
    input_shape: Shape | None,
    classes: int | None = None,
) -> Model:
    """`classes` is for a function that makes a Flax module, if the files do not give them."""
    if found.library is Library.ONNX:
        shape = input_shape or found.describe().input_shape
        return _load_onnx(found.weights(), normalisation, shape)
    if found.library is not Library.AMM_JAX:
        return _load_pytorch(found, design, normalisation, input_shape)
    if normalisation is not None:
        raise InputError(
            "mean and std are for PyTorch weights: a Flax model normalises its own input."
        )
    return _load_jax(found, design, input_shape, classes)


def load_pretrained(
    source: str,
    design: Design | None,
    classes: int,
    input_shape: Shape,
    normalisation: Normalisation | None = None,
) -> Pretrained:
    """The weights in `source`, but for a new head with that many classes."""
    found = sources.find(source)
    if found.library is Library.ONNX:
        raise InputError("An ONNX file can only be queried, so it cannot be train.init.")
    if found.library is Library.AMM_JAX:
        design = design or found.settings.architecture
        if design is None:
            raise InputError(f"{source} does not say what model it holds: set model.name.")
        normalisation = normalisation or found.describe().normalisation
        architecture = building.make_architecture(design, classes, input_shape, normalisation)
        new = frozenset(require_head(architecture, input_shape, "train.init").names)
        return Pretrained(
            _filled(architecture, _read_jax(found.weights()), input_shape, new=new), new
        )
    normalisation = normalisation or normalisation_of(found, design)
    made = _pytorch_design(found, design, input_shape)
    weights = _pytorch_weights(found)
    if isinstance(made, str):
        if normalisation is None:
            raise InputError(
                f"{source} does not say how its input was normalised. Put a config.json beside it, "
                'such as {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}.'
            )
        return _resnet(weights, made, normalisation, classes)
    return Pretrained(*made.load_trunk(weights, normalisation, classes, input_shape))


def input_channels(model: object) -> int | None:
    """The channels that a ResNet takes, where its weights say."""
    if isinstance(model, Model) and isinstance(model.architecture, ResNet):
        return model.variables["params"]["conv1"]["kernel"].shape[2]
    return None
