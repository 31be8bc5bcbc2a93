"""Puts queries to a target and its shadows."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Bool

from amm_jax import references
from amm_jax.data.split import Index
from amm_jax.errors import RunError
from amm_jax.measurements import Measured, Measurement
from amm_jax.progress import Advance
from amm_jax.runtime.folder import Arrays
from amm_jax.runtime.runner import ModelHandle, Runner
from amm_jax.scores.score import Examples, Score, needs_of, population_needs
from amm_jax.stages import shared_trunk
from amm_jax.stages.queries import Queries
from amm_jax.stages.train import Ensemble, References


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


def as_shown(need: Measurement, queries: Queries) -> Queries:
    return queries if need.levels is None else queries.showing(need.levels[queries.images[:]])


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


def _of_references(
    runner: Runner,
    need: Measurement,
    target: ModelHandle,
    made: References,
    sets: Sequence[Queries],
    advance: Advance,
) -> list[Arrays]:
    assert need.moves is not None
    if made.heads is None:
        answers = [[ask(runner, need, one, q, advance) for q in sets] for one in made.models]
        margins = [np.stack([a["margins"] for a in each]) for each in zip(*answers, strict=True)]
    else:
        program = references.head_margins(need.moves)
        shared = (target, need.moves, made.heads)
        found = (runner.map(program, shared, (q.images, q.labels), advance=advance) for q in sets)
        margins = [each["margins"].swapaxes(0, 1) for each in found]
    masks = (_in_mask(made.trained_on, queries) for queries in sets)
    return [{"margins": m, "in_mask": mask} for m, mask in zip(margins, masks, strict=True)]


def _in_mask(trained_on: Sequence[Index], queries: Queries) -> Bool[np.ndarray, "m n"]:
    rows = [np.isin(queries.rows, own) for own in trained_on]
    return np.array(rows, bool).reshape(len(trained_on), len(queries))


def _pairs(need: Measurement, models: Ensemble) -> list[tuple[ModelHandle, ModelHandle]]:
    return list(zip(models.shadows[::2], models.shadows[1::2], strict=False))[: need.pairs]


def _passes(need: Measurement, models: Ensemble) -> int:
    if need.asked == "out shadows":
        return len(_pairs(need, models))
    made = sum(len(one.models) or 1 for one in models.references) if need.of_references else 0
    return 1 + made + (len(models.shadows) if need.asked == "every model" else 0)


def measure(
    runner: Runner,
    models: Ensemble,
    needs: Sequence[Measurement],
    sets: Sequence[Queries],
    what: str,
) -> list[Measured]:
    """A model is loaded once for all the sets."""
    trained_on = [shadow.trained_on for shadow in models.shadows]
    results = [Measured(q.labels, _in_mask(trained_on, q), {}, {}, {}) for q in sets]
    total = sum(_passes(need, models) for need in needs) * sum(map(len, sets))
    with runner.progress.task(f"Querying {what}", total) as advance:
        for need in needs:
            shown = [as_shown(need, queries) for queries in sets]
            if need.asked == "out shadows":
                pairs = _pairs(need, models)
                others = [_out_of_pair(runner, need, pair, shown, advance) for pair in pairs]
            else:
                asked = [models.target, *(models.shadows if need.asked == "every model" else ())]
                own, *others = ([ask(runner, need, m, q, advance) for q in shown] for m in asked)
                for result, answers in zip(results, own, strict=True):
                    result.target[need.name] = answers
            for i, result in enumerate(results if need.asked != "target" else ()):
                like = result.target.get(need.name, {})
                result.shadows[need.name] = _stacked([model[i] for model in others], like)
            for made in models.references if need.of_references else ():
                found = _of_references(runner, need, models.target, made, shown, advance)
                for result, answers in zip(results, found, strict=True):
                    result.references[made.kind] = answers
    return results


def honest_examples(
    runner: Runner, models: Ensemble, scores: Sequence[Score], records: Queries, population: Queries
) -> Examples:
    (measured,) = measure(runner, models, needs_of(scores), [records], "honest records")
    (reference,) = measure(runner, models, population_needs(scores), [population], "the population")
    return Examples(measured, reference, None, {})
