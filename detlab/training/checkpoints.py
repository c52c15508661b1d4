"""A run's checkpoint: its latest weights, and the train state that resumes it."""

import dataclasses
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from torch import Tensor

from detlab.models.detector import Detector
from detlab.models.weights import save_weights
from detlab.training.results import CHECKPOINT, CONFIG, LAST
from detlab.utils import ranks
from detlab.utils.errors import DetlabError
from detlab.utils.tensor_files import read_tensors, write_tensors

SAVING_SHARE = 0.03  # of the time that checkpoints may take,
LONGEST_UNSAVED = 600  # and the seconds after which one is due even within an epoch


class Shortcut(NamedTuple):
    """A straight way through the rest of the schedule, from `progress` at `step` to its end at `last_step`."""

    step: int
    progress: float
    last_step: int


@dataclass
class TrainState:
    """Where a run stands. With the step's tensors, this is all that resuming needs."""

    step: int = 0
    pending: int = 0  # batches whose gradients wait for an update
    work: float = 0.0  # the share of the computation that is done, from 0 to 1
    seconds: float = 0.0  # of the whole command, with those before each resume
    training_seconds: float = 0.0
    waiting_seconds: float = 0.0
    best_ap: float = -1.0
    history: list[dict[str, Any]] = field(default_factory=list)  # a row for each epoch
    shortcut: Shortcut | None = None  # that `--patience` has taken

    def hurried(self, step: float) -> float:
        """Return the progress at a step by the shortcut, or 0 if there is none."""
        cut = self.shortcut
        return float(np.interp(step, [cut.step, cut.last_step], [cut.progress, 1])) if cut else 0.0

    @property
    def finished(self) -> bool:
        return self.work == 1


class Checkpointer:
    def __init__(self, folder: Path, clock: Callable[[], float]) -> None:
        self.folder, self.clock = folder, clock
        self.seconds = 0.0  # that the latest checkpoint took
        self._saved_at = clock()

    def due(self, epoch_ended: bool) -> bool:
        unsaved = self.clock() - self._saved_at
        return ranks.broadcast(unsaved > (self.seconds / SAVING_SHARE if epoch_ended else LONGEST_UNSAVED))

    def save(self, model: Callable[[], Detector], tensors: dict[str, Tensor], state: TrainState) -> None:
        def write() -> None:
            save_weights(self.folder / LAST, model())
            header = {"format": "resume state", "version": 1, **dataclasses.asdict(state)}
            write_tensors(self.folder / CHECKPOINT, tensors, header)

        began = self.clock()
        ranks.on_first(write)
        self._saved_at = self.clock()
        self.seconds = self._saved_at - began


def load_checkpoint(folder: Path) -> tuple[dict[str, Tensor], TrainState] | None:
    if not (folder / CHECKPOINT).exists():
        return None
    try:
        tensors, header = read_tensors(folder / CHECKPOINT, "resume state", version=1)
        return tensors, msgspec.convert(header, TrainState)
    except (DetlabError, msgspec.ValidationError) as error:
        advice = f"To train this run again from its start, delete {folder / CHECKPOINT} and repeat the command."
        if (folder / LAST).is_file():
            command = shlex.join(["detlab", "train", f"--config={folder / CONFIG}", f"--weights={folder / LAST}"])
            advice = (
                f"To go on from its last weights in a new run, with the --epochs that are left: {command}\n{advice}"
            )
        raise DetlabError(f"The run in {folder} cannot be resumed. {error}\n{advice}") from error
