"""`either_path.py cpu|accelerator ARGUMENTS`: the command line, on that kind of device's code.

Without an accelerator its code runs on the CPU. Each of its programs is also lowered for every one
of `PLATFORMS`, and named on a line.
"""

import sys

import jax
from jax._src.interpreters import mlir

from amm_jax.cli import main

PLATFORMS = ("cuda", "tpu")
lower = mlir.lower_jaxpr_to_module


def lower_for_all(name, jaxpr, **options):
    for platform in PLATFORMS:
        module = lower(name, jaxpr, **options | {"platforms": (platform,), "backend": None}).module
        convolves = "stablehlo.convolution" in module.operation.get_asm(large_elements_limit=8)
        print(f"Lowered for {platform}: {name}{', convolving' if convolves else ''}")
    return lower(name, jaxpr, **options)


if __name__ == "__main__":
    path = sys.argv.pop(1)
    if path == "accelerator":
        if jax.default_backend() == "cpu":
            jax.default_backend = lambda: "gpu"
        mlir.lower_jaxpr_to_module = lower_for_all
    main()
