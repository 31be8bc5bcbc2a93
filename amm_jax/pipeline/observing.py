"""Queries to signals: what a target and its shadows answer."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from amm_jax import signals
from amm_jax.config import Config
from amm_jax.defence import probes
from amm_jax.errors import InputError, RunError
from amm_jax.models.model import features
from amm_jax.pipeline.extensions import fingerprint
from amm_jax.pipeline.lab import Lab, Queries, Subject, values_digest
from amm_jax.progress import Advance
from amm_jax.runtime.folder import Arrays
from amm_jax.signals import Predict
from amm_jax.views import move, to_unit


class Arena(NamedTuple):
    """A target, or a shadow that stands in for it, and shadows in complementary pairs."""

    target: Subject
    shadows: Sequence[Subject]


@dataclasses.dataclass(frozen=True)
class Instruments:
    views: probes.Moves  # the attacks' augmented queries, the first of which is the image itself
    shift: int
    norm: int
    probing: probes.Moves | None
    references: int  # pairs of shadows that the robust score asks
    detectors: Mapping[str, Callable[..., Array]]

    @classmethod
    def of(
        cls,
        config: Config,
        probing: probes.Moves | None,
        detectors: Mapping[str, Callable[..., Array]],
    ) -> "Instruments":
        flip, shift = config.moves
        views = probes.draw_moves(0, config.attacks.views - 1, flip, shift)
        return cls(views, shift, config.defence.norm, probing, config.defence.references, detectors)


class Observation(NamedTuple):
    target: Float[np.ndarray, "n views"]
    shadows: Float[np.ndarray, "m n views"]
    in_mask: Bool[np.ndarray, "m n"]
    correct: Bool[np.ndarray, "1+m n"]
    log_norm: Float[np.ndarray, " n"]
    features: Float[np.ndarray, "n d"]
    detections: dict[str, Float[np.ndarray, " n"]]
    answers: probes.Answers | None


def _read_off(predict: Predict, images: Array, labels: Int[Array, " b"]) -> dict[str, Array]:
    logits = predict(images)
    return {
        "margins": jax.vmap(signals.margin)(logits, labels),
        "correct": logits.argmax(1) == labels,
    }


def view_margins(
    shift: int, shared: tuple[Predict, probes.Moves], images: Array, labels: Int[Array, " b"]
) -> dict[str, Array]:
    predict, views = shared

    def one(view: probes.Moves) -> dict[str, Array]:
        return _read_off(
            predict, to_unit(jax.vmap(move, (0, None, None, None))(images, *view, shift)), labels
        )

    with jax.default_matmul_precision("highest"):
        out = jax.lax.map(one, views)
    return {"margins": out["margins"].T, "correct": out["correct"][0]}


def inspect(
    norm: int, shared: tuple[Predict, None], images: Array, labels: Int[Array, " b"]
) -> dict[str, Array]:
    """All that is read off the target at the query itself. XLA merges the forward passes."""
    predict, images = shared[0], to_unit(images)
    with jax.default_matmul_precision("highest"):
        log_norm = signals.log_gradient_norms(predict, images, labels, norm)
        return {
            **_read_off(predict, images, labels),
            "log_norm": log_norm,
            "features": features(predict, images).astype(jnp.float32),
        }


def probe(
    shift: int, shared: tuple[Predict, probes.Moves], images: Array, labels: Int[Array, " b"]
) -> dict[str, Array]:
    with jax.default_matmul_precision("highest"):
        return jax.vmap(functools.partial(probes.probe, *shared, shift))(to_unit(images), labels)


def detect(
    detector: Callable[..., Array],
    shared: tuple[Predict, None],
    images: Array,
    labels: Int[Array, " b"],
) -> dict[str, Array]:
    scores = jnp.asarray(detector(shared[0], to_unit(images), labels))
    if scores.shape != labels.shape:
        raise InputError(
            f"A detector must return one number for each image, not shape {scores.shape}."
        )
    return {"scores": scores}


def measure(
    lab: Lab,
    function: Callable[..., Any],
    static: Hashable,
    subject: Subject,
    extra: PyTree,
    queries: Queries,
    advance: Advance = lambda _: None,
) -> Arrays:
    """`function(static, (model, extra), images, labels)`, kept under the digests of all four."""
    identity = static
    if callable(static):
        identity = fingerprint(
            lambda *a: function(static, *a),
            (lab.model(subject), extra),
            queries.images[:1],
            queries.labels[:1],
        )
    counted = 0

    def count(records: int) -> None:
        nonlocal counted
        counted += records
        advance(records)

    def compute() -> Arrays:
        out = lab.map(
            function,
            (static,),
            (lab.model(subject), extra),
            (queries.images, queries.labels),
            function is probe,
            count,
        )
        if not all(np.isfinite(values).all() for values in out.values()):
            raise RunError(
                f"{subject.name} gives NaN or infinity in {function.__name__}: it has diverged, "
                "and is not scored. If it was trained here, lower train.learning_rate."
            )
        return out

    arrays = lab.cached(
        function.__name__, [identity, subject.digest, values_digest(extra), queries.digest], compute
    )
    advance(len(queries) - counted)
    return arrays


def answers(
    lab: Lab, arena: Arena, instruments: Instruments, sets: Sequence[Queries], advance: Advance
) -> list[probes.Answers]:
    """The target's answers, with the mean margins of one OUT shadow from each pair."""

    def ask(function: Callable[..., Any], subject: Subject, queries: Queries) -> Arrays:
        return measure(
            lab, function, instruments.shift, subject, instruments.probing, queries, advance
        )

    own, pairs = [ask(probe, arena.target, queries) for queries in sets], _pairs(arena, instruments)
    totals = [np.zeros_like(found["target"]) for found in own]
    for first, second in pairs:
        for subject in (first, second):
            for queries, total in zip(sets, totals, strict=True):
                chosen = np.flatnonzero(first.saw(queries.rows) == (subject is second))
                if len(chosen):
                    margins = ask(view_margins, subject, queries.take(chosen))["margins"]
                    total[chosen] += np.column_stack([margins[:, 0], margins[:, 1:].mean(1)])
    return [
        probes.Answers(reference=total / len(pairs), **found)
        for found, total in zip(own, totals, strict=True)
    ]


