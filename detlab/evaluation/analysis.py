"""Why a detector is wrong, and where to set its threshold. Validation between epochs computes none of it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from detlab.evaluation.matching import match
from detlab.evaluation.operating_point import BEST_F1, Requirement, Sweep
from detlab.evaluation.records import Detections, GroundTruth
from detlab.evaluation.scores import ClassScores, Curves, defined_mean, summarise
from detlab.evaluation.suspects import find_suspects
from detlab.evaluation.tide import lost_ap

DEFAULT_CONFIDENCE = 0.25


class Analysis:
    """An evaluation's `scores` with their operating point, classes, errors and suspects, and what a report draws."""

    def __init__(self, truth: GroundTruth, detections: Detections, target: Requirement = BEST_F1) -> None:
        self.truth, self.detections, self.target = truth, detections, target
        self.sweep = sweep = Sweep(truth, detections)
        self.predicted = sweep.detections
        self.table = sweep.table if self.predicted is detections else match(truth, detections)
        point, best = sweep.choose(target), sweep.choose()
        usual = best.confidence if best else DEFAULT_CONFIDENCE
        self.confidence = point.confidence if point else usual  # at which pictures are drawn
        with ThreadPoolExecutor(1) as thread:
            errors = thread.submit(lost_ap, self.table, detections)  # which takes as long as all the rest
            self.curves = Curves(self.table).precision()  # [T, C, R]
            self.scores = replace(
                summarise(self.table),
                operating_point=point,
                unreached=None if point else sweep.why_unreached(target),
                classes=self._classes(point.confidence if point else None),
                suspects=find_suspects(self.table, detections, usual) if best else [],
                errors=errors.result(),
            )

    def _classes(self, confidence: float | None) -> dict[str, ClassScores]:
        sweep, names = self.sweep, self.truth.distinct_names()
        labels, kept = sweep.table.labels, sweep.table.scores > (np.inf if confidence is None else confidence)
        counted = self.truth.labels[~self.truth.crowd], labels[kept & (sweep.objects >= 0)], labels[kept & sweep.false]
        objects, true, false = (np.bincount(each, minlength=len(names)).tolist() for each in counted)
        return {
            name: ClassScores(
                objects=objects[label],
                precision=true[label] / (true[label] + false[label]) if true[label] + false[label] else None,
                recall=true[label] / objects[label] if objects[label] and confidence is not None else None,
                AP50=defined_mean(self.curves[0, label]),
                AP=defined_mean(self.curves[:, label]),
            )
            for label, name in enumerate(names)
        }
