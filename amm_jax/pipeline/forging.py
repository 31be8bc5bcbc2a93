"""Runs the forgers of an audit, each with what it is entitled to know."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, PyTree

from amm_jax.config import Config
from amm_jax.defence import probes, robust
from amm_jax.digest import seed_from
from amm_jax.errors import InputError, RunError
from amm_jax.forgery import aware, forgers
from amm_jax.forgery.forgers import Forger
from amm_jax.forgery.loop import Budget
from amm_jax.forgery.objectives import Knowledge
from amm_jax.pipeline import observing
from amm_jax.pipeline.extensions import fingerprint
from amm_jax.pipeline.lab import Lab, Queries, Subject, values_digest
from amm_jax.report.findings import in_levels
from amm_jax.runtime.folder import Arrays

_QUANTILES = np.linspace(0, 1, 129)[1:-1]
_PROFILED = 1000


class MemberProfile(NamedTuple):
    """How members look to the target. Granting forgers the true one only makes them stronger."""

    margins: Float[np.ndarray, " quantiles"]
    moved_margins: Float[np.ndarray, " quantiles"]
    log_norm: Float[np.ndarray, ""]


def profile_members(
    lab: Lab, target: Subject, members: Queries, seen: observing.Observation, flip: bool, shift: int
) -> MemberProfile:
    moves = probes.draw_moves(0, forgers.MATCHING_VIEWS, flip, shift)
    moved = observing.measure(
        lab, observing.view_margins, shift, target, moves, members.first(_PROFILED)
    )["margins"][:, 1:].mean(1)
    quantiles = (
        np.quantile(values, _QUANTILES).astype(np.float32) for values in (seen.target[:, 0], moved)
    )
    return MemberProfile(*quantiles, np.median(seen.log_norm))  # type: ignore[call-arg]


@dataclasses.dataclass(frozen=True)
class Forge:
    """The forgers, set up against one target. A variant is named `forger@parameter`."""

    lab: Lab
    target: Subject
    shadows: Sequence[Subject]
    profile: MemberProfile
    flip: bool
    shift: int
    seed: int
    steps: int
    step_size: float | None
    precision: str
    custom: Mapping[str, Callable[..., Any]]
    aims: Mapping[str, PyTree]

    @classmethod
    def of(
        cls,
        config: Config,
        lab: Lab,
        target: Subject,
        shadows: Sequence[Subject],
        profile: MemberProfile,
        custom: Mapping[str, Callable[..., Any]],
        aims: Mapping[str, PyTree],
    ) -> "Forge":
        (flip, shift), forge = config.moves, config.forge
        return cls(
            lab,
            target,
            shadows,
            profile,
            flip,
            shift,
            config.seed,
            forge.steps,
            forge.step_size,
            config.run.precision,
            custom,
            aims,
        )

    def variants(self, name: str, adaptive_weights: Sequence[float]) -> list[str]:
        if name == "adaptive":
            return [f"{name}@{weight:g}" for weight in adaptive_weights]
        return [f"{name}@{aim}" for aim in self.aims] if name == "score_aware" else [name]

    def _forger(self, name: str) -> tuple[Forger, dict[str, PyTree], Sequence[Subject]]:
        """The loop, its knowledge beside the models, and its shadows."""
        family, _, variant = name.partition("@")
        if family == "score_aware":
            if variant not in self.aims:
                raise InputError(
                    f"This run has no forger {name}. It can aim at: "
                    f"{', '.join(self.aims) or 'nothing, for want of shadows'}."
                )
            return (
                aware.AT_ROBUST if variant in robust.NAMES else aware.AT_ATTACK,
                {"score": self.aims[variant]},
                self.shadows,
            )
        if family == "adaptive":
            return (
                forgers.FORGERS[family],
                {"weight": float(variant), "member_log_norm": self.profile.log_norm},
                (),
            )
        if family == "transfer" and not self.shadows:
            raise InputError("transfer needs the forger's own shadows, and this run trained none.")
        forger = forgers.custom(self.custom[name]) if name in self.custom else forgers.FORGERS[name]
        if self.step_size is not None and name in forgers.STEP_SIZE_APPLIES:
            forger = dataclasses.replace(forger, step_size=self.step_size)
        return forger, {}, self.shadows if family == "transfer" else ()

    def _knowledge(self, known: dict[str, PyTree], shadows: Sequence[Subject]) -> Knowledge:
        models = [self.lab.model(subject, self.precision) for subject in (self.target, *shadows)]
        return Knowledge(models[0], tuple(models[1:]), flip=self.flip, shift=self.shift, **known)

    def _seeds(self, queries: Queries) -> np.ndarray:
        return (queries.rows.astype(np.uint64) * 2654435761 + seed_from(self.seed, "forge")).astype(
            np.uint32
        )

    def _run(
        self,
        title: str,
        function: Callable[..., PyTree],
        static: Any,
        identity: object,
        known: dict[str, PyTree],
        shadows: Sequence[Subject],
        budget: Budget,
        queries: Queries,
        *more: Queries,
    ) -> Arrays:
        seeds = self._seeds(queries)

        def compute() -> Arrays:
            columns = (*(q.images for q in (queries, *more)), queries.labels, seeds)
            with self.lab.progress.task(
                f"{title} at {in_levels(np.asarray(budget.epsilon).item())} on {self.target.name}",
                len(queries),
            ) as advance:
                out = self.lab.map(
                    function,
                    (static,),
                    (self._knowledge(known, shadows), budget),
                    columns,
                    True,
                    advance,
                )
            return {
                str(i): values for i, values in enumerate(out if isinstance(out, tuple) else (out,))
            }

        models = [subject.digest for subject in (self.target, *shadows)]
        inputs = [
            identity,
            models,
            values_digest(known),
            budget,
            self.flip,
            self.shift,
            self.precision,
            seeds,
        ]
        return self.lab.cached(
            function.__name__, [*inputs, *(q.digest for q in (queries, *more))], compute
        )

    def __call__(self, name: str, epsilon: float, queries: Queries) -> Queries:
        if name in forgers.MATCHED:
            base, over_views = forgers.MATCHED[name]
            known = {
                "member_margins": self.profile.moved_margins if over_views else self.profile.margins
            }
            budget = forgers.FORGERS[base].budget(epsilon, self.steps)
            out = self._run(
                f"Forging {name}",
                forgers.match_batch,
                over_views,
                name,
                known,
                (),
                budget,
                queries,
                self(base, epsilon, queries),
            )
            return queries.showing(out["0"])
        forger, known, shadows = self._forger(name)
        budget, identity = forger.budget(epsilon, self.steps), name
        if name in self.custom:
            example = (queries.images[:1], queries.labels[:1], self._seeds(queries)[:1])
            identity = fingerprint(
                lambda *a: forgers.forge_batch(forger.ascent, *a),
                (self._knowledge({}, ()), budget),
                *example,
            )
        out = self._run(
            f"Forging {name}",
            forgers.forge_batch,
            forger.ascent,
            identity,
            known,
            shadows,
            budget,
            queries,
        )
        if not out["1"].all():
            raise RunError(
                f"The forger {name} met a gradient that is not finite on {self.target.name}, so "
                "it is not scored."
            )
        return queries.showing(out["0"])

    def collapse(self, epsilon: float, queries: Queries, norm: int) -> dict[str, list[Any]]:
        """The median margin and log gradient norm along MFA's steps."""
        forger, _, _ = self._forger("mfa")
        out = dataclasses.replace(self, lab=self.lab.for_few(len(queries)))._run(
            "Tracing mfa",
            forgers.trace_batch,
            (forger.ascent, norm),
            norm,
            {},
            (),
            forger.budget(epsilon, self.steps),
            queries,
        )
        return {
            "step": out["0"][0].tolist(),
            "margin": np.median(out["1"], 0).tolist(),
            "log_norm": np.median(out["2"], 0).tolist(),
        }
