"""Telling the loggers and the user's callbacks what happens in a run. Only the first rank has any."""

import copy
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from detlab.cfg.settings import ResolvedSettings
from detlab.models.detector import Detector
from detlab.training.loggers import Logger, Row, TensorBoardLogger
from detlab.training.trackers import Tracker
from detlab.utils import ranks
from detlab.utils.console import log
from detlab.utils.errors import DetlabError

EVENTS = "on_start", "on_epoch", "on_end"


@dataclass
class LiveRun:
    """What `on_start` is given."""

    folder: Path
    settings: ResolvedSettings
    history: list[Row]  # the rows so far, which in a resumed run begin with the earlier ones
    model: Callable[[], Detector]  # gives a copy with the weights as they are now
    stopping: bool = False

    def stop(self) -> None:
        """End the run after the current epoch, with its weights, its scores and its result."""
        self.stopping = True


def check_callbacks(callbacks: Sequence[object]) -> None:
    if not isinstance(callbacks, list | tuple):
        raise DetlabError("callbacks must be a list, as in callbacks=[Mine()].")
    for each in callbacks:
        if isinstance(each, type) or not any(hasattr(each, event) for event in EVENTS):
            raise DetlabError(f"The callback {each!r} must be an instance with any of the methods {', '.join(EVENTS)}.")


class Callbacks:
    """The run's `own` loggers write its folder, so their errors end it. Those of all other callbacks are warnings."""

    def __init__(self, run: LiveRun, own: Sequence[Logger], users: Sequence[object]) -> None:
        self.run, self.own = run, own
        self._chosen = [
            TensorBoardLogger() if name == "tensorboard" else Tracker(name) for name in run.settings.loggers
        ]
        self._others = [*self._chosen, *users]
        self._failed: set[tuple[int, str]] = set()

    def tell(self, event: str, *arguments: object) -> None:
        def tell_all() -> None:
            for logger in self.own:
                getattr(logger, event)(*arguments)
            for callback in (each for each in self._others if event in EVENTS and hasattr(each, event)):
                self._try(callback, event, *(copy.copy(each) if event == "on_epoch" else each for each in arguments))

        ranks.on_first(tell_all)

    def close(self) -> None:
        if ranks.index() == 0:
            for logger in self._chosen:
                self._try(logger, "close")

    def _try(self, callback: object, event: str, *arguments: object) -> None:
        try:
            answer = getattr(callback, event)(*arguments)
            answer = answer.tolist() if hasattr(answer, "tolist") else answer  # NumPy and torch have their own True
            if answer is True and event == "on_epoch":
                self.run.stop()
        except Exception:
            if (id(callback), event) not in self._failed:
                log.warning(f"{type(callback).__name__}.{event} failed, and the run goes on.\n{traceback.format_exc()}")
            self._failed.add((id(callback), event))
