"""`--patience`: a run that has stopped improving takes a shortcut through the rest of its schedule.

Scores compare only at one image size. So a stall at a smaller size leads on to the next size, and a stall at the full
size to a short last stretch, in which the learning rate decays.
"""

import math
from itertools import pairwise
from typing import Any

from detlab.training.checkpoints import Shortcut, TrainState
from detlab.training.plan import Plan
from detlab.utils.console import log

DECAY_SHARE = 0.2  # of the epochs so far, that the last stretch takes if that is more than the patience


def hurry_if_stalled(plan: Plan, state: TrainState, progress: float, epochs: float) -> None:
    """Set the state's shortcut after an epoch. `epochs` is the length that the run would have without any."""
    settings, row, before = plan.settings, state.history[-1], state.shortcut
    if state.finished or not settings.patience or (stale := stale_epochs(state.history)) < settings.patience:
        return
    if row["imgsz"] < settings.imgsz:
        progress = max(progress, *(phase.until for phase in plan.phases if phase.size == row["imgsz"]))
        if before:  # keep its pace, since a time budget's guess of `epochs` knows nothing of what was skipped
            epochs = (before.last_step - before.step) / settings.batches_per_epoch / (1 - before.progress)
        left, then = (1 - progress) * epochs, "the run moves on to its next image size"
    else:
        left = max(settings.patience, DECAY_SHARE * row["epoch"])
        then = f"the learning rate decays, and the run ends by epoch {row['epoch'] + math.ceil(left)}"
    last_step = state.step + math.ceil(left) * settings.batches_per_epoch
    if progress < 1 and (row["imgsz"] < settings.imgsz or not before or last_step < before.last_step):
        state.shortcut = Shortcut(state.step, progress, last_step)
        log.info(f"mAP50-95 has not improved since epoch {row['epoch'] - stale}, so {then}.")


def stale_epochs(history: list[dict[str, Any]]) -> int:
    """Count the epochs from the best validation to the latest, after the warm-up and at the present image size."""
    changes = (new for old, new in pairwise(history) if new["imgsz"] != old["imgsz"] or new["lr"] > old["lr"])
    first = max((row["epoch"] for row in changes), default=0)
    scores = {row["epoch"]: row["AP"] for row in history if row["epoch"] >= first and row["AP"] is not None}
    return max(scores) - max(scores, key=scores.__getitem__) if scores else 0
