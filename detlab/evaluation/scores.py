"""COCO's metrics as sums over the match table (Lin et al. 2014, Microsoft COCO: Common Objects in Context)."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from detlab.evaluation.matching import COCO_CAP, IOU_THRESHOLDS, SIZES, MatchTable
from detlab.evaluation.operating_point import OperatingPoint
from detlab.evaluation.pairing import Indices
from detlab.evaluation.records import GroundTruth
from detlab.evaluation.suspects import Suspect
from detlab.utils.threads import in_threads

RECALL_LEVELS = np.linspace(0, 1, 101)
METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")


class PeakCounts(NamedTuple):
    """Counts K detections of one kind, from the start of each of G curves to each of its peaks, P in all."""

    images: Indices  # [K] in the curves' order
    starts: Indices  # [G] index into K
    stops: Indices  # [P] index into K


class Curves:
    """The precision-recall curves for one size range and cap on detections, by default the cap that fits the data.

    There is a curve for each of T IoU thresholds and C classes. Its precision peaks at the end of each run of hits,
    and the other detections need no visit.
    """

    def __init__(self, table: MatchTable, *, size: str = "all", cap: int | None = None) -> None:
        cap = cap or table.cap
        column, truth, rows = list(SIZES).index(size), table.truth, table.rows
        thresholds, classes = np.arange(len(IOU_THRESHOLDS)), np.arange(len(truth.classes))
        required = table.required[:, column]
        self.class_count = len(classes)
        self.object_images, self.object_labels = truth.images[required], truth.labels[required]

        # The false positives are the detections that fit the size range, less those that are matched.
        fits = table.fits[:, column] & (table.ranks < cap)
        fitting, images, labels = np.flatnonzero(fits), table.images[rows], table.labels[rows]
        hit_places, hits = _set_bits(table.hits[:, column] * (table.ranks[rows] < cap))
        matched_places, matched = _set_bits(table.matched[:, column] * fits[rows])
        curve_places = np.add.outer(thresholds * len(rows), np.searchsorted(labels, classes)).ravel()

        hit_starts, matched_starts = (np.searchsorted(places, curve_places) for places in (hit_places, matched_places))
        fitting_starts = np.tile(np.searchsorted(fitting, np.searchsorted(table.labels, classes)), len(thresholds))
        fitting_stops = np.searchsorted(fitting, rows, side="right")[hits]
        matched_stops = np.searchsorted(matched_places, hit_places, side="right")

        ends_run = np.ones(len(hits), bool)
        ends_run[:-1] = np.diff(fitting_stops - matched_stops) != 0
        ends_run[hit_starts[hit_starts > 0] - 1] = True
        at = np.flatnonzero(ends_run)
        self.bounds = np.append(np.searchsorted(at, hit_starts), len(at))  # [G + 1] index into P
        self.hits = PeakCounts(images[hits], hit_starts, at + 1)
        self.fitting = PeakCounts(table.images[fitting], fitting_starts, fitting_stops[at])
        self.matched = PeakCounts(images[matched], matched_starts, matched_stops[at])

    def precision(self) -> NDArray[np.float64]:
        """[T, C, R] the best precision at or beyond each of RECALL_LEVELS; NaN for a class with no objects."""
        objects = np.bincount(self.object_labels, minlength=self.class_count)
        curves = np.arange(len(self.bounds) - 1).repeat(np.diff(self.bounds))
        true, fitting, matched = (
            tally.stops - tally.starts[curves] for tally in (self.hits, self.fitting, self.matched)
        )
        precision = interpolate(curves, true, fitting - matched, np.tile(objects, len(IOU_THRESHOLDS)))
        return precision.reshape(len(IOU_THRESHOLDS), self.class_count, -1)


def interpolate(curves: Indices, true: Indices, false: Indices, objects: Indices) -> NDArray[np.float64]:
    """Return the precision [G, R] of curves with `objects` [G], from the true and false positives at their peaks."""
    best = np.zeros((len(objects), len(RECALL_LEVELS)))
    np.maximum.at(best.ravel(), curves * len(RECALL_LEVELS) + last_level(true / objects[curves]), true / (true + false))
    best[objects == 0] = np.nan
    return np.maximum.accumulate(best[:, ::-1], axis=-1)[:, ::-1]


def last_level(recalls: Any) -> Any:
    """The index of the last of RECALL_LEVELS that a recall reaches, for one recall or an array of them."""
    nearest = np.int64(recalls * (len(RECALL_LEVELS) - 1) + 0.5)
    return nearest - (recalls < RECALL_LEVELS[nearest])


def recall(table: MatchTable, *, size: str = "all", cap: int = COCO_CAP) -> NDArray[np.float64]:
    """[C] the share of objects found, averaged over the IoU thresholds; NaN for a class with no objects."""
    column, class_count = list(SIZES).index(size), len(table.truth.classes)
    hits = np.bitwise_count(table.hits[:, column]) * (table.ranks[table.rows] < cap)
    found = np.bincount(table.labels[table.rows], hits, class_count) / len(IOU_THRESHOLDS)
    objects = np.bincount(table.truth.labels[table.required[:, column]], minlength=class_count)
    return found / np.where(objects, objects, np.nan)


def defined_mean(values: NDArray[np.float64]) -> float | None:
    """The mean of the values that are not NaN, if there are any."""
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if defined.size else None


def _set_bits(masks: NDArray[np.uint16]) -> tuple[Indices, Indices]:
    """For each bit t that is set in `masks[k]`, of K: its place t * K + k, ascending, and its k."""
    found = [np.flatnonzero(masks & (1 << threshold) != 0) for threshold in range(len(IOU_THRESHOLDS))]
    return np.concatenate([threshold * len(masks) + at for threshold, at in enumerate(found)]), np.concatenate(found)


@dataclass(frozen=True)
class DenseScores:
    """The figures with room for every object, where COCO's 100 detections of a class in an image are too few."""

    cap: int
    AP: float | None
    AP50: float | None
    AR: float | None
    per_class: dict[str, float | None] = field(default_factory=dict)

    @classmethod
    def from_curves(
        cls, truth: GroundTruth, cap: int, precision: NDArray[np.float64], recalls: NDArray[np.float64]
    ) -> Self:
        ap, ap50, ar = map(defined_mean, (precision, precision[0], recalls))
        return cls(cap, ap, ap50, ar, by_class(truth, precision))


