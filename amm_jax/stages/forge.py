"""Runs forgers against one target, the audited one or its stand-in, and measures the result."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from amm_jax import measurements
from amm_jax.config import Config
from amm_jax.digest import seed_from
from amm_jax.errors import RunError
from amm_jax.forgery import aware, catalogue
from amm_jax.forgery.forger import Forger
from amm_jax.forgery.objectives import Knowledge
from amm_jax.forgery.profile import MemberProfile, profile_members
from amm_jax.forgery.threat import THREATS
from amm_jax.measurements import Measured, Measurement
from amm_jax.models.precision import for_forging
from amm_jax.results import Collapse, Condition
from amm_jax.runtime.runner import ModelHandle, Runner
from amm_jax.scores.robust import cleaned_predictions
from amm_jax.stages.measure import as_shown, ask, measure
from amm_jax.stages.queries import Images, Queries, Sample
from amm_jax.stages.train import Ensemble
from amm_jax.views import Moves, distinct_moves

_PROFILED = 2000
_ATTACK_VIEWS, _GUESSED_VIEWS = 18, 48


def _views_of(need: Measurement) -> Any:
    return jax.tree.map(np.asarray, need.moves)


class Attempt(NamedTuple):
    forger: Forger
    epsilon: float
    originals: Queries


class Forged(NamedTuple):
    condition: Condition
    queries: Queries
    measured: Measured


def attempts(
    config: Config, forgers: Sequence[Forger], aims: Mapping[str, aware.Aim], sample: Sample
) -> list[Attempt]:
    settings = config.forge
    return [
        Attempt(variant, epsilon, sample.side(forger.side).first(settings.records))
        for epsilon in dict.fromkeys(settings.epsilon)
        for forger in forgers
        for variant in catalogue.variants(forger, settings.adaptive_weights, aims)
    ]


def profile(runner: Runner, config: Config, models: Ensemble, members: Queries) -> MemberProfile:
    some = members.first(_PROFILED)
    records = (some.images, some.labels)
    return profile_members(runner.map, models.target, *records, *config.moves, config.defence.norm)


@dataclasses.dataclass(frozen=True)
class Forging:
    """The forgers' side of an audit: a target, and what they know of it."""

    runner: Runner
    config: Config
    models: Ensemble
    members: MemberProfile | None
    probing: Moves | None = None  # the robust score's views
    pairs: int = 0  # the shadows are repeated up to so many, to share another target's compilation

    @property
    def knows_defender(self) -> bool:
        """Without a secret, anyone can train the defender's shadows and draw its views."""
        return not self.config.defence.secret

    def own_views(self, count: int) -> Moves:
        return distinct_moves(count, *self.config.moves, seed_from(self.config.seed, "forger"))

    def _configured(self, forger: Forger) -> Forger:
        settings = self.config.forge
        if forger.takes_step_size and settings.step_size is not None:
            forger = dataclasses.replace(forger, step_size=settings.step_size)
        return dataclasses.replace(forger, threat=THREATS[settings.norm])

    def _knowledge(self) -> Knowledge:
        flip, shift = self.config.moves
        # The runner loads each handle's model.
        target: Any = self.models.target
        shadows: Any = tuple(self.models.forger_shadows)
        norm = self.config.defence.norm
        return Knowledge(target, shadows, self.members, flip=flip, shift=shift, gradient_norm=norm)

    def _known_shadows(self) -> tuple[ModelHandle, ...]:
        if not self.knows_defender:
            return tuple(self.models.forger_shadows)
        pairs = min(self.config.defence.references, max(self.pairs, len(self.models.shadows) // 2))
        return tuple(itertools.islice(itertools.cycle(self.models.shadows), 2 * pairs))

    def _informed(self, aim: aware.Aim, queries: Queries) -> tuple[Knowledge, list[np.ndarray]]:
        """What a forger with an aim knows, and its notes: see `forgery.estimate.begin`."""
        shadows: Any = self._known_shadows()
        if isinstance(aim, aware.AttackAim):
            need = measurements.predictions("start", aim.views or distinct_moves(1, False, 0))
            # Repeated to one length, so that the attacks share a compilation.
            columns = np.resize(np.arange(len(_views_of(need).flips)), _ATTACK_VIEWS)
        else:
            known = self.probing if self.knows_defender else None
            need = cleaned_predictions(known or self.own_views(_GUESSED_VIEWS), aim.dead_zone)
            columns = np.arange(len(_views_of(need).flips))
        shown = as_shown(need, queries)
        models = (self.models.target, *shadows)
        start = np.stack([ask(self.runner, need, one, shown)["margins"] for one in models], 1)
        seen = np.stack([shadow.saw(queries.rows) for shadow in shadows], 1)
        knowledge = dataclasses.replace(
            self._knowledge(),
            shadows=shadows,
            shift=max(self.config.moves[1], _views_of(need).reach),
            paired=self.knows_defender,
            views=Moves(*(column[columns] for column in _views_of(need))),
        )
        return knowledge, [start[..., columns], seen & self.knows_defender]

    def _records(self, queries: Queries) -> tuple[Images, np.ndarray, np.ndarray]:
        """A record's seed follows from its row alone."""
        seeds = queries.rows.astype(np.uint64) * 2654435761 + seed_from(self.config.seed, "forge")
        return queries.images, queries.labels, seeds.astype(np.uint32)

    def forge(self, attempt: Attempt, steps: int) -> Queries:
        forger = self._configured(attempt.forger)
        label = Condition.of(forger, attempt.epsilon).label
        target = self.models.target.name
        title = f"Forging {label} at {forger.threat.label(attempt.epsilon)} on {target}"
        passes = 1 if forger.matches is None else 2
        with self.runner.progress.task(title, passes * len(attempt.originals)) as advance:
            precision = for_forging(self.config.run.precision, self.models.target.load())
            over = functools.partial(self.runner.map, precision=precision, advance=advance)
            knowledge, notes = self._knowledge(), list[np.ndarray]()
            if forger.aim is not None:
                knowledge, notes = self._informed(forger.aim, attempt.originals)
            if isinstance(forger.aim, aware.AttackAim):  # its views are in the knowledge now
                forger = dataclasses.replace(forger, aim=forger.aim._replace(views=None))
            records = (*self._records(attempt.originals), *notes)
            found = forger.run(over, knowledge, attempt.epsilon, steps, records)
        if not found["finite"].all():
            raise RunError(
                f"The forger {label} met a gradient that is not finite on {target}, so it is not "
                "scored."
            )
        return attempt.originals.showing(found["images"])

    def forge_and_measure(
        self, wanted: Sequence[Attempt], needs: Sequence[Measurement], steps: int
    ) -> list[Forged]:
        if not wanted:
            return []
        forged = [self.forge(attempt, steps) for attempt in wanted]
        what = f"forgeries on {self.models.target.name}"
        measured = measure(self.runner, self.models, needs, forged, what)
        conditions = (Condition.of(attempt.forger, attempt.epsilon) for attempt in wanted)
        return list(map(Forged, conditions, forged, measured))

    def trace(self, attempt: Attempt) -> Collapse:
        """The median margin and log gradient norm along a forger's steps."""
        forger = self._configured(attempt.forger)
        over = functools.partial(self.runner.map, spread=True)
        records = self._records(attempt.originals)
        steps = self.config.forge.steps
        with self.runner.progress.task(f"Tracing {forger.name}", 1):
            found = forger.trace(over, self._knowledge(), attempt.epsilon, steps, records)
        return Collapse(
            step=found["step"][0].tolist(),
            margin=np.median(found["margin"], 0).tolist(),
            log_norm=np.median(found["log_norm"], 0).tolist(),
        )
