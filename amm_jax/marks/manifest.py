"""Format 1: all that a test depends on, and the coins that follow from it.

Folders must open for years. A change to the hashes here, to `twins.py` or to `preference.py` is a
new format, with the old one kept beside it.
"""

import functools
import hashlib
import json
from collections import Counter
from typing import Annotated, Literal, NamedTuple

import numpy as np
import pydantic
from jaxtyping import Int
from pydantic import AfterValidator, Field

from amm_jax.data.dataset import MAX_RECORDS
from amm_jax.data.names import composed

FORMAT = 1
HASH_SECONDS = 0.3  # of one CPU core; docs/marks.md has the measurement
_SCRYPT_COST = 2**17  # with blocks of 1 KiB, 128 MiB

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


def _inside_a_folder(name: str) -> str:
    parts = name.replace("\\", "/").split("/")
    if any(not part or part.startswith(".") or "\0" in part for part in parts) or name[1:2] == ":":
        raise ValueError(f"{name!r} is no name of a visible file inside a folder")
    return name


class Stored(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, strict=True)


class Entry(Stored):
    name: Annotated[str, AfterValidator(_inside_a_folder)]  # of the file to publish
    label: str | None
    sha256: Digest  # of the original's file, so that no decoder has a say in the coins


class Manifest(Stored):
    format: Literal[1]
    levels: Annotated[int, Field(ge=1, le=127)]  # of 255, by which a twin may differ
    key: Digest  # the secret that the marks are drawn from
    images: Annotated[tuple[Entry, ...], Field(min_length=1, max_length=MAX_RECORDS)]

    @pydantic.model_validator(mode="after")
    def _distinct(self) -> "Manifest":
        name, count = Counter(composed(entry.name) for entry in self.images).most_common(1)[0]
        if count > 1:
            raise ValueError(f"{count} images are named {name!r}")
        return self


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class Toss(NamedTuple):
    coins: Int[np.ndarray, " n"]  # the twin to publish: 0 or 1
    commitment: str  # names the collection, and tells nothing of it


@functools.lru_cache(maxsize=8)
def _slow_hash(digest: bytes, cost: int) -> bytes:
    return hashlib.scrypt(digest, salt=b"amm-jax marks 1", n=cost, r=8, p=1, maxmem=2**28, dklen=32)


def toss(manifest: Manifest) -> Toss:
    """One slow hash of the whole manifest. Any change to it tosses every coin anew."""
    text = json.dumps(manifest.model_dump(), sort_keys=True, separators=(",", ":"))
    slow = _slow_hash(hashlib.sha256(text.encode("ascii")).digest(), _SCRYPT_COST)
    stream = hashlib.shake_256(b"coins" + slow).digest(len(manifest.images))
    commitment = hashlib.shake_256(b"commitment" + slow).digest(16).hex("-", 4)
    return Toss(np.frombuffer(stream, np.uint8) & 1, commitment)
