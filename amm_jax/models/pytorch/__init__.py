"""PyTorch modules as pure JAX functions.

`program`, `operators` and `layers` run without PyTorch. The other modules need it.
"""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from amm_jax.models.description import Normalisation

if TYPE_CHECKING:
    from amm_jax.models.pytorch.converted import Converted


def is_module(value: object) -> bool:
    """Does not import PyTorch: whoever has a module has done so."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def architecture_of(
    module: Any, normalisation: Normalisation | None = None, build: Callable[[], Any] | None = None
) -> "Converted":
    """Of a copy of `module`, which is left as it is."""
    from amm_jax.models.pytorch.converted import Converted
    from amm_jax.models.pytorch.modules import copied

    return Converted(copied(module), normalisation, build)
