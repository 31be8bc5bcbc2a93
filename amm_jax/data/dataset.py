"""Labelled 8-bit images, each under the id that it came with."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Int, Shaped, UInt8

from amm_jax.data.names import valid
from amm_jax.digest import digest
from amm_jax.errors import InputError

MAX_RECORDS = 2_000_000
MAX_SIDE = 1024
MAX_CLASSES = 100_000


class Rows:
    """Chosen rows of one or more arrays, read when asked for: the arrays may be mapped files."""

    def __init__(
        self, parts: Sequence[np.ndarray], index: Int[np.ndarray, " n"] | None = None
    ) -> None:
        self.parts, self.starts = tuple(parts), np.cumsum([0, *map(len, parts)])
        self.index = np.arange(self.starts[-1]) if index is None else index
        self.shape = (len(self.index), *parts[0].shape[1:])

    def __len__(self) -> int:
        return len(self.index)

    def take(self, rows: Int[np.ndarray, " k"] | slice) -> "Rows":
        return Rows(self.parts, self.index[rows])

    def __getitem__(self, rows: Int[np.ndarray, " k"] | slice) -> UInt8[np.ndarray, "k h w c"]:
        wanted = self.index[rows]
        out = np.empty((len(wanted), *self.shape[1:]), self.parts[0].dtype)
        for part, start in zip(self.parts, self.starts, strict=False):
            here = (wanted >= start) & (wanted < start + len(part))
            out[here] = part[wanted[here] - start]
        return out

    def fingerprints(self) -> Shaped[np.ndarray, " n"]:
        """A digest of each image."""
        step = max(1, 2**24 // int(np.prod(self.shape[1:])))
        return np.array(
            [digest(image) for i in range(0, len(self), step) for image in self[i : i + step]],
            "S20",
        )


@dataclasses.dataclass(frozen=True)
class Dataset:
    images: Rows
    labels: np.ndarray  # as read: class numbers, or names until `labels.resolve` has numbered them
    ids: Shaped[np.ndarray, " n"]
    is_member: Bool[np.ndarray, " n"] | None = None
    classes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # what was changed or passed over in reading
    public: bool = False  # whether a report may show its pixels unasked
    turned: int = 0  # files whose EXIF tag asks for a turn, whether or not it was made

    def __post_init__(self) -> None:
        if not len(self.images) == len(self.labels) == len(self.ids):
            raise InputError(
                f"There are {len(self.images)} images, {len(self.labels)} labels and "
                f"{len(self.ids)} ids. The counts must agree."
            )
        if len(set(self.ids)) < len(self.ids):
            raise InputError(
                f"The id {str(Counter(self.ids).most_common(1)[0][0])!r} stands for more than one "
                "record. Give each its own."
            )

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.images.shape[1:]

    @functools.cached_property
    def fingerprints(self) -> Shaped[np.ndarray, " n"]:
        return self.images.fingerprints()

    def digest(self, rows: Int[np.ndarray, " k"]) -> str:
        """Of these records' pixels and labels, in this order."""
        return digest(self.fingerprints[rows], self.labels[rows])


def pooled(parts: Mapping[str, Dataset], source: object) -> Dataset:
    """The named parts of one set. Each id gets its part in front."""
    first = next(iter(parts.values()))
    for name, part in parts.items():
        if part.input_shape != first.input_shape:
            raise InputError(
                f"{source}: the images of {name}, of shape {part.input_shape}, do not match the "
                f"others, of shape {first.input_shape}. Give one part."
            )
    flags = [part.is_member for part in parts.values() if part.is_member is not None]
    if 0 < len(flags) < len(parts):
        raise InputError(f"{source}: only some parts say who is a member. Say it in all or none.")
    check_count(sum(map(len, parts.values())), source)
    return Dataset(
        Rows([array for part in parts.values() for array in part.images.parts]),
        np.concatenate([part.labels for part in parts.values()]),
        np.array([f"{valid(name)}/{own}" for name, part in parts.items() for own in part.ids]),
        np.concatenate(flags) if flags else None,
        notes=tuple(note for part in parts.values() for note in part.notes),
    )


def numbered(images: UInt8[np.ndarray, "n h w c"], labels: np.ndarray, source: object) -> Dataset:
    """Records whose ids are their places."""
    if len(images) != len(labels):
        raise InputError(
            f"{source} of shape {images.shape} does not match its {len(labels)} labels."
        )
    return Dataset(Rows([images]), labels, np.array([str(i) for i in range(len(images))]))


def check_count(count: int, source: object) -> None:
    if count == 0:
        raise InputError(f"{source} holds no images.")
    if count > MAX_RECORDS:
        raise InputError(
            f"{source} holds more than the limit of {MAX_RECORDS:,} records. Audit a sample."
        )


def check_size(height: int, width: int, source: object) -> None:
    if max(height, width) > MAX_SIDE or min(height, width) < 2:
        raise InputError(
            f"{source}: images of {height}x{width} are outside the limit of 2 to {MAX_SIDE} "
            "pixels a side. Set data.size."
        )
