"""Following a study's runs through their folders, wherever they run."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from detlab.ablation.costs import TRAINING_SHARE, Cost
from detlab.ablation.work import Run
from detlab.training.plan import Plan
from detlab.utils.console import log, progress_bar

QUIET_SECONDS = 300  # after which the progress is told although no run has ended


def seconds_left(run: Run, plan: Plan, cost: Cost) -> float:
    """For a run that has its device to itself. A step's time goes with the area of its images."""
    ends = np.maximum([0, *(phase.until for phase in plan.phases)], run.progress())
    area = np.diff(ends) @ [(phase.size / plan.phases[-1].size) ** 2 for phase in plan.phases]
    return float(run.steps * area * int(run.settings.batch) / cost.images_per_second / TRAINING_SHARE)


def roughly(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


@contextmanager
def following(runs: Sequence[Run]) -> Iterator[Callable[[], None]]:
    """Yield a function that looks at the runs, moves the bar, and names each run that has ended since."""
    left = [run for run in runs if not run.done]
    began = told = time.monotonic()

    def share() -> float:
        return 1 - sum(1 - run.progress() for run in left) / max(len(runs), 1)

    def look() -> None:
        nonlocal told
        now, done = time.monotonic(), share()
        show(done)
        rest = f" About {roughly((now - began) * (1 - done) / (done - first))} left." if first < done < 1 else ""
        for run in [run for run in left if run.done]:
            left.remove(run)
            log.info(f"[{len(runs) - len(left)}/{len(runs)}] {run}: {run.outcome()}.{rest}")
            told = now
        if now - told > QUIET_SECONDS:
            log.info(f"{done:.0%} of the study's steps are done.{rest}")
            told = now

    first = share()
    with progress_bar("Study") as show:
        yield look
