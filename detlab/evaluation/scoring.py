"""Scores detections, with detlab's evaluator or with pycocotools, and writes an evaluation's files."""

import copy
import io
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from detlab.evaluation.analysis import Analysis
from detlab.evaluation.coco_files import detections_as_coco, ground_truth_as_coco, read_ground_truth
from detlab.evaluation.matching import COCO_CAP, fitting_cap, match
from detlab.evaluation.records import Detections, GroundTruth
from detlab.evaluation.result_files import read_results
from detlab.evaluation.scores import METRICS, DenseScores, Scores, by_class, summarise
from detlab.utils.console import log
from detlab.utils.files import absolute, write_json

Evaluator = Literal["detlab", "pycocotools"]

GROUND_TRUTH_FILE = "ground_truth.json"
PREDICTIONS_FILE = "predictions.json"
REPORT_FILE = "report.html"
CURVES_FILE, CONFUSION_FILE, SAMPLES_FILE = "precision_recall.png", "confusion_matrix.png", "samples.jpg"
EVALUATION_FILES = GROUND_TRUTH_FILE, PREDICTIONS_FILE, REPORT_FILE, CURVES_FILE, CONFUSION_FILE, SAMPLES_FILE


def score(truth: GroundTruth, detections: Detections, *, evaluator: Evaluator = "detlab") -> Scores:
    """Compute the 12 COCO metrics and each class's AP. Both evaluators give the same values."""
    if evaluator == "pycocotools":
        return _score_with_pycocotools(truth, detections)
    return summarise(match(truth, detections))


def score_files(ground_truth: Path, results: Path, *, evaluator: Evaluator = "detlab") -> Scores:
    """Read and score a COCO annotation file and a COCO results file."""
    truth = read_ground_truth(ground_truth)
    return score(truth, read_results(results, truth), evaluator=evaluator)


def write_evaluation(
    folder: Path,
    truth: GroundTruth,
    detections: Detections,
    *,
    image_path: Callable[[int], Path] | None = None,
    plots: bool = True,
) -> Scores:
    """Analyse a run's detections, write its evaluation's files, and return the scores with their analysis."""
    analysis = Analysis(truth, detections)
    write_analysis(folder, analysis, title=absolute(folder).name, image_path=image_path, plots=plots)
    return analysis.scores


def write_analysis(
    folder: Path, analysis: Analysis, *, title: str, image_path: Callable[[int], Path] | None, plots: bool = True
) -> None:
    """Write a pair of files that pycocotools scores as they are, the plots and the report."""
    truth, predicted, confidence = analysis.truth, analysis.predicted, analysis.confidence
    write_json(folder / GROUND_TRUTH_FILE, ground_truth_as_coco(truth), indent=-1)
    write_json(folder / PREDICTIONS_FILE, detections_as_coco(truth, analysis.detections), indent=-1)
    if not plots:
        return
    from detlab.evaluation.plots import plot_confusion, plot_precision_recall, plot_samples
    from detlab.evaluation.report import write_report

    plot_precision_recall(folder / CURVES_FILE, analysis.table)
    plot_confusion(folder / CONFUSION_FILE, truth, predicted, confidence=confidence)
    if image_path is not None:
        plot_samples(folder / SAMPLES_FILE, truth, predicted, image_path, confidence=confidence)
    write_report(folder / REPORT_FILE, analysis, title, image_path)
    log.info(f"Report: {folder / REPORT_FILE}")


def _score_with_pycocotools(truth: GroundTruth, detections: Detections) -> Scores:
    with redirect_stdout(io.StringIO()):
        evaluation = _evaluate(truth, detections, caps=[1, 10, COCO_CAP])
        evaluation.summarize()
        dense = None
        if (cap := fitting_cap(truth)) > COCO_CAP:
            dense = DenseScores.from_curves(truth, cap, *_curves(_evaluate(truth, detections, caps=[cap])))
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
    if truth.difficult:  # its matching stays that of crowds, but its IoU is the plain one
        evaluation.computeIoU = partial(_plain_ious, evaluation)
    evaluation.params.maxDets = caps
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation


def _plain_ious(evaluation: Any, image: int, category: int) -> Any:
    plain = copy.copy(evaluation)
    plain._gts = {(image, category): [item | {"iscrowd": 0} for item in evaluation._gts[image, category]]}
    return type(evaluation).computeIoU(plain, image, category)


def _curves(evaluation: Any) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Precision [T, C, R] and recall [T, C] over all sizes at the highest cap, with NaN in place of -1."""
    precision, recall = (evaluation.eval[name][..., 0, -1] for name in ("precision", "recall"))
    return np.where(precision < 0, np.nan, precision).swapaxes(1, 2), np.where(recall < 0, np.nan, recall)
