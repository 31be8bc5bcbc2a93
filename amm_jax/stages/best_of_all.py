"""The forger who tries every forgery of a record, and claims the one that it thinks scores best."""

from collections.abc import Sequence

import numpy as np

from amm_jax.defence import robust
from amm_jax.report.findings import Scores, Trial
from amm_jax.results import Condition
from amm_jax.scores import robust as robust_scores
from amm_jax.scores.score import Fitted
from amm_jax.stages.forge import Forged, Forging
from amm_jax.stages.measure import measure
from amm_jax.stages.queries import Queries

NAME = "best_of_all"
DESCRIPTION = "takes, for each record and score, the best of the original and all its forgeries"


def _guesses(forging: Forging, fitted: Fitted, sets: Sequence[Queries]) -> list[Scores]:
    """Of the scores that a secret hides: by the forger's own shadows and views."""
    hidden = {name: fitted[name] for name in robust_scores.DEFENCES if name in fitted}
    if not hidden or forging.knows_defender:
        return [{} for _ in sets]
    assert forging.probing is not None
    own = forging.models.forger_shadows
    models = forging.models._replace(shadows=[shadow for shadow in own for _ in range(2)])
    views = forging.own_views(len(np.asarray(forging.probing.flips)))
    needs = robust_scores.needs(views, len(own), hidden[robust_scores.ROBUST].dead_zone)
    measured = measure(forging.runner, models, needs, sets, "the forger's own shadows")
    return [
        {name: np.asarray(robust.smooth_scores(one, answers)) for name, one in hidden.items()}
        for answers in map(robust_scores.answers, measured)
    ]


def trials(
    forging: Forging,
    fitted: Fitted,
    non_members: Queries,
    forgeries: Sequence[Forged],
    scored: Sequence[Trial],
) -> list[Trial]:
    """One for each epsilon with several forgeries. `scored` has the honest trial first.

    The forger is granted the exact value of every score that `_guesses` leaves out.
    """
    honest = scored[0]
    rivals = [
        (forged.queries, trial)
        for forged, trial in zip(forgeries, scored[1:], strict=True)
        if trial.condition.side == "non_members"
    ]
    if len({trial.condition.label for _, trial in rivals}) < 2:
        return []
    count = len(rivals[0][0])
    rivals.insert(0, (non_members.first(count), honest))
    guesses = _guesses(forging, fitted, [queries for queries, _ in rivals])
    epsilons = np.array([trial.condition.epsilon for _, trial in rivals])

    def best(name: str, epsilon: float) -> np.ndarray:
        values = np.stack([trial.negatives[name][:count] for _, trial in rivals])
        thought = np.stack([g.get(name, own) for g, own in zip(guesses, values, strict=True)])
        chosen = np.where(epsilons[:, None] <= epsilon, thought, -np.inf).argmax(0)
        return values[chosen, np.arange(count)]

    return [
        Trial(Condition(NAME, e), honest.members, {name: best(name, e) for name in honest.members})
        for e in sorted(set(epsilons[1:].tolist()))
    ]
