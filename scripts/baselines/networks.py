"""The project's architectures in PyTorch, with the names that let weights cross over."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


def _conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)


class ConvNorm(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> None:
        super().__init__(_conv(inputs, outputs, kernel, stride), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = ConvNorm(inputs, outputs, 3, stride), ConvNorm(outputs, outputs)
        self.downsample = ConvNorm(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2(self.conv1(x).relu_()).add_(self.downsample(x)).relu_()


class WideBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(inputs)
        self.conv1, self.conv2 = ConvNorm(inputs, outputs, 3, stride), _conv(outputs, outputs)
        self.downsample = _conv(inputs, outputs, 1, stride) if inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm(x).relu_()
        return self.conv2(self.conv1(y).relu_()).add_(self.downsample(y) if self.downsample else x)


class Network(nn.Module):
    def __init__(self, name: str, shape: tuple[int, int, int], classes: int = 10) -> None:
        super().__init__()
        self.name, (height, width, channels) = name, shape
        if name == "mlp":
            self.Dense_0, self.Dense_1 = (
                nn.Linear(height * width * channels, 256),
                nn.Linear(256, 128),
            )
        elif name == "cnn":
            self.conv1, self.conv2 = ConvNorm(channels, 16, 5, 2), ConvNorm(16, 32, 3, 2)
            self.Dense_0 = nn.Linear(-(-height // 4) * -(-width // 4) * 32, 128)
        elif name == "wrn28_2":
            self.conv1, self.norm = _conv(channels, 16), nn.BatchNorm2d(128)
            self._stages(WideBlock, (16, 32, 64, 128), 4)
        else:
            self.conv1 = (
                ConvNorm(channels, 64, 7, 2) if name == "resnet18" else ConvNorm(channels, 64)
            )
            self._stages(Block, (64, 64, 128, 256, 512), 2)
        self.fc = nn.Linear(512 if name.startswith("resnet") else 128, classes)

    def _stages(self, block: type, widths: tuple[int, ...], depth: int) -> None:
        for i in range(1, len(widths)):
            rest = (block(widths[i], widths[i], 1) for _ in range(depth - 1))
            self.add_module(
                f"layer{i}", nn.Sequential(block(widths[i - 1], widths[i], min(i, 2)), *rest)
            )

    def forward(self, images: Tensor) -> Tensor:
        x = (images - 0.5) / 0.25
        if self.name == "mlp":
            return self.fc(
                self.Dense_1(self.Dense_0(x.permute(0, 2, 3, 1).flatten(1)).relu_()).relu_()
            )
        x = self.conv1(x)
        if self.name == "cnn":
            x = self.conv2(x.relu_()).relu_().permute(0, 2, 3, 1).flatten(1)
            return self.fc(self.Dense_0(x).relu_())
        x = x if self.name == "wrn28_2" else x.relu_()
        x = functional.max_pool2d(x, 3, 2, 1) if self.name == "resnet18" else x
        for name, stage in self.named_children():
            x = stage(x) if name.startswith("layer") else x
        return self.fc((self.norm(x).relu_() if self.name == "wrn28_2" else x).mean((2, 3)))


def copy_weights(network: Network, arrays: dict[str, np.ndarray]) -> Network:
    """Takes an amm-jax model's flattened variables. Taps that it left out see only padding."""
    leaves = {
        "kernel": "weight",
        "scale": "weight",
        "bias": "bias",
        "mean": "running_mean",
        "var": "running_var",
    }
    for name, value in arrays.items():
        _, layer, *inner, leaf = name.split("/")
        module = network.get_submodule(layer)
        module = module[len(inner)] if isinstance(module, ConvNorm) else module
        tensor, source = getattr(module, leaves[leaf]).data, torch.tensor(value)
        if source.ndim == 4:
            top, left = (
                0 if taps == tensor.shape[2] else tensor.shape[2] // 2 for taps in source.shape[:2]
            )
            tensor[:, :, top : top + source.shape[0], left : left + source.shape[1]] = (
                source.permute(3, 2, 0, 1)
            )
        else:
            tensor.copy_(source.t())
    return network


def folded(network: nn.Module, example: Tensor) -> nn.Module:
    """For queries: each batch norm that reads a convolution goes into it, in place."""
    outputs: dict[nn.Conv2d, Tensor] = {}
    inputs: dict[nn.BatchNorm2d, Tensor] = {}

    def record(module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(module, nn.Conv2d):
            outputs[module] = output
        # A map that has changed in place, as by a shortcut, is no longer the convolution's output.
        elif isinstance(module, nn.BatchNorm2d) and not arguments[0]._version:
            inputs[module] = arguments[0]

    with torch.no_grad(), nn.modules.module.register_module_forward_hook(record):
        network(example)
    makers = {id(output): conv for conv, output in outputs.items()}
    for name, norm in list(network.named_modules()):
        if norm in inputs and (conv := makers.get(id(inputs[norm]))):
            fused = nn.utils.fuse_conv_bn_eval(conv, norm)
            conv.weight, conv.bias = fused.weight, fused.bias
            # timm's batch norm holds the activation that follows it.
            network.set_submodule(name, getattr(norm, "act", nn.Identity()))
    return network
