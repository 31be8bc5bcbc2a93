"""IDX files, the format of MNIST and Fashion-MNIST, gzipped or not."""

import dataclasses
import gzip
import re
import zlib
from pathlib import Path

import numpy as np

from amm_jax.data import names
from amm_jax.data.arrays import MAX_NPZ_BYTES, as_images, as_labels
from amm_jax.data.dataset import Dataset, numbered, pooled
from amm_jax.errors import InputError

_DEBIAN_DATA = "/usr/share/datasets/fashion-mnist"
_IMAGES = re.compile(r"([^.].*?)[-_.]?images[-.]idx3-ubyte(\.gz)?", re.IGNORECASE)


def image_files(path: Path) -> list[Path]:
    """The IDX image files that `path` is or holds; of a packed and an unpacked copy, one."""
    files = sorted(path.iterdir(), reverse=True) if path.is_dir() else [path]
    return list(
        {match[1]: file for file in files if (match := _IMAGES.fullmatch(file.name))}.values()
    )


def _read(path: Path) -> np.ndarray:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            magic = file.read(4)
            if len(magic) < 4 or magic[:3] != b"\0\0\x08":
                raise ValueError("it does not start like an IDX file of bytes")
            shape = np.frombuffer(file.read(4 * magic[3]), ">u4").astype(int)
            if shape.prod(dtype=float) > MAX_NPZ_BYTES:
                raise ValueError(f"it is over the limit of {MAX_NPZ_BYTES >> 30} GiB")
            return np.frombuffer(file.read(shape.prod() + 1), np.uint8).reshape(shape.tolist())
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def read_idx(path: Path) -> Dataset:
    files = {_IMAGES.sub(r"\1", file.name): file for file in image_files(path)}
    names.require_one_set(files, path)
    parts = {}
    for part, file in files.items():
        label_file = file.with_name(re.sub(r"images([-.])idx3", r"labels\1idx1", file.name))
        images = as_images(_read(file), file)[0]
        parts[part] = numbered(images, as_labels(_read(label_file), label_file), file)
    return dataclasses.replace(pooled(parts, path), public=path.is_relative_to(_DEBIAN_DATA))
