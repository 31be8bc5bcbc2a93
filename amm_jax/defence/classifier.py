"""A small smooth classifier of a few features: the mean of several one-layer networks."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from amm_jax.compiling import LIGHT, quickly

# Examples, and the share of their class that they make up.
Groups = Sequence[tuple[Float[np.ndarray, "_ features"], float]]
_NETWORKS, _HIDDEN, _STEPS, _BATCH = 4, 16, 500, 128
_DECAY = 1e-3
_WIDTH = 40  # features are padded to so many, so that all classifiers share one compilation


class Weights(NamedTuple):
    direct: Float[ArrayLike, "networks features"]
    hidden: Float[ArrayLike, "networks features hidden"]
    out: Float[ArrayLike, "networks hidden"]
    hidden_bias: Float[ArrayLike, "networks hidden"]
    out_bias: Float[ArrayLike, " networks"]


class Classifier(NamedTuple):
    centre: Float[ArrayLike, " features"]
    scale: Float[ArrayLike, " features"]
    weights: Weights


def _each(classifier: Classifier, features: Float[Array, " features"]) -> Float[Array, " networks"]:
    centre, scale, w = jax.tree.map(jnp.asarray, classifier)
    x = 2 * jnp.arcsinh((features - centre) / (2 * scale))  # margins have heavy tails
    return (
        w.direct @ x
        + (jax.nn.softplus(2 * (x @ w.hidden + w.hidden_bias)) * w.out).sum(1)
        + w.out_bias
    )


def log_odds(classifier: Classifier, features: Float[Array, " features"]) -> Float[Array, ""]:
    return _each(classifier, features).mean()


def all_log_odds(
    classifier: Classifier, features: Float[np.ndarray, "n features"]
) -> Float[np.ndarray, " n"]:
    with jax.default_matmul_precision("highest"):
        return np.asarray(_of_rows(classifier, features))


_of_rows = quickly(jax.vmap(log_odds, (None, 0)))


@jax.jit(compiler_options=LIGHT)
def _train(
    key: PRNGKeyArray,
    used: int,
    centre: Array,
    scale: Array,
    examples: Float[Array, "steps 2 b features"],
) -> Classifier:
    width, zeros = len(centre), jnp.zeros((_NETWORKS, _HIDDEN))
    hidden = jax.random.normal(key, (_NETWORKS, width, _HIDDEN)) / used**0.5
    first = Weights(jnp.zeros((_NETWORKS, width)), hidden, zeros, zeros, jnp.zeros(_NETWORKS))
    optimizer = optax.adam(optax.cosine_decay_schedule(0.03, _STEPS))

    def loss(w: Weights, batch: Array) -> Array:
        each = jax.vmap(jax.vmap(_each, (None, 0)), (None, 0))(Classifier(centre, scale, w), batch)
        size = sum(jnp.square(matrix).sum() for matrix in (w.direct, w.hidden, w.out)) / _NETWORKS
        return jax.nn.softplus(jnp.stack([-each[0], each[1]])).mean() + _DECAY * size

    def update(
        state: tuple[Weights, optax.OptState], batch: Array
    ) -> tuple[tuple[Weights, optax.OptState], None]:
        updates, optimizer_state = optimizer.update(jax.grad(loss)(state[0], batch), state[1])
        return (optax.apply_updates(state[0], updates), optimizer_state), None

    return Classifier(
        centre, scale, jax.lax.scan(update, (first, optimizer.init(first)), examples)[0][0]
    )


def fit(seed: int, positives: Groups, negatives: Groups) -> Classifier:
    rng = np.random.default_rng(seed)

    def draw(groups: Groups) -> Float[np.ndarray, "steps b features"]:
        chances = np.concatenate(
            [np.full(len(examples), share / len(examples)) for examples, share in groups]
        )
        return rng.choice(
            np.concatenate([examples for examples, _ in groups]),
            (_STEPS, _BATCH),
            p=chances / chances.sum(),
        )

    examples = np.stack([draw(positives), draw(negatives)], 1)
    used = examples.shape[-1]
    examples = np.pad(examples, [(0, 0)] * 3 + [(0, -used % _WIDTH)])
    low, centre, high = np.percentile(examples[::8, 0], [16, 50, 84], (0, 1)).astype(np.float32)
    scale = np.maximum((high - low) / 2, 1e-3)
    weights = jax.device_get(_train(jax.random.key(seed), used, centre, scale, examples)).weights
    weights = weights._replace(direct=weights.direct[:, :used], hidden=weights.hidden[:, :used])
    return Classifier(centre[:used], scale[:used], weights)
