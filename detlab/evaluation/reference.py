"""The same figures from pycocotools itself."""

import io
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detlab.evaluation.coco_files import detections_as_coco, ground_truth_as_coco
from detlab.evaluation.matching import COCO_CAP, fitting_cap
from detlab.evaluation.records import Detections, GroundTruth
from detlab.evaluation.scores import METRICS, DenseScores, Scores, by_class


def score_with_pycocotools(truth: GroundTruth, detections: Detections) -> Scores:
    with redirect_stdout(io.StringIO()):
        evaluation = _evaluate(truth, detections, caps=[1, 10, COCO_CAP])
        evaluation.summarize()
        dense = None
        if (cap := fitting_cap(truth)) > COCO_CAP:
            dense = DenseScores.from_curves(cap, *_curves(_evaluate(truth, detections, caps=[cap])))
    figures = [float(value) if value >= 0 else None for value in evaluation.stats]
    precision, _ = _curves(evaluation)
    return Scores(dict(zip(METRICS, figures, strict=True)), by_class(truth, precision), dense)


def _evaluate(truth: GroundTruth, detections: Detections, *, caps: list[int]) -> Any:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    # Plain numbers that keep the images' order for ties, and make pycocotools list the classes in our order.
    truth = replace(truth, image_ids=tuple(truth.image_ranks().tolist()), category_ids=tuple(range(len(truth.classes))))
    objects = COCO()
    objects.dataset = ground_truth_as_coco(truth)
    objects.createIndex()
    results = detections_as_coco(truth, detections)
    evaluation = COCOeval(objects, objects.loadRes(results) if results else COCO(), "bbox")
    evaluation.params.maxDets = caps
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation


def _curves(evaluation: Any) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Precision [T, C, R] and recall [T, C] over all sizes at the highest cap, with NaN in place of -1."""
    precision, recall = (evaluation.eval[name][..., 0, -1] for name in ("precision", "recall"))
    return np.where(precision < 0, np.nan, precision).swapaxes(1, 2), np.where(recall < 0, np.nan, recall)
