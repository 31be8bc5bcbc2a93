"""A model that the user's own code trained, as arrays that a checkpoint can hold.

A converted PyTorch module is plain data. Any other model is pickled, code and all.
"""

import pickle

import cloudpickle
import jax
import numpy as np

from amm_jax.errors import InputError, RunError
from amm_jax.models import tensors
from amm_jax.models.architecture import Custom
from amm_jax.models.model import Model, untuned
from amm_jax.models.pytorch.program import Program
from amm_jax.models.tensors import Tensors
from amm_jax.signals import Predict

_PICKLE = "pickle"
_COLLECTIONS = ("params", "buffers")


def to_tensors(model: Predict, input_shape: tuple[int, ...]) -> Tensors:
    """Of what `adopt` gave."""
    model = untuned(model)
    if isinstance(model, Model) and isinstance(model.architecture, Custom):
        program = model.architecture.for_shape(input_shape)
        if isinstance(program, Program):
            return program.to_tensors() | tensors.flatten(model.variables)
    try:
        return {_PICKLE: np.frombuffer(cloudpickle.dumps(model), np.uint8)}
    except Exception as error:  # whatever the objects in it raise
        raise InputError(
            f"The model that train.function returned cannot be stored ({error}). Return a PyTorch "
            "module, or a function that cloudpickle can save."
        ) from error


def from_tensors(arrays: Tensors) -> Predict:
    """Runs code, unless the model is a converted one. Only for what `train.function` made."""
    if _PICKLE in arrays:
        try:
            return pickle.loads(arrays[_PICKLE].tobytes())
        except Exception as error:  # whatever the objects in it raise
            raise RunError(
                f"A model that train.function made does not load ({error}). Use the libraries that "
                "it was made with, or delete the run's checkpoints."
            ) from error
    variables: dict[str, Tensors] = {collection: {} for collection in _COLLECTIONS}
    program = {}
    for full_name, value in arrays.items():
        collection, _, name = full_name.partition("/")
        if collection in variables:
            variables[collection][name] = value
        else:
            program[full_name] = value
    return Model(Program.from_tensors(program), jax.device_put(variables))
