"""What a finished run reports. It is kept as `metrics.json` in the run's folder."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from detlab.evaluation.scores import Scores
from detlab.utils.files import read_json

RESULT, CHECKPOINT, LAST, BEST = "metrics.json", "resume.safetensors", "last.safetensors", "best.safetensors"
HISTORY, BATCH_PLOT, CURVES_PLOT = "metrics.csv", "batch.jpg", "curves.png"
CONFIG = "config.yaml"
DIVERGED = "diverged.txt"  # in place of a result, in a run of a study


@dataclass(frozen=True, kw_only=True)
class TrainResult(Scores):
    weights: Path  # the final ones, which the figures are of
    images_per_second: float  # of training alone, over all its image sizes
    seconds: float  # of the whole command
    waiting_share: float  # of the training time, spent waiting for data
    steps: int
    skipped_steps: int
    data_counts: dict[str, int] = field(default_factory=dict)  # what the readers clipped, left out or found twice
    initial_weights: str  # a digest of all but the activations' own,
    batches: str  # and a checksum of all batches: equal in runs that are paired
    version: Literal[1, 2] = 2  # of the run folder's format

    @property
    def folder(self) -> Path:
        return self.weights.parent


def read_result(folder: Path) -> TrainResult | None:
    """Read the result of the run in `folder`, wherever that has been moved to, if the run has finished."""
    result = read_json(folder / RESULT, TrainResult)
    return result and replace(result, weights=folder / LAST)
