"""The bootstrap over validation images: a run's AP on many sets drawn from the one at hand."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from detlab.evaluation.matching import MatchTable
from detlab.evaluation.metrics import Curves
from detlab.evaluation.records import GroundTruth
from detlab.utils.errors import DetlabError
from detlab.utils.seeding import generator

DRAWS_AT_ONCE = 16  # one pass over the table serves them all


def resample(table: MatchTable, *, draws: int) -> NDArray[np.float64]:
    """[draws] the AP on each drawn set. The sets depend on the ground truth alone, so all runs meet the same ones."""
    curves, sets = Curves(table), islice(image_weights(table.truth, table.required[:, 0]), draws)
    found = []
    while batch := list(islice(sets, DRAWS_AT_ONCE)):
        found.append(curves.average_precisions(np.array(batch)))
    return np.concatenate(found)


def image_weights(truth: GroundTruth, required: NDArray[np.bool_]) -> Iterator[NDArray[np.int64]]:
    """Without end, [N] how often each image comes up when N are drawn with replacement.

    A set with none of the `required` [M] objects has no AP, and is drawn again.
    """
    labelled = np.unique(truth.images[required])
    if not len(labelled):
        raise DetlabError(
            "The ground truth has no objects to find, so there is no AP to compare. Use a labelled split."
        )
    random, count = generator("bootstrap"), len(truth.image_ids)
    while True:
        weights = np.bincount(random.integers(count, size=count), minlength=count)
        if weights[labelled].any():
            yield weights
