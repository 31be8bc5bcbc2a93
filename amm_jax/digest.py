"""Content digests, which key everything that a run keeps."""

import hashlib
import json

import numpy as np


def digest(*parts: object) -> str:
    """Of arrays and JSON values. Arrays count with their type and shape."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(f"{part.dtype.str}{part.shape}".encode())
            hasher.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            hasher.update(json.dumps(part, sort_keys=True).encode() + b"\n")
    return hasher.hexdigest()[:20]


def seed_from(*parts: object) -> int:
    """A 32-bit seed for one named use of randomness, independent of every other."""
    return int(digest(*parts)[:8], 16)
