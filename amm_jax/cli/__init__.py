"""The command line. JAX is imported only once a command runs, so --help answers at once."""

import io
import sys
from collections.abc import Callable

import typer

from amm_jax.cli import audits, claims, marks
from amm_jax.errors import InputError, RunError
from amm_jax.runtime import launch

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    help="Membership-inference audits of image classifiers, and whether they can be forged.",
)
_COMMANDS: list[Callable[..., None]] = [*audits.COMMANDS, *claims.COMMANDS, *marks.COMMANDS]
for command in _COMMANDS:
    app.command()(command)


def main() -> None:
    launch.stop_on_interrupt()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # paths need not be text
    try:
        app()
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr, flush=True)
        launch.leave(2 if isinstance(error, InputError) else 1)
