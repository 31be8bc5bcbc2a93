"""The checkpoints of one model. Each is named for its step and the digest of its content."""

import re
import uuid
from collections.abc import Callable
from typing import Any

from etils import epath

from amm_jax.errors import InputError
from amm_jax.models import tensors
from amm_jax.models.tensors import Tensors
from amm_jax.runtime.folder import RunFolder, writing

_NAME = re.compile(r"step-(\d+)-([0-9a-f]{20})-[0-9a-f]{6}(\.orbax-checkpoint-tmp.*)?")


class Checkpoints:
    def __init__(
        self, folder: RunFolder, name: str, warn: Callable[[str], None], under: str = "checkpoints"
    ) -> None:
        self.path = folder.shared / under / name
        self.warn = warn

    def _entries(self) -> list[tuple[int, str, bool, epath.Path]]:
        """(step, digest, committed, path), the latest first. Other files are left alone."""
        found = (
            (_NAME.fullmatch(p.name), p)
            for p in (self.path.iterdir() if self.path.exists() else ())
        )
        return sorted(((int(m[1]), m[2], not m[3], p) for m, p in found if m), reverse=True)

    def reached(self, step: int) -> bool:
        return any(committed and found >= step for found, _, committed, _ in self._entries())

    def latest(
        self, at_least: int = 0, below: float = float("inf")
    ) -> tuple[int, str, Tensors] | None:
        """The step, digest and arrays of the newest checkpoint that reads back whole."""
        for step, expected, committed, path in self._entries():
            if not (committed and at_least <= step < below):
                continue
            try:
                arrays = tensors.read(path / tensors.WEIGHTS)
                if tensors.content_digest(arrays) == expected:
                    return step, expected, arrays
            except InputError:
                pass
            self.warn(f"The checkpoint {path} is damaged, so that model is trained again.")
        return None

    def save(self, step: int, arrays: Tensors, description: dict[str, Any]) -> None:
        """Commits a checkpoint under a new name, and only then drops those that it replaces."""
        from amm_jax.models import checkpoint  # Orbax takes seconds to import

        older = [path for other, _, _, path in self._entries() if other <= step]
        path = (
            self.path / f"step-{step:07d}-{tensors.content_digest(arrays)}-{uuid.uuid4().hex[:6]}"
        )
        with writing(path):
            self.path.mkdir(parents=True, exist_ok=True)
            checkpoint.save(path, arrays, description)
        for old in older:
            old.rmtree(missing_ok=True)
