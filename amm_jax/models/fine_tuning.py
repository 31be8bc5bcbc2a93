"""Training that starts from pretrained weights, and keeps some of them as they are."""

import dataclasses
import fnmatch
import functools
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from amm_jax.errors import InputError
from amm_jax.models import heads, modes, tensors
from amm_jax.models.architecture import (
    Architecture,
    Custom,
    Head,
    Variables,
    apply_inference,
    apply_training,
    as_logits,
    init_variables,
    template,
)
from amm_jax.models.identity import model_digest
from amm_jax.models.loading import Pretrained
from amm_jax.models.model import Model
from amm_jax.models.networks import Network, ResNet
from amm_jax.models.probes import probes
from amm_jax.models.pytorch import resnet_weights

TRUNK = "trunk"


def frozen_names(
    architecture: Architecture,
    input_shape: tuple[int, ...],
    layers: Sequence[str],
    new: frozenset[str] = frozenset(),
) -> frozenset[str]:
    """The full names of the variables in `layers`, which may hold wildcards.

    `TRUNK` stands for all but the head. `new` are the head's variables, where they are known.
    """
    names = list(tensors.by_name(template(architecture, input_shape)))
    shown = map(resnet_weights.pytorch_name, names) if isinstance(architecture, ResNet) else names
    paths = dict(zip(names, map(modes.layer_path, shown), strict=True))
    frozen: set[str] = set()
    for layer in layers:
        if layer == TRUNK:
            head = new or heads.require_head(architecture, input_shape, "train.freeze").names
            frozen |= set(names).difference(head)
            continue
        pattern = modes.layer_path(f"/{layer}")
        matching = {name for name, path in paths.items() if _starts_with(path, pattern)}
        if not matching:
            tops = ", ".join(dict.fromkeys(path[0] for path in paths.values() if path))
            raise InputError(
                f'train.freeze: the model has no layer {layer!r}. Give "{TRUNK}" for all but the '
                f"head, or choose from {tops} and what they hold."
            )
        frozen |= matching
    if frozen & new:
        raise InputError(f"train.freeze holds {min(frozen & new)}, which is of the new head.")
    if frozen.issuperset(name for name in names if name.startswith("params")):
        raise InputError("train.freeze leaves nothing to train.")
    return frozenset(frozen)


def _starts_with(path: Sequence[str], pattern: Sequence[str]) -> bool:
    return len(path) >= len(pattern) and all(map(fnmatch.fnmatchcase, path, pattern))


@dataclasses.dataclass(frozen=True)
class HeadAlone(Custom):
    """A last layer, for "images" that hold the trunk's features.

    Their width runs over an image and, if there are flips, its mirror image. So a flip in training
    picks the features that the whole model would have computed.
    """

    layer: Head

    def infer(
        self, variables: Variables, images: Float[Array, "b 1 views features"], head: bool = True
    ) -> Float[Array, "b out"]:
        features = images[:, 0, 0]
        return heads.apply_head(self.layer, tensors.by_name(variables), features)

    def train(
        self,
        variables: Variables,
        images: Float[Array, "b 1 views features"],
        key: PRNGKeyArray,
        frozen: frozenset[str],
    ) -> tuple[Float[Array, "b out"], Variables]:
        return self.infer(variables, images), {}


@dataclasses.dataclass(frozen=True)
class _LinenTrunk(Custom):
    module: nn.Module

    def infer(
        self, variables: Variables, images: Float[Array, "b h w c"], head: bool = True
    ) -> Float[Array, "b out"]:
        if head:
            return apply_inference(self.module, variables, images, head)
        return heads.head_input(self.module, variables, images)


@dataclasses.dataclass(frozen=True, eq=False)
class FineTuning:
    pretrained: Pretrained
    frozen: frozenset[str]
    input_shape: tuple[int, ...]

    @property
    def architecture(self) -> Architecture:
        return self.pretrained.model.architecture

    @functools.cached_property
    def head(self) -> Head:
        return heads.require_head(self.architecture, self.input_shape, "train.init")

    def start(self, seed: int) -> Variables:
        """The pretrained weights under a head that is drawn from the seed."""
        key = jax.random.key(seed)
        variables = self.pretrained.model.variables
        new = heads.drawn(self.head, variables, key)
        if hidden := self.pretrained.new.difference(new):
            fresh = tensors.by_name(init_variables(self.architecture, key, self.input_shape))
            new |= {name: fresh[name] for name in hidden}
        return tensors.overlay(variables, new)

    def trunk(self) -> Model:
        """A model whose `features` are the head's input."""
        architecture, variables = self.architecture, self.pretrained.model.variables
        if isinstance(architecture, nn.Module) and not isinstance(architecture, Network):
            architecture = _LinenTrunk(architecture)
        return Model(architecture, variables)

    @functools.cached_property
    def trunk_digest(self) -> str:
        return model_digest(self.trunk(), self.input_shape)

    def _is_head_on_features(self, logits: Callable[[Variables, Array], Array]) -> bool:
        variables = self.start(0)
        weights = tensors.by_name(variables)
        images = jax.device_put(probes(self.input_shape))
        with jax.default_matmul_precision("highest"):
            features = self.trunk().features(images)
            if features.shape[1:] != (heads.inputs(self.head, weights),):
                return False
            alone = as_logits(heads.apply_head(self.head, weights, features))
            whole = jax.jit(logits)(variables, images)
        tolerance = 1e-4 * np.abs(alone).max()
        return whole.shape == alone.shape and np.allclose(whole, alone, atol=tolerance)

    @functools.cached_property
    def changes_only_head(self) -> bool:
        """Whether every trained model is a last layer of its own on the same features."""
        trained = set(tensors.by_name(self.pretrained.model.variables)) - self.frozen
        if trained != set(self.head.names):
            return False
        return isinstance(self.architecture, Network) or self._is_head_on_features(
            lambda variables, images: Model(self.architecture, variables)(images)
        )

    @functools.cached_property
    def trains_on_features(self) -> bool:
        """Whether that holds in training too, which a dropout before the head prevents."""

        def in_training(variables: Variables, images: Array) -> Array:
            key = jax.random.key(0)
            return apply_training(self.architecture, variables, images, key, self.frozen)[0]

        built_in = isinstance(self.architecture, Network)
        return self.changes_only_head and (built_in or self._is_head_on_features(in_training))
