"""Precision and recall as sums over the match table, with each image counted once or any number of times."""

import numpy as np
from numpy.typing import NDArray

from detlab.evaluation.matching import COCO_CAP, IOU_THRESHOLDS, SIZES, MatchTable
from detlab.evaluation.pairing import Indices
from detlab.evaluation.spans import Spans

RECALL_LEVELS = np.linspace(0, 1, 101)


class Curves:
    """The precision-recall curves for one size range and cap. Prepare them once, then weigh the images at will.

    There is a curve for each of T IoU thresholds and C classes. Its precision is highest at the end of a run of hits,
    so only those P peaks are kept, each as the spans of detections that lead up to it.
    """

    def __init__(self, table: MatchTable, *, size: str = "all", cap: int = COCO_CAP) -> None:
        column, truth, rows = list(SIZES).index(size), table.truth, table.rows
        self._shape = len(IOU_THRESHOLDS), len(truth.classes), len(RECALL_LEVELS)
        classes = np.arange(len(truth.classes))

        objects = np.flatnonzero(table.required[:, column])
        objects = objects[np.argsort(truth.labels[objects])]
        starts, stops = (np.searchsorted(truth.labels[objects], classes + step) for step in (0, 1))
        self._objects = Spans(truth.images[objects], starts, stops)

        # False positives are the detections that fit the size range, less those that a match spares.
        fits = table.fits[:, column] & (table.ranks < cap)
        fitting, images, labels = np.flatnonzero(fits), table.images[rows], table.labels[rows]
        hit_thresholds, hits = _set_bits(table.hits[:, column] * (table.ranks[rows] < cap))
        spared_thresholds, spared = _set_bits(table.matched[:, column] * fits[rows])
        fitting_stops = np.searchsorted(fitting, rows, side="right")[hits]
        spared_places, hit_places = spared_thresholds * len(rows) + spared, hit_thresholds * len(rows) + hits
        spared_stops = np.searchsorted(spared_places, hit_places, side="right")

        curves = hit_thresholds * len(classes) + labels[hits]
        peaks = np.flatnonzero(np.diff(fitting_stops - spared_stops, append=0) | np.diff(curves, append=-1))
        self._curves, self._labels = curves[peaks], labels[hits[peaks]]

        curve_places = np.add.outer(
            np.arange(len(IOU_THRESHOLDS)) * len(rows), np.searchsorted(labels, classes)
        ).ravel()
        fitting_starts = np.searchsorted(fitting, np.searchsorted(table.labels, classes))[self._labels]
        self._fitting = Spans(table.images[fitting], fitting_starts, fitting_stops[peaks])
        self._spared = Spans(
            images[spared], np.searchsorted(spared_places, curve_places)[self._curves], spared_stops[peaks]
        )
        self._hits = Spans(images[hits], np.searchsorted(hit_places, curve_places)[self._curves], peaks + 1)

    def precision(self) -> NDArray[np.float64]:
        """[T, C, R] the best precision at or beyond each of RECALL_LEVELS; NaN for a class with no objects."""
        return self._precision(*(spans.lengths() for spans in self._all_spans()))

    def average_precisions(self, weights: Indices) -> NDArray[np.float64]:
        """[B] COCO's AP on B sets, in which image i comes `weights[b, i]` times; NaN for a set with no objects.

        The copies of a detection rank next to each other.
        """
        sets = zip(*(spans.weighted_lengths(weights) for spans in self._all_spans()), strict=True)
        return np.array([defined_mean(self._precision(*counts).mean(axis=(0, 2))) for counts in sets], np.float64)

    def _all_spans(self) -> tuple[Spans, ...]:
        return self._objects, self._hits, self._fitting, self._spared

    def _precision(self, objects: Indices, hits: Indices, fitting: Indices, spared: Indices) -> NDArray[np.float64]:
        """From the number of objects of each class [C], and the counts of detections up to each peak [P]."""
        recalls = hits / np.maximum(objects, 1).take(self._labels)
        levels = np.rint(recalls * (len(RECALL_LEVELS) - 1)).astype(np.int64)
        levels -= recalls < RECALL_LEVELS.take(levels)
        best = np.zeros(self._shape)
        np.maximum.at(
            best.ravel(), self._curves * len(RECALL_LEVELS) + levels, hits / np.maximum(hits + fitting - spared, 1)
        )
        np.maximum.accumulate(best[..., ::-1], axis=-1, out=best[..., ::-1])
        best[:, objects == 0] = np.nan
        return best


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
    """The threshold and the index of each bit that is set in `masks` [K], sorted by threshold and then by index."""
    found = [np.flatnonzero(masks & (1 << threshold) != 0) for threshold in range(len(IOU_THRESHOLDS))]
    return np.arange(len(found)).repeat([len(indices) for indices in found]), np.concatenate(found)
