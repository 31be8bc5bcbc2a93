"""Puts queries to a target and its shadows."""

from collections.abc import Sequence

import jax
import numpy as np

from amm_jax.errors import RunError
from amm_jax.measurements import Measured, Measurement, Readings
from amm_jax.progress import Advance
from amm_jax.runtime.folder import Arrays
from amm_jax.runtime.runner import ModelHandle, Runner
from amm_jax.scores.score import Examples, Score, needs_of, population_needs
from amm_jax.stages import shared_trunk
from amm_jax.stages.queries import Queries
from amm_jax.stages.train import Ensemble


def ask(
    runner: Runner,
    need: Measurement,
    model: ModelHandle,
    queries: Queries,
    advance: Advance = lambda _: None,
) -> Arrays:
    columns = (queries.images, queries.labels)
    found = shared_trunk.predictions(runner, need, model, queries, advance)
    if found is None:
        found = runner.map(need.program, (model, need.moves), columns, advance=advance)
    if not all(np.isfinite(values).all() for values in found.values()):
        raise RunError(
            f"{model.name} gives NaN or infinity in {need.name}: it has diverged, and is not "
            "scored. If it was trained here, lower train.learning_rate."
        )
    return found


def _out_of_pair(
    runner: Runner,
    need: Measurement,
    pair: Sequence[ModelHandle],
    sets: Sequence[Queries],
    advance: Advance,
) -> list[Arrays]:
    """Each record is put to the first shadow, or to the second if the first trained on it."""
    seen = [pair[0].saw(queries.rows) for queries in sets]
    places = [[np.flatnonzero(mask == k) for mask in seen] for k in (0, 1)]
    first, second = (
        [ask(runner, need, model, q.take(at), advance) for q, at in zip(sets, own, strict=True)]
        for model, own in zip(pair, places, strict=True)
    )
    orders = [np.argsort(np.concatenate(both)) for both in zip(*places, strict=True)]
    return [
        {name: np.concatenate([one[name], other[name]])[order] for name in one}
        for one, other, order in zip(first, second, orders, strict=True)
    ]


def _stacked(answers: Sequence[Arrays], like: Arrays) -> Arrays:
    if not answers:
        return {name: values[None][:0] for name, values in like.items()}
    return jax.tree.map(lambda *rows: np.stack(rows), *answers)


def measure(
    runner: Runner,
    models: Ensemble,
    needs: Sequence[Measurement],
    sets: Sequence[Queries],
    what: str,
) -> list[Measured]:
    """A model is loaded once for all the sets."""
    pairs = list(zip(models.shadows[::2], models.shadows[1::2], strict=False))
    passes = sum(
        {"target": 1, "every model": 1 + len(models.shadows), "out shadows": len(pairs[: n.pairs])}[
            n.asked
        ]
        for n in needs
    )
    target: list[Readings] = [{} for _ in sets]
    shadows: list[Readings] = [{} for _ in sets]
    with runner.progress.task(f"Querying {what}", passes * sum(map(len, sets))) as advance:
        for need in needs:
            if need.asked == "out shadows":
                found = [_out_of_pair(runner, need, p, sets, advance) for p in pairs[: need.pairs]]
            else:
                asked = models.shadows if need.asked == "every model" else ()
                own, *found = (
                    [ask(runner, need, model, queries, advance) for queries in sets]
                    for model in (models.target, *asked)
                )
            for i in range(len(sets)):
                if need.asked != "out shadows":
                    target[i][need.name] = own[i]
                if need.asked != "target":
                    like = target[i].get(need.name, {})
                    shadows[i][need.name] = _stacked([model[i] for model in found], like)
    return [
        Measured(queries.labels, in_mask(models.shadows, queries), own_readings, others)
        for queries, own_readings, others in zip(sets, target, shadows, strict=True)
    ]


def in_mask(models: Sequence[ModelHandle], queries: Queries) -> np.ndarray:
    rows = [model.saw(queries.rows) for model in models]
    return np.array(rows, bool).reshape(len(models), len(queries))


def honest_examples(
    runner: Runner, models: Ensemble, scores: Sequence[Score], records: Queries, population: Queries
) -> Examples:
    (measured,) = measure(runner, models, needs_of(scores), [records], "honest records")
    (reference,) = measure(runner, models, population_needs(scores), [population], "the population")
    return Examples(measured, reference, None, {})
