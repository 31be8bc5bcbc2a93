"""An attack that sees predicted labels alone (Choquette-Choo et al. 2021).

A model gets its members right under more flips and shifts than other records.
"""

import numpy as np

from amm_jax.measurements import Measured, Measurement
from amm_jax.scores.score import Score, Values


def label_only(views: Measurement) -> Score:
    def survival(_: None, records: Measured, population: Measured) -> Values:
        """The share of views that the target gets right, less the share that OUT shadows do."""
        own = records.target[views.name]["correct"].mean(1)
        out = ~records.in_mask
        others = records.shadows[views.name]["correct"].mean(2)
        return own - (others * out).sum(0) / np.maximum(out.sum(0), 1)

    return Score("label_only", "Label-only", "attack", (views,), survival)
