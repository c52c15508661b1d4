"""AP when each image counts any number of times. A comparison needs thousands, so the loops are compiled.

They index with unsigned numbers where it matters, which spares the check for an index that counts from the end.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from detlab.evaluation.metrics import RECALL_LEVELS, Curves, Tally, last_level
from detlab.evaluation.pairing import Indices

_last_level = njit(last_level)


def weighted_average_precision(curves: Curves, weights: Indices) -> float:
    """COCO's AP on a set in which image i comes `weights[i]` times; NaN if that leaves no object.

    The copies of a detection rank next to each other.
    """
    objects = np.bincount(curves.object_labels, weights[curves.object_images], curves.class_count)
    tallies = curves.hits, curves.fitting, curves.spared
    counts = np.empty((len(tallies), curves.bounds[-1]), np.int32)
    for tally, row in zip(tallies, counts, strict=True):
        _count(tally, curves.bounds, weights, row)
    return _mean_precision(objects, curves.bounds, counts, np.empty_like(RECALL_LEVELS))


@njit(nogil=True)
def _count(tally: Tally, bounds: Indices, weights: Indices, counts: NDArray[np.int32]) -> None:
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
) -> float:
    """The mean of `Curves.precision`, from the objects [C] and the tallies [3, P]. `best` [R] is room for one curve."""
    total, cells = 0.0, 0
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
        envelope = 0.0
        for level in range(len(best) - 1, -1, -1):
            envelope = max(envelope, best[level])
            total += envelope
        cells += len(best)
    return total / cells
