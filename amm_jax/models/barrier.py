"""Stops XLA's CPU back end from fusing the making of a value into its readers."""

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from amm_jax.models.backend import on_cpu

# These releases remove an optimization barrier before they fuse.
_DROPS_BARRIERS = jax.__version_info__ < (0, 11, 2)


def kept(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """For a map with several readers: XLA's CPU back end would compute it again for each."""
    if not on_cpu():
        return x
    return _call_p.bind(x) if _DROPS_BARRIERS else lax.optimization_barrier(x)


def _empty_call(x: Array) -> Array:
    """Nothing is fused across a call that is not inlined, and this one copies nothing."""
    with set_xla_metadata(inlineable="false"):
        return jax.jit(lax.optimization_barrier)(x)


_call_p = Primitive("kept")
_call_p.def_impl(lambda x: x)
_call_p.def_abstract_eval(lambda x: x)
ad.deflinear2(_call_p, lambda cotangent, _: [kept(cotangent)])
batching.defvectorized(_call_p)
mlir.register_lowering(_call_p, mlir.lower_fun(_empty_call, multiple_results=False))
