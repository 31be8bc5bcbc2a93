"""Fixed images for asking a model what it is, where the user's own are not at hand."""

import numpy as np
from jaxtyping import Float


def probes(input_shape: tuple[int, ...], count: int = 4) -> Float[np.ndarray, "count h w c"]:
    """Noise over backgrounds of different colours, on the 8-bit grid."""
    rng = np.random.default_rng(0)
    colours = rng.random((count, 1, 1, input_shape[-1]))
    contrast = rng.random((count, 1, 1, 1))
    images = (1 - contrast) * colours + contrast * rng.random((count, *input_shape))
    return np.rint(255 * images).astype(np.float32) / 255
