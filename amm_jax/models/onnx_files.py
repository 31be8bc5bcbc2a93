"""An ONNX file as a function of NumPy images, run by ONNX Runtime on the CPU."""

import os
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Float

from amm_jax.digest import digest
from amm_jax.errors import InputError
from amm_jax.models import extras
from amm_jax.models.description import Normalisation

_TYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
    "tensor(uint8)": np.uint8,
}


class OnnxModel:
    """Gives the file its images channels first, last or flat, as its input's shape asks."""

    def __init__(self, path: epath.Path, normalisation: Normalisation | None = None) -> None:
        content = path.read_bytes()
        runtime = extras.require("onnxruntime", f"Running {path.name}")
        runtime.disable_telemetry_events()
        options = runtime.SessionOptions()
        options.log_severity_level = 4  # errors are raised, and need not be printed too
        # A large model keeps its weights in files beside it, which are found by its path.
        model = os.fspath(path) if os.path.exists(path) else content
        try:
            self._session = runtime.InferenceSession(model, options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime has no common error type
            raise InputError(f"Cannot read {path} as an ONNX model: {error}") from error
        self.digest = digest(np.frombuffer(content, np.uint8))
        self._normalisation = normalisation
        self._input = self._only_input(path)
        self._output = self._scores(path)
        self._sizes = [size if isinstance(size, int) else None for size in self._input.shape]

    def _only_input(self, path: epath.Path) -> Any:
        inputs = self._session.get_inputs()
        if len(inputs) != 1 or inputs[0].type not in _TYPES or len(inputs[0].shape) not in (2, 4):
            found = ", ".join(f"{i.name}: {i.type} {i.shape}" for i in inputs)
            raise InputError(f"{path} must take one batch of images. It takes {found}.")
        return inputs[0]

    def _scores(self, path: epath.Path) -> str:
        names = [o.name for o in self._session.get_outputs() if o.type in list(_TYPES)[:3]]
        if "logits" not in names and len(names) != 1:
            raise InputError(
                f"{path} must have one output of floats, or one named logits. It has {names}."
            )
        return "logits" if "logits" in names else names[0]

    @property
    def _channels_first(self) -> bool:
        return len(self._sizes) == 4 and (self._sizes[1] in (1, 3) or self._sizes[3] not in (1, 3))

    @property
    def input_format(self) -> tuple[tuple[int, int] | None, int | None]:
        """The height and width, and the channels, where the file fixes them."""
        if len(self._sizes) == 2:
            return None, None
        height, width, channels = np.roll(np.array(self._sizes[1:]), -self._channels_first)
        return (int(height), int(width)) if height and width else None, channels and int(channels)

    def __call__(self, images: Float[np.ndarray, "b h w c"]) -> Float[np.ndarray, "b out"]:
        if self._input.type == "tensor(uint8)":
            images = np.rint(255 * images)
        elif self._normalisation is not None:
            self._normalisation.require_channels(images.shape[-1])
            images = (images - self._normalisation.mean) / self._normalisation.std
        if self._channels_first:
            images = images.transpose(0, 3, 1, 2)
        if len(self._sizes) == 2:
            images = images.reshape(len(images), -1)
        size = self._sizes[0] or len(images)
        padded = np.resize(images, (-(-len(images) // size), size, *images.shape[1:]))
        outputs = [
            self._session.run([self._output], {self._input.name: batch})[0].reshape(size, -1)
            for batch in padded.astype(_TYPES[self._input.type])
        ]
        return np.concatenate(outputs)[: len(images)]


def input_format(path: epath.Path) -> tuple[tuple[int, int] | None, int | None]:
    return OnnxModel(path).input_format
