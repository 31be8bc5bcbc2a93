"""For programs so small that compiling them takes longer than running them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

# On jax 0.10 the older emitters halve the time again. Later versions have only one kind.
_EMITTERS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
QUICK = {"xla_backend_optimization_level": 0, **_EMITTERS}
LIGHT = {"xla_backend_optimization_level": 1}  # for those that still need vectorised loops
_FEW_NUMBERS = 2**21


@functools.cache
def quickly(function: Callable[..., Any], **static: Any) -> Callable[..., Any]:
    """`jax.jit`, without optimising while the arguments are small. Not for use inside a trace."""
    bound = functools.partial(function, **static)
    quick, optimised = jax.jit(bound, compiler_options=QUICK), jax.jit(bound)

    def call(*arguments: Any) -> Any:
        numbers = sum(np.size(leaf) for leaf in jax.tree.leaves(arguments))
        return (quick if numbers <= _FEW_NUMBERS else optimised)(*arguments)

    return call
