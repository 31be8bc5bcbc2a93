"""The robust score and its detector, as scores. `defence/robust.py` has the method."""

import functools
from typing import Any

import jax
from jaxtyping import Array, Int

from amm_jax import measurements
from amm_jax.defence import probes, robust
from amm_jax.forgery import catalogue
from amm_jax.measurements import Measured, Measurement
from amm_jax.program import Program
from amm_jax.scores.score import Examples, Score, Surrogate, Values
from amm_jax.signals import Predict
from amm_jax.views import Moves, to_unit

NAMES = ROBUST, IMPRINT, _LOGITS_ONLY = "robust", "imprint", "robust_logits"
_TEACHERS = (catalogue.MFA_FAST, catalogue.MATCHED, catalogue.EOT, catalogue.EOT_MATCHED)


def _probe(
    reach: int, shared: tuple[Predict, Moves], images: Array, labels: Int[Array, " b"]
) -> dict[str, Array]:
    with jax.default_matmul_precision("highest"):
        return jax.vmap(functools.partial(probes.probe, *shared, reach))(to_unit(images), labels)


def needs(secret: Moves, references: int) -> tuple[Measurement, ...]:
    program = Program(f"probe-{secret.reach}", _probe, (secret.reach,), slow=True)
    return (
        Measurement("probes", program, secret, uses_gradients=True),
        measurements.predictions("secret views", secret, "out shadows", references),
    )


def answers(records: Measured) -> probes.Answers:
    out: Any = records.shadows["secret views"]["margins"].mean(0)
    return probes.Answers(reference=probes.still_and_moved(out.T).T, **records.target["probes"])


def _fit(seed: int, gradients: bool, examples: Examples) -> robust.Parameters:
    assert examples.stand_in is not None
    members, honest, _, forged, aimed = examples.stand_in
    taught, targeted = (list(map(answers, sets)) for sets in (forged, aimed))
    return robust.fit(seed, answers(members), answers(honest), taught, targeted, gradients)


def _membership(parameters: robust.Parameters, records: Measured, _: Measured) -> Values:
    return robust.scores(parameters, answers(records))[0]


def _detection(parameters: robust.Parameters, records: Measured, _: Measured) -> Values:
    return robust.scores(parameters, answers(records))[1]


def scores(seed: int, secret: Moves, references: int) -> list[Score]:
    asked = needs(secret, references)

    def defence(name: str, title: str, gradients: bool, aimed_rounds: int) -> Score:
        return Score(
            name,
            title,
            "defence",
            asked,
            _membership,
            functools.partial(_fit, seed, gradients),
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
