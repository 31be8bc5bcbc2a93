"""Format 1's mark: a coarse grid of tints, which one twin adds and the other subtracts.

The grid is stretched over the image and is its own mirror image, so a trainer's resizing, cropping
and flipping leave it much the same. The arithmetic is exact, on any machine.
"""

import functools
import hashlib

import numpy as np
from jaxtyping import Float, Int16, UInt8

Pixels = UInt8[np.ndarray, "h w c"]

# Networks respond to a tint about twice as much as to a change of brightness.
_TINTS = np.array([[1, -1, -1], [-1, 1, -1], [-1, -1, 1], [-1, 1, 1], [1, -1, 1], [1, 1, -1]])
_SHADES = np.array([[1, 1, 1], [-1, -1, -1]])
_TINT_ROWS, _SHADE_ROWS = 4, 6
_COLUMNS = 4
_BLENDED = 8  # cells blend over an eighth of their side, since an edge would show in a clear sky
_STEPS = 16  # of a blend


def is_grey(pixels: Pixels) -> bool:
    step = max(1, min(pixels.shape[:2]) // 64)
    sample = pixels[::step, ::step]
    return bool((sample == sample[..., :1]).all())


def _cells(key: str, number: int, grey: bool) -> Float[np.ndarray, "rows columns 3"]:
    choices, rows = (_SHADES, _SHADE_ROWS) if grey else (_TINTS, _TINT_ROWS)
    stream = hashlib.shake_256(f"mark {key} {number}".encode()).digest(rows * _COLUMNS // 2)
    left = choices[np.frombuffer(stream, np.uint8) % len(choices)].reshape(rows, -1, 3)
    return np.concatenate([left, left[:, ::-1]], axis=1).astype(np.float32)


@functools.lru_cache(maxsize=8)
def _shares(length: int, cells: int) -> Float[np.ndarray, "length cells"]:
    """Each cell's share of each pixel, in whole steps."""
    centres = (2 * np.arange(length)[:, None] + 1) * cells
    past_borders = centres - 2 * length * np.arange(1, cells)
    steps = (past_borders * _BLENDED * _STEPS + length * (_STEPS + 1)) // (2 * length)
    beyond = np.clip(steps, 0, _STEPS)
    return -np.diff(beyond, axis=1, prepend=_STEPS, append=0).astype(np.float32)


def mark(
    key: str, number: int, shape: tuple[int, ...], grey: bool, levels: int
) -> Int16[np.ndarray, "h w c"]:
    """For the upright image at that place in a collection."""
    height, width, channels = shape
    cells = _cells(key, number, grey)[..., :channels]
    bands = (_shares(width, _COLUMNS) @ cells).reshape(len(cells), -1)
    down = _shares(height, len(cells))
    differs = np.diff(down, axis=0, prepend=-1).any(axis=1)  # most rows repeat the one above
    rows = np.rint(down[differs] @ bands * levels / _STEPS**2).astype(np.int16)
    return rows[np.cumsum(differs) - 1].reshape(shape)


def twin(pixels: Pixels, mark: Int16[np.ndarray, "h w c"], side: int) -> Pixels:
    moved = pixels - mark if side else pixels + mark
    return np.clip(moved, 0, 255, out=moved).astype(np.uint8)
