"""Handles on the models of an audit, given or stored, which load them when they are asked."""

from collections.abc import Callable

import numpy as np

from amm_jax.data.split import Index
from amm_jax.digest import digest
from amm_jax.errors import RunError
from amm_jax.models.fine_tuning import FineTuning, HeadAlone
from amm_jax.models.identity import model_digest
from amm_jax.models.model import Model, may_change
from amm_jax.models.tensors import Tensors
from amm_jax.runtime.checkpoints import Checkpoints
from amm_jax.runtime.runner import ModelHandle, Parts
from amm_jax.signals import Predict
from amm_jax.stages.making import Making
from amm_jax.stages.own_training import OwnTraining


def reader(checkpoints: Checkpoints, content: str) -> Callable[[], Tensors]:
    def read() -> Tensors:
        found = checkpoints.latest()
        if found is None or found[1] != content:
            raise RunError(
                f"The checkpoint in {checkpoints.path} is gone or has changed. Run the audit again."
            )
        return found[2]

    return read


def trunk_of(fine_tuning: FineTuning) -> ModelHandle:
    return ModelHandle("the trunk", fine_tuning.trunk_digest, fine_tuning.trunk, np.zeros(0, int))


class Restorer:
    """Makes handles of checkpoints that were written in one way."""

    def __init__(self, making: Making | OwnTraining) -> None:
        self.making = making
        fine_tuning = making.fine_tuning if isinstance(making, Making) else None
        self.shared = fine_tuning if fine_tuning and fine_tuning.changes_only_head else None
        self.trunk = None if self.shared is None else trunk_of(self.shared)

    def handle(self, name: str, checkpoints: Checkpoints, content: str, rows: Index) -> ModelHandle:
        read = reader(checkpoints, content)
        key = checkpoints.path.name
        parts = None
        if self.shared is not None and self.trunk is not None:
            head = HeadAlone(self.shared.head)
            parts = Parts(self.trunk, lambda: Model(head, dict(read())))
        return ModelHandle(
            name,
            digest(key, content),
            lambda: self.making.restore(read()),
            rows,
            key,
            content,
            parts,
        )


def given_model(target: Predict, input_shape: tuple[int, ...], members: Index) -> ModelHandle:
    identity = model_digest(target, input_shape)
    return ModelHandle("target", identity, lambda: target, members, may_change=may_change(target))
