"""A ResNet-18 as a user would write it in Flax, with the names that let weights cross over."""

import flax.linen as nn
import jax
from jaxtyping import Array, Float


class ConvNorm(nn.Module):
    features: int
    size: int = 3
    stride: int = 1

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"], train: bool) -> Float[Array, "b oh ow d"]:
        window = (self.size, self.size)
        conv = nn.Conv(self.features, window, self.stride, self.size // 2, use_bias=False)
        nn.share_scope(self, conv)
        return nn.BatchNorm(not train, momentum=0.9, name="norm")(conv(x))


class ResNet18(nn.Module):
    @nn.compact
    def __call__(self, images: Float[Array, "b h w c"], train: bool) -> Float[Array, "b 10"]:
        x = jax.nn.relu(ConvNorm(64, 7, 2, name="conv1")((images - 0.5) / 0.25, train))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, width in enumerate((64, 128, 256, 512)):
            for block in range(2):
                name = f"layer{stage + 1}.{block}"
                stride = 2 if stage and not block else 1
                y = jax.nn.relu(ConvNorm(width, 3, stride, name=f"{name}.conv1")(x, train))
                y = ConvNorm(width, name=f"{name}.conv2")(y, train)
                if stride > 1:
                    x = ConvNorm(width, 1, stride, name=f"{name}.downsample")(x, train)
                x = jax.nn.relu(x + y)
        return nn.Dense(10, name="fc")(x.mean((1, 2)))
