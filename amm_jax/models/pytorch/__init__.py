"""PyTorch's modules as pure JAX functions, and its checkpoints and model libraries.

Only `modules`, `export`, `autograd`, `converted` and `callback` import PyTorch, so they are
imported on use.
"""

import contextlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from amm_jax.models.pytorch.converted import Converted


def is_module(value: object) -> bool:
    """Does not import PyTorch: whoever has a module has done so."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def is_converted(architecture: object) -> bool:
    converted = sys.modules.get(f"{__name__}.converted")
    return converted is not None and isinstance(architecture, converted.Converted)


def generator_kept() -> contextlib.AbstractContextManager[None]:
    """Leaves PyTorch's global generator as it was, if PyTorch is in use."""
    torch = sys.modules.get("torch")
    return contextlib.nullcontext() if torch is None else torch.random.fork_rng(devices=[])


def architecture_of(module: Any) -> "Converted":
    """Of a copy of `module`, which is left as it is."""
    from amm_jax.models.pytorch.converted import Converted
    from amm_jax.models.pytorch.modules import copied

    return Converted(copied(module))
