"""The bootstrap over validation images: a run's AP on many sets drawn from the one at hand."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from detlab.ablation.weighted import weighted_average_precision
from detlab.evaluation.matching import MatchTable
from detlab.evaluation.metrics import Curves
from detlab.evaluation.records import GroundTruth
from detlab.utils.errors import DetlabError
from detlab.utils.seeding import generator
from detlab.utils.threads import in_threads

CALIBRATION_DRAWS = 200
DRAWS_AT_ONCE = 100  # bounds the memory that their weights take


def resample(table: MatchTable, *, draws: int) -> NDArray[np.float64]:
    """[draws] the AP on each drawn set. The sets depend on the ground truth alone, so all runs meet the same ones."""
    curves, sets = Curves(table), islice(image_weights(table.truth), draws)
    figures: list[float] = []
    while some := list(islice(sets, DRAWS_AT_ONCE)):
        figures += in_threads(partial(weighted_average_precision, curves), some)
    return np.array(figures)


def widening(truth: GroundTruth) -> float:
    """How much more AP varies between new sets than between drawn ones, as a ratio of standard deviations.

    Draws cannot show how a class varies between images when one or two hold it. The shortfall is measured on a
    statistic of the same shape as AP whose variance is known: a mean over classes of a mean over each one's images.
    For one class in all N images, it is the familiar sqrt(N / (N - 1)).
    """
    groups = np.unique((truth.images * len(truth.classes) + truth.labels)[~truth.crowd])
    images, labels = np.divmod(groups, len(truth.classes))

    def shares(weights: NDArray[np.int64]) -> NDArray[np.float64]:
        totals = np.bincount(labels, weights[images])
        return weights[images] / np.maximum(totals, 1)[labels] / np.count_nonzero(totals)

    own = shares(np.ones(len(truth.image_ids), np.int64))
    sums, squares = np.zeros_like(own), 0.0
    for drawn in map(shares, islice(image_weights(truth), CALIBRATION_DRAWS)):
        sums += drawn
        squares += np.square(drawn).sum()
    drawn_variance = (squares - np.square(sums).sum() / CALIBRATION_DRAWS) / (CALIBRATION_DRAWS - 1)
    return max(math.sqrt(np.square(own).sum() / drawn_variance), 1)


def image_weights(truth: GroundTruth) -> Iterator[NDArray[np.int64]]:
    """Without end, [N] how often each image comes up when N are drawn with replacement.

    A set with no object to find has no AP, and is drawn again.
    """
    labelled = truth.labelled_images()
    if not len(labelled):
        raise DetlabError(
            "The ground truth has no objects to find, so there is no AP to compare. Use a labelled split."
        )
    random, count = generator("bootstrap"), len(truth.image_ids)
    while True:
        weights = np.bincount(random.integers(count, size=count), minlength=count)
        if weights[labelled].any():
            yield weights