@dataclass(frozen=True)
class ClassScores:
    objects: int
    precision: float | None  # this and recall are at the operating point
    recall: float | None
    AP50: float | None
    AP: float | None


@dataclass(frozen=True)
class Scores:
    """The metrics of one evaluation, as fractions. A metric is None where there is no object to find."""

    metrics: dict[str, float | None]  # the keys are METRICS
    per_class: dict[str, float | None]  # AP50-95, by class name
    dense: DenseScores | None = None

    # An `Analysis` adds these.
    operating_point: OperatingPoint | None = None
    unreached: str | None = None  # why there is no operating point
    classes: dict[str, ClassScores] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # the mAP50 lost to each kind of error
    suspects: list[Suspect] = field(default_factory=list, repr=False)

    @property
    def mAP(self) -> float | None:  # noqa: N802
        """The mAP50-95 that every decision uses: COCO's AP, with a higher cap on detections if the data needs one."""
        return self.dense.AP if self.dense else self.metrics["AP"]

    @property
    def mAP50(self) -> float | None:  # noqa: N802
        """The mAP at IoU 0.5, with the same cap on detections as `mAP`."""
        return self.dense.AP50 if self.dense else self.metrics["AP50"]


@dataclass(frozen=True, kw_only=True)
class ValResult(Scores):
    weights: Path | None = None
    imgsz: int | None = None
    changed_activation: str | None = None  # set if the weights were scored under an activation that is not theirs
    data_counts: dict[str, int] | None = None  # what the readers clipped or left out


def summarise(table: MatchTable, cap: int = COCO_CAP) -> Scores:
    """Compute the metrics with `cap` detections of a class in an image. AR1, AR10 and AR100 have their own caps."""
    sizes = ("small", "medium", "large")
    precision, *by_size = in_threads(lambda size: Curves(table, size=size, cap=cap).precision(), ("all", *sizes))
    figures = [
        *(precision, precision[0], precision[5]),
        *by_size,
        *(recall(table, cap=most) for most in (1, 10, COCO_CAP)),
        *(recall(table, size=size, cap=cap) for size in sizes),
    ]
    dense = None
    if table.cap > cap:
        dense = DenseScores.from_curves(table.truth, table.cap, Curves(table).precision(), recall(table, cap=table.cap))
    return Scores(dict(zip(METRICS, map(defined_mean, figures), strict=True)), by_class(table.truth, precision), dense)


def by_class(truth: GroundTruth, precision: NDArray[np.float64]) -> dict[str, float | None]:
    """Each class's AP, from curves [T, C, R]."""
    return {name: defined_mean(precision[:, label]) for label, name in enumerate(truth.distinct_names())}
