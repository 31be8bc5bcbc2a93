"""Random ResNet weights under torchvision's names, and their forward pass in plain NumPy."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

BLOCKS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3), "resnet50": (3, 4, 6, 3)}


def _windows(x, kernel, stride, fill):
    padded = np.pad(x, [(0, 0), (0, 0), *[(kernel // 2, kernel // 2)] * 2], constant_values=fill)
    return sliding_window_view(padded, (kernel, kernel), (2, 3))[:, :, ::stride, ::stride]


def resnet(name, images, classes=10):
    """The state dict, and its logits for normalised images [n, c, h, w]."""
    rng, state = np.random.default_rng(0), {}

    def conv(x, key, norm, width, kernel, stride=1):
        shape = (width, x.shape[1], kernel, kernel)
        state[f"{key}.weight"] = w = rng.standard_normal(shape, np.float32) / np.float32(
            np.prod(shape[1:]) ** 0.5
        )
        bias, mean, scale, var = *rng.normal(0, 0.1, (2, width)), *rng.uniform(0.5, 1.5, (2, width))
        named = {"weight": scale, "bias": bias, "running_mean": mean, "running_var": var}
        state.update({f"{norm}.{leaf}": value.astype(np.float32) for leaf, value in named.items()})
        state[f"{norm}.num_batches_tracked"] = np.array(7)
        y = np.tensordot(_windows(x, kernel, stride, 0), w, ([1, 4, 5], [1, 2, 3]))
        return ((y - mean) / np.sqrt(var + 1e-5) * scale + bias).transpose(0, 3, 1, 2)

    x = _windows(np.maximum(conv(images, "conv1", "bn1", 64, 7, 2), 0), 3, 2, -np.inf).max((4, 5))
    for stage, count in enumerate(BLOCKS[name]):
        for block in range(count):
            at, width, stride, y = (
                f"layer{stage + 1}.{block}",
                64 << stage,
                1 + (stage > 0 and block == 0),
                x,
            )
            layers = (
                [(width, 1), (width, 3, stride), (4 * width, 1)]
                if name == "resnet50"
                else [(width, 3, stride), (width, 3)]
            )
            for i, layer in enumerate(layers, 1):
                y = conv(np.maximum(y, 0), f"{at}.conv{i}", f"{at}.bn{i}", *layer)
            if y.shape != x.shape:
                x = conv(x, f"{at}.downsample.0", f"{at}.downsample.1", y.shape[1], 1, stride)
            x = np.maximum(x + y, 0)
    state["fc.weight"], state["fc.bias"] = (
        rng.normal(0, 0.05, s).astype(np.float32) for s in ((classes, x.shape[1]), classes)
    )
    return state, x.mean((2, 3)) @ state["fc.weight"].T + state["fc.bias"]
