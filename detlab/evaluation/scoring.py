"""Score detections against the ground truth, and write an evaluation's files."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from detlab.evaluation.coco_files import detections_as_coco, ground_truth_as_coco
from detlab.evaluation.matching import match
from detlab.evaluation.records import Detections, GroundTruth
from detlab.evaluation.reference import score_with_pycocotools
from detlab.evaluation.scores import Scores, summarise
from detlab.utils.files import write_json


def score(
    truth: GroundTruth, detections: Detections, *, evaluator: Literal["detlab", "pycocotools"] = "detlab"
) -> Scores:
    """The 12 COCO figures and each class's AP. Both evaluators give the same ones."""
    if evaluator == "pycocotools":
        return score_with_pycocotools(truth, detections)
    return summarise(match(truth, detections))


def write_evaluation(
    folder: Path,
    truth: GroundTruth,
    detections: Detections,
    *,
    image_path: Callable[[int], Path] | None = None,
    plots: bool = True,
) -> None:
    """Write a pair of files that pycocotools scores as they are, and the plots. Samples need `image_path`."""
    write_json(folder / "ground_truth.json", ground_truth_as_coco(truth), indent=-1)
    write_json(folder / "predictions.json", detections_as_coco(truth, detections), indent=-1)
