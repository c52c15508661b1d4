"""Messages and progress bars, on standard error. Raise the level of the `detlab` logger to silence both."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

console = Console(stderr=True, markup=False, emoji=False, highlight=False)


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console.print(record.getMessage(), style="yellow" if record.levelno > logging.INFO else None, soft_wrap=True)


def is_first_rank() -> bool:
    """Tell whether this is the process that prints, which under torchrun is rank 0."""
    return os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ


log = logging.getLogger("detlab")
log.addHandler(_terminal := _AboveTheBar())
log.setLevel(logging.INFO if is_first_rank() else logging.ERROR)
log.propagate = False


@contextmanager
def without_repeats() -> Iterator[None]:
    """Inside, the terminal shows each message once, as where every arm of a study would say the same."""
    shown: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        new = record.getMessage() not in shown
        shown.add(record.getMessage())
        return new

    _terminal.addFilter(is_new)
    try:
        yield
    finally:
        _terminal.removeFilter(is_new)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the fraction done. The bar shows on a terminal only, and leaves no trace."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    hidden = not (console.is_terminal and log.isEnabledFor(logging.INFO))
    with Progress(*columns, console=console, transient=True, disable=hidden, refresh_per_second=2) as bar:
        task = bar.add_task(label, total=1)
        yield lambda fraction: bar.update(task, completed=fraction)
