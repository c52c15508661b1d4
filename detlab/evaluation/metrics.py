"""Precision and recall as sums over the match table, with each image counted once or any number of times."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from detlab.evaluation.matching import COCO_CAP, IOU_THRESHOLDS, SIZES, MatchTable
from detlab.evaluation.pairing import Indices, places_in_runs

RECALL_LEVELS = np.linspace(0, 1, 101)


@dataclass(frozen=True, eq=False)
class _Matches:
    """The detections that are matched at one IoU threshold, in the table's order. Only there can a curve rise."""

    images: Indices
    labels: Indices
    class_starts: Indices  # [C] where each class begins
    hit: NDArray[np.bool_]
    fits: NDArray[np.bool_]
    reach: Indices  # how many fitting detections the table holds up to and including this one


class Curves:
    """The precision-recall curves for one size range and cap. Prepare them once, then weigh the images at will."""

    def __init__(self, table: MatchTable, *, size: str = "all", cap: int = COCO_CAP) -> None:
        column, truth = list(SIZES).index(size), table.truth
        classes = np.arange(len(truth.classes))
        required = table.required[:, column]
        self._image_count = len(truth.image_ids)
        self._object_images, self._object_labels = truth.images[required], truth.labels[required]

        fits = table.fits[:, column] & (table.ranks < cap)
        fitting = np.flatnonzero(fits)
        self._fitting_images = table.images[fitting]
        self._fitting_starts = np.searchsorted(fitting, np.searchsorted(table.labels, classes))

        rows = table.rows
        matched, hits = table.matched[:, column] * (table.ranks[rows] < cap), table.hits[:, column]
        images, labels, fits, reach = table.images[rows], table.labels[rows], fits[rows], _totals(fits)[rows + 1]
        self._matches = []
        for threshold in range(len(IOU_THRESHOLDS)):
            at = np.flatnonzero(matched & (1 << threshold) != 0)
            starts, hit = np.searchsorted(labels[at], classes), hits[at] & (1 << threshold) != 0
            self._matches.append(_Matches(images[at], labels[at], starts, hit, fits[at], reach[at]))

    def precision(self, weights: Indices | None = None) -> NDArray[np.float64]:
        """[T, C, R] the best precision at or beyond each of RECALL_LEVELS; NaN for a class with no objects.

        `weights` [N] says how many times each image counts; the copies of a detection rank next to each other.
        """
        if weights is None:
            weights = np.ones(self._image_count, np.int64)
        class_count = len(self._fitting_starts)
        objects = np.bincount(self._object_labels, weights[self._object_images], class_count).astype(np.int64)
        cells, cell_starts = _recall_cells(objects)
        fitting = _totals(weights.take(self._fitting_images))

        best = np.zeros((len(IOU_THRESHOLDS), class_count * len(RECALL_LEVELS)))
        for curves, matches in zip(best, self._matches, strict=True):
            copies, starts = weights.take(matches.images), matches.class_starts
            hits, spared = _totals(copies * matches.hit), _totals(copies * matches.fits)
            true = hits[1:] - hits[starts].take(matches.labels)
            false = fitting.take(matches.reach) - spared[1:]
            false -= (fitting[self._fitting_starts] - spared[starts]).take(matches.labels)
            reached = cells.take(cell_starts.take(matches.labels) + true)
            np.maximum.at(curves, reached, true / np.maximum(true + false, 1))

        best = best.reshape(len(IOU_THRESHOLDS), class_count, len(RECALL_LEVELS))
        envelope = np.maximum.accumulate(best[..., ::-1], axis=-1)[..., ::-1]
        envelope[:, objects == 0] = np.nan
        return envelope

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


def _recall_cells(objects: Indices) -> tuple[Indices, Indices]:
    """A look-up table and where each class starts in it: from 0, 1, 2... objects found to a flat index in [C, R]."""
    labels = np.arange(len(objects)).repeat(objects + 1)
    recalls = places_in_runs(labels) / np.maximum(objects, 1)[labels]
    levels = np.searchsorted(RECALL_LEVELS, recalls, side="right") - 1
    return labels * len(RECALL_LEVELS) + levels, _totals(objects + 1)[:-1]


def _totals(values: NDArray[np.int64 | np.bool_]) -> Indices:
    """[K + 1] the sums of the first 0, 1, ... K values."""
    totals = np.zeros(len(values) + 1, np.int64)
    np.cumsum(values, out=totals[1:])
    return totals
