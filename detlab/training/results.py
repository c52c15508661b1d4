"""What a finished run reports. It is kept as `metrics.json` in the run's folder."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import msgspec

from detlab.evaluation.scores import Scores
from detlab.utils.errors import DetlabError
from detlab.utils.files import read_bytes

RESULT, LAST, BEST = "metrics.json", "last.safetensors", "best.safetensors"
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
    version: Literal[1] = 1  # of the run folder's format

    @property
    def folder(self) -> Path:
        return self.weights.parent


def read_result(folder: Path) -> TrainResult | None:
    """The result of the run in `folder`, wherever that has been moved to, if the run has finished."""
    path = folder / RESULT
    if not path.is_file():
        return None
    try:
        result = msgspec.json.decode(
            read_bytes(path, limit=2**26), type=TrainResult, dec_hook=lambda _, text: Path(text)
        )
    except msgspec.DecodeError as error:
        raise DetlabError(f"{path}: not the result of a run that this detlab can read ({error}).") from error
    return replace(result, weights=folder / LAST)
