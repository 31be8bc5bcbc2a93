"""Runs models on images, and keeps each result under a key of all that produced it."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int, PyTree, UInt8

import amm_jax
from amm_jax.data.dataset import Dataset, Rows
from amm_jax.digest import digest
from amm_jax.models.model import for_queries
from amm_jax.progress import Advance, Progress
from amm_jax.runtime import devices
from amm_jax.runtime.folder import Arrays, RunFolder
from amm_jax.runtime.mapping import BATCHES_PER_CALL, map_records
from amm_jax.signals import Predict


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    """A model. It is loaded only while it is queried, so memory does not grow with the ensemble."""

    name: str
    digest: str
    load: Callable[[], Predict]
    trained_on: Int[np.ndarray, " k"]  # rows of the data set
    checkpoint: str | None = None  # its folder, within the run's
    content: str | None = None  # the digest of the weights there

    def saw(self, rows: Int[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
        return np.isin(rows, self.trained_on)


@dataclasses.dataclass(frozen=True)
class Queries:
    images: Rows
    labels: Int[np.ndarray, " n"]
    rows: Int[np.ndarray, " n"]  # the records that they are, or were made from
    digest: str

    @classmethod
    def of(cls, data: Dataset, rows: Int[np.ndarray, " n"]) -> "Queries":
        return cls(data.images.take(rows), data.labels[rows], rows, data.digest(rows))

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, chosen: Int[np.ndarray, " k"]) -> "Queries":
        return Queries(
            self.images.take(chosen),
            self.labels[chosen],
            self.rows[chosen],
            digest(self.digest, chosen),
        )

    def first(self, count: int) -> "Queries":
        return self.take(np.arange(min(count, len(self))))

    def showing(self, images: UInt8[np.ndarray, "n h w c"]) -> "Queries":
        """The same records with other pixels."""
        return Queries(Rows([images]), self.labels, self.rows, digest(images, self.labels))


def values_digest(tree: PyTree) -> str:
    return digest(*map(np.asarray, jax.tree.leaves(tree)))


class Lab:
    """Without a folder it keeps nothing."""

    def __init__(
        self,
        folder: RunFolder | None,
        progress: Progress,
        input_shape: tuple[int, ...],
        batch_size: int,
    ) -> None:
        self.folder, self.progress, self.input_shape = folder, progress, input_shape
        self.batch_size = batch_size
        self.model = functools.lru_cache(maxsize=4)(self._model)

    def for_few(self, records: int) -> "Lab":
        """For one slow job, whose records would not fill a batch on every device."""
        each = -(-records // jax.device_count())
        return Lab(self.folder, self.progress, self.input_shape, min(self.batch_size, each))

    def _model(self, subject: Subject, precision: str = "float32") -> Predict:
        return for_queries(subject.load(), self.input_shape, precision)

    def cached(self, kind: str, inputs: Sequence[object], compute: Callable[[], Arrays]) -> Arrays:
        if self.folder is None:
            return compute()
        name = f"artifacts/{kind}-{digest(amm_jax.__version__, *inputs)}.npz"
        found = self.folder.read_arrays(name, shared=True)
        if devices.agree(found is not None) and found is not None:
            return found
        arrays = compute()
        if devices.is_leader():
            self.folder.write_arrays(name, arrays, shared=True)
        return arrays

    def map(
        self,
        function: Callable[..., PyTree],
        static: tuple[Hashable, ...],
        shared: PyTree,
        columns: Sequence[Any],
        slow: bool = False,
        advance: Advance = lambda _: None,
    ) -> PyTree:
        return map_records(
            function,
            static,
            shared,
            columns,
            self.batch_size,
            1 if slow else BATCHES_PER_CALL,
            advance,
        )
