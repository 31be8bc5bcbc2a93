"""Progress bars with the time left, on standard error."""

import contextlib
import time
from collections.abc import Callable, Iterator

import rich.progress
from rich.console import Console

Advance = Callable[[int], None]


class Progress:
    def __init__(self, show: bool = True) -> None:
        self.console = Console(
            stderr=True, quiet=not show, highlight=False, markup=False, emoji=False, soft_wrap=True
        )

    def say(self, message: str) -> None:
        self.console.print(message)

    @contextlib.contextmanager
    def task(self, name: str, total: int) -> Iterator[Advance]:
        """A bar while it runs and a line once it is done. A log file gets a line a minute."""
        columns = (
            rich.progress.TextColumn("{task.description}", markup=False),
            *rich.progress.Progress.get_default_columns()[1:],
        )
        live = self.console.is_terminal or self.console.is_jupyter
        began = told = time.monotonic()
        bar = rich.progress.Progress(
            *columns, console=self.console, transient=True, speed_estimate_period=300
        )
        task = bar.add_task(name, total=total)

        def advance(count: int) -> None:
            nonlocal told
            bar.advance(task, count)
            state = bar.tasks[0]
            if not live and time.monotonic() - told > 60 and state.time_remaining:
                told = time.monotonic()
                self.say(
                    f"{name}: {state.percentage:.0f}%, {state.time_remaining / 60:.0f} min left"
                )

        with bar if live else contextlib.nullcontext():
            yield advance
        self.say(f"{name}: {time.monotonic() - began:.1f} s")
