"""A run folder. Every write is atomic, and only files that were written here are ever replaced."""

import contextlib
import hashlib
import io
import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from etils import epath

from amm_jax import storage, waiting
from amm_jax.errors import InputError, require_utf_8
from amm_jax.storage import Location as Location
from amm_jax.storage import absolute as absolute
from amm_jax.storage import replace as replace

FORMAT = 1
MARKER = "amm-jax.json"
CONFIG = "config.resolved.toml"
CALIBRATION = "calibration.npz"
SIGNALS = "signals.npz"
FINDINGS = "findings.npz"
REPORT_FILES = ("results.json", "report.html", "records.csv", FINDINGS)
AUDIT_FILES = (*REPORT_FILES, CONFIG, CALIBRATION, SIGNALS, "split.csv")
VERDICT_FILES = ("verdicts.json", "verdicts.csv")
SWEEP_FILES = ("sweep.csv", "failed.json", "tables.md", "tables.tex")
_FOLDERS = ("figures", "artifacts", "checkpoints", "cells")
_RECEIPTS = ".written"  # for each file that was written here, the digests that it may have
# A folder without receipts owns a job's files where the first of them starts as that job's does.
_WITHOUT_RECEIPTS = {
    rb'{\s*"format": \d+,\s*"version"': (*AUDIT_FILES, "figures/*"),
    rb'{\s*"format": \d+,\s*"fpr"': VERDICT_FILES,
    rb"cell,|\n$": (*SWEEP_FILES, "figures/*"),
}

Arrays = dict[str, np.ndarray]


class RunFolder:
    """`shared` holds the checkpoints and artifacts: a sweep's cells have them in common."""

    def __init__(self, path: epath.Path, levels_up: int = 0, writes: bool = True) -> None:
        self.path = path
        self.writes = writes
        self.shared = path.parents[levels_up - 1] if levels_up else path

    @classmethod
    def open(cls, location: Location, writes: bool = False) -> "RunFolder":
        path = absolute(location)
        content = storage.read(path / MARKER)
        if content is None:
            raise InputError(
                f"{path} is no run folder: it has no {MARKER}. Give the --out folder of an audit."
            )
        try:
            marker = json.loads(content)
            version, levels_up = int(marker["format"]), int(marker.get("levels_up", 0))
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{path / MARKER} is damaged. Restore it, or use another folder."
            ) from error
        results = storage.read(path / "results.json") or b""
        with contextlib.suppress(ValueError, KeyError, TypeError):
            version = max(version, json.loads(results)["format"])
        if version > FORMAT:
            raise InputError(
                f"{path} has format {version}, and this release reads up to {FORMAT}. Upgrade "
                "amm-jax."
            )
        return cls(path, levels_up, writes)

    @classmethod
    def create(cls, location: Location, levels_up: int = 0) -> "RunFolder":
        """Opens a run folder, or makes one where that replaces nobody's files."""
        path = absolute(location)
        require_utf_8(str(path))
        if storage.exists(path) and not storage.is_dir(path):
            raise InputError(f"{path} is a file. Give a folder to write to.")
        names = (*AUDIT_FILES, *VERDICT_FILES, *SWEEP_FILES, *_FOLDERS)
        # A file of signals may be the input of `score`. An audit looks for it in `reserve`.
        taken = [p.name for p in storage.children(path) if p.name in names and p.name != SIGNALS]
        if not storage.exists(path / MARKER):  # asked last: another shard may have begun meanwhile
            _refuse(path, taken)
            cls(path)._mark(levels_up)
        folder = cls.open(path, writes=True)
        if not storage.exists(path / _RECEIPTS / MARKER):
            folder._issue_receipts()
        return folder

    def _mark(self, levels_up: int) -> None:
        """Once only: on NFS, a shard that reads a file fails if another replaces it."""
        replace(self.path / _RECEIPTS / MARKER, b"")
        with self.lock("create", waiting.patience()):
            if not storage.exists(self.path / MARKER):
                replace(self.path / MARKER, json.dumps({"format": FORMAT, "levels_up": levels_up}))

    def _issue_receipts(self) -> None:
        for start, patterns in _WITHOUT_RECEIPTS.items():
            if re.match(start, storage.read(self.path / patterns[0]) or b""):
                with storage.reading(self.path):
                    files = [f for p in patterns if p != SIGNALS for f in self.path.glob(p)]
                for file in files:
                    if (content := storage.read(file)) is not None:
                        self._note(file.relative_to(self.path).as_posix(), content)
        replace(self.path / _RECEIPTS / MARKER, b"")

    def _noted(self, name: str) -> list[str]:
        return (storage.read(self.path / _RECEIPTS / name) or b"").decode(errors="replace").split()

    def _note(self, name: str, content: bytes) -> None:
        """Earlier digests stay, since a run may stop between a receipt and its file."""
        digests = dict.fromkeys([*self._noted(name), hashlib.sha256(content).hexdigest()])
        replace(self.path / _RECEIPTS / name, "\n".join(digests).encode())

    def _is_foreign(self, name: str) -> bool:
        if not storage.exists(self.path / name):
            return False
        content = storage.read(self.path / name)
        return content is None or hashlib.sha256(content).hexdigest() not in self._noted(name)

    def reserve(self, names: Iterable[str]) -> None:
        """Refuses before the work starts what `write` would refuse after it."""
        replace(self.path / _RECEIPTS / MARKER, b"")
        _refuse(self.path, [name for name in names if self._is_foreign(name)])

    @property
    def is_local(self) -> bool:
        return not storage.is_remote(self.path)

    @contextlib.contextmanager
    def lock(self, name: str = "run", seconds: float = 0) -> Iterator[None]:
        """Keeps a second run out, after so long a wait. A bucket has no locks."""
        if not self.is_local:
            yield
            return
        with waiting.lock(Path(self.path, f".{name}.lock"), seconds) as held:
            if not held:
                raise InputError(
                    f"Another run is at work in {self.path}. Wait for it, or use another folder."
                )
            yield

    def write(self, name: str, content: str | bytes | Arrays) -> None:
        if self.writes:
            _refuse(self.path, [name] if self._is_foreign(name) else [])
            encoded = _encoded(content)
            self._note(name, encoded)
            replace(self.path / name, encoded)

    def remove(self, name: str) -> None:
        if self.writes and not self._is_foreign(name):
            with storage.writing(self.path / name):
                (self.path / name).unlink(missing_ok=True)

    def read_arrays(self, name: str) -> Arrays | None:
        return _read_arrays(self.path / name)

    def write_artifact(self, name: str, arrays: Arrays) -> None:
        if self.writes:
            replace(self.shared / "artifacts" / name, _encoded(arrays))

    def read_artifact(self, name: str) -> Arrays | None:
        return _read_arrays(self.shared / "artifacts" / name)


def _refuse(folder: epath.Path, names: list[str]) -> None:
    if names:
        raise InputError(
            f"{folder} holds {', '.join(names)}, which amm-jax did not write as it stands and "
            "would replace. Move that away, or use another folder."
        )


def _encoded(content: str | bytes | Arrays) -> bytes:
    if isinstance(content, dict):
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **content)
        return buffer.getvalue()
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


def _read_arrays(path: epath.Path) -> Arrays | None:
    """None if the file is missing or fails its checksum."""
    content = storage.read(path) or b""
    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as archive:
            return dict(archive)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return None
