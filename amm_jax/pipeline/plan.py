"""What an audit will run, and what it must leave out. All of it is checked before any training."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax.numpy as jnp

from amm_jax.attacks import ATTACKS, Attack, Settings
from amm_jax.config import Config
from amm_jax.config.schema import DEFAULT_FORGERS
from amm_jax.defence import robust
from amm_jax.errors import InputError
from amm_jax.forgery.forgers import FORGERS, MATCHED
from amm_jax.pipeline.extensions import Extensions
from amm_jax.signals import Signals

DETECTORS = ("mfd", "mahalanobis", "lid", "imprint")
FORGER_NAMES = (*FORGERS, *MATCHED, "score_aware")
# One shadow stands in for the target, its complement is set aside, and a pair is its reference.
SHADOWS_TO_CALIBRATE = 4
_NEED_SHADOWS = ("transfer", "score_aware")
_DEFAULT_SHADOWS = 16


@dataclasses.dataclass(frozen=True)
class Plan:
    shadows: int
    forger_shadows: int
    attacks: dict[str, Attack]
    forgers: list[str]
    robust: bool
    left_out: list[str]

    @property
    def calibrates(self) -> bool:
        return self.shadows >= SHADOWS_TO_CALIBRATE


def _known(key: str, names: Iterable[str], choices: Iterable[str]) -> None:
    for name in names:
        if name not in choices:
            raise InputError(f"{key}: there is no {name!r}. Choose from {', '.join(choices)}.")


def custom_attacks(functions: Mapping[str, Callable[[Signals], Any]]) -> dict[str, Attack]:
    def wrapped(name: str, function: Callable[[Signals], Any]) -> Attack:
        def score(signals: Signals, _: Settings) -> Any:
            scores = jnp.asarray(function(signals))
            if scores.shape != jnp.shape(signals.target)[:1] or jnp.isnan(scores).any():
                raise InputError(
                    f"The attack {name} must return one number for each record, and no NaN. It "
                    f"gave shape {scores.shape}."
                )
            return scores

        return Attack(score)

    return {name: wrapped(name, function) for name, function in functions.items()}


def check_names(extensions: Extensions) -> None:
    taken = [
        *ATTACKS,
        *DETECTORS,
        *FORGER_NAMES,
        *robust.NAMES,
        "clean",
        "id",
        "label",
        "is_member",
    ]
    for name in (*extensions.attacks, *extensions.forgers, *extensions.detectors):
        if name in taken or name.startswith("ar_"):
            raise InputError(
                f"The name {name!r} is taken, as is any that starts with ar_. Choose another."
            )
        taken.append(name)


def _shadow_count(config: Config, extensions: Extensions) -> int:
    has_target = config.target is not None or extensions.target is not None
    can_train = config.train is not None or not has_target
    if config.shadows.count and not can_train:
        raise InputError(
            "Shadows need the target's recipe: add a [train] section, or remove shadows.count."
        )
    return (
        config.shadows.count if config.shadows.count is not None else _DEFAULT_SHADOWS * can_train
    )


def make_plan(config: Config, extensions: Extensions) -> Plan:
    check_names(extensions)
    shadows, left_out = _shadow_count(config, extensions), []
    if config.train and extensions.optimizer is None:
        _known("train.optimizer", [config.train.optimizer], ("sgd", "adamw"))

    def affordable(key: str, name: str, needed: int, chosen: bool) -> bool:
        if shadows < needed and chosen:
            raise InputError(
                f"{name} needs {needed} shadows or more, and shadows.count is {shadows}. Raise "
                f"it, or change {key}."
            )
        if shadows < needed:
            left_out.append(f"{name}: needs {needed} shadows or more.")
        return shadows >= needed

    catalogue = ATTACKS | custom_attacks(extensions.attacks)
    _known("attacks.names", config.attacks.names or (), catalogue)
    attacks = {}
    for name in dict.fromkeys([*(config.attacks.names or ATTACKS), *extensions.attacks]):
        # With shadows in the run, every attack counts as chosen until attacks.names says otherwise.
        if affordable(
            "attacks.names",
            name,
            catalogue[name].min_shadows,
            bool(shadows or config.attacks.names),
        ):
            attacks[name] = catalogue[name]
            if attacks[name].needs_population and config.data.population == 0:
                raise InputError(
                    f"{name} needs a population. Raise data.population, or change attacks.names."
                )

    chosen = config.forge.methods
    _known("forge.methods", chosen or (), (*FORGER_NAMES, *extensions.forgers))
    wanted = dict.fromkeys([*(DEFAULT_FORGERS if chosen is None else chosen), *extensions.forgers])
    forgers = [
        name
        for name in wanted
        if affordable("forge.methods", name, 2 * (name in _NEED_SHADOWS), chosen is not None)
    ]
    _known(
        "shadows.retrain_on",
        config.shadows.retrain_on,
        [name for name in forgers if name not in ("adaptive", "score_aware")],
    )

    with_robust = config.defence.robust and affordable(
        "defence.robust", "robust", SHADOWS_TO_CALIBRATE, False
    )
    if shadows < SHADOWS_TO_CALIBRATE:
        left_out.append(
            f"Calibration (MFD's threshold, AR-MIA's λ, RMIA's a): needs {SHADOWS_TO_CALIBRATE} "
            "shadows or more. Where they are not given, λ is 20 and a is 0.3."
        )
    own = config.forge.shadows if with_robust or set(forgers) & set(_NEED_SHADOWS) else 0
    return Plan(shadows, own, attacks, forgers, with_robust, left_out)
