"""Precision and recall at each confidence, and the choice of one. All classes count together, at IoU 0.5."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from detlab.evaluation.matching import MatchTable, match
from detlab.evaluation.records import Detections, GroundTruth
from detlab.utils.errors import DetlabError

# How far a confidence lies below the weakest score that it keeps, at most, and where no lower score is known.
WIDEST_MARGIN, BLIND_MARGIN = 1e-3, 1e-6


@dataclass(frozen=True)
class OperatingPoint:
    confidence: float
    precision: float
    recall: float
    F1: float


@dataclass(frozen=True)
class Requirement:
    """The least precision or the least recall to accept. With neither, the best F1 is wanted."""

    precision: float | None = None
    recall: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not (isinstance(value, Real) and 0 < float(value) <= 1):
                raise DetlabError(f"--{name} is {value!r}. Give a fraction above 0 and up to 1, such as 0.95.")
        if self.precision and self.recall:
            raise DetlabError("--precision and --recall each choose the confidence. Give one of them.")


BEST_F1 = Requirement()


class Sweep:
    """Lowers the confidence over what `predict` gives, with a stop at each distinct score of a true positive.

    Detections of equal score are kept or dropped together, and none is left out by COCO's cap.
    """

    def __init__(self, truth: GroundTruth, detections: Detections) -> None:
        self.detections = detections if detections.predicted is None else detections.predicted
        self.table: MatchTable = match(truth, self.detections, uncapped=True)
        self.objects, self.false = self.table.at_iou_50()
        hit_scores, false_scores = np.sort(self.table.scores[self.objects >= 0]), np.sort(self.table.scores[self.false])
        self.stops = np.unique(hit_scores)[::-1]
        true, false = (len(scores) - np.searchsorted(scores, self.stops) for scores in (hit_scores, false_scores))
        required = self.table.required[:, 0].sum()
        self.precision: NDArray[np.float64] = true / (true + false)
        self.recall: NDArray[np.float64] = true / required
        self.f1: NDArray[np.float64] = 2 * true / (true + false + required)

    def choose(self, target: Requirement = BEST_F1) -> OperatingPoint | None:
        """Return the best point that meets the target, if there is one. Of equal ones, the strictest wins."""
        merit = self.f1
        if target.precision:
            merit = self.recall * (self.precision >= target.precision)
        elif target.recall:
            merit = self.precision * (self.recall >= target.recall)
        return self._point(int(merit.argmax())) if merit.any() else None

    def why_unreached(self, target: Requirement) -> str:
        if not len(self.stops):
            return "No detection finds an object, so there is no confidence to choose."
        name, values = ("precision", self.precision) if target.precision else ("recall", self.recall)
        nearest = self.choose(Requirement(**{name: values.max()}))
        assert nearest
        return (
            f"No confidence reaches a {name} of {getattr(target, name):g}. The nearest is {nearest.confidence}, "
            f"with precision {nearest.precision:.4f} and recall {nearest.recall:.4f}."
        )

    def _point(self, stop: int) -> OperatingPoint:
        """Its confidence is a short decimal between two scores, so that > and >= keep the same detections."""
        score, scores = float(self.stops[stop]), self.table.scores
        lower = scores[scores < score]
        margin = min(float(score - lower.max()) / 2, WIDEST_MARGIN) if len(lower) else BLIND_MARGIN
        confidence = round(score - margin, math.ceil(-math.log10(margin)))
        return OperatingPoint(confidence, *(float(values[stop]) for values in (self.precision, self.recall, self.f1)))
