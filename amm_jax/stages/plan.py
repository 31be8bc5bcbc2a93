"""What an audit will run, and what it must leave out. All of it is checked before any training."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from amm_jax.config import Config
from amm_jax.config.schema import DEFAULT_FORGERS
from amm_jax.defence import noise
from amm_jax.digest import seed_from
from amm_jax.errors import InputError
from amm_jax.forgery import aware, catalogue
from amm_jax.forgery.forger import Forger
from amm_jax.results import HONEST
from amm_jax.scores import attacks, detectors, robust
from amm_jax.scores.combined import COMBINED, combined, view_count, view_predictions
from amm_jax.scores.label_only import label_only
from amm_jax.scores.score import Score
from amm_jax.stages.load import Inputs
from amm_jax.stages.user_code import UserCode
from amm_jax.views import Augmentation, Moves, distinct_moves

# One shadow stands in for the target, its complement is set aside, and a pair is its reference.
SHADOWS_TO_CALIBRATE = 4
_NO_GRADIENTS = "the target's gradients, which a black box does not give"
_NO_SHADOW_GRADIENTS = "the shadows' gradients, and train.function returns black boxes"
_RESERVED = (
    HONEST,
    COMBINED,
    "best_of_all",
    "id",
    "label",
    "is_member",
    "mfd",
    "mahalanobis",
    "lid",
    *robust.NAMES,
)


class Means(NamedTuple):
    """What an audit has to work with."""

    shadows: int
    population: int
    has_gradients: bool = True
    data_digest: str = ""
    shadows_have_gradients: bool = True
    augmentation: Augmentation = Augmentation(True, 1)  # the target's, as far as it is known
    pixels: int = 0  # of an image

    @classmethod
    def of(cls, inputs: Inputs, augmentation: Augmentation) -> "Means":
        pool = inputs.data.digest(inputs.split.pool)
        sizes = (inputs.shadows, len(inputs.split.population))
        height, width, _ = inputs.data.input_shape
        gradients = inputs.shadows_have_gradients
        return cls(*sizes, inputs.has_gradients, pool, gradients, augmentation, height * width)


@dataclasses.dataclass(frozen=True)
class Plan:
    scores: list[Score]  # each after those whose parameters it reads
    forgers: list[Forger]
    forger_shadows: int
    calibrates: bool
    secret: Moves | None  # the robust score's views
    left_out: list[str]
    whole: bool = True

    @property
    def attacks(self) -> list[Score]:
        return [score for score in self.scores if score.role == "attack"]

    def leakage_only(self) -> "Plan":
        return dataclasses.replace(self, scores=self.attacks, forgers=[], secret=None, whole=False)


def _require_known(key: str, names: Iterable[str], choices: Iterable[str]) -> None:
    for name in names:
        if name not in choices:
            raise InputError(f"{key}: there is no {name!r}. Choose from {', '.join(choices)}.")


def check_names(code: UserCode, built_in: Sequence[Score]) -> None:
    taken = [*(score.name for score in built_in), *catalogue.FORGERS, *_RESERVED]
    for name in (*code.attacks, *code.forgers, *code.detectors):
        if name in taken or name.startswith(detectors.HARDENED):
            raise InputError(
                f"The name {name!r} is taken, as is any that starts with ar_. Choose another."
            )
        taken.append(name)


def _lacks(score: Score, means: Means) -> str | None:
    if score.min_shadows > means.shadows:
        return f"{score.min_shadows} shadows or more"
    if score.population > means.population:
        return f"a population of {score.population} record(s) or more"
    if score.uses_gradients and not means.has_gradients:
        return _NO_GRADIENTS
    calibrated = score.uses_gradients and means.shadows >= SHADOWS_TO_CALIBRATE
    return _NO_SHADOW_GRADIENTS if calibrated and not means.shadows_have_gradients else None


def _attacks(config: Config, code: UserCode, means: Means) -> list[Score]:
    settings = config.attacks
    queries = attacks.queries(settings.views, *config.moves)
    a = None if settings.rmia_a == "auto" else settings.rmia_a
    views = view_predictions(means.augmentation, means.pixels)
    built_in = [*attacks.published(queries, a, settings.rmia_gamma), label_only(views)]
    check_names(code, built_in)
    own = [attacks.custom(name, function, queries) for name, function in code.attacks.items()]
    known = {score.name: score for score in (*built_in, *own)}
    _require_known("attacks.names", settings.names or (), [*known, COMBINED])
    names = dict.fromkeys([*(settings.names or known), *code.attacks])
    chosen = [known[name] for name in names if name != COMBINED]
    # With shadows in the run, every attack counts as chosen until attacks.names says otherwise.
    for score in chosen if settings.names or means.shadows else ():
        if lacking := _lacks(score, means):
            raise InputError(
                f"{score.name} needs {lacking}. Raise shadows.count or data.population, which "
                f"are {means.shadows} and {means.population}, or change attacks.names."
            )
    return [*chosen, combined(views, built_in)]


def known_forgers(code: UserCode) -> dict[str, Forger]:
    own = {name: catalogue.custom(name, objective) for name, objective in code.forgers.items()}
    return catalogue.FORGERS | own


def _forgers(config: Config, code: UserCode, means: Means) -> tuple[list[Forger], list[str]]:
    known = known_forgers(code)
    chosen = config.forge.methods
    _require_known("forge.methods", chosen or (), known)
    usable, left_out = [], []
    for name in dict.fromkeys([*(DEFAULT_FORGERS if chosen is None else chosen), *code.forgers]):
        if known[name].uses_target and not means.has_gradients:
            left_out.append(f"{name}: needs {_NO_GRADIENTS}.")
        elif known[name].uses_shadows and not means.shadows_have_gradients:
            left_out.append(f"{name}: needs {_NO_SHADOW_GRADIENTS}.")
        elif not known[name].uses_shadows or means.shadows >= 2:
            usable.append(known[name])
        elif chosen is None:
            left_out.append(f"{name}: needs 2 shadows or more.")
        else:
            raise InputError(
                f"{name} needs 2 shadows or more, and shadows.count is {means.shadows}. Raise it, "
                "or change forge.methods."
            )
    with_variants = (catalogue.ADAPTIVE.name, aware.SCORE_AWARE.name)
    plain = [f.name for f in usable if f.name not in with_variants and f.side == "non_members"]
    _require_known("shadows.retrain_on", config.shadows.retrain_on, plain)
    return usable, left_out


def _dead_zone(config: Config) -> float:
    """As wide as a forger's change of one pixel, within reason."""
    epsilon = max(config.forge.epsilon) if config.forge.norm == "inf" else 4 / 255
    return min(int(epsilon * 255 + 1e-3), noise.VISIBLE) / 255


