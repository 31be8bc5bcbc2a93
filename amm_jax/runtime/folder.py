"""A run folder. Every write is atomic, and only files with our own names are ever replaced."""

import contextlib
import io
import json
import os
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path

import filelock
import numpy as np
from etils import epath

from amm_jax.errors import InputError, RunError

FORMAT = 1
MARKER = "amm-jax.json"
CONFIG = "config.resolved.toml"
KIT = "calibration.npz"
_OUTPUTS = (
    CONFIG,
    KIT,
    "report.html",
    "results.json",
    "records.csv",
    "split.csv",
    "verdicts.csv",
    "verdicts.json",
    "sweep.csv",
    "failed.json",
    "tables.md",
    "tables.tex",
    "figures",
    "artifacts",
    "checkpoints",
    "cells",
)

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
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. Finished work is kept: make room "
            "and run again."
        ) from error


class RunFolder:
    """`shared` holds the checkpoints and artifacts: a sweep's cells have them in common."""

    def __init__(self, path: epath.Path, levels_up: int = 0) -> None:
        self.path = path
        self.shared = path.parents[levels_up - 1] if levels_up else path

    @classmethod
    def open(cls, location: Location) -> "RunFolder":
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
        return cls(path, levels_up)

    @classmethod
    def create(cls, location: Location, levels_up: int = 0) -> "RunFolder":
        """Opens a run folder, or makes one where that replaces nobody's files."""
        path = absolute(location)
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file. Give a folder to write to.")
        taken = [name for name in _OUTPUTS if (path / name).exists()]
        if not (path / MARKER).exists():
            if taken:
                raise InputError(
                    f"{path} holds {', '.join(taken)}, which amm-jax did not write and would "
                    "replace. Use another folder."
                )
            cls(path).write(MARKER, json.dumps({"format": FORMAT, "levels_up": levels_up}))
        return cls.open(path)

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

    def write(self, name: str, content: str | bytes) -> None:
        _replace(self.path / name, content.encode() if isinstance(content, str) else content)

    def write_arrays(self, name: str, arrays: Arrays, shared: bool = False) -> None:
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **arrays)
        _replace((self.shared if shared else self.path) / name, buffer.getvalue())

    def read_arrays(self, name: str, shared: bool = False) -> Arrays | None:
        """None if the file is missing or fails its checksum."""
        try:
            content = ((self.shared if shared else self.path) / name).read_bytes()
            with np.load(io.BytesIO(content), allow_pickle=False) as archive:
                return dict(archive)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            return None

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)


def _replace(path: epath.Path, content: bytes) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    with writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