def _pairs(arena: Arena, instruments: Instruments) -> list[tuple[Subject, Subject]]:
    return list(zip(arena.shadows[::2], arena.shadows[1::2], strict=False))[
        : instruments.references
    ]


def probe_count(arena: Arena, instruments: Instruments, sets: Sequence[Queries]) -> int:
    return (1 + len(_pairs(arena, instruments))) * sum(map(len, sets))


def observe(
    lab: Lab, arena: Arena, instruments: Instruments, sets: Sequence[Queries], what: str
) -> list[Observation]:
    """Each model is loaded once, for all the sets."""
    views = np.size(instruments.views.flips)
    shift = instruments.shift if views > 1 else 0
    passes = 1 + (views > 1) + len(instruments.detectors) + len(arena.shadows)
    with lab.progress.task(f"Querying {what}", passes * sum(map(len, sets))) as advance:

        def each(
            function: Callable[..., Any], static: Hashable, subject: Subject, extra: PyTree = None
        ) -> list[Arrays]:
            return [
                measure(lab, function, static, subject, extra, queries, advance) for queries in sets
            ]

        inspected = each(inspect, instruments.norm, arena.target)
        target = (
            each(view_margins, shift, arena.target, instruments.views) if views > 1 else inspected
        )
        detections = {
            name: each(detect, detector, arena.target)
            for name, detector in instruments.detectors.items()
        }
        shadows = [each(view_margins, shift, shadow, instruments.views) for shadow in arena.shadows]
    probed: Sequence[probes.Answers | None] = [None] * len(sets)
    if instruments.probing is not None:
        with lab.progress.task(f"Probing {what}", probe_count(arena, instruments, sets)) as advance:
            probed = answers(lab, arena, instruments, sets, advance)
    return [
        Observation(
            target[i]["margins"].reshape(len(queries), views),
            np.array([shadow[i]["margins"] for shadow in shadows], np.float32).reshape(
                -1, len(queries), views
            ),
            np.array([shadow.saw(queries.rows) for shadow in arena.shadows], bool).reshape(
                -1, len(queries)
            ),
            np.array([model[i]["correct"] for model in (target, *shadows)]),
            inspected[i]["log_norm"],
            inspected[i]["features"],
            {name: values[i]["scores"] for name, values in detections.items()},
            probed[i],
        )
        for i, queries in enumerate(sets)
    ]
