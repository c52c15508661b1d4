"""Precision and recall as sums over the match table, with each image counted once or any number of times."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from detlab.evaluation.matching import COCO_CAP, IOU_THRESHOLDS, SIZES, MatchTable
from detlab.evaluation.pairing import Indices

RECALL_LEVELS = np.linspace(0, 1, 101)

Counts = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class _Tally:
    """Counts one kind of detection, from the start of a curve to each of its peaks. There are G curves and P peaks."""

    images: Indices  # [K] of the detections of this kind, in the curves' order
    starts: Indices  # [G] index into K
    stops: Indices  # [P] index into K
    peaks: Indices  # [G] how many each curve has

    def count(self, weights: Counts | None) -> Counts | Indices:
        """[P] with a detection of image i counted `weights[i]` times, or else once."""
        if weights is None:
            return self.stops - self.starts.repeat(self.peaks)
        totals = np.zeros(len(self.images) + 1, weights.dtype)
        np.cumsum(weights.take(self.images), out=totals[1:], dtype=weights.dtype)
        return totals.take(self.stops) - totals[self.starts].repeat(self.peaks)


class Curves:
    """The precision-recall curves for one size range and cap. Prepare them once, then weigh the images at will.

    There is a curve for each of T IoU thresholds and C classes. Its precision peaks at the end of each run of hits,
    and the other detections need no visit.
    """

    def __init__(self, table: MatchTable, *, size: str = "all", cap: int = COCO_CAP) -> None:
        column, truth, rows = list(SIZES).index(size), table.truth, table.rows
        thresholds, classes = np.arange(len(IOU_THRESHOLDS)), np.arange(len(truth.classes))
        required = table.required[:, column]
        self._shape = len(thresholds), len(classes), len(RECALL_LEVELS)
        self._object_images, self._object_labels = truth.images[required], truth.labels[required]

        # The false positives are the detections that fit the size range, less those that a match spares.
        fits = table.fits[:, column] & (table.ranks < cap)
        fitting, images, labels = np.flatnonzero(fits), table.images[rows], table.labels[rows]
        hit_places, hits = _set_bits(table.hits[:, column] * (table.ranks[rows] < cap))
        spared_places, spared = _set_bits(table.matched[:, column] * fits[rows])
        curve_places = np.add.outer(thresholds * len(rows), np.searchsorted(labels, classes)).ravel()

        hit_starts, spared_starts = (np.searchsorted(places, curve_places) for places in (hit_places, spared_places))
        fitting_starts = np.tile(np.searchsorted(fitting, np.searchsorted(table.labels, classes)), len(thresholds))
        fitting_stops = np.searchsorted(fitting, rows, side="right")[hits]
        spared_stops = np.searchsorted(spared_places, hit_places, side="right")

        ends_run = np.ones(len(hits), bool)
        ends_run[:-1] = np.diff(fitting_stops - spared_stops) != 0
        ends_run[hit_starts[hit_starts > 0] - 1] = True
        at = np.flatnonzero(ends_run)
        peaks = np.diff(np.searchsorted(at, hit_starts), append=len(at))
        self._hits = _Tally(images[hits], hit_starts, at + 1, peaks)
        self._fitting = _Tally(table.images[fitting], fitting_starts, fitting_stops[at], peaks)
        self._spared = _Tally(images[spared], spared_starts, spared_stops[at], peaks)
        self._curve_cells = np.arange(len(peaks)).repeat(peaks) * len(RECALL_LEVELS)

    def precision(self, weights: Indices | None = None) -> NDArray[np.float64]:
        """[T, C, R] the best precision at or beyond each of RECALL_LEVELS; NaN for a class with no objects.

        `weights` [N] says how many times each image counts; the copies of a detection rank next to each other.
        """
        copies = None if weights is None else weights.astype(np.int32)
        object_copies = None if copies is None else copies[self._object_images]
        objects = np.bincount(self._object_labels, object_copies, self._shape[1]).astype(np.int64)
        true = self._hits.count(copies)
        counted = true + self._fitting.count(copies) - self._spared.count(copies)

        levels, class_starts = _recall_levels(objects)
        reached = levels.take(np.tile(class_starts, len(IOU_THRESHOLDS)).repeat(self._hits.peaks) + true)
        best = np.zeros(self._shape)
        np.maximum.at(best.ravel(), self._curve_cells + reached, true / np.maximum(counted, 1))
        np.maximum.accumulate(best[..., ::-1], axis=-1, out=best[..., ::-1])
        best[:, objects == 0] = np.nan
        return best

    def average_precision(self, weights: Indices | None = None) -> float | None:
        """COCO's AP, with image i counted `weights[i]` times: one bootstrap draw. None if no object is left."""
        return defined_mean(self.precision(weights).mean(axis=(0, 2)))


def recall(table: MatchTable, *, size: str = "all", cap: int = COCO_CAP) -> NDArray[np.float64]:
    """[C] the share of objects found, averaged over the IoU thresholds; NaN for a class with no objects."""
    column, class_count = list(SIZES).index(size), len(table.truth.classes)
    hits = np.bitwise_count(table.hits[:, column]) * (table.ranks[table.rows] < cap)
    found = np.bincount(table.labels[table.rows], hits, class_count) / len(IOU_THRESHOLDS)
    objects = np.bincount(table.truth.labels[table.required[:, column]], minlength=class_count)
    return found / np.where(objects, objects, np.nan)


def best_confidence(table: MatchTable) -> float:
    """The least score to keep for the best F1 at IoU 0.5, all classes taken together; 0.25 if nothing is found."""
    hit, counted = np.zeros(len(table.scores), bool), np.ones(len(table.scores), bool)
    hit[table.rows] = table.hits[:, 0] & 1
    counted[table.rows] = hit[table.rows] | (table.matched[:, 0] & 1 == 0)
    if not hit.any():
        return 0.25
    hit_scores, counted_scores = np.sort(table.scores[hit]), np.sort(table.scores[counted])
    true = len(hit_scores) - np.searchsorted(hit_scores, hit_scores)
    kept = len(counted_scores) - np.searchsorted(counted_scores, hit_scores)
    return float(hit_scores[np.argmax(true / (kept + table.required[:, 0].sum()))])


def defined_mean(values: NDArray[np.float64]) -> float | None:
    """The mean of the values that are not NaN, if there are any."""
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if defined.size else None


def _set_bits(masks: NDArray[np.uint16]) -> tuple[Indices, Indices]:
    """For each bit t that is set in `masks[k]`, of K: its place t * K + k, ascending, and its k."""
    found = [np.flatnonzero(masks & (1 << threshold) != 0) for threshold in range(len(IOU_THRESHOLDS))]
    return np.concatenate([threshold * len(masks) + at for threshold, at in enumerate(found)]), np.concatenate(found)


def _recall_levels(objects: Indices) -> tuple[Indices, Indices]:
    """A table from 0, 1, 2... objects found to the last of RECALL_LEVELS reached, and where each class starts in it."""
    sizes = objects + 1
    starts = sizes.cumsum() - sizes
    recalls = (np.arange(sizes.sum()) - starts.repeat(sizes)) / np.maximum(objects, 1).repeat(sizes)
    nearest = np.rint(recalls * (len(RECALL_LEVELS) - 1)).astype(np.int64)
    return nearest - (recalls < RECALL_LEVELS.take(nearest)), starts
