"""The robust score and its detector, as scores. `defence/robust.py` has the method."""

import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from amm_jax import measurements
from amm_jax.defence import probes, robust
from amm_jax.forgery import catalogue
from amm_jax.measurements import Measured, Measurement
from amm_jax.program import Program
from amm_jax.scores.score import Examples, Score, Surrogate, Values
from amm_jax.signals import Predict
from amm_jax.views import Moves, to_unit

NAMES = ROBUST, IMPRINT, _LOGITS_ONLY = "robust", "imprint", "robust_logits"
DEFENCES = (ROBUST, _LOGITS_ONLY)
_TEACHERS = (catalogue.MFA_FAST, catalogue.MATCHED, catalogue.EOT, catalogue.EOT_MATCHED)


def _probe(
    reach: int,
    dead_zone: float,
    shared: tuple[Predict, Moves],
    images: Array,
    labels: Int[Array, " b"],
) -> dict[str, Array]:
    with jax.default_matmul_precision("highest"):
        return jax.vmap(functools.partial(probes.probe, *shared, reach, dead_zone))(
            to_unit(images), labels
        )


def cleaned_predictions(views: Moves, dead_zone: Any, pairs: int | None = None) -> Measurement:
    levels = np.round(255 * probes.cleaned(np.arange(256) / 255, float(dead_zone)))
    need = measurements.predictions("secret views", views, "out shadows", pairs)
    return need._replace(levels=levels.astype(np.uint8))


def needs(secret: Moves, references: int, dead_zone: Any) -> tuple[Measurement, ...]:
    static = (secret.reach, float(np.float32(dead_zone)))
    program = Program("probe-{}-{:.4f}".format(*static), _probe, static, slow=True)
    return (
        Measurement("probes", program, secret, uses_gradients=True),
        cleaned_predictions(secret, dead_zone, references),
    )


def answers(records: Measured) -> probes.Answers:
    out: Any = records.shadows["secret views"]["margins"].swapaxes(0, 1)
    own: Any = records.target["probes"]
    target, reference = (probes.still_and_moved(margins.T).T for margins in (own["views"], out))
    return probes.Answers(target, reference, own["denoised"], own["imprint"])


def strength(parameters: robust.Parameters, records: Measured) -> Float[np.ndarray, " n"]:
    """How surely the target knows a record that the shadows do not.

    A model is sure of a member under every view, and seldom so of a mistake of its own.
    """
    views = slice(1, None) if parameters.moved else slice(1)
    own = records.target["probes"]["views"][:, views]
    others = records.shadows["secret views"]["margins"][..., views].mean(2)
    return own.mean(1) - (others.mean(0) + others.std(0) + own.std(1)) / 2


def _fit(seed: int, gradients: bool, dead_zone: float, examples: Examples) -> robust.Parameters:
    assert examples.stand_in is not None
    members, honest, _, forged, aimed = examples.stand_in
    taught, targeted = (list(map(answers, sets)) for sets in (forged, aimed))
    return robust.fit(
        seed, answers(members), answers(honest), taught, targeted, gradients, dead_zone
    )


def _membership(parameters: robust.Parameters, records: Measured, _: Measured) -> Values:
    return robust.scores(parameters, answers(records))[0]


def _detection(parameters: robust.Parameters, records: Measured, _: Measured) -> Values:
    return robust.scores(parameters, answers(records))[1]


def scores(seed: int, secret: Moves, references: int, dead_zone: float) -> list[Score]:
    asked = needs(secret, references, dead_zone)

    def defence(name: str, title: str, gradients: bool, aimed_rounds: int) -> Score:
        return Score(
            name,
            title,
            "defence",
            asked,
            _membership,
            functools.partial(_fit, seed, gradients, dead_zone),
            Surrogate(name, lambda parameters, _: parameters),
            out_shadows=2,  # the stand-in and its complement, and a pair for it to be compared with
            teachers=_TEACHERS,
            aimed_rounds=aimed_rounds,
        )

    return [
        defence(ROBUST, "Robust", gradients=True, aimed_rounds=2),
        Score(
            IMPRINT,
            "Imprint",
            "detector",
            asked,
            _detection,
            lambda examples: examples.fitted[ROBUST],
            out_shadows=2,
        ),
        defence(_LOGITS_ONLY, "Robust, logits only", gradients=False, aimed_rounds=0),
    ]
