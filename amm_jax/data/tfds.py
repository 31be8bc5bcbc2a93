"""Image classification sets from TensorFlow Datasets. Only preparing one needs TensorFlow."""

import contextlib
import functools
import hashlib
import importlib
import io
import itertools
import mmap
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.proto import tf_example_pb2

from amm_jax import storage, waiting
from amm_jax.data import decoding
from amm_jax.data.dataset import Dataset, Rows, check_count
from amm_jax.errors import InputError, RunError

_OPEN_FILES = 64


@contextlib.contextmanager
def _alone(home: str) -> Iterator[None]:
    """The tasks of a job prepare a set one at a time, so all but the first find it done."""
    if storage.is_remote(home):
        yield
        return
    folder = Path(home).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    with waiting.lock(folder / ".amm-jax.lock", waiting.patience()) as held:
        if not held:
            raise RunError(
                f"Another process is still preparing a set in {folder}. Run again later."
            )
        yield


def _prepared(name: str) -> Any:
    if home := os.environ.get("TFDS_DATA_DIR"):
        storage.children(storage.absolute(home))  # to TFDS, an unreadable folder is an empty one
    try:
        return tfds.core.read_only_builder.builder_from_files(name)
    except tfds.core.DatasetNotFoundError:
        pass
    except ValueError as error:
        raise InputError(
            f"tfds:{name} is no data set name: {str(error).splitlines()[0]}"
        ) from error
    if name.split("/")[0].split(":")[0] not in tfds.list_builders(with_community_datasets=False):
        raise InputError(
            f"TensorFlow Datasets has no set {name!r}, and none of that name is prepared in "
            "TFDS_DATA_DIR."
        )
    try:
        importlib.import_module("tensorflow")
    except ImportError as error:
        raise InputError(
            f"tfds:{name} is not prepared in TFDS_DATA_DIR. Preparing it, once, needs TensorFlow: "
            "install amm-jax with its `tfds` extra."
        ) from error
    try:
        with _alone(home or "~/tensorflow_datasets"):
            builder = tfds.builder(name, file_format="array_record")
            builder.download_and_prepare()
    except (OSError, tfds.download.DownloadError) as error:
        raise InputError(f"Cannot download and prepare tfds:{name}: {error}") from error
    return builder


class _TFRecords:
    """Random access to TFRecord files, which TFDS itself reads only through TensorFlow."""

    def __init__(self, files: list[Any]) -> None:
        self._mapped = functools.lru_cache(_OPEN_FILES)(self._map)
        self.places = [place for file in files for place in self._places(os.fspath(file))]

    @staticmethod
    def _map(file: str) -> mmap.mmap | bytes:
        with open(file, "rb") as stream:
            is_empty = not os.fstat(stream.fileno()).st_size
            return b"" if is_empty else mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)

    def _places(self, file: str) -> Iterator[tuple[str, int, int]]:
        """Each record stands between its length with a checksum, and a checksum of its own."""
        content = self._mapped(file)
        offset = 0
        while offset < len(content):
            start = offset + 12
            end = start + int.from_bytes(content[offset : offset + 8], "little")
            offset = end + 4
            if offset > len(content):
                raise InputError(f"{file} is cut short. Prepare the data set again.")
            yield file, start, end

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, i: int) -> bytes:
        file, start, end = self.places[i]
        return self._mapped(file)[start:end]


def _records(builder: Any, split: str) -> Any:
    if builder.info.file_format in (None, tfds.core.FileFormat.TFRECORD):
        return _TFRecords(builder.info.splits[split].filepaths)
    return builder.as_data_source(split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES)


def read_tfds(name: str, wanted: decoding.Format, cache: Path) -> Dataset:
    """Every labelled split but SVHN's `extra`. A record's id is its own, or its split and place."""
    builder = _prepared(name)
    if not storage.is_remote(builder.data_dir):
        return _read(builder, name, wanted, cache)
    with storage.on_disk(builder.data_dir) as copy:
        return _read(tfds.builder_from_directory(copy), name, wanted, cache)


def _read(builder: Any, name: str, wanted: decoding.Format, cache: Path) -> Dataset:
    features = builder.info.features
    image_key, label_key = (builder.info.supervised_keys or ("image", "label"))[:2]
    kinds = {key: type(features[key]) for key in features.keys()}  # noqa: SIM118 (no mapping)
    if (kinds.get(image_key), kinds.get(label_key)) != (
        tfds.features.Image,
        tfds.features.ClassLabel,
    ):
        raise InputError(
            f"tfds:{name} is no image classification set: its features are {', '.join(kinds)}."
        )
    splits = {
        split: _records(builder, split) for split in sorted(builder.info.splits) if split != "extra"
    }
    check_count(sum(map(len, splits.values())), f"tfds:{name}")
    lock = threading.Lock()

    def parse(split: str, i: int) -> Any:
        with lock:
            return tf_example_pb2.Example.FromString(splits[split][i]).features.feature

    places, labels, ids, hashes = [], [], [], []
    for split, i in itertools.chain.from_iterable(
        zip(itertools.repeat(s), range(len(r))) for s, r in splits.items()
    ):
        record = parse(split, i)
        if record[label_key].int64_list.value[0] >= 0:
            places.append((split, i))
            labels.append(record[label_key].int64_list.value[0])
            own = record["id"].bytes_list.value
            ids.append(own[0].decode() if own else f"{split}/{i}")
            hashes.append(hashlib.sha256(record[image_key].bytes_list.value[0]).hexdigest())
    check_count(len(places), f"tfds:{name}")
    encoded = decoding.Encoded(
        ids, lambda i: io.BytesIO(parse(*places[i])[image_key].bytes_list.value[0])
    )
    images, notes, turned = decoding.decode(encoded, hashes, wanted, cache)
    left_out = sum(split.num_examples for split in builder.info.splits.values()) - len(places)
    if left_out:
        notes += (
            f"{left_out} records of tfds:{name} have no label or are in its `extra` split, and "
            "were not read.",
        )
    return Dataset(
        Rows([images]),
        np.array(labels),
        np.array(ids),
        classes=tuple(features[label_key].names),
        notes=notes,
        turned=turned,
        public=name in ("cifar10", "cifar100", "svhn_cropped", "fashion_mnist", "mnist"),
    )
