"""A forger: the one loop with an objective, a schedule, a momentum and a threat."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, UInt32

from amm_jax.forgery import loop, objectives
from amm_jax.forgery.loop import Ascent, Budget
from amm_jax.forgery.objectives import Knowledge
from amm_jax.forgery.profile import MATCHING_VIEWS
from amm_jax.forgery.threat import LINF, Images, Threat
from amm_jax.program import Over, Program
from amm_jax.signals import log_gradient_norms, margins
from amm_jax.views import to_unit

Side = Literal["members", "non_members"]
Shared = tuple[Knowledge, Budget]
Seeds = UInt32[Array, " b"]
_TRACE_POINTS = 11


@dataclasses.dataclass(frozen=True, eq=False)
class Forger:
    name: str
    description: str
    ascent: Ascent
    step_size: float = 0.25  # the first, as a share of epsilon
    momentum: float = 0.75
    steps: Callable[[int], int] = lambda steps: steps  # from the number that MFA is given
    threat: Threat = LINF
    side: Side = "non_members"  # the records that it alters
    uses_shadows: bool = False
    uses_target: bool = True  # its gradients
    uses_members: bool = False
    takes_step_size: bool = False  # whether `forge.step_size` replaces its own
    matches: Literal["margin", "moved margin"] | None = None
    variant: str = ""
    weight: float = 1.0  # of a penalty in its objective
    aim: PyTree = None  # the parameters of the score that it ascends

    def steps_for(self, steps: int) -> int:
        return max(1, self.steps(steps))

    def run(
        self, over: Over, knowledge: Knowledge, epsilon: Any, steps: int, records: Sequence[Any]
    ) -> dict[str, Any]:
        """8-bit `images` for `records` (images, labels, seeds, notes), and which are `finite`."""
        shared = self._shared(knowledge, epsilon, steps)
        found = over(self._program("forge", _forge_batch), shared, records)
        if self.matches is None:
            return found
        name = f"match-{self.matches}-{self.threat.norm}"
        matching = Program(name, _match_batch, (self.matches == "moved margin", self.threat), True)
        return found | over(matching, shared, (*records, found["images"]))

    def trace(
        self, over: Over, knowledge: Knowledge, epsilon: float, steps: int, records: Sequence[Any]
    ) -> dict[str, Any]:
        """The `step`, `margin` and `log_norm` at points along each record's ascent."""
        shared = self._shared(knowledge, epsilon, steps)
        return over(self._program("trace", _trace_batch), shared, records)

    def _program(self, verb: str, function: Callable[..., dict[str, Array]]) -> Program:
        objective = self.ascent.objective
        from_user = isinstance(objective, objectives.Custom)
        parts = [verb, getattr(objective, "__name__", self.name), self.ascent.schedule.__name__]
        name = "-".join([*parts, str(self.ascent.random_start), self.threat.norm])
        return Program(name, function, (self.ascent, self.threat), True, from_user)

    def _shared(self, knowledge: Knowledge, epsilon: Any, steps: int) -> Shared:
        """Shadows that it does not use stay out, so that they are not loaded."""
        own = dataclasses.replace(
            knowledge,
            shadows=knowledge.shadows if self.uses_shadows else (),
            weight=self.weight,
            score=self.aim,
        )
        return own, Budget(1.0 * epsilon, self.steps_for(steps), self.step_size, self.momentum)


def matched(
    forger: Forger, name: str, description: str, by: Literal["margin", "moved margin"]
) -> Forger:
    """`forger`, with each perturbation scaled down until it reaches a margin that a member has."""
    return dataclasses.replace(
        forger, name=name, description=description, matches=by, uses_members=True
    )


def _keys(seeds: Seeds) -> PRNGKeyArray:
    return jax.vmap(jax.random.key)(seeds)


def _forge_batch(
    ascent: Ascent,
    threat: Threat,
    shared: Shared,
    images: Array,
    labels: Int[Array, " b"],
    seeds: Seeds,
    *notes: Array,
) -> dict[str, Array]:
    knowledge, budget = shared
    images = to_unit(images)
    keys = _keys(seeds)
    first = loop.begin(ascent, threat, budget, images, keys, *notes)
    stop = budget.steps + 1 if ascent.keeps_best else budget.steps  # to see the last one's value
    last = loop.advance(ascent, threat, knowledge, budget, images, labels, keys, first, 0, stop)
    found = last.best if ascent.keeps_best else last.images
    return {
        "images": threat.to_grid(found, images, budget.epsilon).astype(jnp.uint8),
        "finite": jnp.isfinite(last.images).all((1, 2, 3)),
    }


def _match_batch(
    over_views: bool,
    threat: Threat,
    shared: Shared,
    images: Array,
    labels: Int[Array, " b"],
    seeds: Seeds,
    forged: Array,
) -> dict[str, Array]:
    knowledge, budget = shared
    assert knowledge.members is not None
    images = to_unit(images)
    split = jax.vmap(lambda key: jax.random.split(key, 3), out_axes=1)
    goal_keys, view_keys, dither_keys = split(_keys(seeds))
    levels = knowledge.members.moved_margins if over_views else knowledge.members.margins
    goals = jax.vmap(jax.random.choice, (0, None))(goal_keys, levels)

    def confidence(candidates: Images) -> Float[Array, " b"]:
        def on_view(index: Array) -> Float[Array, " b"]:
            keys = jax.vmap(jax.random.fold_in, (0, None))(view_keys, index)
            views = jax.vmap(objectives.random_view, (None, 0, 0))(knowledge, candidates, keys)
            return margins(knowledge.target, views, labels)

        if over_views:
            return jax.lax.map(on_view, jnp.arange(MATCHING_VIEWS)).mean(0)
        return margins(knowledge.target, candidates, labels)

    least = loop.shrink(confidence, goals, images, to_unit(forged), dither_keys)
    return {"images": threat.to_grid(least, images, budget.epsilon).astype(jnp.uint8)}


def _trace_batch(
    ascent: Ascent,
    threat: Threat,
    shared: Shared,
    images: Array,
    labels: Int[Array, " b"],
    seeds: Seeds,
) -> dict[str, Array]:
    knowledge, budget = shared
    images = to_unit(images)
    keys = _keys(seeds)
    stops = jnp.ceil(budget.steps * jnp.linspace(0, 1, _TRACE_POINTS) ** 2 - 1e-3).astype(int)

    def leg(iterate: loop.Iterate, span: tuple[Array, Array]) -> tuple[loop.Iterate, Any]:
        iterate = loop.advance(
            ascent, threat, knowledge, budget, images, labels, keys, iterate, *span
        )
        at = (knowledge.target, iterate.images, labels)
        return iterate, (margins(*at), log_gradient_norms(*at, knowledge.gradient_norm))

    first = loop.begin(ascent, threat, budget, images, keys)
    points: Any = jax.lax.scan(leg, first, (jnp.append(0, stops[:-1]), stops))[1]
    values, norms = points
    steps = jnp.broadcast_to(stops, values.T.shape)
    return {"step": steps, "margin": values.T, "log_norm": norms.T}
