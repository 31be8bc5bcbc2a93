"""Models that differ only in their last layer, whose trunk runs once for all of them."""

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from amm_jax import measurements
from amm_jax.measurements import Measurement
from amm_jax.models.model import features
from amm_jax.program import Program
from amm_jax.progress import Advance
from amm_jax.runtime.folder import Arrays
from amm_jax.runtime.runner import ModelHandle, Runner
from amm_jax.signals import Predict
from amm_jax.stages.queries import Images, Queries
from amm_jax.views import Moves, move, to_unit


def _features(reach: int, shared: tuple[Predict, Moves], images: Array) -> dict[str, Array]:
    trunk, moves = shared

    def under(view: Moves) -> Float[Array, "b features"]:
        moved = jax.vmap(move, (0, None, None, None))(images, *view, reach)
        return features(trunk, to_unit(moved))

    with jax.default_matmul_precision("highest"):
        return {"features": jax.lax.map(under, moves).swapaxes(0, 1)}


def trunk_features(
    runner: Runner, trunk: ModelHandle, moves: Moves, images: Images, advance: Advance
) -> Float[np.ndarray, "n moves features"]:
    program = Program(f"trunk-{moves.reach}", _features, (moves.reach,))
    return runner.map(program, (trunk, moves), (images,), advance=advance)["features"]


@jax.jit
def _predictions(
    head: Predict, inputs: Float[Array, "n moves features"], labels: Int[Array, " n"]
) -> dict[str, Array]:
    def under(view: Float[Array, "n features"]) -> dict[str, Array]:
        return measurements.judged(head(view[:, None, None]), labels)

    with jax.default_matmul_precision("highest"):
        return jax.vmap(under, 1, 1)(inputs)


def predictions(
    runner: Runner, need: Measurement, model: ModelHandle, queries: Queries, advance: Advance
) -> Arrays | None:
    """What `need` gives for this model, if its trunk's features suffice for that."""
    if model.parts is None or need.moves is None or not measurements.is_predictions(need):
        return None
    trunk, load_head = model.parts
    inputs = trunk_features(runner, trunk, need.moves, queries.images, advance)
    return jax.device_get(_predictions(load_head(), inputs, queries.labels))
