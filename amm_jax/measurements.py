"""What is asked of the models about each record, and their answers."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

from amm_jax import signals
from amm_jax.program import Program
from amm_jax.signals import Predict
from amm_jax.views import Moves, move, to_unit

Readings = dict[str, dict[str, np.ndarray]]  # by the measurement's name, then as it names them
Asked = Literal["target", "every model", "out shadows"]


class Measurement(NamedTuple):
    """A program of `(model, moves)`, images and labels, and the models that it runs on."""

    name: str
    program: Program
    moves: Moves | None = None
    asked: Asked = "target"
    pairs: int | None = None  # "out shadows" asks the OUT one of each of so many pairs
    uses_gradients: bool = False
    of_references: bool = False  # whether the reference models give their margins too
    levels: UInt8[np.ndarray, " 256"] | None = None  # that replace the images' own beforehand


class Measured(NamedTuple):
    """The answers about n records. It does not say which of them the target trained on."""

    labels: Int[np.ndarray, " n"]
    in_mask: Bool[np.ndarray, "m n"]
    target: Readings  # each [n, ...]
    shadows: Readings  # each [m, n, ...], or [pairs, n, ...]
    references: Readings = {}  # for each kind of them, `margins` [r, n, views] and `in_mask`

    @property
    def size(self) -> int:
        return len(self.labels)

    def take(self, rows: Int[np.ndarray, " k"]) -> "Measured":
        own = jax.tree.map(lambda x: x[rows], (self.labels, self.target))
        others = jax.tree.map(lambda x: x[:, rows], (self.in_mask, self.shadows, self.references))
        return Measured(own[0], others[0], own[1], *others[1:])


def concatenate(sets: Sequence[Measured]) -> Measured:
    def joined(field: str, axis: int) -> Readings | np.ndarray:
        parts = [getattr(one, field) for one in sets]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays, axis), *parts)

    axes = {"labels": 0, "target": 0}
    return Measured._make(joined(field, axes.get(field, 1)) for field in Measured._fields)


def judged(logits: Float[Array, "b classes"], labels: Int[Array, " b"]) -> dict[str, Array]:
    return {
        "margins": jax.vmap(signals.margin)(logits, labels),
        "predicted": logits.argmax(1),
        "correct": logits.argmax(1) == labels,
    }


def _predictions(
    reach: int, shared: tuple[Predict, Moves], images: Array, labels: Int[Array, " b"]
) -> dict[str, Array]:
    predict, moves = shared

    def under(view: Moves) -> dict[str, Array]:
        logits = predict(to_unit(jax.vmap(move, (0, None, None, None))(images, *view, reach)))
        return judged(logits, labels)

    with jax.default_matmul_precision("highest"):
        return {name: values.T for name, values in jax.lax.map(under, moves).items()}


def predictions(
    name: str, moves: Moves, asked: Asked = "every model", pairs: int | None = None
) -> Measurement:
    """`margins`, the `predicted` class and whether it is `correct`, with a column for each move."""
    program = Program(f"predictions-{moves.reach}", _predictions, (moves.reach,))
    return Measurement(name, program, moves, asked, pairs)


def is_predictions(measurement: Measurement) -> bool:
    return measurement.program.function is _predictions


def _gradient_norms(
    norm: int, shared: tuple[Predict, None], images: Array, labels: Int[Array, " b"]
) -> dict[str, Array]:
    return {"log_norm": signals.log_gradient_norms(shared[0], images, labels, norm)}


def gradient_norms(norm: float) -> Measurement:
    """`log_norm`, of the loss's gradient in the image."""
    program = Program(f"gradient_norms-{norm}", _gradient_norms, (norm,))
    return Measurement("gradient", program, uses_gradients=True)
