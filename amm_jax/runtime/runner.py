"""Runs programs over records, and keeps each result under a key of all that produced it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int, PyTree

from amm_jax.digest import digest
from amm_jax.models.identity import fingerprint
from amm_jax.models.model import for_queries, map_pixels
from amm_jax.program import Program
from amm_jax.progress import Advance, Progress
from amm_jax.runtime import devices, hosts
from amm_jax.runtime.folder import Arrays, RunFolder
from amm_jax.runtime.mapping import map_records
from amm_jax.signals import Predict

_PACKAGE = Path(__file__).parent.parent
# No program calls into these, so an edit there leaves what is kept valid.
_ABOVE_PROGRAMS = {"cli", "config", "data", "jobs", "report", "results.py", "run.py"}
_MODELS_KEPT, _SMALL_MODELS_KEPT, _SMALL_MODEL = 4, 32, 2**20  # in memory; and so many weights


@functools.cache
def code_digest() -> str:
    """Of the source of every program, and of the libraries that compile it."""
    names = sorted(path.relative_to(_PACKAGE) for path in _PACKAGE.rglob("*.py"))
    sources = [
        (_PACKAGE / n).read_text("utf-8") for n in names if n.parts[0] not in _ABOVE_PROGRAMS
    ]
    return digest(sources, version("jax"), version("flax"))


class Parts(NamedTuple):
    """A model as a trunk that others share, and its own last layer."""

    trunk: "ModelHandle"
    load_head: Callable[[], Predict]


@dataclasses.dataclass(frozen=True, eq=False)
class ModelHandle:
    """A model, loaded only while it is queried: memory does not grow with the ensemble."""

    name: str
    digest: str
    load: Callable[[], Predict]
    trained_on: Int[np.ndarray, " k"]  # rows of the data set
    checkpoint: str | None = None  # its folder, within the run's
    content: str | None = None  # the digest of the weights there
    parts: Parts | None = None
    may_change: bool = False  # without its digest showing it, so its answers are never kept

    def saw(self, rows: Int[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
        return np.isin(rows, self.trained_on)


class Runner:
    """In `shared`, a `ModelHandle` stands for its model. Without a folder nothing is kept."""

    def __init__(
        self,
        folder: RunFolder | None,
        progress: Progress,
        input_shape: tuple[int, ...],
        target: ModelHandle,
        batch_size: int | None,
    ) -> None:
        self.folder = folder
        self.progress = progress
        self.input_shape = input_shape
        model = target.load()
        self.batch_size = batch_size or devices.default_batch_size(map_pixels(model, input_shape))
        weights = sum(np.size(leaf) for leaf in jax.tree.leaves(model))
        kept = _SMALL_MODELS_KEPT if 0 < weights <= _SMALL_MODEL else _MODELS_KEPT
        self._model = functools.lru_cache(maxsize=kept)(self._load)

    def _load(self, handle: ModelHandle, precision: str) -> Predict:
        return for_queries(handle.load(), self.input_shape, precision)

    def _loaded(self, shared: PyTree, precision: str) -> PyTree:
        return jax.tree.map(
            lambda x: self._model(x, precision) if isinstance(x, ModelHandle) else x, shared
        )

    def _key(self, program: Program, shared: PyTree, columns: Sequence[Any], precision: str) -> str:
        leaves, structure = jax.tree.flatten(shared)
        inputs = [x.digest if hasattr(x, "digest") else np.asarray(x) for x in (*leaves, *columns)]
        if program.from_user:
            function = functools.partial(program.function, *program.static)
            example = [column[:1] for column in columns]
            inputs.append(fingerprint(function, self._loaded(shared, precision), *example))
        return digest(code_digest(), program.name, str(structure), precision, *inputs)

    def map(
        self,
        program: Program,
        shared: PyTree,
        columns: Sequence[Any],
        precision: str = "float32",
        advance: Advance = lambda _: None,
        spread: bool = False,
    ) -> Arrays:
        """`spread` is for one slow job whose records would not fill a batch on every device."""
        count = len(columns[0])

        def compute() -> Arrays:
            each = -(-count // jax.device_count()) if spread else self.batch_size
            loaded = self._loaded(shared, precision)
            return map_records(program, loaded, columns, min(each, self.batch_size), advance)

        if self.folder is None or any(
            getattr(x, "may_change", False) for x in jax.tree.leaves(shared)
        ):
            return compute()
        name = f"{program.name}-{self._key(program, shared, columns, precision)}.npz"
        found = self.folder.read_artifact(name)
        if hosts.agree(found is not None) and found is not None:
            advance(count)
            return found
        arrays = compute()
        self.folder.write_artifact(name, arrays)
        return arrays
