"""Weights in an Orbax checkpoint that any one process of a job can write on its own.

Orbax's standard handlers write numpy arrays on process 0 only: elsewhere they commit a checkpoint
without its data. So the arrays go through a handler of our own, into one safetensors file.
"""

import dataclasses
import json
import uuid
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from amm_jax.models import tensors


class _Handler(ocp.CheckpointHandler):
    def save(self, directory: epath.Path, args: "_Save") -> None:
        (directory / tensors.WEIGHTS).write_bytes(tensors.encode(args.item))
        (directory / tensors.DESCRIPTION).write_text(json.dumps(args.description))

    def restore(self, directory: epath.Path, args: Any = None) -> dict[str, np.ndarray]:
        return tensors.read(directory / tensors.WEIGHTS)


@ocp.args.register_with_handler(_Handler, for_save=True, for_restore=True)
@dataclasses.dataclass
class _Save(ocp.args.CheckpointArgs):
    item: dict[str, np.ndarray]
    description: dict[str, Any]


def save(path: epath.Path, arrays: dict[str, np.ndarray], description: dict[str, Any]) -> None:
    """`path` appears complete or not at all."""
    process = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(
        primary_host=process, active_processes={process}, barrier_sync_key_prefix=uuid.uuid4().hex
    )
    ocp.Checkpointer(_Handler(), multiprocessing_options=alone).save(
        path, args=_Save(arrays, description)
    )


def load_standard(path: epath.Path) -> Any:
    """The pytree of a checkpoint that Orbax's standard handlers wrote, on any topology."""
    from orbax.checkpoint import v1

    def as_numpy(leaf: Any) -> Any:
        return np.empty(leaf.shape, leaf.dtype) if hasattr(leaf, "shape") else leaf

    return v1.load(path, jax.tree.map(as_numpy, v1.metadata(path).metadata))