def make_plan(config: Config, code: UserCode, means: Means) -> Plan:
    defence = config.defence
    if config.train and code.optimizer is None:
        _require_known("train.optimizer", [config.train.optimizer], ("sgd", "adamw"))
    scores = _attacks(config, code, means)
    lam = None if defence.lam == "auto" else defence.lam
    scores += [
        detectors.ar_mia(attack, defence.norm, lam)
        for attack in scores
        if attack.log_strength and not _lacks(attack, means)
    ]
    scores.append(detectors.mfd(defence.norm, defence.false_alarms))
    scores += detectors.ON_FEATURES
    # A forger who lacks the secret, or any one of the records, cannot draw the same moves.
    seed = seed_from(config.seed, defence.secret, means.data_digest)
    secret = distinct_moves(view_count(means.pixels), *config.moves, seed)
    if defence.robust:
        seed = seed_from(config.seed, "robust")
        scores += robust.scores(seed, secret, defence.references, _dead_zone(config))
    scores += [detectors.custom(name, function) for name, function in code.detectors.items()]

    usable = [score for score in scores if not _lacks(score, means)]
    left_out = [f"{s.name}: needs {lacking}." for s in scores if (lacking := _lacks(s, means))]
    forgers, forgers_left_out = _forgers(config, code, means)
    left_out += forgers_left_out
    calibrates = means.shadows >= SHADOWS_TO_CALIBRATE
    if not calibrates:
        left_out.append(
            f"Calibration (MFD's threshold, AR-MIA's λ, RMIA's a): needs {SHADOWS_TO_CALIBRATE} "
            "shadows or more. Where they are not given, λ is 20 and a is 0.3."
        )
    has_robust = any(score.aimed_rounds for score in usable)
    trains_own = has_robust or any(forger.uses_shadows for forger in forgers)
    own_shadows = config.forge.shadows if trains_own else 0
    return Plan(usable, forgers, own_shadows, calibrates, secret if has_robust else None, left_out)
