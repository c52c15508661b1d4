"""The bootstrap over validation images: a run's AP on many sets drawn from the one at hand."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from detlab.evaluation.matching import MatchTable
from detlab.evaluation.metrics import Curves
from detlab.evaluation.records import GroundTruth
from detlab.utils.errors import DetlabError
from detlab.utils.seeding import generator


@dataclass(frozen=True, eq=False)
class Resampled:
    """All that a comparison needs of a run: a few kilobytes, whatever the size of its match table."""

    AP: float
    draws: NDArray[np.float64]  # [B] AP on each drawn set
    images: int  # how many the validation set has
    drawn_from: str  # equal for runs that had the same ground truth and the same draws


def resample(table: MatchTable, *, draws: int, seed: int) -> Resampled:
    """The drawn sets depend on the ground truth and `seed` alone, so all runs are scored on the same ones."""
    truth, curves = table.truth, Curves(table)
    average_precision = curves.average_precision()
    if average_precision is None:
        raise DetlabError("The ground truth has no objects to find, so there is no AP to compare. Use a labelled split.")
    drawn = np.empty(draws)
    count = 0
    weights = image_weights(truth, seed)
    while count < draws:
        if (value := curves.average_precision(next(weights))) is not None:  # a set with no objects has no AP
            drawn[count] = value
            count += 1
    return Resampled(average_precision, drawn, len(truth.image_ids), f"{truth.fingerprint()}/{draws}/{seed}")


def image_weights(truth: GroundTruth, seed: int) -> Iterator[NDArray[np.int64]]:
    """Without end, [N] how often each image comes up when N are drawn with replacement."""
    random, count = generator(seed, "bootstrap"), len(truth.image_ids)
    while True:
        yield np.bincount(random.integers(count, size=count), minlength=count)
