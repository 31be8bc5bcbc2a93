"""The binary batches of CIFAR-10 and CIFAR-100."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from amm_jax.data.dataset import Dataset, numbered, pooled
from amm_jax.errors import InputError

_PIXELS = 3 * 32 * 32
_PICKLED = re.compile(r"data_batch_\d+|test_batch|batches\.meta|train|test|meta|.*\.(pkl|pickle)")


class _Kind(NamedTuple):
    name: str
    files: str
    label_bytes: int  # the last is the class: CIFAR-100 has its coarse label first
    classes: int
    names_file: str


_KINDS = (
    _Kind("CIFAR-10", r"(data_batch_\d+|test_batch)\.bin", 1, 10, "batches.meta.txt"),
    _Kind("CIFAR-100", r"(train|test)\.bin", 2, 100, "fine_label_names.txt"),
)


def _kind(file: Path) -> _Kind | None:
    return next((kind for kind in _KINDS if re.fullmatch(kind.files, file.name)), None)


def batches(files: Sequence[Path]) -> list[Path]:
    return [file for file in files if _kind(file)]


def refuse_pickles(files: Sequence[Path]) -> None:
    for file in files:
        if _PICKLED.fullmatch(file.name):
            raise InputError(
                f"{file} is named like a pickle, which could run code and is never opened. For "
                "CIFAR, give its binary version (cifar-10-binary.tar.gz or "
                "cifar-100-binary.tar.gz, unpacked), tfds:cifar10 or tfds:cifar100. Save other "
                "data with numpy.savez, as images and labels."
            )


def _read(file: Path, kind: _Kind) -> Dataset:
    width = kind.label_bytes + _PIXELS
    size = file.stat().st_size
    if not size or size % width:
        raise InputError(
            f"{file} is cut short or is no {kind.name} batch: its {size} bytes are not records "
            f"of {width}. Unpack it again."
        )
    rows = np.memmap(file, np.uint8, "r").reshape(-1, width)
    labels = np.array(rows[:, kind.label_bytes - 1], np.int64)
    if labels.max() >= kind.classes:
        raise InputError(
            f"{file} is damaged or is no {kind.name} batch: it has the label {labels.max()}. "
            "Unpack it again."
        )
    images = rows[:, kind.label_bytes :].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return numbered(images, labels, file)


def read_cifar(files: Sequence[Path], source: Path) -> Dataset:
    """Files that `batches` chose. CIFAR-100 is read with its 100 fine classes."""
    (kind, folder), *others = {(_kind(file), file.parent) for file in files}
    if kind is None or others:
        raise InputError(f"{source} holds several data sets. Give the folder of one.")
    data = pooled({file.stem: _read(file, kind) for file in files}, source)
    listed = folder / kind.names_file
    classes = tuple(listed.read_text("utf-8", "replace").split()) if listed.is_file() else ()
    return dataclasses.replace(data, classes=classes if len(classes) == kind.classes else ())
