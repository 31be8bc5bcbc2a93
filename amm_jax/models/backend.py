"""Which back end a model is being traced for."""

import jax

# `with traced_for("gpu"):` gives that back end's program on any machine. It is part of jit's key.
traced_for = jax.make_user_context(None)


def on_cpu() -> bool:
    return (traced_for.value or jax.default_backend()) == "cpu"
