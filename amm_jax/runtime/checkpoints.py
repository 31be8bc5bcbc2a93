"""The checkpoints of one model. Each is named for its step and the digest of its content."""

import re
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from etils import epath

from amm_jax import storage
from amm_jax.errors import InputError
from amm_jax.models import tensors
from amm_jax.models.tensors import Tensors
from amm_jax.runtime.folder import RunFolder

_NAME = re.compile(r"step-(\d+)-([0-9a-f]{20})-[0-9a-f]{6}(\.orbax-checkpoint-tmp.*)?")
_COMMITTED = "commit_success.txt"


class _Entry(NamedTuple):
    step: int
    digest: str
    path: epath.Path
    renamed: bool

    def is_committed(self) -> bool:
        """On a disk Orbax commits by renaming the folder, and in a bucket by a last file."""
        in_bucket = storage.is_remote(self.path)
        return self.renamed and (not in_bucket or storage.exists(self.path / _COMMITTED))

    def read(self) -> Tensors | None:
        """None if it is damaged. One that merely cannot be read now is an error."""
        try:
            arrays = tensors.read(self.path / tensors.WEIGHTS)
        except storage.Denied:
            raise
        except InputError:
            return None
        return arrays if tensors.content_digest(arrays) == self.digest else None


class Checkpoints:
    def __init__(
        self, folder: RunFolder, name: str, warn: Callable[[str], None], under: str = "checkpoints"
    ) -> None:
        self.path = folder.shared / under / name
        self.warn = warn

    def _entries(self) -> list[_Entry]:
        """The latest first. Other files are left alone."""
        found = ((_NAME.fullmatch(path.name), path) for path in storage.children(self.path))
        return sorted((_Entry(int(m[1]), m[2], p, not m[3]) for m, p in found if m), reverse=True)

    def committed(self) -> dict[str, int]:
        """The step of each, by its name. No two are ever given the same name."""
        return {entry.path.name: entry.step for entry in self._entries() if entry.is_committed()}

    def reached(self, step: int) -> bool:
        return any(found >= step for found in self.committed().values())

    def latest(
        self, at_least: int = 0, below: float = float("inf")
    ) -> tuple[int, str, Tensors] | None:
        """The step, digest and arrays of the newest checkpoint that reads back whole."""
        for entry in self._entries():
            if at_least <= entry.step < below and entry.is_committed():
                if (arrays := entry.read()) is not None:
                    return entry.step, entry.digest, arrays
                self.warn(
                    f"The checkpoint {entry.path} is damaged, so that model is trained again."
                )
        return None

    def save(self, step: int, arrays: Tensors, description: dict[str, Any]) -> None:
        """Commits a checkpoint under a new name, and only then drops those that it replaces."""
        from amm_jax.models import checkpoint  # Orbax takes seconds to import

        older = [entry.path for entry in self._entries() if entry.step <= step]
        path = (
            self.path / f"step-{step:07d}-{tensors.content_digest(arrays)}-{uuid.uuid4().hex[:6]}"
        )
        with storage.writing(path):
            self.path.mkdir(parents=True, exist_ok=True)
            checkpoint.save(path, arrays, description)
        for old in older:
            with storage.writing(old):
                old.rmtree(missing_ok=True)
