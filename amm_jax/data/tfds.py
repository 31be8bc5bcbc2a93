"""Image classification sets from TensorFlow Datasets. Only preparing one needs TensorFlow."""

import hashlib
import importlib
import io
import itertools
import struct
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.proto import tf_example_pb2

from amm_jax.data import decoding
from amm_jax.data.dataset import Dataset, Rows, check_count
from amm_jax.errors import InputError


def _prepared(name: str) -> Any:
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
        builder = tfds.builder(name, file_format="array_record")
        builder.download_and_prepare()
    except (OSError, tfds.download.DownloadError) as error:
        raise InputError(f"Cannot download and prepare tfds:{name}: {error}") from error
    return builder


class _TFRecords:
    """Random access to TFRecord files, which TFDS itself reads only through TensorFlow."""

    def __init__(self, files: list[Any]) -> None:
        self.places = [place for file in files for place in self._places(file)]

    @staticmethod
    def _places(file: Any) -> Iterator[tuple[Any, int, int]]:
        with file.open("rb") as stream:
            while header := stream.read(12):  # the length and its checksum; the record's follows it
                length = struct.unpack("<Q", header[:8])[0]
                yield file, stream.tell(), length
                stream.seek(stream.tell() + length + 4)

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, i: int) -> bytes:
        file, offset, length = self.places[i]
        with file.open("rb") as stream:
            stream.seek(offset)
            return stream.read(length)


def _records(builder: Any, split: str) -> Any:
    if builder.info.file_format in (None, tfds.core.FileFormat.TFRECORD):
        return _TFRecords(builder.info.splits[split].filepaths)
    return builder.as_data_source(split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES)


def read_tfds(name: str, wanted: decoding.Format, cache: Path) -> Dataset:
    """Every labelled split but SVHN's `extra`. A record's id is its own, or its split and place."""
    builder = _prepared(name)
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
