"""Pytrees as named arrays, and those as safetensors files."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from etils import epath
from jaxtyping import PyTree

from amm_jax import storage
from amm_jax.digest import digest
from amm_jax.errors import InputError

WEIGHTS, DESCRIPTION = "weights.safetensors", "model.json"
Tensors = dict[str, np.ndarray]
_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_OTHERS = {
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U64": "uint64",
    "U32": "uint32",
    "U16": "uint16",
    "U8": "uint8",
    "BOOL": "bool",
}


def _name(path: tuple[object, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def by_name(tree: PyTree) -> dict[str, Any]:
    """The leaves as they are, each under its path."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _to_numpy(leaf: Any) -> np.ndarray:
    is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


def flatten(tree: PyTree) -> Tensors:
    return {name: _to_numpy(leaf) for name, leaf in by_name(tree).items()}


def overlay(tree: PyTree, leaves: Mapping[str, Any]) -> PyTree:
    """`tree`, with the leaves that have these names replaced."""
    return jax.tree.map_with_path(lambda path, leaf: leaves.get(_name(path), leaf), tree)


def without(tree: PyTree, names: Collection[str]) -> PyTree:
    """`tree`, with None in place of the leaves that have these names."""
    return overlay(tree, dict.fromkeys(names))


def unflatten(template: PyTree, tensors: Tensors) -> PyTree:
    """`tensors` in the structure and the types of `template`, whose shapes they must have."""

    def fill(path: tuple[object, ...], leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        name = _name(path)
        if name not in tensors or tensors[name].shape != leaf.shape:
            found = f"has shape {tensors[name].shape}" if name in tensors else "is missing"
            raise InputError(
                f"The weights do not fit the architecture: {name} {found}, and should have shape "
                f"{leaf.shape}."
            )
        return tensors[name].astype(leaf.dtype, copy=False)

    return jax.tree.map_with_path(fill, template)


def content_digest(tensors: Tensors) -> str:
    return digest(*(part for name in sorted(tensors) for part in (name, tensors[name])))


def require_finite(tensors: Tensors) -> None:
    if not all(np.isfinite(value).all() for value in tensors.values()):
        raise InputError("The weights hold NaN or infinity: that model has diverged.")


def encode(tensors: Tensors) -> bytes:
    return safetensors.numpy.save(
        {name: np.require(value, requirements="C") for name, value in tensors.items()}
    )


def read(path: epath.Path) -> Tensors:
    content = storage.read(path)
    if content is None:
        raise InputError(f"Cannot read {path} as safetensors: there is no such file.")
    try:
        return {
            name: np.frombuffer(
                item["data"], jax.numpy.dtype((_FLOATS | _OTHERS)[item["dtype"]])
            ).reshape(item["shape"])
            for name, item in safetensors.deserialize(content)
        }
    except (KeyError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read {path} as safetensors: {error}") from error
