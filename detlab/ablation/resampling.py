"""The bootstrap over validation images: a run's AP on many sets drawn from the one at hand."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from detlab.ablation.weighted import weighted_average_precision
from detlab.evaluation.matching import MatchTable
from detlab.evaluation.metrics import Curves
from detlab.utils.errors import DetlabError
from detlab.utils.seeding import generator


def resample(table: MatchTable, *, draws: int) -> NDArray[np.float64]:
    """[draws] the AP on each drawn set. The sets depend on the ground truth alone, so all runs meet the same ones."""
    curves, sets = Curves(table), islice(image_weights(table), draws)
    return np.array([weighted_average_precision(curves, weights) for weights in sets])


def image_weights(table: MatchTable) -> Iterator[NDArray[np.int64]]:
    """Without end, [N] how often each image comes up when N are drawn with replacement.

    A set with no object to find has no AP, and is drawn again.
    """
    labelled = np.unique(table.truth.images[table.required[:, 0]])
    if not len(labelled):
        raise DetlabError(
            "The ground truth has no objects to find, so there is no AP to compare. Use a labelled split."
        )
    random, count = generator("bootstrap"), len(table.truth.image_ids)
    while True:
        weights = np.bincount(random.integers(count, size=count), minlength=count)
        if weights[labelled].any():
            yield weights
