"""Stopping between two steps when a signal asks for it."""

import shlex
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType


@contextmanager
def noted_signals() -> Iterator[list[int]]:
    """Yield a list that SIGINT and SIGTERM are added to. A second Ctrl-C acts at once."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def note(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    handlers = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def how_to_continue(folder: Path, command: str = "train") -> str:
    return f"To continue from the last save: detlab {command} --resume --out {shlex.quote(str(folder))}"
