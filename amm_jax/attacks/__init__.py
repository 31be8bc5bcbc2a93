"""Membership attacks: functions from `Signals` to one score a record, higher for members."""

from amm_jax.attacks.scores import (
    attack_r,
    lira_offline,
    lira_online,
    loss,
    pooled_spreads,
    rmia,
    rmia_online,
)

__all__ = [
    "attack_r",
    "lira_offline",
    "lira_online",
    "loss",
    "pooled_spreads",
    "rmia",
    "rmia_online",
]
