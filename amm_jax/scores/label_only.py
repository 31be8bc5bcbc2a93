"""An attack that sees predicted labels alone (Choquette-Choo et al. 2021).

A model gets its members right under more flips and shifts than other records.
"""

import numpy as np

from amm_jax import measurements
from amm_jax.measurements import Measured
from amm_jax.scores.score import Score, Values
from amm_jax.views import draw_moves

_VIEWS = 8


def _survival(_: None, records: Measured, population: Measured) -> Values:
    """The share of views that the target gets right, less the share that OUT shadows do."""
    own = records.target["views"]["correct"].mean(1)
    out = ~records.in_mask
    others = records.shadows["views"]["correct"].mean(2)
    return own - (others * out).sum(0) / np.maximum(out.sum(0), 1)


def label_only(flip: bool, shift: int) -> Score:
    views = measurements.predictions("views", draw_moves(0, _VIEWS, flip, shift))
    return Score("label_only", "Label-only", "attack", (views,), _survival)
