"""Trains the models of an audit, or one shard of them, and nothing else."""

from typing import Any

from amm_jax.config import ConfigSource, load_config
from amm_jax.errors import InputError
from amm_jax.progress import Progress
from amm_jax.runtime.folder import Location
from amm_jax.runtime.job import begin, claimed
from amm_jax.stages.load import load
from amm_jax.stages.plan import Means, make_plan
from amm_jax.stages.train import Training, orders
from amm_jax.stages.user_code import UserCode
from amm_jax.views import Augmentation


def train_ensemble(
    config: ConfigSource,
    out: Location,
    shard: tuple[int, int] = (0, 1),
    *,
    architecture: Any = None,
    optimizer: Any = None,
    progress: bool = True,
) -> list[str]:
    """Trains the models of an audit, or shard I of N of them, and returns their names."""
    index, count = shard
    if not 0 <= index < count:
        raise InputError(
            f"There is no shard {index}/{count}. Shards count from 0: give 0/N up to (N-1)/N."
        )
    settings = load_config(config)
    log = Progress(progress)
    begin(log)
    with claimed(out, (), "run" if count == 1 else f"shard-{index}-of-{count}") as folder:
        code = UserCode(None, architecture, optimizer).with_config(settings)
        inputs = load(settings, code, folder, log)
        plan = make_plan(settings, code, Means.of(inputs, Augmentation(*settings.moves)))
        share = orders(inputs, plan).all()[index::count]
        return [model.name for model in Training(settings, code, inputs, folder, log).obtain(share)]
