"""The attacks by name, with what each needs."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from amm_jax.attacks import scores
from amm_jax.signals import Signals


class Settings(NamedTuple):
    a: float = 0.3
    gamma: float = 1.0
    spreads: scores.Spreads | None = None


class Attack(NamedTuple):
    score: Callable[[Signals, Settings], Float[Array, " n"]]
    # The log of an increasing map of the score into [0, 1]: AR-MIA's weight would raise a negative.
    log_strength: Callable[[Float[Array, " n"]], Float[Array, " n"]] = jax.nn.log_sigmoid
    out_shadows: int = 0  # that each record needs
    in_shadows: int = 0
    needs_population: bool = False

    @property
    def min_shadows(self) -> int:
        return 2 * max(self.out_shadows, self.in_shadows)


def _log_share(share: Float[Array, " n"]) -> Float[Array, " n"]:
    return jnp.log(jnp.maximum(share, 1e-30))


ATTACKS: dict[str, Attack] = {
    "loss": Attack(lambda s, _: scores.loss(s)),
    "attack_r": Attack(lambda s, _: scores.attack_r(s), _log_share, 1),
    "lira_online": Attack(
        lambda s, o: scores.lira_online(s, o.spreads), out_shadows=2, in_shadows=2
    ),
    "lira_offline": Attack(
        lambda s, o: scores.lira_offline(s, o.spreads), jax.scipy.special.log_ndtr, 2
    ),
    "rmia": Attack(lambda s, o: scores.rmia(s, o.a, o.gamma), _log_share, 1, needs_population=True),
    "rmia_online": Attack(
        lambda s, o: scores.rmia_online(s, o.gamma), _log_share, 1, 1, needs_population=True
    ),
}


def score_all(
    attacks: Mapping[str, Attack], signals: Signals, settings: Settings
) -> dict[str, Float[Array, " n"]]:
    """The signals go to the device once. A user's attack gets them as they came."""
    placed = jax.device_put(signals)
    return {
        name: attack.score(placed if name in ATTACKS else signals, settings)
        for name, attack in attacks.items()
    }
