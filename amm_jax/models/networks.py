"""The built-in architectures. Each takes pixels in [0, 1] and normalises them itself."""

import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from amm_jax.errors import InputError
from amm_jax.models.barrier import kept
from amm_jax.models.conv import max_pool, relu
from amm_jax.models.layers import Conv, GroupNorm, Norm, per_channel


class Network(nn.Module):
    """Normalisation, a body, and a linear head on the body's features."""

    num_classes: int
    mean: tuple[float, ...] = (0.5,)
    std: tuple[float, ...] = (0.25,)
    trim: bool = True
    dtype: str = "float32"
    group_norm: ClassVar[bool] = False  # in place of batch norm

    @property
    def keeps_resolution(self) -> bool:
        """Whether its first maps are as large as the image, and so take far more memory."""
        return False

    def body(self, x: Float[Array, "b h w c"], train: bool) -> Float[Array, "b features"]:
        raise NotImplementedError

    @nn.compact
    def __call__(
        self, images: Float[Array, "b h w c"], train: bool = False, head: bool = True
    ) -> Float[Array, "b out"]:
        mean, std = (per_channel(jnp.asarray(v, images.dtype)) for v in (self.mean, self.std))
        features = self.body((images - mean) / std, train)
        return nn.Dense(self.num_classes, name="fc")(features) if head else features

    @nn.nowrap
    def conv(
        self, name: str, features: int, kernel: int = 3, stride: int = 1, norm: bool = True
    ) -> Callable[[Float[Array, "h w b cin"], bool], Float[Array, "oh ow b cout"]]:
        grouped = norm and self.group_norm
        conv = Conv(
            features, kernel, stride, norm and not grouped, self.trim, self.dtype, name=name
        )
        if not grouped:
            return conv
        return lambda x, train: GroupNorm(name=f"{name}.group_norm")(kept(conv(x, train)))

    @nn.nowrap
    def dense(self, x: Float[Array, "*b cin"], features: int) -> Float[Array, "*b cout"]:
        return nn.Dense(features, dtype=None if self.dtype == "float32" else self.dtype)(x).astype(
            x.dtype
        )


def _spatial_first(x: Float[Array, "b h w c"]) -> Float[Array, "h w b c"]:
    return x.transpose(1, 2, 0, 3)


class MLP(Network):
    widths: tuple[int, ...] = (256, 128)

    def body(self, x: Float[Array, "b h w c"], train: bool) -> Float[Array, "b features"]:
        x = x.reshape(len(x), -1)
        for width in self.widths:
            x = relu(self.dense(x, width))
        return x


class CNN(Network):
    """Two strided convolutions and a wide hidden layer."""

    def body(self, x: Float[Array, "b h w c"], train: bool) -> Float[Array, "b features"]:
        x = relu(self.conv("conv1", 16, kernel=5, stride=2)(_spatial_first(x), train))
        x = relu(self.conv("conv2", 32, stride=2)(x, train))
        x = x.transpose(2, 0, 1, 3).reshape(x.shape[2], -1)
        return relu(self.dense(x, 128))


class Stem(NamedTuple):
    kernel: int
    stride: int
    pools: bool


class ResNet(Network):
    """torchvision's ResNet (He et al. 2016), with its layer names."""

    blocks: tuple[int, ...] = (2, 2, 2, 2)
    bottleneck: bool = False
    small_stem: bool = False

    @property
    def keeps_resolution(self) -> bool:
        return self.stem.stride == 1

    @property
    def stem(self) -> Stem:
        return Stem(3, 1, False) if self.small_stem else Stem(7, 2, True)

    def body(self, x: Float[Array, "b h w c"], train: bool) -> Float[Array, "b features"]:
        x = self.conv("conv1", 64, self.stem.kernel, self.stem.stride)(_spatial_first(x), train)
        # The ReLU commutes with the pooling, after which the map is a quarter the size.
        x = relu(max_pool(x) if self.stem.pools else x)
        for stage, count in enumerate(self.blocks):
            for block in range(count):
                stride = 2 if stage and not block else 1
                x = self.block(x, f"layer{stage + 1}.{block}", 64 * 2**stage, stride, train)
        return x.mean((0, 1))

    @nn.nowrap
    def block(self, x: Array, name: str, width: int, stride: int, train: bool) -> Array:
        layers = [(width, 3, stride), (width, 3, 1)]
        if self.bottleneck:
            layers = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        y = x
        for i, layer in enumerate(layers):
            y = self.conv(f"{name}.conv{i + 1}", *layer)(relu(y) if i else y, train)
        if stride > 1 or x.shape != y.shape:
            x = self.conv(f"{name}.downsample", y.shape[-1], 1, stride)(x, train)
        return relu(x + y)


class OtherStemResNet(ResNet):
    """With only a part of its stem changed for small images. The weights do not show that."""

    own_stem: Stem = Stem(3, 1, True)

    @property
    def stem(self) -> Stem:
        return self.own_stem


