"""Parquet files of encoded images, as Hugging Face's `datasets` writes them."""

import functools
import hashlib
import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from amm_jax.data import decoding, membership, names
from amm_jax.data.arrays import as_labels, as_text
from amm_jax.data.dataset import Dataset, Rows, check_count
from amm_jax.errors import InputError

_LABELS = {"label", "labels", "finelabel", "class", "target", "category"}


class _Schema(NamedTuple):
    image: str
    label: str
    classes: tuple[str, ...]
    others: tuple[str, ...]


def _one(found: list[str], role: str, schema: pa.Schema, file: Path) -> str:
    if len(found) != 1:
        raise InputError(
            f"{file} has the columns {', '.join(schema.names)}, of which {len(found)} could be "
            f"the {role}. It needs one column of encoded images, and one named label."
        )
    return found[0]


def _holds_images(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _class_names(schema: pa.Schema) -> dict[str, tuple[str, ...]]:
    """Of each ClassLabel column."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    return {
        name: tuple(names.composed(names.valid(str(text))) for text in feature["names"])
        for name, feature in described.get("info", {}).get("features", {}).items()
        if name in schema.names and isinstance(feature, dict) and "names" in feature
    }


def _schema(file: Path) -> _Schema:
    schema = pq.read_schema(file)
    classes = _class_names(schema)
    images = [field.name for field in schema if _holds_images(field.type)]
    labels = [name for name in schema.names if names.squeezed(name) in _LABELS]
    image = _one([name for name in images if name == "image"] or images, "image", schema, file)
    label = _one(labels or list(classes), "label", schema, file)
    others = tuple(name for name in schema.names if name not in (image, label))
    return _Schema(image, label, classes.get(label, ()), others)


def _column(files: Sequence[Path], name: str, missing: object) -> np.ndarray:
    values = []
    for file in files:
        with pq.ParquetFile(file) as opened:
            values += opened.read([name])[name].to_pylist()
    return np.array([missing if value is None else value for value in values])


def _images(file: Path, group: int, column: str) -> list[bytes]:
    """Those of one row group. An image that is not embedded is a path beside the file."""
    with pq.ParquetFile(file) as opened:
        cells = opened.read_row_group(group, [column])[column].to_pylist()
    images = []
    for cell in cells:
        if isinstance(cell, dict):
            linked = not cell["bytes"] and cell.get("path")
            cell = (file.parent / cell["path"]).read_bytes() if linked else cell["bytes"]
        images.append(cell or b"")
    return images


def _labels(files: Sequence[Path], column: str, source: Path) -> tuple[np.ndarray, np.ndarray]:
    """The rows that have a label, and those labels. Hugging Face writes -1 for none."""
    labels = _column(files, column, -1)
    if labels.ndim != 1 or labels.dtype.kind not in "buifU":
        raise InputError(f"{source}: {column} is not one class for each image.")
    rows = np.flatnonzero(labels != ("-1" if labels.dtype.kind == "U" else -1))
    if not len(rows):
        raise InputError(f"{source} holds no image with a label. Give a part that has labels.")
    return rows, as_labels(labels[rows], source)


def _read(files: Sequence[Path], source: Path, wanted: decoding.Format, cache: Path) -> Dataset:
    folder = source if source.is_dir() else source.parent
    parts = [names.valid(file.relative_to(folder).with_suffix("").as_posix()) for file in files]
    names.require_one_set(parts, source)
    schema, *others = {_schema(file) for file in files}
    if others:
        raise InputError(f"The files of {source} differ in columns or classes. Give one set.")
    places = []
    ids: list[str] = []
    for part, file in zip(parts, files, strict=True):
        layout = pq.read_metadata(file)
        check_count(len(ids) + layout.num_rows, file)
        ids += [f"{part}/{row}" for row in range(layout.num_rows)]
        for group in range(layout.num_row_groups):
            places += [(file, group, row) for row in range(layout.row_group(group).num_rows)]
    rows, labels = _labels(files, schema.label, source)
    columns = {
        name: _column(files, name, "")[rows] for name in schema.others if membership.concerns(name)
    }
    is_member, read = membership.find(
        columns, len(rows), source, lambda row: f"{source}, record {ids[rows[row]]}"
    )
    chosen = np.array(ids)[rows]
    if "id" in schema.others:
        own = as_text(_column(files, "id", "")[rows])
        if len(set(own)) == len(rows):  # as a rule, each split counts from 0
            chosen = own
            read.append("id")
    group_of = functools.lru_cache(1 + (os.cpu_count() or 1))(_images)

    def encoded(i: int) -> bytes:
        file, group, row = places[rows[i]]
        return group_of(file, group, schema.image)[row]

    images, notes, turned = decoding.decode(
        decoding.Encoded(chosen.tolist(), lambda i: io.BytesIO(encoded(i))),
        [hashlib.sha256(encoded(i)).hexdigest() for i in range(len(rows))],
        wanted,
        cache,
    )
    unread = [name for name in schema.others if name not in read]
    notes += names.unread_note("columns", unread, source.name)
    if len(rows) < len(ids):
        notes += (f"{len(ids) - len(rows)} records have no label, and were not read.",)
    return Dataset(Rows([images]), labels, chosen, is_member, schema.classes, notes, turned=turned)


def read_parquet(
    files: Sequence[Path], source: Path, wanted: decoding.Format, cache: Path
) -> Dataset:
    """The splits and shards of one set, pooled."""
    try:
        return _read(files, source, wanted, cache)
    except InputError:
        raise
    except (OSError, ValueError, pa.ArrowException) as error:
        raise InputError(
            f"Cannot read {source} as Parquet: {error}. If it is cut short or a Git LFS pointer, "
            "download it again."
        ) from error
