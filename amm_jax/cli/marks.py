"""The commands for owners of images: mark and prove."""

from collections.abc import Callable

COMMANDS: tuple[Callable[..., None], ...] = ()
