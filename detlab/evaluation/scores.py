"""The figures of one evaluation, and how they are read from a match table."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from detlab.evaluation.matching import COCO_CAP, MatchTable
from detlab.evaluation.metrics import Curves, defined_mean, recall
from detlab.evaluation.records import GroundTruth
from detlab.utils.threads import in_threads

METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")


@dataclass(frozen=True)
class DenseScores:
    """The figures with room for every object, where COCO's 100 detections of a class in an image are too few."""

    cap: int
    AP: float | None
    AP50: float | None
    AR: float | None

    @classmethod
    def from_curves(cls, cap: int, precision: NDArray[np.float64], recalls: NDArray[np.float64]) -> Self:
        return cls(cap, defined_mean(precision), defined_mean(precision[0]), defined_mean(recalls))


@dataclass(frozen=True)
class Scores:
    """Fractions, and None where there is no object to find."""

    metrics: dict[str, float | None]  # the keys are METRICS
    per_class: dict[str, float | None]  # AP
    dense: DenseScores | None = None


def summarise(table: MatchTable) -> Scores:
    sizes = ("small", "medium", "large")
    precision, *by_size = in_threads(lambda size: Curves(table, size=size).precision(), ("all", *sizes))
    figures = [
        *(precision, precision[0], precision[5]),
        *by_size,
        *(recall(table, cap=cap) for cap in (1, 10, COCO_CAP)),
        *(recall(table, size=size) for size in sizes),
    ]
    dense = None
    if (cap := table.cap) > COCO_CAP:
        dense = DenseScores.from_curves(cap, Curves(table, cap=cap).precision(), recall(table, cap=cap))
    return Scores(dict(zip(METRICS, map(defined_mean, figures), strict=True)), by_class(table.truth, precision), dense)


def by_class(truth: GroundTruth, precision: NDArray[np.float64]) -> dict[str, float | None]:
    """Each class's AP, from curves [T, C, R]."""
    return {name: defined_mean(precision[:, label]) for label, name in enumerate(truth.distinct_names())}
