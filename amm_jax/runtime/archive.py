"""Nested named tuples and dicts of arrays, as the flat arrays of an .npz file and back."""

from typing import TypeVar

import pydantic
from flax.traverse_util import unflatten_dict

from amm_jax.models.tensors import flatten as pack
from amm_jax.runtime.folder import Arrays

__all__ = ["pack", "unpack"]
Kind = TypeVar("Kind")
_ANY_ARRAY = pydantic.ConfigDict(arbitrary_types_allowed=True)


def unpack(kind: type[Kind], arrays: Arrays) -> Kind:
    """Checked against the annotations of `kind`. Empty and None fields take their defaults."""
    leaves = {
        name: array.item() if array.shape == () and array.dtype.kind == "U" else array
        for name, array in arrays.items()
    }
    adapter = pydantic.TypeAdapter(kind, config=_ANY_ARRAY)
    return adapter.validate_python(unflatten_dict(leaves, sep="/"))
