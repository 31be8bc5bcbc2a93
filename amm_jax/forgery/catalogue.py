"""The forgers by name."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from jaxtyping import Array

from amm_jax.forgery import aware, loop, objectives
from amm_jax.forgery.forger import Forger, matched
from amm_jax.forgery.loop import Ascent
from amm_jax.forgery.objectives import Knowledge
from amm_jax.signals import Predict
from amm_jax.views import Image

Objective = Callable[[Predict, Array, Array], Array]


def _baseline(name: str, description: str, ascent: Ascent) -> Forger:
    return Forger(name, description, ascent, momentum=0.0, takes_step_size=True)


def _stochastic(name: str, description: str, objective: loop.Objective) -> Forger:
    """For an objective that is redrawn at every step."""
    return Forger(name, description, Ascent(objective), 0.5, 0.8, lambda steps: 2 * steps // 5)


_COSINE = Ascent(objectives.log_confidence, loop.cosine)
_FIXED = Ascent(objectives.log_confidence, loop.constant)
MFA = Forger(
    "mfa",
    "the paper's forger: it raises the model's confidence as far as it can",
    _COSINE,
    takes_step_size=True,
)
MFA_FAST = Forger(
    "mfa_fast",
    "MFA in an eighth of the steps",
    Ascent(objectives.logit_margin),
    step_size=1.0,
    momentum=0.5,
    steps=lambda steps: steps // 8,
)
ADAPTIVE = Forger(
    "adaptive",
    "keeps its gradient norm up; the worst of its penalty weights",
    Ascent(objectives.penalised_margin, keeps_best=True),
    step_size=0.5,
    momentum=0.5,
    steps=lambda steps: steps // 5,
    uses_members=True,
)
EOT = _stochastic("eot", "works through random flips and shifts", objectives.view_margin)
MATCHED = matched(MFA_FAST, "matched", "stops at a real member's confidence", "margin")
EOT_MATCHED = matched(
    EOT, "eot_matched", "stops at a real member's confidence under flips and shifts", "moved margin"
)
_TRANSFER = _stochastic(
    "transfer", "never queries the model, only its own shadows", objectives.shadow_margin
)


def _lowered_margin(knowledge: Knowledge, image: Image, step: loop.Step) -> objectives.Value:
    return -objectives.logit_margin(knowledge, image, step)[0], None


_HIDE = Forger(
    "hide",
    "alters true members, so that they look like non-members",
    Ascent(_lowered_margin),
    side="members",
)
FORGERS = {
    forger.name: forger
    for forger in (
        MFA,
        Forger("i_fgsm", "one step of ε", _FIXED, 1.0, 0.0, lambda _: 1),
        _baseline("i_bim", "fixed steps", _FIXED),
        _baseline(
            "i_pgd",
            "fixed steps from a random start",
            dataclasses.replace(_FIXED, random_start=True),
        ),
        _baseline(
            "i_cw",
            "fixed steps on the logit gap",
            Ascent(objectives.runner_up_margin, loop.constant),
        ),
        _baseline("i_apgd", "shrinking steps", Ascent(objectives.log_confidence, loop.geometric)),
        _baseline("cosine", "MFA without momentum", _COSINE),
        MFA_FAST,
        ADAPTIVE,
        MATCHED,
        EOT,
        EOT_MATCHED,
        dataclasses.replace(_TRANSFER, uses_shadows=True, uses_target=False),
        aware.SCORE_AWARE,
        _HIDE,
    )
}


def custom(name: str, objective: Objective | Forger) -> Forger:
    """MFA's loop on a user's objective."""
    if isinstance(objective, Forger):
        return dataclasses.replace(objective, name=name)
    return Forger(name, "an objective of your own", Ascent(objectives.Custom(objective)))


def hiding(objective: Objective) -> Forger:
    """Marks an objective as one to raise on true members, so that they are missed."""
    return dataclasses.replace(custom("hiding", objective), side="members")


def variants(
    forger: Forger, weights: Sequence[float], aims: Mapping[str, aware.Aim]
) -> list[Forger]:
    """`adaptive` for each penalty weight, `score_aware` for each aim, and any other as it is."""
    if forger.name == ADAPTIVE.name:
        return [dataclasses.replace(forger, variant=f"{w:g}", weight=float(w)) for w in weights]
    if forger.name == aware.SCORE_AWARE.name:
        return [aware.aimed(name, aim) for name, aim in aims.items()]
    return [forger]
