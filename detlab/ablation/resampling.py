"""The bootstrap over validation images (Efron 1979): a run's mAP on many sets drawn with replacement.

A comparison needs thousands of weighted mAPs, so their loops are compiled. They index with unsigned numbers where it
matters, which spares the check for an index that counts from the end.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
from numba import njit
from numpy.typing import NDArray

from detlab.evaluation.matching import MatchTable
from detlab.evaluation.pairing import Indices
from detlab.evaluation.records import GroundTruth
from detlab.evaluation.scores import RECALL_LEVELS, Curves, PeakCounts, last_level
from detlab.utils.errors import DetlabError
from detlab.utils.seeding import generator
from detlab.utils.threads import in_threads

CALIBRATION_DRAWS = 200
DRAWS_AT_ONCE = 100  # bounds the memory that their weights take
_last_level = njit(last_level)


def resample(table: MatchTable, *, draws: int) -> NDArray[np.float64]:
    """Return the mAP on each drawn set."""
    return np.nanmean(resample_classes(table, draws=draws), axis=1)


def resample_classes(table: MatchTable, *, draws: int, size: str = "all") -> NDArray[np.float64]:
    """Return each class's AP on each drawn set [B, C]. All runs on one ground truth meet the same sets."""
    curves, sets = Curves(table, size=size), islice(image_weights(table.truth), draws)
    figures: list[NDArray[np.float64]] = []
    while some := list(islice(sets, DRAWS_AT_ONCE)):
        figures += in_threads(partial(weighted_average_precision, curves), some)
    return np.array(figures)


def inflation_factor(truth: GroundTruth, objects: NDArray[np.bool_] | None = None) -> float:
    """Return how much more mAP varies between new sets than between drawn ones, in standard deviations.

    Draws cannot show how a class varies between images when one or two hold it. The shortfall is measured on a
    statistic of the same shape as mAP whose variance is known: a mean over classes of a mean over each one's images.
    For one class in all N images, it is the familiar sqrt(N / (N - 1)). `objects` [M] picks those that count.
    """
    groups = np.unique((truth.images * len(truth.classes) + truth.labels)[~truth.crowd if objects is None else objects])
    images, labels = np.divmod(groups, len(truth.classes))

    def shares(weights: NDArray[np.int64]) -> NDArray[np.float64]:
        totals = np.bincount(labels, weights[images])
        return weights[images] / np.maximum(totals, 1)[labels] / np.maximum(np.count_nonzero(totals), 1)

    own = shares(np.ones(len(truth.image_ids), np.int64))
    sums, squares = np.zeros_like(own), 0.0
    for drawn in map(shares, islice(image_weights(truth), CALIBRATION_DRAWS)):
        sums += drawn
        squares += np.square(drawn).sum()
    drawn_variance = (squares - np.square(sums).sum() / CALIBRATION_DRAWS) / (CALIBRATION_DRAWS - 1)
    return max(math.sqrt(np.square(own).sum() / drawn_variance), 1)


def image_weights(truth: GroundTruth) -> Iterator[NDArray[np.int64]]:
    """Yield without end [N] how often each image comes up when N are drawn with replacement.

    A set with no object to find has no mAP, and is drawn again.
    """
    labelled = truth.labelled_images()
    if not len(labelled):
        raise DetlabError(
            "The ground truth has no objects to find, so there is no mAP to compare. Use a labelled split."
        )
    random, count = generator("bootstrap"), len(truth.image_ids)
    while True:
        weights = np.bincount(random.integers(count, size=count), minlength=count)
        if weights[labelled].any():
            yield weights


def weighted_average_precision(curves: Curves, weights: Indices) -> NDArray[np.float64]:
    """Return each class's AP on a set in which image i comes `weights[i]` times; NaN if that leaves it no object.

    The copies of a detection rank next to each other.
    """
    objects = np.bincount(curves.object_labels, weights[curves.object_images], curves.class_count)
    tallies = curves.hits, curves.fitting, curves.matched
    counts = np.empty((len(tallies), curves.bounds[-1]), np.int32)
    for tally, row in zip(tallies, counts, strict=True):
        _count(tally, curves.bounds, weights, row)
    return _mean_precision(objects, curves.bounds, counts, np.empty_like(RECALL_LEVELS))


@njit(nogil=True)
def _count(tally: PeakCounts, bounds: Indices, weights: Indices, counts: NDArray[np.int32]) -> None:
    """Fill `counts` [P] with the weight of the tally's detections up to each peak."""
    totals, total = np.empty(len(tally.images) + 1, np.int32), 0
    totals[0] = total
    for index in range(len(tally.images)):
        total += weights[np.uint64(tally.images[index])]
        totals[index + 1] = total
    for curve in range(len(tally.starts)):
        before = totals[tally.starts[curve]]
        for peak in range(np.uint64(bounds[curve]), np.uint64(bounds[curve + 1])):
            counts[peak] = totals[np.uint64(tally.stops[peak])] - before


@njit(nogil=True, error_model="numpy")
def _mean_precision(
    objects: NDArray[np.number], bounds: Indices, counts: NDArray[np.int32], best: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Each class's mean of `Curves.precision`, from the objects [C] and the tallies [3, P]. `best` [R] is scratch."""
    totals, cells = np.zeros(len(objects)), np.zeros(len(objects))
    for curve in range(len(bounds) - 1):
        to_find = objects[curve % len(objects)]
        if not to_find:
            continue
        best[:] = envelope = 0.0
        for step in range(bounds[curve + 1] - bounds[curve]):
            peak = np.uint64(bounds[curve + 1] - 1 - step)
            true, false = counts[0, peak], counts[1, peak] - counts[2, peak]
            envelope = max(envelope, true / max(true + false, 1))
            best[_last_level(true / to_find)] = envelope
        envelope = total = 0.0
        for level in range(len(best) - 1, -1, -1):
            envelope = max(envelope, best[level])
            total += envelope
        totals[curve % len(objects)] += total
        cells[curve % len(objects)] += len(best)
    return totals / cells
