"""A membership-inference audit for image classifiers that tests whether it can be fooled."""

import importlib
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that the command line answers --help without loading JAX.
_HOMES = {
    "InputError": "errors",
    "RunError": "errors",
    "Signals": "signals",
    "PureFunctions": "models.architecture",
    "init_model": "models.model",
    "load_model": "models.loading",
    "load_config": "config",
    "forge": "api",
    "hiding": "forgery.catalogue",
    "margins": "api",
    "input_gradient_norm": "api",
    "run_audit": "jobs.audit",
    "train_ensemble": "jobs.train",
    "score_signals": "jobs.score",
    "forge_images": "jobs.forge",
    "verify_claims": "jobs.verify",
    "mark": "jobs.mark",
    "mark_images": "jobs.mark",
    "load_marks": "marks.collection",
    "prove": "jobs.prove",
    "run_sweep": "jobs.sweep",
    "load_run": "run",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'amm_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"amm_jax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
