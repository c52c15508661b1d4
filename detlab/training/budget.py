"""When a run ends: after a number of steps, or when its time budget is spent.

Progress counts steps, and drives the schedule. Work counts their cost, which grows with the image's area, and so it
follows the clock.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from detlab.cfg.units import seconds
from detlab.data.dataset import spread_sample
from detlab.data.tiles import count_windows
from detlab.evaluation.inference import Network, default_batch
from detlab.evaluation.validator import Validator
from detlab.training.checkpoints import TrainState
from detlab.training.plan import Plan
from detlab.training.validation import loss_images
from detlab.utils import ranks
from detlab.utils.console import log
from detlab.utils.drawing import figure

Clock = Callable[[], float]

MARGIN = 1.1  # on the timings that a time budget keeps back for its end
IMAGE_SECONDS = 0.002  # to score a validation image, and write its detections
EXIT_SECONDS = 0.5
PLOTS = 14  # a run's last plots and its report take as long as this many empty plots
LEAST_TIMED_IMAGES = 4
LOSS_COST = 2  # of an image's validation loss, in validated images or tiles


def make_budget(plan: Plan, state: TrainState, started: float, clock: Clock) -> "Budget":
    """`started` is when the command began, by the `clock`."""
    return (TimeBudget if plan.settings.time else StepBudget)(plan, state, started, clock)


class Budget(ABC):
    """Moves a train state through the run. The trainer keeps the two timings up to date."""

    def __init__(self, plan: Plan, state: TrainState, started: float, clock: Clock) -> None:
        self.settings, self.state, self.clock = plan.settings, state, clock
        self.validation_seconds = self.checkpoint_seconds = 0.0
        self._started = started - state.seconds  # a resumed run has used some time already
        self._progress = np.array([0, *(phase.until for phase in plan.phases)])
        costs = np.cumsum([0, *(np.diff(self._progress) * [phase.size**2 for phase in plan.phases])])
        self._work = costs / costs[-1]

    @abstractmethod
    def progress(self) -> float:
        """Return the share of all steps that will have been taken in the middle of the coming one."""

    @abstractmethod
    def epochs(self) -> float:
        """Return the length of the whole run, or the best guess so far."""

    @abstractmethod
    def _work_after_step(self, step_seconds: float) -> float: ...

    def start(self, validator: Validator, network: Callable[[], Network]) -> None:
        self.state.seconds = self.elapsed()
        self._at_start = replace(self.state)

    def advance(self, step_seconds: float) -> None:
        """Count a step."""
        self.state.step += 1
        hurried = float(np.interp(self.state.hurried(self.state.step), self._progress, self._work))
        self.state.work = max(self._work_after_step(step_seconds), hurried)
        self.state.seconds = self.elapsed()

    def elapsed(self) -> float:
        return self.clock() - self._started

    def seconds_left(self) -> float:
        state, first = self.state, self._at_start
        return (state.seconds - first.seconds) / max(state.work - first.work, 1e-6) * (1 - state.work)

    def affords_validation(self) -> bool:
        return True

    def finish(self) -> float:
        """Return the seconds that the whole run took."""
        return self.elapsed()


class StepBudget(Budget):
    def progress(self) -> float:
        return (self.state.step + 0.5) / self.settings.total_steps

    def epochs(self) -> float:
        return self.settings.total_steps / self.settings.batches_per_epoch

    def _work_after_step(self, step_seconds: float) -> float:
        done = self.state.step / self.settings.total_steps
        return 1.0 if done >= 1 else float(np.interp(done, self._progress, self._work))


class TimeBudget(Budget):
    """`--time`: the schedule follows the clock, and time is kept back for the last validation and the files."""

    def __init__(self, plan: Plan, state: TrainState, started: float, clock: Clock) -> None:
        super().__init__(plan, state, started, clock)
        self._limit = seconds(str(plan.settings.time))
        self._step_seconds = deque([0.0], maxlen=2)  # a step that is slow only once, as at a new size, does not count
        self._phase: int | None = None
        self._closing_seconds = len(plan.data.splits["val"]) * IMAGE_SECONDS + EXIT_SECONDS

    def start(self, validator: Validator, network: Callable[[], Network]) -> None:
        self.validation_seconds = self._time_validation(validator, network())
        windows = count_windows(validator.dataset.sizes, self.settings.tile)
        self.validation_seconds *= 1 + LOSS_COST * loss_images(validator.dataset) / windows
        if self.settings.plots:
            self._closing_seconds += PLOTS * self._time_plot()
        super().start(validator, network)

    def progress(self) -> float:
        return float(np.interp(self.state.work, self._work, self._progress))

    def epochs(self) -> float:
        return (self.state.step + 1) / max(self.progress(), 1e-6) / self.settings.batches_per_epoch

    def affords_validation(self) -> bool:
        return ranks.broadcast(self._limit - self.state.seconds > 3 * self._reserve())

    def finish(self) -> float:
        took = super().finish()
        if took > self._limit or self.state.step == 1:
            log.warning(
                f"--time {self.settings.time} was too short: the run took {took:,.0f} s, "
                f"{self.state.training_seconds:,.0f} of them training. Give more time, or a smaller --imgsz."
            )
        return took

    def _work_after_step(self, step_seconds: float) -> float:
        self._step_seconds.append(step_seconds)
        work, before = self.state.work, self.state.seconds
        took, left = self.elapsed() - before, self._limit - self._reserve() - before
        phase, previous = int(np.searchsorted(self._progress[1:], self.progress())), self._phase
        self._phase = phase
        # Compiling for a new size uses time but is no progress, or it would take the place of the whole warm-up.
        counted = min(self._step_seconds) if self.settings.compile and phase != previous else took
        return ranks.broadcast(1.0 if took >= left else work + (1 - work) * counted / left)

    def _reserve(self) -> float:
        """Return the seconds for one more step, the last validation, the checkpoint and the plots."""
        timed = self.validation_seconds + self.checkpoint_seconds
        return min(self._step_seconds) + MARGIN * timed + self._closing_seconds

    def _time_plot(self) -> float:
        """Return the seconds of an empty plot. The first also imports what the last plots will need."""
        with TemporaryDirectory() as folder:
            for _ in range(2):
                began = self.clock()
                with figure(Path(folder, "plot.png")) as drawing:
                    drawing.subplots()
        return self.clock() - began

    def _time_validation(self, whole: Validator, network: Network) -> float:
        """Estimate a validation's seconds from a few of its images. The first pass warms up."""
        count = 1 if network.tile else max(2 * default_batch(network.device, whole.imgsz), LEAST_TIMED_IMAGES)
        few = Validator(
            spread_sample(whole.dataset, count * ranks.count()), whole.imgsz, whole.thresholds, workers=whole.workers
        )
        few.detections(network)
        began = self.clock()
        few.detections(network)
        return (self.clock() - began) * len(whole.dataset) / len(few.dataset)
