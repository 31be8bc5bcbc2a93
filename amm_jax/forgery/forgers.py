"""The forgers by name: each is the one loop with an objective, a schedule and a momentum."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt8, UInt32

from amm_jax.forgery import loop, objectives
from amm_jax.forgery.loop import Ascent, Budget, Images
from amm_jax.forgery.objectives import Knowledge
from amm_jax.signals import Predict, log_gradient_norms, margins
from amm_jax.views import to_unit

MATCHING_VIEWS = 4
_TRACE_POINTS = 11


@dataclasses.dataclass(frozen=True)
class Forger:
    ascent: Ascent
    step_size: float = 0.25
    momentum: float = 0.75
    steps: Callable[[int], int] = lambda steps: steps  # from the number that MFA is given

    def steps_for(self, steps: int) -> int:
        return max(1, self.steps(steps))

    def budget(self, epsilon: Any, steps: int) -> Budget:
        return Budget(1.0 * epsilon, self.steps_for(steps), self.step_size, self.momentum)


def _plain(schedule: loop.Schedule, random_start: bool = False) -> Ascent:
    return Ascent(objectives.log_confidence, schedule, random_start)


def stochastic(ascent: Ascent) -> Forger:
    """For an objective that is redrawn at every step."""
    return Forger(ascent, step_size=0.5, momentum=0.8, steps=lambda steps: 2 * steps // 5)


def custom(objective: Callable[[Predict, Array, Array], Array]) -> Forger:
    """MFA's loop on a user's objective."""
    return Forger(Ascent(objectives.Custom(objective)))


FORGERS: dict[str, Forger] = {
    "mfa": Forger(_plain(loop.cosine)),
    "i_fgsm": Forger(_plain(loop.constant), step_size=1.0, momentum=0.0, steps=lambda _: 1),
    "i_bim": Forger(_plain(loop.constant), momentum=0.0),
    "i_pgd": Forger(_plain(loop.constant, random_start=True), momentum=0.0),
    "i_cw": Forger(Ascent(objectives.runner_up_margin, loop.constant), momentum=0.0),
    "i_apgd": Forger(_plain(loop.geometric), momentum=0.0),
    "cosine": Forger(_plain(loop.cosine), momentum=0.0),
    "mfa_fast": Forger(
        Ascent(objectives.logit_margin), step_size=1.0, momentum=0.5, steps=lambda steps: steps // 8
    ),
    "adaptive": Forger(
        Ascent(objectives.penalised_margin),
        step_size=0.5,
        momentum=0.5,
        steps=lambda steps: steps // 5,
    ),
    "eot": stochastic(Ascent(objectives.view_margin)),
    "transfer": stochastic(Ascent(objectives.shadow_margin)),
}
# The paper's iterative forgers, whose first step `forge.step_size` sets.
STEP_SIZE_APPLIES = ("mfa", "i_bim", "i_pgd", "i_cw", "i_apgd", "cosine")
# These scale another forger's perturbation down: (its name, whether confidence is over views).
MATCHED: dict[str, tuple[str, bool]] = {
    "matched": ("mfa_fast", False),
    "eot_matched": ("eot", True),
}


def _keys(seeds: UInt32[Array, " b"]) -> PRNGKeyArray:
    return jax.vmap(jax.random.key)(seeds)


def forge_batch(
    ascent: Ascent,
    shared: tuple[Knowledge, Budget],
    images: Array,
    labels: Int[Array, " b"],
    seeds: UInt32[Array, " b"],
) -> tuple[UInt8[Array, "b h w c"], Array]:
    """The forgeries, and whether each one's ascent stayed finite. Each record has its own seed."""
    (knowledge, budget), images, keys = shared, to_unit(images), _keys(seeds)
    first = loop.begin(ascent, budget, images, keys)
    last = loop.advance(
        ascent, knowledge, budget, images, labels, keys, first, 0, budget.steps
    ).images
    return loop.to_grid(last, images, budget.epsilon).astype(jnp.uint8), jnp.isfinite(last).all(
        (1, 2, 3)
    )


def match_batch(
    over_views: bool,
    shared: tuple[Knowledge, Budget],
    images: Array,
    forged: Array,
    labels: Int[Array, " b"],
    seeds: UInt32[Array, " b"],
) -> UInt8[Array, "b h w c"]:
    """`forged`, scaled down until its margin is one drawn from the members'."""
    (knowledge, budget), images = shared, to_unit(images)
    goal_keys, view_keys, dither_keys = jax.vmap(lambda key: jax.random.split(key, 3), out_axes=1)(
        _keys(seeds)
    )
    goals = jax.vmap(jax.random.choice, (0, None))(goal_keys, knowledge.member_margins)

    def confidence(candidates: Images) -> Float[Array, " b"]:
        def on_view(index: Array) -> Float[Array, " b"]:
            keys = jax.vmap(jax.random.fold_in, (0, None))(view_keys, index)
            return margins(
                knowledge.target,
                jax.vmap(objectives.random_view, (None, 0, 0))(knowledge, candidates, keys),
                labels,
            )

        if over_views:
            return jax.lax.map(on_view, jnp.arange(MATCHING_VIEWS)).mean(0)
        return margins(knowledge.target, candidates, labels)

    least = loop.shrink(confidence, goals, images, to_unit(forged), dither_keys)
    return loop.to_grid(least, images, budget.epsilon).astype(jnp.uint8)


def trace_batch(
    setting: tuple[Ascent, int],
    shared: tuple[Knowledge, Budget],
    images: Array,
    labels: Int[Array, " b"],
    seeds: UInt32[Array, " b"],
) -> tuple[Int[Array, "b points"], Float[Array, "b points"], Float[Array, "b points"]]:
    """The step, the margin and the log gradient norm at points along an ascent."""
    ascent, norm = setting
    (knowledge, budget), images, keys = shared, to_unit(images), _keys(seeds)
    stops = jnp.ceil(budget.steps * jnp.linspace(0, 1, _TRACE_POINTS) ** 2 - 1e-3).astype(int)

    def leg(iterate: loop.Iterate, span: tuple[Array, Array]) -> tuple[loop.Iterate, Any]:
        iterate = loop.advance(ascent, knowledge, budget, images, labels, keys, iterate, *span)
        observed = (knowledge.target, iterate.images, labels)
        return iterate, (margins(*observed), log_gradient_norms(*observed, norm))

    first = loop.begin(ascent, budget, images, keys)
    points: Any = jax.lax.scan(leg, first, (jnp.append(0, stops[:-1]), stops))[1]
    values, norms = points
    return jnp.broadcast_to(stops, values.T.shape), values.T, norms.T
