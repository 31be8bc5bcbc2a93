"""The owner's folder. It is written once, whole or not at all, and checked when it is read."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import pydantic

from amm_jax.data import tree
from amm_jax.data.names import composed
from amm_jax.errors import InputError, RunError
from amm_jax.marks.manifest import FORMAT, Digest, Manifest, Stored, sha256

Location = str | os.PathLike[str]
Record = TypeVar("Record", bound=Stored)

PUBLISH = "publish"
PRIVATE = "private"
MANIFEST = "marks.json"
_RECEIPT = "receipt.json"
_NOTE = """\
Written by amm-jax mark, in format {format}.

publish/  The marked images. Publish these, and never their originals.
private/  The originals and the secret of the marks. Keep it to yourself, unchanged, with a backup.

Post this commitment where it gets a date: {commitment}

To test a model: amm-jax prove THIS_FOLDER MODEL --out PROOF
"""


class Receipt(Stored):
    """What follows from the coins, and so cannot go into them. No p-value depends on it."""

    commitment: str
    published: tuple[Digest, ...]
    floats: bool


class Contents(NamedTuple):
    manifest: Manifest
    receipt: Receipt
    originals: list[Path]
    published: list[Path]  # none, if their folder was moved away


def altered(what: object, how: str) -> InputError:
    return InputError(f"The marks were altered or damaged: {what} {how}. Restore them from a copy.")


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _original(folder: Path, i: int) -> Path:
    """Under no name that could be taken for an image to publish."""
    return folder / PRIVATE / "originals" / f"{i:07d}"


def require_new(folder: Location) -> Path:
    if "://" in os.fspath(folder):
        raise InputError(f"Marks are written to a local folder, not to {folder}. Copy it later.")
    path = Path(folder).expanduser().resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(
            f"{path} exists already, and marks never replace anything. Give a new folder."
        )
    return path


@contextlib.contextmanager
def creating(folder: Location) -> Iterator[Path]:
    """A hidden folder to fill, which becomes `folder` if nothing fails."""
    path = require_new(folder)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        (partial / PRIVATE).mkdir(mode=0o700, parents=True)
        yield partial
        if path.exists():
            path.rmdir()  # fails unless it is still empty
        partial.rename(path)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}. Nothing was written.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _create(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(content)


def write_image(folder: Path, i: int, name: str, original: bytes, published: bytes) -> None:
    _create(_original(folder, i), original)
    _create(folder / PUBLISH / name, published)


def write_records(folder: Path, manifest: Manifest, receipt: Receipt) -> None:
    _create(folder / PRIVATE / MANIFEST, manifest.model_dump_json(indent=1).encode())
    _create(folder / PRIVATE / _RECEIPT, receipt.model_dump_json(indent=1).encode())
    note = _NOTE.format(format=manifest.format, commitment=receipt.commitment)
    _create(folder / "README.txt", note.encode())


def _kept(path: Path) -> bytes:
    if not path.is_file():
        raise altered(path, "is missing")
    return read_file(path)


def _record(kind: type[Record], path: Path) -> Record:
    try:
        return kind.model_validate_json(_kept(path))
    except pydantic.ValidationError as error:
        raise altered(path, f"cannot be read ({error.errors()[0]['msg']})") from error


def _require_known_format(path: Path) -> None:
    try:
        version = int(json.loads(read_file(path))["format"])
    except (ValueError, KeyError, TypeError) as error:
        raise altered(path, "has no format") from error
    if version > FORMAT:
        raise InputError(
            f"{path} has format {version}, and this release reads up to {FORMAT}. Upgrade amm-jax."
        )


def _published(folder: Path, manifest: Manifest) -> list[Path]:
    walked = tree.walk(folder).images
    found = {composed(file.relative_to(folder).as_posix()): file for file in walked}
    files = [found.pop(composed(entry.name), folder / entry.name) for entry in manifest.images]
    if found:
        raise altered(min(found.values()), "was never marked")
    return files


def read(folder: Location) -> Contents:
    """`publish/` may be gone, but if it is there it must be as it was written."""
    path = Path(folder).expanduser().resolve()
    if not (path / PRIVATE / MANIFEST).is_file():
        raise InputError(
            f"{path} holds no marks: it has no {PRIVATE}/{MANIFEST}. Give the --out folder of "
            "amm-jax mark."
        )
    _require_known_format(path / PRIVATE / MANIFEST)
    manifest = _record(Manifest, path / PRIVATE / MANIFEST)
    receipt = _record(Receipt, path / PRIVATE / _RECEIPT)
    if len(receipt.published) != len(manifest.images):
        raise altered(path / PRIVATE / MANIFEST, "lists other images than were marked")
    originals = [_original(path, i) for i in range(len(manifest.images))]
    published = _published(path / PUBLISH, manifest) if (path / PUBLISH).exists() else []
    digests = [*(entry.sha256 for entry in manifest.images), *receipt.published]
    for file, digest in zip([*originals, *published], digests, strict=False):
        if sha256(_kept(file)) != digest:
            raise altered(file, "is not the file that was written")
    return Contents(manifest, receipt, originals, published)
