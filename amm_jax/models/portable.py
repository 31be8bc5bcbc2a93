"""A model that the user's own code trained, as arrays that a checkpoint can hold.

A converted PyTorch module is plain data, and a JAX function is exported as StableHLO. Any other
model could only be pickled, so just its answers on a few fixed images are kept.
"""

import functools

import jax
import numpy as np
from jaxtyping import Array, Float

from amm_jax.models import tensors
from amm_jax.models.architecture import Custom
from amm_jax.models.model import Model, calls_host, has_gradients, untuned
from amm_jax.models.probes import probes
from amm_jax.models.pytorch.program import Program
from amm_jax.models.rowwise import rowwise
from amm_jax.models.tensors import Tensors
from amm_jax.signals import Predict

ANSWERS = "answers"
_EXPORTED = "exported"
_COLLECTIONS = ("params", "buffers")


def _exported(model: Predict, input_shape: tuple[int, ...]) -> np.ndarray:
    each = jax.jit(jax.vmap(lambda image: model(image[None])[0]))
    images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("b"), *input_shape), np.float32)
    with jax.default_matmul_precision("highest"):
        exported = jax.export.export(each, platforms=("cpu", "cuda", "rocm", "tpu"))(images)
        return np.frombuffer(exported.serialize(vjp_order=2), np.uint8)


@functools.lru_cache(maxsize=64)  # the same function each time, so that it compiles once
def _imported(content: bytes) -> Predict:
    exported = jax.export.deserialize(bytearray(content))
    call = rowwise(lambda _, images: exported.call(images))

    def predict(images: Float[Array, "b h w c"]) -> Float[Array, "b classes"]:
        return call(None, images)

    return predict


def to_tensors(model: Predict, input_shape: tuple[int, ...]) -> Tensors:
    """Of what `adopt` gave."""
    model = untuned(model)
    if isinstance(model, Model) and isinstance(model.architecture, Custom):
        program = model.architecture.for_shape(input_shape)
        if isinstance(program, Program):
            return program.to_tensors() | tensors.flatten(model.variables)
    if has_gradients(model) and not calls_host(model):
        return {_EXPORTED: _exported(model, input_shape)}
    return {ANSWERS: np.asarray(model(jax.device_put(probes(input_shape))))}


def from_tensors(arrays: Tensors) -> Predict:
    """Of arrays that hold more than `ANSWERS`."""
    if _EXPORTED in arrays:
        return _imported(arrays[_EXPORTED].tobytes())
    variables: dict[str, Tensors] = {collection: {} for collection in _COLLECTIONS}
    program = {}
    for full_name, value in arrays.items():
        collection, _, name = full_name.partition("/")
        if collection in variables:
            variables[collection][name] = value
        else:
            program[full_name] = value
    return Model(Program.from_tensors(program), jax.device_put(variables))
