"""Score detections against the ground truth, and write an evaluation's files."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from detlab.evaluation.coco_files import detections_as_coco, ground_truth_as_coco, read_detections, read_ground_truth
from detlab.evaluation.matching import match
from detlab.evaluation.metrics import best_confidence
from detlab.evaluation.records import Detections, GroundTruth
from detlab.evaluation.reference import score_with_pycocotools
from detlab.evaluation.scores import Scores, summarise
from detlab.utils.files import write_json

Evaluator = Literal["detlab", "pycocotools"]

GROUND_TRUTH_FILE = "ground_truth.json"
PREDICTIONS_FILE = "predictions.json"


def score(truth: GroundTruth, detections: Detections, *, evaluator: Evaluator = "detlab") -> Scores:
    """The 12 COCO figures and each class's AP. Both evaluators give the same ones."""
    if evaluator == "pycocotools":
        return score_with_pycocotools(truth, detections)
    return summarise(match(truth, detections))


def score_files(ground_truth: Path, results: Path, *, evaluator: Evaluator = "detlab") -> Scores:
    """Read and score a COCO annotation file and a COCO results file."""
    truth = read_ground_truth(ground_truth)
    return score(truth, read_detections(results, truth), evaluator=evaluator)


def write_evaluation(
    folder: Path,
    truth: GroundTruth,
    detections: Detections,
    *,
    image_path: Callable[[int], Path] | None = None,
    plots: bool = True,
) -> None:
    """Write a pair of files that pycocotools scores as they are, and the plots. Samples need `image_path`."""
    write_json(folder / GROUND_TRUTH_FILE, ground_truth_as_coco(truth), indent=-1)
    write_json(folder / PREDICTIONS_FILE, detections_as_coco(truth, detections), indent=-1)
    if not plots:
        return
    from detlab.evaluation.plots import plot_confusion, plot_precision_recall, plot_samples

    table = match(truth, detections)
    confidence = best_confidence(table)
    plot_precision_recall(folder / "precision_recall.png", table)
    plot_confusion(folder / "confusion_matrix.png", truth, detections, confidence=confidence)
    if image_path is not None:
        plot_samples(folder / "samples.jpg", truth, detections, image_path, confidence=confidence)
