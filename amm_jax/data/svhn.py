"""The .mat files of SVHN's cropped digits."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import scipy.io

from amm_jax.data import names
from amm_jax.data.array_files import described
from amm_jax.data.arrays import as_images, as_labels
from amm_jax.data.dataset import Dataset, numbered, pooled
from amm_jax.errors import InputError

_EXTRA = "extra_32x32.mat"


def mat_files(files: Sequence[Path]) -> list[Path]:
    return [file for file in files if file.name.endswith("_32x32.mat")]


def _read(file: Path) -> Dataset:
    mend = "Save other data with numpy.savez, as images and labels."
    try:
        arrays = scipy.io.loadmat(file)
    except Exception as error:  # a damaged file fails in scipy's parser, in many ways
        raise InputError(f"Cannot read {file} as a .mat file of SVHN: {error}. {mend}") from error
    if "X" not in arrays or "y" not in arrays or arrays["X"].shape[:3] != (32, 32, 3):
        raise InputError(f"{file} lacks SVHN's X, of shape [32, 32, 3, n], or its y. {mend}")
    images, notes = as_images(arrays["X"].reshape(32, 32, 3, -1).transpose(3, 0, 1, 2), file)
    labels = as_labels(arrays["y"].reshape(-1), file)
    data = numbered(images, labels, file)
    if labels.dtype.kind == "U" or labels.max() > 10 or (0 in labels and 10 in labels):
        raise InputError(f"{file}: its labels are not SVHN's, 1 to 10. {mend}")
    data = dataclasses.replace(data, labels=labels % 10, notes=notes)  # 10 is the digit 0
    others = [key for key in arrays if key not in ("X", "y") and not key.startswith("__")]
    return described(data, others, arrays.__getitem__, file)


def read_svhn(files: Sequence[Path], source: Path) -> Dataset:
    """The `extra` part is read only when it is alone."""
    chosen = [file for file in files if file.name != _EXTRA] or files
    names.require_one_set((str(file.relative_to(source.parent)) for file in chosen), source)
    data = pooled({file.stem.removesuffix("_32x32"): _read(file) for file in chosen}, source)
    unread = [file.name for file in files if file not in chosen]
    return dataclasses.replace(
        data, notes=(*data.notes, *names.unread_note("files", unread, source.name))
    )
