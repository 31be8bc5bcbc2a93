"""The command line, with the CPU's collectives on loopback in place of this machine's name."""

import functools

from jaxlib import _jax

from amm_jax.cli import main

_jax.make_gloo_tcp_collectives = functools.partial(
    _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
)
main()