class WideResNet(Network):
    """WRN-28-2 (Zagoruyko and Komodakis 2016), with pre-activation blocks."""

    @property
    def keeps_resolution(self) -> bool:
        return True

    def body(self, x: Float[Array, "b h w c"], train: bool) -> Float[Array, "b features"]:
        def activate(x: Array, name: str) -> Array:
            if self.group_norm:
                return relu(GroupNorm(name=f"{name}.group_norm")(x))
            scale, shift = Norm(x.shape[-1], name=name)(x if train else None)
            return relu(x * per_channel(scale) + per_channel(shift))

        x = self.conv("conv1", 16, norm=False)(_spatial_first(x), train)
        for stage, width in enumerate((32, 64, 128)):
            for block in range(4):
                name, stride = f"layer{stage + 1}.{block}", 2 if stage and not block else 1
                y = activate(x, f"{name}.norm")
                if not block:
                    x = self.conv(f"{name}.downsample", width, 1, stride, norm=False)(y, train)
                y = relu(self.conv(f"{name}.conv1", width, 3, stride)(y, train))
                x = kept(x + self.conv(f"{name}.conv2", width, norm=False)(y, train))
        return activate(x, "norm").mean((0, 1))


class ViT(Network):
    """A small pre-norm vision transformer over at most 8x8 patches, mean-pooled."""

    width: int = 128
    depth: int = 4
    heads: int = 4

    def body(self, x: Float[Array, "b h w c"], train: bool) -> Float[Array, "b features"]:
        batch, height, width, _ = x.shape
        patch = max(2, -(-max(height, width) // 8))
        x = jnp.pad(x, ((0, 0), (0, -height % patch), (0, -width % patch), (0, 0)))
        x = x.reshape(batch, x.shape[1] // patch, patch, x.shape[2] // patch, -1).swapaxes(2, 3)
        x = self.dense(x.reshape(batch, x.shape[1] * x.shape[2], -1), self.width)
        x += self.param("position", nn.initializers.normal(0.02), (1, *x.shape[1:]))
        for _ in range(self.depth):
            x += nn.MultiHeadDotProductAttention(self.heads)(nn.LayerNorm()(x))
            x += self.dense(nn.gelu(self.dense(nn.LayerNorm()(x), 2 * self.width)), self.width)
        return nn.LayerNorm()(x).mean(1)


class GroupNormCNN(CNN):
    group_norm = True


class GroupNormResNet(ResNet):
    group_norm = True


class GroupNormWideResNet(WideResNet):
    group_norm = True


GROUP_NORM = "_groupnorm"
NETWORKS: dict[str, Callable[..., Network]] = {
    "mlp": MLP,
    "cnn": CNN,
    "resnet18": ResNet,
    "resnet18_3x3": functools.partial(ResNet, small_stem=True),
    "resnet18_3x3_pool": functools.partial(OtherStemResNet, own_stem=Stem(3, 1, True)),
    "resnet18_3x3_stride2_pool": functools.partial(OtherStemResNet, own_stem=Stem(3, 2, True)),
    "resnet18_no_pool": functools.partial(OtherStemResNet, own_stem=Stem(7, 2, False)),
    "resnet34": functools.partial(ResNet, blocks=(3, 4, 6, 3)),
    "resnet50": functools.partial(ResNet, blocks=(3, 4, 6, 3), bottleneck=True),
    "wrn28_2": WideResNet,
    "vit": ViT,
    "cnn_groupnorm": GroupNormCNN,
    "resnet18_groupnorm": GroupNormResNet,
    "resnet18_3x3_groupnorm": functools.partial(GroupNormResNet, small_stem=True),
    "resnet34_groupnorm": functools.partial(GroupNormResNet, blocks=(3, 4, 6, 3)),
    "resnet50_groupnorm": functools.partial(GroupNormResNet, blocks=(3, 4, 6, 3), bottleneck=True),
    "wrn28_2_groupnorm": GroupNormWideResNet,
}


def with_group_norm(name: str) -> str:
    """The name of a built-in network's form with group norm, if it has one; else `name`."""
    return name + GROUP_NORM if name + GROUP_NORM in NETWORKS else name


def network(name: str, num_classes: int, **options: object) -> Network:
    if name not in NETWORKS:
        raise InputError(f"There is no model {name!r}. Choose from {', '.join(NETWORKS)}.")
    return NETWORKS[name](num_classes=num_classes, **options)


def other_stems(architecture: object) -> dict[str, Network]:
    """The other built-in networks that a ResNet's PyTorch weights fit just as well."""
    if not isinstance(architecture, ResNet) or architecture.trim:
        return {}
    own = architecture
    options = {"mean": own.mean, "std": own.std, "trim": False}
    return {
        name: other
        for name in NETWORKS
        if isinstance(other := network(name, own.num_classes, **options), ResNet)
        and (other.blocks, other.bottleneck) == (own.blocks, own.bottleneck)
        and other.group_norm == own.group_norm
        and other.stem.kernel == own.stem.kernel
        and other.stem != own.stem
    }
