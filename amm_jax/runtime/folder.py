"""A run folder. Every write is atomic, and only files that were written here are ever replaced."""

import contextlib
import errno
import hashlib
import io
import json
import os
import re
import uuid
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock
import numpy as np
from etils import epath

from amm_jax.errors import InputError, RunError, require_utf_8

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
Location = str | os.PathLike[str]


def absolute(location: Location) -> epath.Path:
    text = os.fspath(location)
    return epath.Path(text if "://" in text else Path(text).expanduser().resolve())


@contextlib.contextmanager
def writing(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise InputError(
                f"Cannot write {path}: {error.strerror}. Give a folder that can be written to."
            ) from error
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. Finished work is kept: make room "
            "and run again."
        ) from error


class RunFolder:
    """`shared` holds the checkpoints and artifacts: a sweep's cells have them in common."""

    def __init__(self, path: epath.Path, levels_up: int = 0, writes: bool = True) -> None:
        self.path = path
        self.writes = writes
        self.shared = path.parents[levels_up - 1] if levels_up else path

    @classmethod
    def open(cls, location: Location, writes: bool = False) -> "RunFolder":
        path = absolute(location)
        if not (path / MARKER).exists():
            raise InputError(
                f"{path} is no run folder: it has no {MARKER}. Give the --out folder of an audit."
            )
        try:
            marker = json.loads((path / MARKER).read_text())
            version, levels_up = int(marker["format"]), int(marker.get("levels_up", 0))
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{path / MARKER} is damaged. Restore it, or use another folder."
            ) from error
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            version = max(version, json.loads((path / "results.json").read_text())["format"])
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
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file. Give a folder to write to.")
        if not (path / MARKER).exists():
            names = (*AUDIT_FILES, *VERDICT_FILES, *SWEEP_FILES, *_FOLDERS)
            # A file of signals may be the input of `score`. An audit looks for it in `reserve`.
            _refuse(path, [name for name in names if name != SIGNALS and (path / name).exists()])
            marker = {"format": FORMAT, "levels_up": levels_up}
            replace(path / _RECEIPTS / MARKER, b"")
            replace(path / MARKER, json.dumps(marker).encode())
        folder = cls.open(path, writes=True)
        if not (path / _RECEIPTS / MARKER).exists():
            folder._issue_receipts()
        return folder

    def _issue_receipts(self) -> None:
        for start, patterns in _WITHOUT_RECEIPTS.items():
            first = self.path / patterns[0]
            if first.exists() and re.match(start, first.read_bytes()):
                for file in (f for p in patterns if p != SIGNALS for f in self.path.glob(p)):
                    if file.is_file():
                        self._note(file.relative_to(self.path).as_posix(), file.read_bytes())
        replace(self.path / _RECEIPTS / MARKER, b"")

    def _noted(self, name: str) -> list[str]:
        receipt = self.path / _RECEIPTS / name
        return receipt.read_text().split() if receipt.exists() else []

    def _note(self, name: str, content: bytes) -> None:
        """Earlier digests stay, since a run may stop between a receipt and its file."""
        digests = dict.fromkeys([*self._noted(name), hashlib.sha256(content).hexdigest()])
        replace(self.path / _RECEIPTS / name, "\n".join(digests).encode())

    def _is_foreign(self, name: str) -> bool:
        file = self.path / name
        if not file.exists():
            return False
        return file.is_dir() or hashlib.sha256(file.read_bytes()).hexdigest() not in self._noted(
            name
        )

    def reserve(self, names: Iterable[str]) -> None:
        """Refuses before the work starts what `write` would refuse after it."""
        replace(self.path / _RECEIPTS / MARKER, b"")
        _refuse(self.path, [name for name in names if self._is_foreign(name)])

    @property
    def is_local(self) -> bool:
        return "://" not in str(self.path)

    @contextlib.contextmanager
    def lock(self, name: str = "run") -> Iterator[None]:
        """Keeps a second run out. The lock goes with its process. Object stores have none."""
        if not self.is_local:
            yield
            return
        lock = filelock.FileLock(self.path / f".{name}.lock")
        with writing(self.path):
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout as error:
                raise InputError(
                    f"Another run is at work in {self.path}. Wait for it, or use another folder."
                ) from error
        try:
            yield
        finally:
            lock.release()

    def write(self, name: str, content: str | bytes | Arrays) -> None:
        if self.writes:
            _refuse(self.path, [name] if self._is_foreign(name) else [])
            encoded = _encoded(content)
            self._note(name, encoded)
            replace(self.path / name, encoded)

    def remove(self, name: str) -> None:
        if self.writes and not self._is_foreign(name):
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
    try:
        with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as archive:
            return dict(archive)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return None


def replace(path: epath.Path, content: str | bytes) -> None:
    """The file appears whole or not at all."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    with writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(_encoded(content))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
