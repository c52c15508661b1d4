"""How far a run has come: by its steps, or by the clock."""

import time
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from detlab.cfg.settings import Settings
from detlab.cfg.units import seconds
from detlab.training.schedule import Phase
from detlab.utils import ranks


@dataclass
class Position:
    """Where a run stands. With the step's tensors, this is all that resuming needs."""

    step: int = 0
    pending: int = 0  # batches whose gradients wait for an update
    work: float = 0.0  # the share of the computation that is done
    seconds: float = 0.0  # of the whole command, over all its sittings
    training_seconds: float = 0.0
    waiting_seconds: float = 0.0
    best_ap: float = -1.0
    history: list[dict[str, Any]] = field(default_factory=list)  # a row for each epoch


class Length:
    """Progress counts steps. Work counts their cost, which grows with the image's area, and so it follows the clock."""

    def __init__(self, settings: Settings, batches: int, sizes: list[Phase], started: float) -> None:
        self.batches, self.started = batches, started
        self.steps = settings.steps or (settings.epochs or 0) * batches  # 0 where the clock decides
        self.budget = seconds(settings.time) if settings.time else 0.0
        self._progress = np.array([0, *(phase.until for phase in sizes)])
        costs = np.cumsum([0, *(np.diff(self._progress) * [phase.size**2 for phase in sizes])])
        self._work = costs / costs[-1]

    def progress(self, position: Position) -> float:
        """In the middle of the coming step."""
        if self.steps:
            return (position.step + 0.5) / self.steps
        return float(np.interp(position.work, self._work, self._progress))

    def epochs(self, position: Position) -> float:
        """The length of the whole run: known, or by the pace so far."""
        steps = self.steps or (position.step + 1) / max(self.progress(position), 1e-6)
        return steps / self.batches

    def start(self, position: Position) -> None:
        self.started -= position.seconds
        position.seconds = time.time() - self.started
        self._first = replace(position)

    def seconds_left(self, position: Position) -> float:
        return (position.seconds - self._first.seconds) / (position.work - self._first.work) * (1 - position.work)

    def advance(self, position: Position, reserve: float) -> None:
        """Count a step. A run by the clock leaves `reserve` seconds for its end."""
        now = time.time() - self.started
        took, left = now - position.seconds, self.budget - reserve - position.seconds
        position.step, position.seconds = position.step + 1, now
        if self.steps:
            ended = position.step >= self.steps
            position.work = 1.0 if ended else float(np.interp(position.step / self.steps, self._progress, self._work))
        else:
            work = 1.0 if took >= left else position.work + (1 - position.work) * took / left
            position.work = ranks.gather(work)[0]
