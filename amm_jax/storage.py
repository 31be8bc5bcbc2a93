"""Files on a disk or in a bucket. Whatever goes wrong with one becomes a message."""

import contextlib
import errno
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etils import epath
from etils.epath import gpath
from etils.epath.backend import fsspec_backend

from amm_jax.errors import InputError, RunError

Location = str | os.PathLike[str]
_SCHEMES = ("gs://", "s3://", "az://", "hf://")  # those that epath knows


class Denied(InputError):
    """The file may well be whole, but this process has no right to it."""


def is_remote(location: Location) -> bool:
    return "://" in os.fspath(location)


def absolute(location: Location) -> epath.Path:
    """Every path into a bucket starts here, which sets up its client."""
    text = os.fspath(location)
    if not is_remote(text):
        return epath.Path(Path(text).expanduser().resolve())
    if not text.startswith(_SCHEMES):
        raise InputError(f"{text} is neither a path nor in a bucket, such as gs://BUCKET/NAME.")
    path = epath.Path(text)
    # Wherever TensorFlow is installed epath prefers it, and decides on its first use of a path.
    os.environ["EPATH_USE_TF"] = "false"
    gpath._is_tf_installed.cache_clear()
    listings = _client(path).dircache
    listings.use_listings_cache = False  # they never expire, and would hide other hosts' files
    listings.clear()
    return path


def _client(path: epath.Path) -> Any:
    try:
        return fsspec_backend.fs(path)
    except ImportError as error:
        raise InputError(
            f"Cannot reach {path}: {error}. For gs:// that is the `gcs` extra."
        ) from error


def _is_denial(error: Exception) -> bool:
    """gcsfs gives a 403 as an OSError without a number, and a 401 as an error of its own."""
    return (
        getattr(error, "errno", None) in (errno.EACCES, errno.EPERM, errno.EROFS)
        or getattr(error, "code", None) == 401
        or str(error).startswith("Forbidden")
    )


@contextlib.contextmanager
def _explained(path: Location, verb: str, if_denied: str, if_local: str) -> Iterator[None]:
    remote = is_remote(path)
    failures = Exception if remote else OSError  # a bucket's errors have no common class
    try:
        yield
    except (InputError, RunError):
        raise
    except failures as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split()) or repr(error)
        problem = f"Cannot {verb} {path}: {reason.rstrip('.')}."
        if remote and isinstance(error, FileNotFoundError):
            raise InputError(f"Cannot {verb} {path}: there is no such bucket or file.") from error
        if _is_denial(error):
            mend = "Check this host's credentials, and their rights." if remote else if_denied
            raise Denied(f"{problem} {mend}") from error
        mend = "check the connection" if remote else if_local
        raise RunError(f"{problem} Finished work is kept: {mend} and run again.") from error


def reading(path: Location) -> contextlib.AbstractContextManager[None]:
    return _explained(path, "read", "Check its permissions.", "check the disk")


def writing(path: Location) -> contextlib.AbstractContextManager[None]:
    return _explained(path, "write", "Give a folder that can be written to.", "make room")


def exists(path: epath.Path) -> bool:
    with reading(path):
        return path.exists()


def is_dir(path: epath.Path) -> bool:
    with reading(path):
        return path.is_dir()


def children(folder: epath.Path) -> list[epath.Path]:
    """Empty if there is no such folder."""
    with reading(folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return sorted(folder.iterdir())
    return []


def read(path: epath.Path) -> bytes | None:
    """None if there is no such file. One that cannot be read is an error."""
    missing = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
    with reading(path), contextlib.suppress(*missing):
        return path.read_bytes()
    return None


def replace(path: epath.Path, content: str | bytes) -> None:
    """The file appears whole or not at all, as every upload to a bucket does by itself."""
    content = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    with writing(path):
        if is_remote(path):
            path.write_bytes(content)
            return
        partial = path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextlib.contextmanager
def on_disk(location: Location) -> Iterator[Path]:
    """The file or folder itself, or for one in a bucket a passing copy under the same name."""
    if not is_remote(location):
        yield Path(location)
        return
    source = absolute(location)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        copy = Path(scratch) / source.name
        _download(source, copy)
        try:
            yield copy
        except InputError as error:
            error.args = (str(error).replace(str(copy), str(source)),)
            raise


def _download(source: epath.Path, copy: Path) -> None:
    client = _client(source)
    root = str(source).partition("://")[2]
    with reading(source):
        found = client.find(root, detail=True)
    files = {name: copy / name[len(root) + 1 :] for name in found if not name.endswith("/")}
    if not files:
        raise InputError(f"There is nothing at {source}.")
    if outside := [name for name, target in files.items() if ".." in target.parts]:
        raise InputError(f"{source} holds {outside[0]}, which is no name for a file. Rename it.")
    size = sum(found[name]["size"] for name in files)
    if size > shutil.disk_usage(copy.parent).free:
        raise RunError(
            f"A copy of {source} needs {size / 2**30:.1f} GiB, and {tempfile.gettempdir()} has "
            "less free. Set TMPDIR to a larger disk."
        )
    with reading(source):
        client.get(list(files), [str(target) for target in files.values()])
