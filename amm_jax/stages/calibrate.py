"""Sets every free parameter, by auditing a shadow as if it were the target.

Nothing here is given the target, or which of the scored records it trained on.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from amm_jax.config import Config
from amm_jax.data.dataset import Dataset
from amm_jax.forgery import aware
from amm_jax.runtime.runner import Runner
from amm_jax.scores.score import Examples, Score, StandIn, needs_of, population_needs
from amm_jax.stages.forge import Attempt, Forging, profile
from amm_jax.stages.measure import measure
from amm_jax.stages.queries import Queries
from amm_jax.stages.train import Ensemble
from amm_jax.views import Moves


class Rehearsal(NamedTuple):
    """The stand-in with its own shadows, and the records that it did and did not train on."""

    models: Ensemble
    members: Queries
    non_members: Queries
    population: Queries

    @classmethod
    def of(cls, models: Ensemble, data: Dataset, population: Queries, count: int) -> "Rehearsal":
        first, second = (shadow.trained_on for shadow in models.shadows[:2])
        members = first[np.isin(first, second, invert=True)]
        non_members = second[np.isin(second, first, invert=True)]
        sides = (Queries.of(data, rows[:count]) for rows in (members, non_members))
        return cls(models.stand_in(), next(sides), next(sides), population)


def fit(score: Score, examples: Examples) -> Examples:
    parameters = score.fit(examples) if score.fit else None
    return examples._replace(fitted={**examples.fitted, score.name: parameters})


def calibrate(
    runner: Runner,
    config: Config,
    scores: Sequence[Score],
    rehearsal: Rehearsal | None,
    examples: Examples,
    probing: Moves | None = None,
) -> Examples:
    """`examples`, with the parameters of each score that it has none for yet."""
    unfitted = [score for score in scores if score.name not in examples.fitted]
    if rehearsal is None:
        for score in unfitted:
            examples = fit(score, examples)
        return examples

    models, members, outside, population = rehearsal
    learning = [score for score in unfitted if score.fit and score.stacks is None]
    needs = needs_of(learning)
    sides = measure(runner, models, needs, [members, outside], "the stand-in")
    asked = population_needs(score for score in scores if score.role == "attack")
    (reference,) = measure(runner, models, asked, [population], "the stand-in's population")
    stand_in = StandIn(sides[0], sides[1], reference)

    epsilon = max(config.forge.epsilon)
    teachers = dict.fromkeys(teacher for score in learning for teacher in score.teachers)
    known = profile(runner, config, models, members) if teachers else None
    forging = Forging(runner, config, models, known, probing, len(models.shadows) // 2 + 1)
    half = outside.first(max(2, len(outside) // 2))
    attempts = [Attempt(teacher, epsilon, half) for teacher in teachers]
    taught = forging.forge_and_measure(attempts, needs, config.forge.steps)
    stand_in = stand_in._replace(forged=tuple(forged.measured for forged in taught))
    for score in unfitted:
        examples = fit(score, examples._replace(stand_in=stand_in))
        # A forger aims at the fit on fresh records, and the score learns from its forgeries.
        for turn in range(score.aimed_rounds):
            ((name, aim),) = aims([score], examples).items()
            fresh = outside.take(np.arange(turn, len(outside), score.aimed_rounds))
            attempt = Attempt(aware.aimed(name, aim), epsilon, fresh)
            (aimed,) = forging.forge_and_measure([attempt], score.needs, config.forge.steps // 2)
            stand_in = stand_in._replace(aimed=(*stand_in.aimed, aimed.measured))
            examples = fit(score, examples._replace(stand_in=stand_in))
    return examples


def aims(scores: Sequence[Score], examples: Examples) -> dict[str, aware.Aim]:
    """What a forger knows of the scores. Of those with one surrogate, an exact one sets it."""
    aimable = [(score.name, score.surrogate) for score in scores if score.surrogate]
    chosen = {surrogate.name: (name, surrogate) for name, surrogate in aimable}
    chosen |= {surrogate.name: (name, surrogate) for name, surrogate in aimable if surrogate.exact}
    return {
        key: surrogate.aim(examples.fitted[name], examples)
        for key, (name, surrogate) in chosen.items()
    }
