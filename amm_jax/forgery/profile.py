"""How members look to the target. Granting a forger the truth only makes it stronger."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float, PyTree

from amm_jax import measurements
from amm_jax.program import Over
from amm_jax.views import draw_moves

MATCHING_VIEWS = 4
QUANTILES = np.linspace(0, 1, 129)[1:-1]


class MemberProfile(NamedTuple):
    margins: Float[ArrayLike, " quantiles"]
    moved_margins: Float[ArrayLike, " quantiles"]  # of the mean over flips and shifts
    log_norm: Float[ArrayLike, ""]  # the median log gradient norm


def profile_members(
    over: Over, target: PyTree, images: Any, labels: Any, flip: bool, shift: int, norm: int
) -> MemberProfile:
    views = measurements.predictions("views", draw_moves(0, MATCHING_VIEWS, flip, shift))
    margins = over(views.program, (target, views.moves), (images, labels))["margins"]
    gradients = measurements.gradient_norms(norm).program
    log_norms = over(gradients, (target, None), (images, labels))["log_norm"]
    xp = margins.__array_namespace__()  # JAX's, inside a caller's jit
    return MemberProfile(
        xp.quantile(margins[:, 0], QUANTILES).astype(np.float32),
        xp.quantile(margins[:, 1:].mean(1), QUANTILES).astype(np.float32),
        xp.median(log_norms),
    )
