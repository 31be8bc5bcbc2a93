"""DP-SGD (Abadi et al. 2016), from jax-privacy's sampling, clipping, noise and accounting.

Two training sets are neighbours if one has a record more. So the sampling rate, the number of steps
and the divisor of the sum are fixed beforehand, and never follow from a model's own records.
"""

import dataclasses
import functools

import dp_accounting
import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats
from jax_privacy import batch_selection, clipped_grad, noise_addition
from jax_privacy.experimental.accounting import dpsgd_event
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from amm_jax.models.architecture import Variables
from amm_jax.training import PADDING, Trainer

_AT_ONCE = 8  # examples whose gradients are held together
_OVERFLOW = 1e-15  # the chance that a batch is wider than its array, which is an error


@functools.cache
def noise_for(epsilon: float, delta: float, sampling_rate: float, steps: int) -> float:
    """The least noise multiplier at which the training is (epsilon, delta)-private."""
    # The accountant rounds against us, so a coarse grid costs a little noise and no privacy.
    accountant = functools.partial(
        dp_accounting.pld.PLDAccountant,
        dp_accounting.NeighboringRelation.ADD_OR_REMOVE_ONE,
        value_discretization_interval=epsilon / 1000,
    )
    event = functools.partial(dpsgd_event, iterations=steps, sampling_prob=sampling_rate)
    return float(dp_accounting.calibrate_dp_mechanism(accountant, event, epsilon, delta, tol=1e-3))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrivateTrainer(Trainer):
    """Of the records, only the noisy sums reach the state: no loss, and no layer's statistics."""

    sampling_rate: float
    clip_norm: float
    noise_multiplier: float
    most_records: int  # of any training set; it bounds the arrays and has no part in the promise

    @functools.cached_property
    def batch_width(self) -> int:
        widest = scipy.stats.binom.isf(_OVERFLOW, self.most_records, self.sampling_rate)
        return _AT_ONCE * -(-int(widest) // _AT_ONCE)

    def batches(
        self, seed: int, records: int, start: int, count: int
    ) -> Int[np.ndarray, "count batch"]:
        """Each record joins each batch by its own coin. A batch is padded, and never cut."""
        sampling = batch_selection.CyclicPoissonSampling(self.sampling_rate, iterations=1)
        batches = np.empty((count, self.batch_width), np.int32)
        for i in range(count):
            (chosen,) = sampling.batch_iterator(records, np.random.default_rng([seed, start + i]))
            (batches[i],) = batch_selection.split_and_pad_global_batch(
                chosen, self.batch_width, _AT_ONCE
            )
        return batches

    def gradients(
        self,
        variables: Variables,
        key: PRNGKeyArray,
        images: Float[Array, "b h w c"],
        labels: Int[Array, " b"],
    ) -> tuple[tuple[Float[Array, ""], Variables], PyTree]:
        def loss(params: PyTree, key: PRNGKeyArray, image: Array, label: Array) -> Array:
            return self.loss(params, variables, key, image, label)[0]

        clipped = clipped_grad(
            loss,
            l2_clip_norm=self.clip_norm,
            normalize_by=self.recipe.batch_size,
            prng_argnum=1,
            batch_argnums=(2, 3),
            microbatch_size=_AT_ONCE,
        )
        dropout_key, noise_key = jax.random.split(key)
        params = self.trained(variables)
        mean = clipped(params, dropout_key, images, labels, is_padding_example=labels == PADDING)
        sensitivity = clipped.sensitivity(dp_accounting.NeighboringRelation.ADD_OR_REMOVE_ONE)
        noise = noise_addition.gaussian_privatizer(
            stddev=self.noise_multiplier * sensitivity, prng_key=noise_key
        )
        noisy, _ = noise.update(mean, noise.init(mean))
        return (jnp.zeros(()), {}), noisy
